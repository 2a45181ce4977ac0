"""ODE rollouts at each sequence's own times, on either back end."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyro_gpode.errors import DivergenceError, UsageError
from pyro_gpode.fields.drawn import DrawnField, Function
from pyro_gpode.solvers import reference
from pyro_gpode.solvers.grid import Clock, Grid

BLOW_UP = 1e8
"""A standardized state past this size counts as diverged."""


@dataclass(frozen=True)
class Solver:
    """How fields are integrated. `max_step` and the clock are in the model's time unit."""

    max_step: float
    method: str = "rk4"
    backend: str = "auto"
    clock: Clock | None = None
    checks: bool = True
    """Whether a blow-up raises. A search that tries wild states would rather see infinity."""
    ramps: bool = False
    """Whether inputs run straight from row to row. Otherwise each is held until the next."""
    doses: int = 0
    """How many of the inputs, from the last, are amounts given at an instant."""

    def grid(self, t: Tensor, u: Tensor, finer: int = 1, even: bool = False) -> Grid:
        held, doses = self.split(u)
        return Grid.of(t, held, self.max_step / finer, self.clock, even, self.ramps, doses)

    def split(self, u: Tensor) -> tuple[Tensor, Tensor | None]:
        """The inputs that the field sees, and the doses."""
        return (u[..., : -self.doses], u[..., -self.doses :]) if self.doses else (u, None)

    def unlimited(self) -> Solver:
        """With one step from each time to the next."""
        return replace(self, max_step=torch.inf)

    def unchecked(self) -> Solver:
        return replace(self, checks=False)

    def obstacle(self, field: DrawnField, state: Tensor) -> str | None:
        """What keeps this field off the compiled back end, if anything does."""
        if self.method != "rk4":
            return f"--solver {self.method}"
        if state.device.type != "cpu":
            return f"--device {state.device.type}"
        if any(isinstance(part, Function) for part in field.parts):
            return "known physics, or a kernel or term of your own"
        return "--backend torch" if self.backend == "torch" else None

    def fuses(self, field: DrawnField, state: Tensor) -> bool:
        """Whether the compiled back end runs this field. If it cannot, insisting is refused."""
        obstacle = self.obstacle(field, state)
        if obstacle and self.backend == "fused":
            raise UsageError(f"--backend fused does not cover {obstacle}. Use --backend auto.")
        return obstacle is None

    def rollout(
        self,
        field: DrawnField,
        state: Tensor,
        t: Tensor,
        u: Tensor,
        anchor: Tensor | None = None,
    ) -> Tensor:
        """The path `(draw, row, time, state)` through `state`, `(draw, row, state)`.

        `state` holds at `t[row, anchor[row]]`, by default the first time, and the path runs
        forward and backward from there.
        """
        if anchor is None or not anchor.any():
            path = self._through(field, state, t, u)
        else:
            start = t.gather(1, anchor[:, None])
            after = self._through(field, state, torch.maximum(t, start), u)
            held = u.flip(1) if self.ramps else u.flip(1).roll(-1, 1)
            before = self._through(field, state, torch.minimum(t, start).flip(1), held).flip(2)
            path = torch.where((t < start)[..., None], before, after)
        return checked(path) if self.checks else path

    def _through(self, field: DrawnField, state: Tensor, t: Tensor, u: Tensor) -> Tensor:
        # An adaptive solver needs no step limit, unless its inputs change along the way.
        adaptive = self.method != "rk4" and not (self.ramps or (self.clock and self.clock.size))
        if field.effects is not None:
            return self._through(*field.carrying(state), t, u)[..., : state.shape[-1]]
        grid = (self.unlimited() if adaptive else self).grid(t, u)
        if not grid.steps.shape[1]:
            return grid.at_times(state[:, :, None])
        kicks, along = field.kicks(grid.doses, len(state)), (field, state, grid.steps, grid.inputs)
        if self.fuses(field, state):
            from pyro_gpode.solvers.fused.rk4 import integrate

            return grid.at_times(integrate(*along, kicks))
        if kicks is None and not field.positive:
            return grid.at_times(reference.integrate(*along, self.method))
        return grid.at_times(reference.integrate_by_step(*along, kicks, self.method))


def checked(path: Tensor) -> Tensor:
    """The path `(draw, row, time, state)`, unless it has blown up."""
    if not path.detach().abs().max() < BLOW_UP:
        column, row = (~(path.abs() < BLOW_UP)).any(-1).any(0).T.nonzero()[0].tolist()
        raise DivergenceError(
            f"The rollout of row {row} blew up at time index {column}.", row, column
        )
    return path
