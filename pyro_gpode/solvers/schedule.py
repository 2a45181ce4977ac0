"""What a system is put through: the times, and its inputs, doses and seasons along them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyro_gpode.solvers.grid import Clock, Grid


@dataclass(frozen=True)
class Schedule:
    t: Tensor
    """`(sequence, time)`, in float64. Padding repeats the last time."""
    inputs: Tensor
    """`(sequence, time, input)`. Row k acts from time k to time k + 1."""
    doses: Tensor | None = None
    """`(sequence, time, dose)`, each given just after its row."""
    clock: Clock = Clock()
    ramps: bool = False
    """Whether inputs run straight from row to row. Otherwise each is held until the next."""

    @property
    def seen(self) -> Tensor:
        """`(sequence, time, input)`: what the field sees at each row, besides the state."""
        return self.clock.extend(self.inputs, self.t)

    @property
    def slopes(self) -> Tensor:
        """`(sequence, time, input)`, in float64: how fast the inputs change after each row."""
        if not self.ramps:
            return torch.zeros_like(self.inputs, dtype=torch.float64)
        gaps = self.t.diff()[..., None]
        slopes = self.inputs.diff(dim=1) * (gaps != 0) / torch.where(gaps == 0, 1, gaps)
        return torch.nn.functional.pad(slopes, (0, 0, 0, 1))

    def grid(self, max_step: float, even: bool = False) -> Grid:
        return Grid.of(self.t, self.inputs, max_step, self.clock, even, self.ramps, self.doses)

    def onward_from(self, time: Tensor) -> Schedule:
        """With the rows before each sequence's `time` moved up to it, and their doses dropped."""
        return self._from(time[:, None], self.t >= time[:, None])

    def onward_from_row(self, row: Tensor) -> Schedule:
        """As `onward_from`. It also drops the doses of earlier rows that share that row's time."""
        to_come = torch.arange(self.t.shape[1]).to(row) >= row[:, None]
        return self._from(self.t.gather(1, row[:, None]), to_come)

    def backward_from(self, time: Tensor) -> Schedule:
        """The rows up to `time` in reverse, with each interval under the input that it had."""
        inputs = self.inputs.flip(1) if self.ramps else self.inputs.flip(1).roll(-1, 1)
        return replace(
            self, t=torch.minimum(self.t, time[:, None]).flip(1), inputs=inputs, doses=None
        )

    def at_row(self, row: Tensor) -> Schedule:
        """One row of each sequence."""
        index = torch.arange(len(row)).to(row)[:, None], row[:, None]
        doses = None if self.doses is None else self.doses[index]
        return replace(self, t=self.t[index], inputs=self.inputs[index], doses=doses)

    def followed_by(self, later: Schedule) -> Schedule:
        doses = None
        if self.doses is not None and later.doses is not None:
            doses = torch.cat([self.doses, later.doses], 1)
        t, inputs = torch.cat([self.t, later.t], 1), torch.cat([self.inputs, later.inputs], 1)
        return replace(later, t=t, inputs=inputs, doses=doses)

    def _from(self, time: Tensor, to_come: Tensor) -> Schedule:
        doses = None if self.doses is None else self.doses * to_come[..., None]
        return replace(self, t=torch.maximum(self.t, time), doses=doses)


@dataclass(frozen=True)
class Forcing:
    """How a model's table of inputs becomes a schedule."""

    clock: Clock = Clock()
    ramps: bool = False
    doses: int = 0
    """How many of the columns, from the last, are doses."""

    def schedule(self, t: Tensor, u: Tensor) -> Schedule:
        if not self.doses:
            return Schedule(t, u, None, self.clock, self.ramps)
        return Schedule(t, u[..., : -self.doses], u[..., -self.doses :], self.clock, self.ramps)
