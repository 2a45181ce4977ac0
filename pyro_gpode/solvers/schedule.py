"""What a system is put through: the times, and its inputs, doses and seasons along them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyro_gpode.solvers.grid import Clock, Grid

ROUNDINGS, LEAST_MARGIN = 4, 1e-11
"""The second is well above the precision to which stops are found."""


@dataclass(frozen=True)
class Stops:
    """Times between the rows at which the field switches, `(draw or 1, sequence, stop)`.

    Padding repeats a sequence's last time.
    """

    jumps: Tensor
    """Where the rate may jump. They are differentiable in the parameters."""
    bends: Tensor
    """Where it may have a kink or a sharp peak."""
    size: float
    """Of the times that the physics computes with, which sets their rounding."""

    def margin(self, dtype: torch.dtype) -> float:
        """So far from a stop, it is sure which side the field is on."""
        return max(ROUNDINGS * torch.finfo(dtype).eps, LEAST_MARGIN) * self.size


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
    stops: Stops | None = None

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
        """Its steps are the same for all draws, so they end at the jumps of every draw."""
        if self.stops is None:
            return Grid.from_times(
                self.t, self.inputs, max_step, self.clock, even, self.ramps, self.doses
            )
        cut, places = self.cut_at(torch.cat([*self.stops.jumps, self.stops.bends[0]], 1))
        # With `even`, the noise is shared out over pairs of equal steps.
        least = 2 if even and cut.t.shape != self.t.shape else 1
        grid = Grid.from_times(
            cut.t, cut.inputs, max_step, self.clock, even, self.ramps, cut.doses, least
        )
        return replace(grid, ends=grid.ends.gather(1, places[:, : self.t.shape[1]]))

    def cut_at(self, times: Tensor) -> tuple[Schedule, Tensor]:
        """With more rows at `(sequence, time)`; and where the old rows, and then these, are."""
        rows, t = self.t.shape[1], torch.cat([self.t, times], 1)
        onward = torch.where(self.t[:, -1:] < self.t[:, :1], -1, 1)
        order = (onward * t).argsort(dim=1, stable=True)
        t, is_old = t.gather(1, order), (order < rows)[..., None]
        last_old = is_old.cumsum(1) - 1
        since = t[..., None] - self.t[..., None].gather(1, last_old)
        ramped = since * self.slopes.take_along_dim(last_old, 1)
        inputs = self.inputs.take_along_dim(last_old, 1) + ramped.to(self.inputs)
        doses = None if self.doses is None else self.doses.take_along_dim(last_old, 1) * is_old
        return Schedule(t, inputs, doses, self.clock, self.ramps), order.argsort(1)

    def repeated(self, count: int) -> Schedule:
        """All of its sequences, so many times over."""
        doses = None if self.doses is None else self.doses.repeat(count, 1, 1)
        t, inputs = self.t.repeat(count, 1), self.inputs.repeat(count, 1, 1)
        return Schedule(t, inputs, doses, self.clock, self.ramps)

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
