"""Solver steps for sequences that each have their own times."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyro_gpode.errors import MAX_SOLVER_STEPS, check_size

STEPS_REMEDY = "Check the times for a stray value or another unit, or raise --max-step."


@dataclass(frozen=True)
class Clock:
    """Time as an input: a trend that runs from -1 to 1 over `span`, and a phase in each period."""

    span: float | None = None
    periods: tuple[float, ...] = ()
    harmonics: int = 1
    """How many multiples of the phase it shows."""

    @property
    def size(self) -> int:
        return (self.span is not None) + 2 * self.harmonics * len(self.periods)

    def extend(self, inputs: Tensor, t: Tensor) -> Tensor:
        """`inputs`, of shape `(..., input)`, with the clock's readings at `t` after them."""
        readings = [] if self.span is None else [2 * t / self.span - 1]
        for period in self.periods:
            angle = 2 * math.pi / period * t
            for multiple in range(1, self.harmonics + 1):
                readings += [(multiple * angle).sin(), (multiple * angle).cos()]
        return torch.cat([inputs, torch.stack(readings, -1).to(inputs)], -1) if readings else inputs


@dataclass(frozen=True)
class Grid:
    """Each interval cut into a whole number of equal steps. Steps of length 0 pad."""

    steps: Tensor
    """`(row, step)`; negative for a rollout that goes back in time."""
    inputs: Tensor
    """`(row, step, input)`, held during each step."""
    ends: Tensor
    """`(row, time)`: the number of steps taken on reaching each time."""
    doses: Tensor | None = None
    """`(row, step, dose)`, given just before each step."""

    @classmethod
    def from_times(
        cls,
        t: Tensor,
        u: Tensor,
        max_step: float,
        clock: Clock | None = None,
        even: bool = False,
        ramps: bool = False,
        doses: Tensor | None = None,
        least: int = 1,
    ) -> Grid:
        """Steps through the monotone times `t`, `(row, time)`, with `u[:, k]` after time k.

        With `even`, an interval that needs several steps gets an even number of them. With `ramps`,
        inputs run straight from one time to the next, and a step holds the value at its middle.
        `doses[:, k]` are given just after time k. An interval has at `least` so many steps.
        """
        gaps = t.diff(dim=1)
        # The slack keeps rounding in the user's times from changing the number of steps.
        counts = torch.where(
            gaps == 0, 0, (gaps.detach().abs() / max_step - 0.01).ceil().clamp(min=least)
        )
        if doses is not None:  # a later row at the same time has to see the dose
            counts = torch.maximum(counts, (doses[:, :-1] != 0).any(-1))
        if even:
            counts = counts + (counts > 1) * (counts % 2)
        longest = float(counts.sum(1).max())
        check_size(longest, "The number of solver steps", STEPS_REMEDY, MAX_SOLVER_STEPS)
        check_size(longest * len(t), "The number of solver steps in all sequences", STEPS_REMEDY)
        ends = torch.nn.functional.pad(counts.long().cumsum(1), (1, 0))
        taken = torch.arange(int(longest), device=t.device).repeat(len(t), 1)
        interval = (torch.searchsorted(ends, taken, right=True) - 1).clamp(max=t.shape[1] - 2)
        steps = (gaps / counts.clamp(min=1)).gather(1, interval) * (taken < ends[:, -1:])
        inputs = u.gather(1, interval[..., None].expand(-1, -1, u.shape[-1]))
        if ramps:
            later = u.gather(1, interval[..., None].expand(-1, -1, u.shape[-1]) + 1)
            share = (taken - ends.gather(1, interval) + 0.5) / counts.gather(1, interval).clamp(
                min=1
            )
            inputs = inputs.lerp(later, share.clamp(max=1)[..., None].to(u))
        if clock and clock.size:
            inputs = clock.extend(inputs, t[:, :1] + steps.cumsum(1) - steps / 2)
        if doses is not None:
            opens = (taken == ends.gather(1, interval)) & (taken < ends[:, -1:])
            doses = doses.take_along_dim(interval[..., None], 1) * opens[..., None]
        return cls(steps.to(u.dtype), inputs, ends, doses)

    def early_shares(self) -> Tensor:
        """`(row, step)`: the share of each step's noise that is added before it moves the state.

        They are the trapezoid rule's in an interval of one step, and otherwise Simpson's.
        """
        place, count = self._places()
        return torch.where(count == 1, 1 / 2, (1 + place % 2).double() / 3)

    def in_pairs(self) -> tuple[Grid, Tensor]:
        """The same steps with a time after every pair, and where the present times are in those."""
        place, count = self._places()
        numbers = torch.arange(1, place.shape[1] + 1, device=place.device)
        closes = ((place % 2 == 1) | (count == 1)) & (numbers <= self.ends[:, -1:])
        ends = torch.where(closes, numbers, self.ends[:, -1:]).sort(1).values
        ends = torch.nn.functional.pad(ends[:, : int(closes.sum(1).max())], (1, 0))
        return replace(self, ends=ends), torch.searchsorted(ends, self.ends.contiguous())

    def _places(self) -> tuple[Tensor, Tensor]:
        """For each step, its place in its interval and that interval's number of steps."""
        taken = torch.arange(self.steps.shape[1], device=self.ends.device).repeat(len(self.ends), 1)
        after = torch.searchsorted(self.ends, taken, right=True).clamp(max=self.ends.shape[1] - 1)
        first = self.ends.gather(1, after - 1)
        return taken - first, self.ends.gather(1, after) - first

    def at_times(self, values: Tensor) -> Tensor:
        """Pick `(draw, row, time, ...)` out of `(draw, row, step + 1, ...)`."""
        index = self.ends.reshape(1, *self.ends.shape, *[1] * (values.dim() - 3))
        return values.gather(2, index.expand(len(values), -1, -1, *values.shape[3:]))
