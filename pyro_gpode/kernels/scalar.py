"""Kernels with independent outputs."""

import math

import torch
from torch import Tensor

from pyro_gpode.kernels.base import ScalarKernel


class RBF(ScalarKernel):
    """`exp(-|d|^2 / 2)`: smooth fields with no further structure."""

    name = "rbf"

    def correlation(self, squared_distance: Tensor) -> Tensor:
        return torch.exp(-0.5 * squared_distance)


class _Matern(ScalarKernel):
    """The spectral density is Student's t with `extra_noise = 2 nu` degrees of freedom."""

    def frequencies(self, normal: Tensor, extra: Tensor) -> Tensor:
        return normal * extra.square().mean(-1, keepdim=True).clamp(min=1e-12).rsqrt()

    def _radius(self, squared_distance: Tensor) -> Tensor:
        # The square root has no gradient at 0, where the correlation's own is 0.
        return math.sqrt(self.extra_noise) * (squared_distance + 1e-20).sqrt()


class Matern32(_Matern):
    """`(1 + r) exp(-r)` with `r = sqrt(3) |d|`: once differentiable."""

    name = "matern32"
    extra_noise = 3

    def correlation(self, squared_distance: Tensor) -> Tensor:
        r = self._radius(squared_distance)
        return (1 + r) * torch.exp(-r)


class Matern52(_Matern):
    """`(1 + r + r^2 / 3) exp(-r)` with `r = sqrt(5) |d|`: twice differentiable."""

    name = "matern52"
    extra_noise = 5

    def correlation(self, squared_distance: Tensor) -> Tensor:
        r = self._radius(squared_distance)
        return (1 + r + r * r / 3) * torch.exp(-r)
