"""Steppers carry a state forward through a schedule. Here are the base class and the ODE's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_gpode.errors import UsageError
from pyro_gpode.fields.drawn import DrawnField, Function
from pyro_gpode.solvers import reference
from pyro_gpode.solvers.belief import Belief
from pyro_gpode.solvers.grid import Grid
from pyro_gpode.solvers.schedule import Schedule
from pyro_gpode.solvers.system import System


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

    def for_drift(self) -> Stepper:
        """The stepper that follows the rate alone, and so can also go back in time."""
        return RK4(self.max_step, self.backend, self.checks)

    def obstacle(self, field: DrawnField, like: Tensor) -> str | None:
        """What keeps this field off the compiled back end, if anything does."""
        if like.device.type != "cpu":
            return f"--device {like.device.type}"
        if any(isinstance(part, Function) for part in field.parts):
            return "known physics, or a kernel or term of your own"
        return "--backend torch" if self.backend == "torch" else None

    def fuses(self, field: DrawnField, like: Tensor) -> bool:
        """Whether the compiled back end runs this field. If it cannot, insisting is refused."""
        obstacle = self.obstacle(field, like)
        if obstacle and self.backend == "fused":
            raise UsageError(f"--backend fused does not cover {obstacle}. Use --backend auto.")
        return obstacle is None


@dataclass(frozen=True)
class OdeStepper(Stepper):
    """It follows the rate alone. A subclass gives `step_through`, and may lay out its own grid."""

    def step_through(
        self, field: DrawnField, state: Tensor, grid: Grid, kicks: Tensor | None
    ) -> Tensor:
        """The state before the first step and after each: `(draw, sequence, step + 1, state)`.

        `kicks`, `(draw, sequence, step, state)`, are added to the state just before each step.
        """
        raise NotImplementedError

    def grid(self, schedule: Schedule) -> Grid:
        return schedule.grid(self.max_step)

    def advance(self, system: System, start: Belief, schedule: Schedule) -> Path:
        field, grid = system.field, self.grid(schedule)
        state = start.sample(field.draws)
        if not grid.steps.shape[1]:
            return Path(grid.at_times(state[:, :, None]))
        states = self.step_through(field, state, grid, field.kicks(grid.doses, len(state)))
        return Path(grid.at_times(states))

    def for_drift(self) -> Stepper:
        return self


class RK4(OdeStepper):
    """Equal steps of the 3/8 rule: compiled where that is possible, and else by torchdiffeq."""

    def step_through(
        self, field: DrawnField, state: Tensor, grid: Grid, kicks: Tensor | None
    ) -> Tensor:
        if self.fuses(field, state):
            from pyro_gpode.solvers.fused import rk4  # Numba is slow to import

            return rk4.integrate(field, state, grid.steps, grid.inputs, kicks)
        return reference.integrate(field, state, grid.steps, grid.inputs, kicks, "rk4")


class Dopri5(OdeStepper):
    """torchdiffeq's adaptive steps."""

    def grid(self, schedule: Schedule) -> Grid:
        # It needs no limit on its steps, unless the inputs change along the way.
        return schedule.grid(torch.inf if schedule.is_stepwise else self.max_step)

    def step_through(
        self, field: DrawnField, state: Tensor, grid: Grid, kicks: Tensor | None
    ) -> Tensor:
        self.fuses(field, state)  # which refuses --backend fused
        return reference.integrate(field, state, grid.steps, grid.inputs, kicks, "dopri5")

    def obstacle(self, field: DrawnField, like: Tensor) -> str | None:
        return "--solver dopri5"
