"""What the searches for a population's mode share: points, growing rows, and the step."""

from __future__ import annotations

import copy
import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError
from pyro_gpode.fields.free_values import at, places_of, size_of
from pyro_gpode.fitting.populations.search import Search
from pyro_gpode.models import LatentModel
from pyro_gpode.models.own_modules import copied
from pyro_gpode.models.subjects.mode import PopulationMode, PopulationPoint

SHORT_SEARCH, LONG_SEARCH = 8, 30

FIRST_ROWS = 10
"""A search sees so many values of each sequence, then twice as many, and so on. On all of a long
oscillation at once it would slip by whole cycles."""

WILD_COST = 1e12
"""A path that costs more is as good as blown up."""

STEP_ERROR, NEGLIGIBLE_ERROR, MOST_STEPS = 0.03, 1e-3, 1000
"""The solver may be off by this share of the noise, or this share of the data's spread."""


Found = tuple[PopulationMode, dict[str, Tensor]]
"""A mode, with the state of the model that it belongs to."""


class SearchedModel:
    """A copy of the model in float64, on which searches run."""

    def __init__(self, model: LatentModel, data: Sequences) -> None:
        self.model = copied(model)[0].double().eval().requires_grad_(False)
        self.population, self.data = self.model.population, data
        self.batch, self.widest_step = self.model.batch(data), model.plan.max_step
        self.places = places_of(self.population.shared)
        self.iterations = min(LONG_SEARCH, model.plan.steps)
        self._use_step(self.widest_step)

    def search(self, held: set[str], rows: int | None = None) -> Search:
        batch = self.batch
        wanted = batch.context & (batch.context.cumsum(1) <= (rows or batch.t.shape[1]))
        stop = (wanted * torch.arange(batch.t.shape[1]).to(batch.lengths)).amax(1) + 1
        return Search(self.model, batch.cut(batch.indices, 0 * stop, stop), held)

    def typical(self) -> PopulationPoint:
        like = self.batch.y
        return self.around(like.new_zeros(1, size_of(self.population.shared)))[0]

    def around(self, shared: Tensor, scatter: float = 0) -> list[PopulationPoint]:
        """Points whose subjects are all near their centre, or else start where their data does."""
        centre, _ = self.population.hierarchy(at(self.population.shared, shared))
        separate = centre.repeat(1, len(self.data), 1)
        for name, place in places_of(self.population.separate).items():
            if name == "effects_deviation":  # at 0 nothing would tell them what to stand for
                separate[..., place] += 0.3 * torch.randn_like(separate[..., place])
            elif name not in self.population.varies:
                separate[..., place] += scatter * torch.randn_like(centre[..., place])
            elif name == "initial_deviation" and (first := self.model.start):  # by smoothing
                rows = torch.arange(len(self.data)), self.batch.start.cpu()
                separate[..., place] = states = first.states[rows].to(shared)
                shared[:, self.places["initial_centre"]] = states.mean(0) / 2
        return list(map(PopulationPoint, shared, separate))

    def growing(
        self, point: PopulationPoint, held: set[str], scales: bool = True
    ) -> PopulationMode:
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

    def best(self, found: list[Found]) -> PopulationMode:
        found = [pair for pair in found if math.isfinite(pair[0].evidence)]
        if not found:
            raise NumericalError(
                "The equations blow up at every parameter value that was tried. Narrower priors "
                f"may help. {self.model.plan.solver_remedy}"
            )
        mode, state = max(found, key=lambda pair: pair[0].evidence)
        self.model.load_state_dict(state)
        return mode

    def paths(self, point: PopulationPoint) -> Tensor:
        """`(row, state)` at the real rows."""
        return self.all_paths(point)[torch.tensor(np.isfinite(self.data.t))]

    def all_paths(self, point: PopulationPoint) -> Tensor:
        """`(sequence, time, state)`."""
        return Search(self.model, self.batch, set()).replayed(point.alone())[0].path[0]

    def choose_step(self, point: PopulationPoint, most: int) -> None:
        """Halve a fixed step until a finer one changes little, or a sequence takes `most`."""
        plan = self.model.plan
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
        self.model = self.model.with_plan(replace(self.model.plan, max_step=step)).unchecked()

    def snapshot(self) -> dict[str, Tensor]:
        return copy.deepcopy(self.model.state_dict())
