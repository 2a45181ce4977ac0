"""Start a population at its posterior's mode: first the mechanism, and then what it leaves."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyro
import torch
from torch import Tensor
from torch.distributions import constraints

from pyro_gpode.building import rivals
from pyro_gpode.building.construction import field_units
from pyro_gpode.building.mode_search import VARIANCE_RANGE, Search
from pyro_gpode.building.start import place_inducing_points
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError
from pyro_gpode.fields.free_values import at, places_of, size_of
from pyro_gpode.models import GPSDE, LatentModel
from pyro_gpode.models.own_modules import copied
from pyro_gpode.subjects.mechanism import Mechanism
from pyro_gpode.subjects.mode import Mode, Point

SCREENED, TRIED = 256, 3
"""So many draws of the prior are scored, and the best of them are searched from."""

NARROW_SPREAD, STARTS_PER_SPREAD, MOST_STARTS = 1.5, 3, 96
"""Each unit by which a prior's logarithm spreads more than the first adds so many searches."""

SHORT_SEARCH, LONG_SEARCH, MOST_ENDED = 8, 30, 4
FIRST_ROWS = 10
"""A search sees so many values of each sequence, then twice as many, and so on. On all of a long
oscillation at once it would slip by whole cycles."""

WILD_COST = 1e12
"""A path that costs more is as good as blown up."""

SMALL_VARIANCE = 1e-3
"""Where a GP starts beside a mechanism. It grows only as far as the evidence asks."""

STEP_ERROR, NEGLIGIBLE_ERROR, MOST_STEPS = 0.03, 1e-3, 1000
"""The solver may be off by this share of the noise, or this share of the data's spread."""

LEAST_GAIN = 1.0
"""A GP that adds less to the log evidence has nothing to explain, and is not searched further."""

LENGTHSCALES = 1.5, 3.0, 6.0
"""Those that are tried, in standard deviations of each argument."""

IRRELEVANT, MOST_DROPPED = 20, 6
"""With up to so many arguments, each is also tried with a lengthscale so many times as long."""

MOST_POINTS, MATCHING_RIDGE, PROCESS_NOISE = 1000, 1e-2, 0.03


def start_population(model: LatentModel, data: Sequences) -> LatentModel:
    """The model with its parameters, its units and its step found, and with a `Mode`."""
    is_learned = model.start and not model.plan.physics
    model = _settle(model, data, _Start.from_slopes if is_learned else _Start.from_mechanism)
    if isinstance(model, GPSDE) and model.filters:
        model.process_log_noise.data.fill_(math.log(PROCESS_NOISE))
    return model


def restart_population(model: LatentModel, data: Sequences, shared: Tensor) -> LatentModel:
    """For more data, from the free values of an earlier fit's global sites."""
    return _settle(model, data, lambda start: start.from_earlier(shared))


@torch.no_grad()
def _settle(model: LatentModel, data: Sequences, find: Callable[[_Start], Mode]) -> LatentModel:
    with pyro.poutine.block(), pyro.get_param_store().scope(), pyro.validation_enabled(False):
        start = _Start(model, data)
        mode, search = find(start), start.search(set())
        mode = replace(search.narrowed(search.marginal(mode)), rival=start.rival)
    trial = start.trial
    model.load_state_dict(trial.state_dict())
    model.scaling, model.process.units, model.mode = trial.scaling, trial.process.units, mode
    return model.with_plan(trial.plan)


