"""Start a population at its posterior's mode: first the mechanism, and then what it leaves."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor
from torch.distributions import LogNormal, Normal, constraints

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError
from pyro_gpode.fields.free_values import free_of
from pyro_gpode.fitting.construction import field_units
from pyro_gpode.fitting.populations import rivals
from pyro_gpode.fitting.populations.gp import GpSearch
from pyro_gpode.fitting.populations.searched_model import (
    FIRST_ROWS,
    MOST_STEPS,
    Found,
    SearchedModel,
)
from pyro_gpode.fitting.starts.signs import condition_population
from pyro_gpode.models import GPSDE, LatentModel
from pyro_gpode.models.likelihoods import Gaussian
from pyro_gpode.models.subjects.mechanism import Mechanism
from pyro_gpode.models.subjects.mode import PopulationMode, PopulationPoint
from pyro_gpode.runtime import parallel, progress

SCREENED, TRIED = 256, 3
"""So many draws of the prior are scored, and the best of them are searched from."""

NARROW_SPREAD, STARTS_PER_SPREAD, MOST_STARTS = 1.5, 3, 96
"""Each unit by which a prior's logarithm spreads more than the first adds so many searches."""

MOST_ENDED = 4
"""So many of the searches are run to their ends."""


NEAR_THE_DATA = 0.4
"""Equations that miss by more of a channel's spread may lack a large term."""

LEAST_GAIN = 1.0
"""A GP that adds less to the log evidence has nothing to explain, and is not searched further."""

PROCESS_NOISE = 0.03


def start_population(model: LatentModel, data: Sequences) -> LatentModel:
    """The model with its parameters, its units and its step found, and with a `PopulationMode`."""
    is_learned = model.start and not model.plan.physics
    model = _settle(model, data, _Start.from_slopes if is_learned else _Start.from_mechanism)
    if isinstance(model, GPSDE) and model.filters:
        model.process_log_noise.data.fill_(math.log(PROCESS_NOISE))
    return model


def restart_population(model: LatentModel, data: Sequences, shared: Tensor) -> LatentModel:
    """For more data, from the free values of an earlier fit's global sites."""
    return _settle(model, data, lambda start: start.from_earlier(shared))


@torch.no_grad()
def _settle(
    model: LatentModel, data: Sequences, find: Callable[[_Start], PopulationMode]
) -> LatentModel:
    with pyro.poutine.block(), pyro.get_param_store().scope(), pyro.validation_enabled(False):
        start = _Start(model, data)
        mode, search = find(start), start.work.search(set())
        mode = replace(search.narrowed(search.marginal(mode)), rival=start.rival)
        paths = start.work.all_paths(mode.point)
    fitted = start.work.model
    model.load_state_dict(fitted.state_dict())
    model.scaling, model.process.units, model.mode = fitted.scaling, fitted.process.units, mode
    condition_population(model, data, paths)
    return model.with_plan(fitted.plan)


@torch.no_grad()
def _searched(
    work: SearchedModel,
    first: dict[str, Tensor],
    held: set[str],
    may_skip: bool,
    point: PopulationPoint,
) -> Found | None:
    """A short search, from the model's `first` state."""
    if may_skip and progress.is_late(progress.PROPOSING):
        return None
    work.model.load_state_dict(first)
    with pyro.validation_enabled(False), suppress(NumericalError, torch.linalg.LinAlgError):
        return work.growing(point, held), work.snapshot()
    return None


