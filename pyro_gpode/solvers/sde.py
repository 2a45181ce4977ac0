"""Solvers for any SDE `dz = drift(z) dt + diffusion(z) dB`. All are batched and differentiable.

`drift` maps `(..., state)` to `(..., state)`. `diffusion` maps it to the matrix `L`, either
`(..., state, noise)` or one `(state, noise)` for all. Both treat the leading axes as a batch.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_gpode.errors import UsageError
from pyro_gpode.fields.drawn import row_jacobian
from pyro_gpode.settings import number
from pyro_gpode.solvers.engine import refuse_blow_up
from pyro_gpode.solvers.grid import Grid
from pyro_gpode.solvers.moments import sweep
from pyro_gpode.solvers.reference import rk4_step
from pyro_gpode.solvers.sde_steppers import euler_maruyama_steps

__all__ = ["Moments", "euler_maruyama", "moments"]

Function = Callable[[Tensor], Tensor]


class Moments(NamedTuple):
    mean: Tensor
    """`(..., time, state)`."""
    covariance: Tensor
    """`(..., time, state, state)`."""


def moments(
    drift: Function,
    diffusion: Function,
    mean: Tensor,
    t: Tensor,
    covariance: Tensor | None = None,
    method: str = "cubature",
    max_step: float = 0.01,
    jacobian: Function | None = None,
) -> Moments:
    """The Gaussian approximation at the times `t`, from `mean` and `covariance` at the first.

    `t` is `(time,)` or `(..., time)`. The covariance starts at zero unless it is given.
    `linearized` takes the drift's `jacobian` from autograd unless it is given.
    """
    if method not in ("cubature", "linearized"):
        raise UsageError(f"method is {method!r}; choose from cubature, linearized.")
    lead, size = mean.shape[:-1], mean.shape[-1]
    start = mean.new_zeros(size, size) if covariance is None else covariance
    start = start.expand(*lead, size, size).reshape(1, -1, size, size)
    grid = _grid(mean, t, max_step, even=True)
    found = sweep(
        _Given(drift, diffusion, jacobian), mean.reshape(1, -1, size), start, grid, method
    )
    refuse_blow_up(found.mean)
    return Moments(
        found.mean.reshape(*lead, -1, size),
        found.covariance.reshape(*lead, -1, size, size),
    )


def euler_maruyama(
    drift: Function, diffusion: Function, state: Tensor, t: Tensor, max_step: float = 0.01
) -> Tensor:
    """One path `(..., time, state)` from each `(..., state)`."""
    size, grid = state.shape[-1], _grid(state, t, max_step)
    path = euler_maruyama_steps(_Given(drift, diffusion), state.reshape(1, -1, size), grid)
    refuse_blow_up(path)
    return path.reshape(*state.shape[:-1], -1, size)


def _grid(state: Tensor, t: Tensor, max_step: float, even: bool = False) -> Grid:
    t = torch.as_tensor(t, dtype=torch.float64, device=state.device)
    if not t.dim() or not t.isfinite().all() or (t.diff() < 0).any():
        raise UsageError(
            "t must be finite times in rising order, starting with that of the initial state."
        )
    max_step, count = number("max_step", max_step, float, 1e-300, 1e300), state[..., 0].numel()
    rows = t[None] if t.dim() == 1 else t.expand(*state.shape[:-1], -1).reshape(count, -1)
    grid = Grid.of(rows, state.new_zeros(*rows.shape, 0), max_step, even=even)
    return Grid(
        grid.steps.expand(count, -1), grid.inputs.expand(count, -1, -1), grid.ends.expand(count, -1)
    )


@dataclass(frozen=True)
class _Given:
    f: Function
    diffusion: Function
    slope: Function | None = None

    def drift(self, z: Tensor, u: Tensor) -> Tensor:
        return self.f(z)

    def jacobian(self, z: Tensor, u: Tensor) -> Tensor:
        return row_jacobian(self.f, z) if self.slope is None else self.slope(z)

    def root(self, z: Tensor, u: Tensor) -> Tensor:
        root = self.diffusion(z)
        if root.shape[:-1] not in (z.shape[-1:], z.shape):
            raise UsageError(
                f"The diffusion has shape {tuple(root.shape)} at states of shape {tuple(z.shape)}; "
                "expected a matrix (state, noise), or one for each state. For a diagonal, use "
                "torch.diag_embed."
            )
        return root[None, None] if root.dim() == 2 else root

    def covariance(self, z: Tensor, u: Tensor) -> Tensor:
        root = self.root(z, u)
        return root @ root.mT

    def flow(self, z: Tensor, u: Tensor, h: Tensor) -> Tensor:
        return rk4_step(self.f, z, h[:, None])
