"""What a kernel is. Kernels are immutable descriptions; a field owns the learned parameters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor
from torch.distributions import Distribution

from pyro_gpode.errors import UsageError

Hyperparameter = float | Distribution | None
"""A starting value for a point estimate, a prior to infer it under, or None for the default."""


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """A prior over vector fields, from `(state, inputs)` to rates of change. Add them with `+`."""

    variance: Hyperparameter = None
    name: ClassVar[str] = "custom"
    square: ClassVar[bool] = False
    """Whether the kernel needs as many outputs as states."""
    min_states: ClassVar[int] = 1
    shift_invariant: ClassVar[bool] = True
    """Whether the structure of its fields survives moving the origin."""

    def __add__(self, other: Kernel) -> Sum:
        return Sum(parts=self.terms + other.terms)

    @property
    def terms(self) -> tuple[Kernel, ...]:
        return (self,)

    def check(self, states: int, order: int) -> None:
        """Refuse a state that the kernel cannot act on."""
        if self.square and order != 1:
            raise UsageError(
                f"The {self.name} prior needs as many outputs as states, so it is first order "
                "only. Use --order 1, or a prior such as rbf+linear."
            )
        if states < self.min_states:
            raise UsageError(
                f"The {self.name} prior needs at least {self.min_states} states, but there are "
                f"{states}. Raise --latent-dim, or use the rbf prior."
            )

    def channel_scales(self, scales: np.ndarray, states: int) -> np.ndarray:
        """The nearest channel scales under which the structure holds in the user's units too."""
        return scales


@dataclass(frozen=True, kw_only=True)
class Sum(Kernel):
    """Independent fields added together. Each term has its own inducing variables."""

    parts: tuple[Kernel, ...]

    @property
    def terms(self) -> tuple[Kernel, ...]:
        return self.parts


@dataclass(frozen=True, kw_only=True)
class StationaryKernel(Kernel):
    """A kernel of `d = (x - x') / lengthscale`, together with its spectral features.

    With `w = frequencies(...)`, uniform phases and standard normal `e`, the field
    `sqrt(2 / F) sum_i cos(w_i . x / lengthscale + phase_i) amplitudes(w_i, e_i)` must have the
    covariance `matrix(d)`. The field multiplies both by the variance.
    """

    lengthscale: Hyperparameter = None
    extra_noise: ClassVar[int] = 0
    """How many more standard normals `frequencies` needs for each feature."""

    def matrix(self, d: Tensor, lengthscale: Tensor, outputs: int) -> Tensor:
        """`(draw, a, b, output, output)` from `d`, `(draw, a, b, input)`, and `(draw, input)`."""
        raise NotImplementedError

    def frequencies(self, normal: Tensor, extra: Tensor) -> Tensor:
        """Draws from the spectral density, `(draw, feature, input)`, made of standard normals."""
        return normal

    def amplitudes(self, w: Tensor, e: Tensor, lengthscale: Tensor) -> Tensor:
        """`(draw, feature, output)`, linear in the standard normals `e` of the same shape."""
        return e


@dataclass(frozen=True, kw_only=True)
class ScalarKernel(StationaryKernel):
    """Independent outputs that share one correlation function."""

    def correlation(self, squared_distance: Tensor) -> Tensor:
        """The correlation at `|d|^2`; 1 at 0."""
        raise NotImplementedError

    def matrix(self, d: Tensor, lengthscale: Tensor, outputs: int) -> Tensor:
        correlation = self.correlation(d.square().sum(-1))
        return correlation[..., None].expand(*correlation.shape, outputs).diag_embed()


@dataclass(frozen=True, kw_only=True)
class WeightKernel(Kernel):
    """A field `A x + c` with finitely many standard normal weights as its inducing variables."""

    def weight_shape(self, inputs: int, outputs: int) -> tuple[int, int]:
        raise NotImplementedError

    def affine(self, weights: Tensor, inputs: int) -> Tensor:
        """`A^T` stacked on `c`: `(..., input + 1, output)`, linear in the weights."""
        raise NotImplementedError


def equal_scales(scales: np.ndarray) -> np.ndarray:
    """One scale for all channels, which keeps angles as they are."""
    return np.full_like(scales, np.sqrt(np.mean(scales**2)))