class _Start:
    def __init__(self, model: LatentModel, data: Sequences) -> None:
        self.work = SearchedModel(model, data)
        self.gp = GpSearch(self.work)
        self.rival: str | None = None

    def from_slopes(self) -> PopulationMode:
        """From the field and the states that smoothing gave."""
        first, point = self.work.model.start, self.work.typical()
        assert first is not None
        for site, values in first.inducing.items():
            point.shared[self.work.places[site]] = values.flatten().to(point.shared)
        return self.gp.best_lengthscale(self.work.growing(point, set()).point, set())

    def from_earlier(self, shared: Tensor) -> PopulationMode:
        """The subjects are found first, so that new ones cannot drag the population astray."""
        point = self.work.growing(
            self.work.around(shared[None])[0], set(self.work.places), False
        ).point
        return self.work.search(set()).run(point, self.work.iterations)

    def from_mechanism(self) -> PopulationMode:
        """From the best of several searches without the GP, or for doses with its linear part."""
        process, named = self.work.model.process, isinstance(self.work.population, Mechanism)
        held = {term.site for term in process.terms if process.physics or term.noise_shape}
        self.work.choose_step(self.work.typical(), MOST_STEPS // 8)
        found = self._from_each(self._guesses(held), held)
        mode = self._best_of_many(found, held)
        self.work.choose_step(mode.point, MOST_STEPS)
        mode = self.work.search(held).run(mode.point, self.work.iterations)
        self.work.choose_step(mode.point, MOST_STEPS)
        if named:
            self._rescale(mode.point)
        before, likelihood = self.work.snapshot(), self.work.model.likelihood
        is_near = isinstance(likelihood, Gaussian) and likelihood.noise.max() < NEAR_THE_DATA
        helped = self.gp.best_lengthscale(mode.point, held)
        is_enough = is_near and helped.evidence < mode.evidence + LEAST_GAIN
        if is_enough or not (process.physics and held) or progress.is_late(progress.PROPOSING):
            return helped
        found = [(helped, self.work.snapshot())]
        self.work.model.load_state_dict(before)
        helped = self.work.best(found + self.gp.with_large_gp(mode.point))
        has_gained = helped.evidence > mode.evidence + LEAST_GAIN
        return self.gp.without_idle_arguments(helped) if has_gained else helped

    def _from_each(self, guesses: list[PopulationPoint], held: set[str]) -> list[Found]:
        """The first search that succeeds shows whether the others are worth more processes."""
        task, model = partial(_searched, self.work, self.work.snapshot(), held), self.work.model
        first, others, seconds = None, list(guesses), 0.0
        while first is None and others:
            started = time.monotonic()
            first = task(False, others.pop(0))
            seconds = (time.monotonic() - started) * len(others)
        count = parallel.workers(seconds, model.is_portable, task) if others else 1
        found = [first, *parallel.side_by_side(partial(task, True), others, count)]
        return [one for one in found if one is not None]

    def _best_of_many(self, found: list[Found], held: set[str]) -> PopulationMode:
        """The short searches that came near the best, at other places, are run to their ends."""
        self.work.best(found)  # which refuses if all have failed
        ended: list[Found] = []
        ranked = sorted(found, key=lambda pair: -np.nan_to_num(pair[0].evidence, nan=-np.inf))
        for mode, state in ranked:
            is_near = mode.evidence > ranked[0][0].evidence - 2 * rivals.ABOUT_AS_GOOD
            is_new = all(rivals.are_apart(mode, other) for other, _ in ended)
            if is_near and is_new and len(ended) < MOST_ENDED:
                self.work.model.load_state_dict(state)
                with suppress(NumericalError, torch.linalg.LinAlgError):
                    mode = self.work.search(held).run(mode.point, self.work.iterations)
                    ended.append((mode, self.work.snapshot()))
        best = self.work.best(ended or found)
        if physics := self.work.model.plan.physics:
            modes = [mode for mode, _ in ended]
            self.rival = rivals.described(best, modes, self.work.population.shared, physics.priors)
        return best

    def _guesses(self, held: set[str]) -> list[PopulationPoint]:
        search, typical = self.work.search(held, FIRST_ROWS), self.work.typical()
        if not self.work.model.plan.physics:
            return [self._decaying(rate) for rate in (0.3, 2.0)]
        draws = torch.randn(SCREENED, len(typical.shared)).to(typical.shared) * search.moving
        guesses = [typical]
        for tried in (draws, self._at_data_scales(draws)):
            if tried is None:
                continue
            points = self.work.around(tried, 1.0)
            costs = search.costs(
                PopulationPoint(tried, torch.stack([point.separate for point in points]))
            )
            if tried is not draws:  # a flat prior would favour the largest values
                costs = costs - search.prior_squares(tried) / 2
            best = costs.argsort()[: min(self._starts, int(costs.isfinite().sum()))]
            guesses += [points[k] for k in best]
        return guesses

    def _at_data_scales(self, draws: Tensor) -> Tensor | None:
        """A flat prior says nothing of a parameter's size. But its unit is made of the data's, so
        it is tried near products of a value and a time, and of their inverses."""
        physics, data = self.work.model.plan.physics, self.work.data
        priors = physics.priors if physics else {}
        flat = [k for k, prior in priors.items() if not isinstance(prior, Normal | LogNormal)]
        if not flat:
            return None
        values = (
            torch.tensor(np.sqrt(np.nanmean(np.square(data.y), (0, 1)))).nan_to_num(1).to(draws)
        )
        shortest, longest = draws.new_tensor(
            [data.spacing, np.nanmax(data.t - data.t[:, :1])]
        ).log()
        draws, count = draws.clone(), len(draws)
        for name in flat:
            size = values[torch.randint(len(values), (count,))]
            time = torch.lerp(shortest, longest, torch.rand(count).to(draws)).exp()
            powers = torch.randint(-1, 2, (2, count)).to(draws)
            tried = size ** powers[0] * time ** powers[1] * torch.randn(count).to(draws).exp()
            signed = tried * torch.randn(count).sign().to(draws)
            support: Any = priors[name].support
            tried = signed.where(support.check(signed), tried)
            free = free_of({name: self.work.population.shared[name]}, {name: tried})
            is_possible = support.check(tried)[:, None] & free.isfinite()
            place = self.work.places[name]
            draws[:, place] = free.where(is_possible, draws[:, place])
        return draws

    @property
    def _starts(self) -> int:
        """The spread of an unbounded parameter has a unit, and so does not say if it is wide."""
        physics, sites = (
            self.work.model.plan.physics,
            self.work.population.shared | self.work.population.separate,
        )
        priors = physics.priors if physics else {}
        bounded = [name for name, prior in priors.items() if prior.support is not constraints.real]
        excess = sum(max(0, float(sites[name].spread) - NARROW_SPREAD) for name in bounded)
        return min(TRIED + round(STARTS_PER_SPREAD * excess), MOST_STARTS)

    def _decaying(self, rate: float) -> PopulationPoint:
        """Each dose raises every state. Hidden ones drain into the channels, which decay."""
        point, channels = self.work.typical(), self.work.model.scaling.modelled[0]
        point.shared[self.work.places["dose_gain"]] = 0.3
        if "inducing_linear" in self.work.places:
            term = next(term for term in self.work.model.process.terms if term.name == "linear")
            weights, size = point.shared.new_zeros(term.shape), term.shape[1]
            weights[:size] = -rate * torch.eye(size)
            weights[channels:size, :channels] = 3 * rate
            weights[channels:size, channels:] *= 3
            if "variance" in term.logs:
                term.logs["variance"].fill_(math.log(10))
            point.shared[self.work.places[term.site]] = weights.flatten() / math.sqrt(10)
        return point

    def _rescale(self, point: PopulationPoint) -> None:
        """Named states were solved in their own units until now. The GP needs them near 1."""
        sizes = self.work.paths(point).square().mean(0).sqrt()
        sizes = torch.where(sizes > 1e-20, sizes, 1)
        self.work.model.scaling = replace(self.work.model.scaling, state_scale=sizes.tolist())
        self.work.model.process.units = field_units(self.work.model.plan, self.work.model.scaling)