class _Start:
    def __init__(self, model: LatentModel, data: Sequences) -> None:
        self.trial = copied(model)[0].double().eval().requires_grad_(False)
        assert self.trial.population is not None
        self.population, self.data = self.trial.population, data
        self.batch, self.widest_step = self.trial.batch(data), model.plan.max_step
        self.places = places_of(self.population.shared)
        self.iterations = min(LONG_SEARCH, model.plan.steps)
        self.rival: str | None = None
        self._use_step(self.widest_step)

    def from_slopes(self) -> Mode:
        """From the field and the states that smoothing gave."""
        first, point = self.trial.start, self._typical()
        assert first is not None
        for site, values in first.inducing.items():
            point.shared[self.places[site]] = values.flatten().to(point.shared)
        return self._best_lengthscale(self._growing(point, set()).point, set())

    def from_earlier(self, shared: Tensor) -> Mode:
        """The subjects are found first, so that new ones cannot drag the population astray."""
        point = self._growing(self._around(shared[None])[0], set(self.places), False).point
        return self.search(set()).run(point, self.iterations)

    def from_mechanism(self) -> Mode:
        """From the best of several searches without the GP, or for doses with its linear part."""
        process, named = self.trial.process, isinstance(self.population, Mechanism)
        held = {term.site for term in process.terms if process.physics or term.noise_shape}
        self._choose_step(self._typical(), MOST_STEPS // 8)
        before = copy.deepcopy(self.trial.state_dict())
        found = []
        for point in self._guesses(held):
            self.trial.load_state_dict(before)
            with suppress(NumericalError, torch.linalg.LinAlgError):
                mode = self._growing(point, held)
                found.append((mode, copy.deepcopy(self.trial.state_dict())))
        mode = self._best_of_many(found, held)
        self._choose_step(mode.point, MOST_STEPS)
        mode = self.search(held).run(mode.point, self.iterations)
        self._choose_step(mode.point, MOST_STEPS)
        if named:
            self._rescale(mode.point)
        before = copy.deepcopy(self.trial.state_dict())
        helped = self._best_lengthscale(mode.point, held)
        if not (process.physics and held):
            return helped
        found = [(helped, copy.deepcopy(self.trial.state_dict()))]
        self.trial.load_state_dict(before)
        helped = self._best(found + self._with_large_gp(mode.point))
        has_gained = helped.evidence > mode.evidence + LEAST_GAIN
        return self._without_idle_arguments(helped) if has_gained else helped

    def _best_of_many(self, found: list[tuple[Mode, dict[str, Tensor]]], held: set[str]) -> Mode:
        """The short searches that came near the best, at other places, are run to their ends."""
        self._best(found)  # which refuses if all have failed
        ended: list[tuple[Mode, dict[str, Tensor]]] = []
        ranked = sorted(found, key=lambda pair: -np.nan_to_num(pair[0].evidence, nan=-np.inf))
        for mode, state in ranked:
            is_near = mode.evidence > ranked[0][0].evidence - 2 * rivals.ABOUT_AS_GOOD
            is_new = all(rivals.are_apart(mode, other) for other, _ in ended)
            if is_near and is_new and len(ended) < MOST_ENDED:
                self.trial.load_state_dict(state)
                with suppress(NumericalError, torch.linalg.LinAlgError):
                    mode = self.search(held).run(mode.point, self.iterations)
                    ended.append((mode, copy.deepcopy(self.trial.state_dict())))
        best = self._best(ended or found)
        if physics := self.trial.plan.physics:
            modes = [mode for mode, _ in ended]
            self.rival = rivals.described(best, modes, self.population.shared, physics.priors)
        return best

    def _with_large_gp(self, point: Point) -> list[tuple[Mode, dict[str, Tensor]]]:
        """A term that is left out may be as large as those that are known, and then the equations
        alone lead nowhere near the data. So this search begins at the priors' centres, with a GP
        that makes up what those lack of the measured states' slopes."""
        trial, typical = self.trial, self._typical()
        states = self._measured(point)
        x = self._arguments(point, states)
        sites = at(self.population.shared, typical.shared[None])
        known = trial.process.equations.part(sites)(x[None])
        self._place(
            x, LENGTHSCALES[1] * x.std(0).clamp(min=0.1) if trial.plan.lengthscale is None else None
        )
        for term in trial.process.terms:
            if "variance" in term.logs:
                term.logs["variance"].copy_(known.square().mean().clamp(*VARIANCE_RANGE).log())
        try:
            if not self.data.labels.doses:  # whose jumps would spoil the slopes
                lacking = _thinned(self._slopes(states))[:, -known.shape[-1] :] - known[0]
                learned = trial.process.learned
                lacking = lacking if learned is None else lacking @ learned.T
                typical = self._matching(typical, x, lacking.nan_to_num(0, 0, 0).flatten())
            mode = self._best_lengthscale(self._growing(typical, set()).point, set())
        except (NumericalError, torch.linalg.LinAlgError):
            return []
        return [(mode, copy.deepcopy(trial.state_dict()))]

    def _best_lengthscale(self, point: Point, held: set[str]) -> Mode:
        """With inducing points along the paths of this point."""
        if not self.trial.process.terms:
            return self.search(set()).run(point, self.iterations)
        trial, x = self.trial, self._arguments(point)
        before, sizes = copy.deepcopy(trial.state_dict()), x.std(0).clamp(min=0.1)
        field = None if held else self._field(point, x)
        has_lengthscale = any("lengthscale" in term.logs for term in trial.process.terms)
        free = has_lengthscale and trial.plan.lengthscale is None
        found: list[tuple[Mode, dict[str, Tensor]]] = []
        for factor in LENGTHSCALES if free else [None]:
            trial.load_state_dict(before)
            for term in trial.process.terms:
                if term.site in held and "variance" in term.logs:
                    term.logs["variance"].fill_(math.log(trial.plan.variance or SMALL_VARIANCE))
            lengthscale = None if factor is None else factor * sizes
            found += self._with_lengthscale(lengthscale, point, x, field)
        return self._best(found)

    def _without_idle_arguments(self, mode: Mode) -> Mode:
        """A term that is left out seldom depends on every state. A GP that thinks so would trade
        with the parameters."""
        trial, x = self.trial, self._arguments(mode.point)
        term = next((term for term in trial.process.terms if "lengthscale" in term.logs), None)
        if term is None or trial.plan.lengthscale or not 1 < x.shape[1] <= MOST_DROPPED:
            return mode
        for argument in range(x.shape[1]):
            longer = term.logs["lengthscale"].exp()
            longer[argument] *= IRRELEVANT
            found = [(mode, copy.deepcopy(trial.state_dict()))]
            found += self._with_lengthscale(longer, mode.point, x, self._field(mode.point, x))
            mode = self._best(found)
        return mode

    def _with_lengthscale(
        self, lengthscale: Tensor | None, point: Point, x: Tensor, field: Tensor | None
    ) -> list[tuple[Mode, dict[str, Tensor]]]:
        """A search that starts from the same `field` at `x`, if any. It is empty if it fails."""
        trial = self.trial
        self._place(x, lengthscale)
        try:
            start = point if field is None else self._matching(point, x, field)
            mode = self.search(set()).run(start, self.iterations)
        except (NumericalError, torch.linalg.LinAlgError):
            return []
        return [(mode, copy.deepcopy(trial.state_dict()))]

    def _place(self, x: Tensor, lengthscale: Tensor | None) -> None:
        """Inducing points among the arguments `x`, under this lengthscale or the present one."""
        scale = 1 if lengthscale is None else lengthscale
        place_inducing_points(self.trial, x / scale)
        for term in self.trial.process.terms:
            if term.noise_shape:
                term.points.mul_(scale)
            if lengthscale is not None and "lengthscale" in term.logs:
                term.logs["lengthscale"].copy_(lengthscale.log())

    def _best(self, found: list[tuple[Mode, dict[str, Tensor]]]) -> Mode:
        found = [pair for pair in found if math.isfinite(pair[0].evidence)]
        if not found:
            raise NumericalError(
                "The equations blow up at every parameter value that was tried. Narrower priors "
                f"may help. {self.trial.plan.solver_remedy}"
            )
        mode, state = max(found, key=lambda pair: pair[0].evidence)
        self.trial.load_state_dict(state)
        return mode

    def _field(self, point: Point, x: Tensor) -> Tensor:
        """The GP's rates at `x`, flattened."""
        return self._design(point, x) @ point.shared[self._inducing]

    def _matching(self, point: Point, x: Tensor, field: Tensor) -> Point:
        """The point with inducing values that give these rates under the present kernels."""
        design, shared = self._design(point, x), point.shared.clone()
        gram = design.T @ design + MATCHING_RIDGE * torch.eye(design.shape[1]).to(x)
        shared[self._inducing] = torch.linalg.solve(gram, design.T @ field)
        return Point(shared, point.separate)

    def _design(self, point: Point, x: Tensor) -> Tensor:
        gps = self.trial.process.at(at(self.population.shared, point.shared[None]))
        return torch.cat([gp.basis(x[None])[0].flatten(0, 1) for gp in gps], 1)

    @property
    def _inducing(self) -> slice:
        return slice(self.places[self.trial.process.terms[0].site].start, None)

    def _typical(self) -> Point:
        like = self.batch.y
        return self._around(like.new_zeros(1, size_of(self.population.shared)))[0]

    def _around(self, shared: Tensor, scatter: float = 0) -> list[Point]:
        """Points whose subjects are all near their centre, or else start where their data does."""
        centre, _ = self.population.hierarchy(at(self.population.shared, shared))
        separate = centre.repeat(1, len(self.data), 1)
        for name, place in places_of(self.population.separate).items():
            if name == "effects_deviation":  # at 0 nothing would tell them what to stand for
                separate[..., place] += 0.3 * torch.randn_like(separate[..., place])
            elif name not in self.population.varies:
                separate[..., place] += scatter * torch.randn_like(centre[..., place])
            elif name == "initial_deviation" and (first := self.trial.start):  # by smoothing
                rows = torch.arange(len(self.data)), self.batch.start.cpu()
                separate[..., place] = states = first.states[rows].to(shared)
                shared[:, self.places["initial_centre"]] = states.mean(0) / 2
        return list(map(Point, shared, separate))

    def _guesses(self, held: set[str]) -> list[Point]:
        search, typical = self.search(held, FIRST_ROWS), self._typical()
        if not self.trial.plan.physics:
            return [self._decaying(rate) for rate in (0.3, 2.0)]
        draws = torch.randn(SCREENED, len(typical.shared)).to(typical.shared) * search.moving
        points = self._around(draws, 1.0)
        costs = search.costs(Point(draws, torch.stack([point.separate for point in points])))
        best = costs.argsort()[: min(self._starts, int(costs.isfinite().sum()))]
        return [typical, *(points[k] for k in best)]

    @property
    def _starts(self) -> int:
        """The spread of an unbounded parameter has a unit, and so does not say if it is wide."""
        physics, sites = self.trial.plan.physics, self.population.shared | self.population.separate
        priors = physics.priors if physics else {}
        bounded = [name for name, prior in priors.items() if prior.support is not constraints.real]
        excess = sum(max(0, float(sites[name].spread) - NARROW_SPREAD) for name in bounded)
        return min(TRIED + round(STARTS_PER_SPREAD * excess), MOST_STARTS)

    def _decaying(self, rate: float) -> Point:
        """Each dose raises every state. Hidden ones drain into the channels, which decay."""
        point, channels = self._typical(), self.trial.scaling.modelled[0]
        point.shared[self.places["dose_gain"]] = 0.3
        if "inducing_linear" in self.places:
            term = next(term for term in self.trial.process.terms if term.name == "linear")
            weights, size = point.shared.new_zeros(term.shape), term.shape[1]
            weights[:size] = -rate * torch.eye(size)
            weights[channels:size, :channels] = 3 * rate
            weights[channels:size, channels:] *= 3
            if "variance" in term.logs:
                term.logs["variance"].fill_(math.log(10))
            point.shared[self.places[term.site]] = weights.flatten() / math.sqrt(10)
        return point

    def _growing(self, point: Point, held: set[str], scales: bool = True) -> Mode:
        """Short searches on ever more rows of each sequence, but never past a blow-up."""
        reached, rows, longest = 0, FIRST_ROWS, int(self.data.observed.sum(1).max())
        while True:
            rows = rows if 1.5 * rows < longest else longest
            while not self.search(held, rows).costs(point.alone()) < WILD_COST:
                if rows <= reached + 1:
                    raise NumericalError("The equations blow up at the parameters that were tried.")
                rows = (rows + reached) // 2
            if rows == longest:
                return self.search(held).run(point, min(SHORT_SEARCH, self.iterations), scales)
            iterations = min(SHORT_SEARCH // 2, self.iterations)
            point = self.search(held, rows).run(point, iterations, scales).point
            reached, rows = rows, 2 * rows

    def search(self, held: set[str], rows: int | None = None) -> Search:
        batch = self.batch
        wanted = batch.context & (batch.context.cumsum(1) <= (rows or batch.t.shape[1]))
        stop = (wanted * torch.arange(batch.t.shape[1]).to(batch.lengths)).amax(1) + 1
        return Search(self.trial, batch.cut(batch.indices, 0 * stop, stop), held)

    def _paths(self, point: Point) -> Tensor:
        """`(row, state)` at the real rows."""
        run, _ = Search(self.trial, self.batch, set()).replayed(point.alone())
        return run.path[0][torch.tensor(np.isfinite(self.data.t))]

    def _rescale(self, point: Point) -> None:
        """Named states were solved in their own units until now. The GP needs them near 1."""
        sizes = self._paths(point).square().mean(0).sqrt()
        sizes = torch.where(sizes > 1e-20, sizes, 1)
        self.trial.scaling = replace(self.trial.scaling, state_scale=sizes.tolist())
        self.trial.process.units = field_units(self.trial.plan, self.trial.scaling)

    def _arguments(self, point: Point, states: Tensor | None = None) -> Tensor:
        """What the field sees along the paths, or at these `states` in their place."""
        trial, batch, real = self.trial, self.batch, torch.tensor(np.isfinite(self.data.t))
        inputs = trial.forcing.schedule(batch.t, batch.u).seen[real]
        place = places_of(self.population.separate).get("effects_deviation", slice(0))
        effects = point.separate[real.nonzero()[:, 0], place]
        states = self._paths(point) if states is None else states
        return _thinned(torch.cat([states, effects, inputs], 1))

    def _measured(self, point: Point) -> Tensor:
        """As `_paths`, with the data in the place of the states that it measures."""
        states, physics, scaling = self._paths(point), self.trial.plan.physics, self.trial.scaling
        if physics is None or physics.observe is not None:
            return states
        if scaling.state_scale:
            names = list(physics.states or scaling.channels)
            places = [names.index(name) for name in scaling.channels]
            values = self.data.y / np.array(scaling.state_scale)[places]
        else:
            values, places = scaling.values(self.data), list(range(scaling.modelled[0]))
        rows = torch.tensor(values[np.isfinite(self.data.t)]).to(states)
        states[:, places] = rows.where(rows.isfinite(), states[:, places])
        return states

    def _slopes(self, states: Tensor) -> Tensor:
        """By central differences in each sequence; not finite where rows share a time."""
        lengths = self.batch.lengths.tolist()
        slopes: list[Tensor] = []
        for t, path in zip(self.batch.t, states.split(lengths), strict=True):
            is_long = len(path) > 1
            slopes += (
                torch.gradient(path, spacing=(t[: len(path)],), dim=0) if is_long else [0 * path]
            )
        return torch.cat(slopes)

    def _choose_step(self, point: Point, most: int) -> None:
        """Halve a fixed step until a finer one changes little, or a sequence takes `most`."""
        plan = self.trial.plan
        if plan.solver != "rk4":
            return
        span = float(np.nanmax(np.nanmax(self.data.t, 1) - self.data.t[:, 0]))
        step = self.widest_step
        while True:
            self._use_step(min(step, self.data.spacing) / 2)
            finer = self.search(set()).replayed(point.alone())[0].emission
            self._use_step(step)
            search = self.search(set())
            error = (search.replayed(point.alone())[0].emission.location - finer.location).square()
            information = finer.slope_and_information(search.batch.y)[1]
            allowed = (STEP_ERROR**2 / information).clamp(min=NEGLIGIBLE_ERROR**2)
            is_accurate = (error / allowed)[0][search.mask].mean() < 1
            if is_accurate or plan.was_asked("max_step") or 2 * span / step > most:
                return
            step /= 2

    def _use_step(self, step: float) -> None:
        self.trial = self.trial.with_plan(replace(self.trial.plan, max_step=step)).unchecked()


def _thinned(rows: Tensor) -> Tensor:
    return rows[:: len(rows) // MOST_POINTS + 1]
