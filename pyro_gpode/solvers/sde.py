"""Solvers for any SDE `dz = drift(z) dt + diffusion(z) dB`. All are batched and differentiable.

`drift` maps `(..., state)` to `(..., state)`. `diffusion` maps it to the matrix `L`, either
`(..., state, noise)` or one `(state, noise)` for all. Both treat the leading axes as a batch. One
that has a second argument gets the time there, which broadcasts with `z[..., 0]`.

`Q`, `(noise, noise)`, is the spectral density of the Brownian motion; by default the identity.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_gpode.errors import UsageError
from pyro_gpode.fields.drawn import row_jacobian
from pyro_gpode.settings import number
from pyro_gpode.solvers.grid import Grid
from pyro_gpode.solvers.moments import factor, sweep
from pyro_gpode.solvers.reference import rk4_step
from pyro_gpode.solvers.runaways import refuse_blow_up
from pyro_gpode.solvers.sde_steppers import euler_maruyama_steps

__all__ = ["Moments", "euler_maruyama", "moments"]

Function = Callable[..., Tensor]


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
    Q: Tensor | None = None,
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
    given = _Given(drift, diffusion, jacobian, _root_of(Q, mean))
    found = sweep(given, mean.reshape(1, -1, size), start, grid, method)
    refuse_blow_up(found.mean)
    return Moments(
        found.mean.reshape(*lead, -1, size),
        found.covariance.reshape(*lead, -1, size, size),
    )


def euler_maruyama(
    drift: Function,
    diffusion: Function,
    state: Tensor,
    t: Tensor,
    max_step: float = 0.01,
    Q: Tensor | None = None,
) -> Tensor:
    """One path `(..., time, state)` from each `(..., state)`."""
    size, grid = state.shape[-1], _grid(state, t, max_step)
    given = _Given(drift, diffusion, None, _root_of(Q, state))
    path = euler_maruyama_steps(given, state.reshape(1, -1, size), grid)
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
    grid = Grid.from_times(rows, state.new_zeros(*rows.shape, 0), max_step, even=even)
    lengths = grid.steps.double()
    middles = (rows[:, :1] + lengths.cumsum(1) - lengths / 2)[..., None].to(state)
    return Grid(*(part.expand(count, *part.shape[1:]) for part in (grid.steps, middles, grid.ends)))


def _root_of(density: Tensor | None, like: Tensor) -> Tensor | None:
    if density is None:
        return None
    density = torch.atleast_2d(torch.as_tensor(density)).to(like)
    is_square = density.dim() == 2 and len(density) == density.shape[1]
    if not (is_square and torch.allclose(density, density.T) and factor(density).isfinite().all()):
        raise UsageError("Q must be a symmetric, positive semi-definite matrix (noise, noise).")
    return factor(density)


def _of_state_and_time(function: Function) -> Callable[[Tensor, Tensor], Tensor]:
    """As a function of the state and of `(row, 1)` times, which are one number if all agree."""
    try:
        arguments = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except ValueError:  # it is one of torch's own, such as tanh
        return lambda z, _: function(z)
    needed = [a for a in arguments if a.default is a.empty and a.kind <= a.POSITIONAL_OR_KEYWORD]
    if len(needed) < 2:
        return lambda z, _: function(z)
    return lambda z, t: function(z, t[0, 0] if (t == t[0]).all() else t[None, :, 0])


class _Given:
    """The user's functions as `moments.Dynamics`. The one input is the time at a step's middle."""

    def __init__(
        self, drift: Function, diffusion: Function, slope: Function | None, root_of_q: Tensor | None
    ) -> None:
        self._drift, self._diffusion = _of_state_and_time(drift), _of_state_and_time(diffusion)
        self._slope, self._root_of_q = slope and _of_state_and_time(slope), root_of_q

    def drift(self, z: Tensor, u: Tensor) -> Tensor:
        return self._drift(z, u)

    def jacobian(self, z: Tensor, u: Tensor) -> Tensor:
        return self._slope(z, u) if self._slope else row_jacobian(partial(self.drift, u=u), z)

    def root(self, z: Tensor, u: Tensor) -> Tensor:
        root = self._diffusion(z, u)
        if root.shape[:-1] not in (z.shape[-1:], z.shape):
            raise UsageError(
                f"The diffusion has shape {tuple(root.shape)} at states of shape {tuple(z.shape)}; "
                "expected a matrix (state, noise), or one for each state. For a diagonal, use "
                "torch.diag_embed."
            )
        if self._root_of_q is not None:
            if len(self._root_of_q) != root.shape[-1]:
                raise UsageError(
                    f"Q needs a row for each of the {root.shape[-1]} sources of noise."
                )
            root = root @ self._root_of_q
        return root[None, None] if root.dim() == 2 else root

    def covariance(self, z: Tensor, u: Tensor) -> Tensor:
        root = self.root(z, u)
        return root @ root.mT

    def flow(self, z: Tensor, u: Tensor, h: Tensor) -> Tensor:
        return rk4_step(partial(self.drift, u=u), z, h[:, None])
