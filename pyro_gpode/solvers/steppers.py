"""Steppers carry a state forward through a schedule. Here are the base class and the ODE's."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from pyro_gpode.errors import UsageError
from pyro_gpode.fields.drawn import Affine, DrawnField, Function, Known
from pyro_gpode.solvers import reference
from pyro_gpode.solvers.adaptive import compiled, in_torch
from pyro_gpode.solvers.adaptive.graph import Graph
from pyro_gpode.solvers.adaptive.legs import Legs
from pyro_gpode.solvers.adaptive.tableaux import NOISE_SHARE, TOLERANCES
from pyro_gpode.solvers.belief import Belief
from pyro_gpode.solvers.grid import Grid
from pyro_gpode.solvers.schedule import Schedule
from pyro_gpode.solvers.system import System

FINER = 4
"""Steps that are so many times shorter have about this to the fourth power less error."""


class Path(NamedTuple):
    states: Tensor
    """`(draw, sequence, time, state)`: samples or, beside a covariance, means."""
    covariance: Tensor | None = None
    transition: Tensor | None = None
    """Beside a covariance, the slope of each state in the one before."""


@dataclass(frozen=True)
class Stepper:
    """A subclass gives `advance`."""

    max_step: float
    """In the model's unit of time."""
    backend: str = "auto"
    checks: bool = True
    """Whether a blow-up raises. A search that tries wild states would rather see infinity."""

    def advance(self, system: System, start: Belief, schedule: Schedule) -> Path:
        """From `start`, which holds at the schedule's first row, to each of its rows."""
        raise NotImplementedError

    def beside(self, noise: float) -> Stepper:
        """For values that are measured with this noise, relative to their spread."""
        return self

    def finer(self) -> Self:
        """One whose error is far smaller, to check this one by."""
        return replace(self, max_step=self.max_step / FINER)

    def for_drift(self) -> Stepper:
        """The stepper that follows the rate alone, and so can also go back in time."""
        return RK4(self.max_step, self.backend, self.checks)

    def obstacle(self, field: DrawnField, like: Tensor) -> str | None:
        """What keeps this field off the compiled back end, if anything does."""
        if like.device.type != "cpu":
            return f"--device {like.device.type}"
        if any(isinstance(part, Function | Known) for part in field.parts):
            return "known physics, or a kernel or term of your own"
        if field.field_map is not None:
            outside = field.sides[1]
            if not (field.field_map.is_affine and all(isinstance(p, Affine) for p in outside)):
                return "statements on a curved scale, or a sum of per-capita quantities alone"
        return "--backend torch" if self.backend == "torch" else None

    def obstacle_under(self, field: DrawnField, state: Tensor, schedule: Schedule) -> str | None:
        """As `obstacle`, for a stepper that has to know what the field is solved through."""
        return self.obstacle(field, state)

    def fuses(self, field: DrawnField, like: Tensor) -> bool:
        """Whether the compiled back end runs this field. If it cannot, insisting is refused."""
        obstacle = self.obstacle(field, like)
        if obstacle and self.backend == "fused":
            raise UsageError(f"--backend fused does not cover {obstacle}. Use --backend auto.")
        return obstacle is None


class RK4(Stepper):
    """Equal steps of the 3/8 rule: compiled where that is possible, and else by torchdiffeq."""

    def advance(self, system: System, start: Belief, schedule: Schedule) -> Path:
        field, grid = system.field, schedule.grid(self.max_step)
        state = system.first_state(start)
        return self.through(field, state, grid, field.kicks(grid.doses, len(state)))

    def through(self, field: DrawnField, state: Tensor, grid: Grid, kicks: Tensor | None) -> Path:
        """`kicks`, `(draw, row, step, state)`, are added just before each step."""
        if not grid.steps.shape[1]:
            return Path(grid.at_times(state[:, :, None]))
        integrate = reference.integrate
        if self.fuses(field, state):
            from pyro_gpode.solvers.fused.rk4 import integrate  # Numba is slow to import
        return Path(grid.at_times(integrate(field, state, grid.steps, grid.inputs, kicks)))


@dataclass(frozen=True)
class Adaptive(Stepper):
    """Each draw of each sequence takes the steps that its own error asks for. Compiled, it goes on
    by an implicit method once a path turns out to be stiff."""

    tolerance: float = TOLERANCES[0]

    def advance(self, system: System, start: Belief, schedule: Schedule) -> Path:
        field, state = system.field, system.first_state(start)
        graph = self._graph(field, state, schedule)
        if not isinstance(graph, str):
            solve, dtype = partial(compiled.solve, graph, field, state), torch.float64
        elif self.backend == "fused":
            raise UsageError(f"--backend fused does not cover {graph}. Use --backend auto.")
        else:
            solve, dtype = partial(in_torch.solve, field, state), state.dtype
        legs = Legs.through(schedule, field, len(state), dtype)
        if legs.has_moving_jumps:
            with torch.no_grad():
                path = solve(legs, self.tolerance, self.max_step)
            legs = legs.with_gradients_of_jumps(field, path)
        return Path(legs.at_rows(solve(legs, self.tolerance, self.max_step)))

    def beside(self, noise: float) -> Stepper:
        least, most = TOLERANCES
        return replace(self, tolerance=min(max(NOISE_SHARE * noise, least), most))

    def finer(self) -> Self:
        return replace(self, tolerance=self.tolerance / FINER**4)

    def for_drift(self) -> Stepper:
        return self

    def obstacle_under(self, field: DrawnField, state: Tensor, schedule: Schedule) -> str | None:
        graph = self._graph(field, state, schedule)
        return graph if isinstance(graph, str) else None

    def _graph(self, field: DrawnField, state: Tensor, schedule: Schedule) -> Graph | str:
        if state.device.type != "cpu":
            return f"--device {state.device.type}"
        if self.backend == "torch":
            return "--backend torch"
        return compiled.graph_of(field, state.shape[-1], schedule.inputs.shape[-1], schedule.clock)


class Dopri5(Adaptive):
    """The explicit method alone, and always in torch."""

    def _graph(self, field: DrawnField, state: Tensor, schedule: Schedule) -> Graph | str:
        return "--solver dopri5"
