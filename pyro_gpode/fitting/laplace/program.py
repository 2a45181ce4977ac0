"""The model's own `forward`, as the fit asks it: for rates, measurements and first states.

Each question is one run, along a path that is handed in where the equations would be solved.
Derivatives are differences along the axis of draws, which any program can give.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import transform_to

from pyro_gpode.data.batch import Batch
from pyro_gpode.errors import UsageError
from pyro_gpode.fields.drawn import DrawnField
from pyro_gpode.fields.free_values import OwnSite, at, places_of, size_of
from pyro_gpode.fields.process import Sites
from pyro_gpode.fitting.laplace.noise import Noise
from pyro_gpode.fitting.laplace.series import Series
from pyro_gpode.models import Dynamics, LatentModel
from pyro_gpode.models.emission import Emission
from pyro_gpode.models.noise_sites import STEADY
from pyro_gpode.models.own_modules import copied
from pyro_gpode.models.replay import replaying

Array = np.ndarray


@dataclass(frozen=True)
class Run:
    """What `forward` made of some draws."""

    draws: slice
    dynamics: Dynamics
    field: DrawnField
    state: Tensor
    """`(draw, sequence, state)`: what it would have solved from."""
    emission: Emission
    priors: dict[str, Any]
    """Of the sites in the plate."""
    sites: Sites
    """The global ones."""


@dataclass(frozen=True, eq=False)
class Program:
    """Its unknowns are free values: unconstrained, and standard normal under their priors."""

    model: LatentModel
    """A copy on the CPU, which samples the first state even if the original has a filter."""
    like: Batch
    """The data's."""
    nudge: float
    """The step of a difference."""
    fixed: Sites
    """A value for each global site, for those that are not unknown here."""
    store: Any
    """The state of Pyro's store, with any `pyro.param` of the program."""
    shared: dict[str, OwnSite]
    """The global sites that move a rate, a measurement or a first state."""
    spreads: dict[str, OwnSite] = field(default_factory=dict)
    """The others, which can only widen or narrow. They are fitted with the noise."""
    own: dict[str, OwnSite] = field(default_factory=dict)
    """Each sequence's own sites. They ride along as coordinates of the state that never move."""
    first: dict[str, OwnSite] = field(default_factory=dict)
    """The sites of the first state."""
    parameters: dict[str, Tensor] = field(default_factory=dict)
    """The first values of the point estimates that move a rate. They count among the unknowns."""
    decoding: tuple[str, ...] = ()
    """The point estimates that only the measurements depend on."""
    terms: tuple[str, ...] = ()
    """The keys of the field's terms that the fit adds by itself."""
    adds_terms: bool = True
    """Whether the field is the sum of those terms and a rest that does not depend on them."""
    reads_terms: bool = True
    """Whether the field depends on them at all."""
    has_rest: bool = True
    """Whether the field has any other term."""
    emits: bool = True
    """Whether it measures in any other way than by its likelihood around the first coordinates."""
    begins: bool = True
    """Whether a sequence begins in any other way than at a standard normal state."""
    has_factors: bool = False
    """Whether it scores anything besides the rows. The fit leaves that to SVI."""
    may_grow: bool = False
    """Whether its noise may grow with the level, as its likelihood's can."""
    has_steady_noise: bool = True
    """Whether the levels of its likelihood's noise move with the weights."""

    @property
    def own_size(self) -> int:
        return size_of(self.own)

    @property
    def others(self) -> int:
        """The number of its unknowns that are fitted beside the terms' weights."""
        return size_of(self.shared) + sum(value.numel() for value in self.parameters.values())

    def copied(self) -> Program:
        """A module's `PyroParam` enters the new store by itself."""
        own = {k: v for k, v in self.estimates().items() if k in self.store["params"]}
        with pyro.get_param_store().scope() as store:
            for name, value in own.items():
                constraint = self.store["constraints"][name]
                pyro.param(name, transform_to(constraint)(value.detach().clone()), constraint)
        return replace(self, model=copied(self.model)[0], store=store)

    def tensor(self, values: Array) -> Tensor:
        return torch.tensor(values, dtype=self.like.y.dtype)

    def estimates(self) -> dict[str, Tensor]:
        """All point estimates: the modules' by their paths, and those in the store by name."""
        found: dict[str, Tensor] = dict(self.model.named_parameters())
        known = {id(value) for value in found.values()}
        return found | {k: v for k, v in self.store["params"].items() if id(v) not in known}

    @torch.no_grad()
    def set_parameters(self, others: Array) -> None:
        estimates = self.estimates() if self.parameters else {}
        changes = torch.tensor(others[size_of(self.shared) :])
        sizes = [first.numel() for first in self.parameters.values()]
        for (name, first), change in zip(
            self.parameters.items(), changes.split(sizes), strict=False
        ):
            estimates[name].copy_(first + change.view_as(first))

    def noise_for(self, noise: Noise) -> Noise:
        """A first guess of the features' noise, as one of all that this program has."""
        likelihood, steady = self.model.likelihood, None
        if self.emits and STEADY not in self.fixed:
            steady = np.ones(1)
        elif self.emits:
            steady = np.exp(noise.values[noise.places[0]])
            if len(steady) != self.fixed[STEADY].numel() or self.model.subjects.have_own_search:
                steady = likelihood.get_parameter("log_noise").detach().exp().flatten().numpy()
        if not self.may_grow:
            noise = replace(noise, sensors=replace(noise.sensors, zeros=None))
        is_unknown = STEADY in self.fixed and self.has_steady_noise
        return noise.for_program(steady, is_unknown, size_of(self.spreads))

    def batch(self, series: Series) -> Batch:
        assert series.places is not None
        targets, t = series.y if series.targets is None else series.targets, torch.tensor(series.t)
        mask = torch.tensor(np.isfinite(targets))
        return replace(
            self.like,
            t=t,
            y=self.tensor(np.nan_to_num(targets)),
            mask=mask,
            u=self.tensor(series.u),
            context=mask.any(-1),
            lengths=(t < t[:, -1:]).sum(1) + 1,
            indices=torch.tensor(series.places[:, 0, 0]),
            scored=False,
        )

    def free_values(self, others: Array, noise: Noise) -> Tensor:
        """Of the global sites: `shared`, then `spreads`, then the logarithms of the noise."""
        own, steady = noise.values[noise.places[4]], noise.values[noise.places[0]]
        return self.tensor(np.concatenate([others[: size_of(self.shared)], own, steady]))

    def runs(self, batch: Batch, free: Tensor, own: Tensor, path: Tensor) -> Iterator[Run]:
        """At `(draw, value)` of the global sites, `(draw, sequence, value)` of the sites in the
        plate, and along `(draw, sequence, time, state)`."""
        count, together = len(free), self.model.takes_draws_together
        for draws in [slice(count)] if together else [slice(k, k + 1) for k in range(count)]:
            sites = self._global_sites(free[draws])
            values = sites | self._sites_in_plate(sites, own[draws])
            with (
                pyro.get_param_store().scope(self.store) as store,
                pyro.validation_enabled(False),
                replaying(self.model, batch, values) as run,
                _Along(path[draws] if together else path[draws][0]),
            ):
                self.model(batch)
            self.store.update(store)
            if run.dynamics is None or run.emission is None:
                raise UsageError("The model's forward must get its path from `dynamics.solve`.")
            shape = len(free[draws]), *batch.y.shape
            yield Run(
                draws,
                run.dynamics,
                run.dynamics.system.given(run.initial.parameters).field,
                run.initial.state.expand(*shape[:2], -1),
                run.emission.expanded(shape),
                {message["name"]: message["fn"] for message in run.in_plate},
                sites,
            )

    def rest_of(self, whole: DrawnField) -> DrawnField:
        return replace(whole, terms={k: v for k, v in whole.terms.items() if k not in self.terms})

    def _global_sites(self, free: Tensor) -> Sites:
        unknown = self.shared | self.spreads
        sites = {k: v.expand(len(free), *v.shape[1:]) for k, v in self.fixed.items()}
        if STEADY in sites:
            sites[STEADY] = free[:, size_of(unknown) :].exp()
        return sites | at(unknown, free)

    def _sites_in_plate(self, sites: Sites, free: Tensor) -> Sites:
        """A subject's value is held as it is, and not as a deviation from the population's."""
        everything, subjects, values = self.own | self.first, self.model.subjects, {}
        for name, place in places_of(everything).items():
            part = free[..., place]
            if name in subjects.varies:
                centre, spread = (v.reshape(len(free), 1, -1) for v in subjects.around(sites, name))
                part = (part - centre) / spread
            values[name] = everything[name].at(part)[0]
        return values


class _Along(Messenger):
    """Hands the program this path in place of a solution."""

    def __init__(self, path: Tensor) -> None:
        super().__init__()
        self.path = path

    def _pyro_solve(self, message: dict[str, Any]) -> None:
        message.update(value=self.path, done=True)

    def _pyro_register(self, message: dict[str, Any]) -> None:
        message["done"] = True
