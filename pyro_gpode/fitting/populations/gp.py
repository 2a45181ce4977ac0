"""Search for a population's GP: its inducing points, lengthscales and arguments."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pyro_gpode.errors import NumericalError
from pyro_gpode.fields.free_values import at, places_of
from pyro_gpode.fitting.populations.search import VARIANCE_RANGE
from pyro_gpode.fitting.populations.searched_model import Found, SearchedModel
from pyro_gpode.fitting.starts.slopes import place_inducing_points
from pyro_gpode.models.subjects.mode import PopulationMode, PopulationPoint

SMALL_VARIANCE = 1e-3
"""Where a GP starts beside a mechanism. It grows only as far as the evidence asks."""

LENGTHSCALES = 1.5, 3.0, 6.0
"""Those that are tried, in standard deviations of each argument."""

IRRELEVANT, MOST_DROPPED = 20, 6
"""With up to so many arguments, each is also tried with a lengthscale so many times as long."""

MOST_POINTS, MATCHING_RIDGE = 1000, 1e-2


@dataclass(frozen=True)
class GpSearch:
    work: SearchedModel

    def with_large_gp(self, point: PopulationPoint) -> list[Found]:
        """A term that is left out may be as large as those that are known, and then the equations
        alone lead nowhere near the data. So this search begins at the priors' centres, with a GP
        that makes up what those lack of the measured states' slopes."""
        model, typical = self.work.model, self.work.typical()
        states = self._measured(point)
        x = self._arguments(point, states)
        sites = at(self.work.population.shared, typical.shared[None])
        known = model.process.equations.part(sites)(x[None])
        self._place(
            x, LENGTHSCALES[1] * x.std(0).clamp(min=0.1) if model.plan.lengthscale is None else None
        )
        for term in model.process.terms:
            if "variance" in term.logs:
                term.logs["variance"].copy_(known.square().mean().clamp(*VARIANCE_RANGE).log())
        try:
            if not self.work.data.labels.doses:  # whose jumps would spoil the slopes
                lacking = _thinned(self._slopes(states))[:, -known.shape[-1] :] - known[0]
                learned = model.process.learned
                lacking = lacking if learned is None else lacking @ learned.T
                typical = self._matching(typical, x, lacking.nan_to_num(0, 0, 0).flatten())
            mode = self.best_lengthscale(self.work.growing(typical, set()).point, set())
        except (NumericalError, torch.linalg.LinAlgError):
            return []
        return [(mode, self.work.snapshot())]

    def best_lengthscale(self, point: PopulationPoint, held: set[str]) -> PopulationMode:
        """With inducing points along the paths of this point."""
        if not self.work.model.process.terms:
            return self.work.search(set()).run(point, self.work.iterations)
        model, x = self.work.model, self._arguments(point)
        before, sizes = self.work.snapshot(), x.std(0).clamp(min=0.1)
        field = None if held else self._field(point, x)
        has_lengthscale = any("lengthscale" in term.logs for term in model.process.terms)
        free = has_lengthscale and model.plan.lengthscale is None
        found: list[Found] = []
        for factor in LENGTHSCALES if free else [None]:
            model.load_state_dict(before)
            for term in model.process.terms:
                if term.site in held and "variance" in term.logs:
                    term.logs["variance"].fill_(math.log(model.plan.variance or SMALL_VARIANCE))
            lengthscale = None if factor is None else factor * sizes
            found += self._with_lengthscale(lengthscale, point, x, field)
        return self.work.best(found)

    def without_idle_arguments(self, mode: PopulationMode) -> PopulationMode:
        """A term that is left out seldom depends on every state. A GP that thinks so would trade
        with the parameters."""
        model, x = self.work.model, self._arguments(mode.point)
        term = next((term for term in model.process.terms if "lengthscale" in term.logs), None)
        if term is None or model.plan.lengthscale or not 1 < x.shape[1] <= MOST_DROPPED:
            return mode
        for argument in range(x.shape[1]):
            longer = term.logs["lengthscale"].exp()
            longer[argument] *= IRRELEVANT
            found = [(mode, self.work.snapshot())]
            found += self._with_lengthscale(longer, mode.point, x, self._field(mode.point, x))
            mode = self.work.best(found)
        return mode

    def _with_lengthscale(
        self, lengthscale: Tensor | None, point: PopulationPoint, x: Tensor, field: Tensor | None
    ) -> list[Found]:
        """A search that starts from the same `field` at `x`, if any. It is empty if it fails."""
        self._place(x, lengthscale)
        try:
            start = point if field is None else self._matching(point, x, field)
            mode = self.work.search(set()).run(start, self.work.iterations)
        except (NumericalError, torch.linalg.LinAlgError):
            return []
        return [(mode, self.work.snapshot())]

    def _place(self, x: Tensor, lengthscale: Tensor | None) -> None:
        """Inducing points among the arguments `x`, under this lengthscale or the present one."""
        place_inducing_points(self.work.model, x, 1.0 if lengthscale is None else lengthscale)
        for term in self.work.model.process.terms:
            if lengthscale is not None and "lengthscale" in term.logs:
                term.logs["lengthscale"].copy_(lengthscale.log())

    def _field(self, point: PopulationPoint, x: Tensor) -> Tensor:
        """The GP's rates at `x`, flattened."""
        return self._design(point, x) @ point.shared[self._inducing]

    def _matching(self, point: PopulationPoint, x: Tensor, field: Tensor) -> PopulationPoint:
        """The point with inducing values that give these rates under the present kernels."""
        design, shared = self._design(point, x), point.shared.clone()
        gram = design.T @ design + MATCHING_RIDGE * torch.eye(design.shape[1]).to(x)
        shared[self._inducing] = torch.linalg.solve(gram, design.T @ field)
        return PopulationPoint(shared, point.separate)

    def _design(self, point: PopulationPoint, x: Tensor) -> Tensor:
        sites = at(self.work.population.shared, point.shared[None])
        return self.work.model.process.design(sites, x)

    @property
    def _inducing(self) -> slice:
        return slice(self.work.places[self.work.model.process.terms[0].site].start, None)

    def _arguments(self, point: PopulationPoint, states: Tensor | None = None) -> Tensor:
        """What the field sees along the paths, or at these `states` in their place."""
        model, batch, real = (
            self.work.model,
            self.work.batch,
            torch.tensor(np.isfinite(self.work.data.t)),
        )
        inputs = model.forcing.schedule(batch.t, batch.u).seen[real]
        place = places_of(self.work.population.separate).get("effects_deviation", slice(0))
        effects = point.separate[real.nonzero()[:, 0], place]
        states = self.work.paths(point) if states is None else states
        return _thinned(torch.cat([states, effects, inputs], 1))

    def _measured(self, point: PopulationPoint) -> Tensor:
        """As `_paths`, with the data in the place of the states that it measures."""
        states, physics, scaling = (
            self.work.paths(point),
            self.work.model.plan.physics,
            self.work.model.scaling,
        )
        if physics is None or physics.observe is not None:
            return states
        if scaling.state_scale:
            names = list(physics.states or scaling.channels)
            places = [names.index(name) for name in scaling.channels]
            values = self.work.data.y / np.array(scaling.state_scale)[places]
        else:
            values, places = scaling.values(self.work.data), list(range(scaling.modelled[0]))
        rows = torch.tensor(values[np.isfinite(self.work.data.t)]).to(states)
        states[:, places] = rows.where(rows.isfinite(), states[:, places])
        return states

    def _slopes(self, states: Tensor) -> Tensor:
        """By central differences in each sequence; not finite where rows share a time."""
        lengths = self.work.batch.lengths.tolist()
        slopes: list[Tensor] = []
        for t, path in zip(self.work.batch.t, states.split(lengths), strict=True):
            is_long = len(path) > 1
            slopes += (
                torch.gradient(path, spacing=(t[: len(path)],), dim=0) if is_long else [0 * path]
            )
        return torch.cat(slopes)


def _thinned(rows: Tensor) -> Tensor:
    return rows[:: len(rows) // MOST_POINTS + 1]
