"""Rare shocks of the state: `dz = ... + J dN`, with a Poisson process `N` and Gaussian `J`.

The solvers let those of an interval arrive at its end.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_gpode.solvers.grid import Grid

NEARLY_SURE = 1 - 1e-9


@dataclass(frozen=True)
class Jumps:
    rate: float
    """How many are expected in a unit of time."""
    root: Tensor
    """`(state, source)`, of the covariance of one."""

    def in_intervals(self, grid: Grid) -> tuple[Tensor, Tensor]:
        """`(row, time)`: the chance of any since the time before, and how many there then are."""
        expected = self._expected(grid)
        chances = (-(-expected).expm1()).clamp(max=NEARLY_SURE)
        return chances, torch.where(chances > 0, expected / chances, 1)

    def drawn(self, grid: Grid, draws: int) -> Tensor:
        """`(draw, row, time, state)`: their sum since the time before."""
        expected = self._expected(grid).cpu().numpy()
        # Time comes first, so that the draws stay as they are when times are added.
        by_count, by_size = np.random.default_rng(int(torch.randint(2**62, ()))).spawn(2)
        counts = by_count.poisson(expected.T[:, None].repeat(draws, 1))
        sizes = by_size.standard_normal((*counts.shape, self.root.shape[1]))
        sums = torch.from_numpy(np.sqrt(counts)[..., None] * sizes).movedim(0, 2)
        return sums.to(self.root) @ self.root.T

    def _expected(self, grid: Grid) -> Tensor:
        elapsed = pad(grid.steps.detach().double().cumsum(1), (1, 0)).gather(1, grid.ends)
        return self.rate * elapsed.diff(prepend=elapsed[:, :1]).abs()


def as_kicks(jumps: Tensor, grid: Grid) -> Tensor:
    """From `(draw, row, time, state)` to what is added just before each of the following steps."""
    kicks = jumps.new_zeros(*jumps.shape[:2], grid.steps.shape[1] + 1, jumps.shape[-1])
    return kicks.scatter_add(2, grid.ends[None, :, :, None].expand_as(jumps), jumps)[:, :, :-1]
