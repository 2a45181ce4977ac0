"""The functions whose weighted sums are the fields of one term of the prior.

`x` is `(point, argument)`: the state, and then the inputs. Weights are `(output, function)`.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from pyro_gpode.fields.drawn import profile
from pyro_gpode.fields.terms import SMOOTHNESS, SparseGP
from pyro_gpode.kernels import Pairwise, Periodic, StationaryKernel
from pyro_gpode.kernels.of_codes import harmonics, pair_features

Array = np.ndarray

UNEXPLAINED = 3e-3
"""Inducing points are added until they leave this share of the GP's variance along the path."""

MOST_CANDIDATES = 800

NUDGE = 2.0**-20
"""The step of a finite difference."""


class Local(NamedTuple):
    """A basis at some points."""

    x: Array
    values: Array
    """`(point, function)`."""
    falls: Array
    """For bumps, the derivatives of the kernel by minus half the squared distance."""


@dataclass(frozen=True, eq=False)
class Monomials:
    factors: Array
    """`(function, 3)`: each is a product of three entries of `[1, x]`."""

    @property
    def size(self) -> int:
        return len(self.factors)

    @property
    def degrees(self) -> Array:
        return np.count_nonzero(self.factors, 1)

    def at(self, x: Array) -> Local:
        entries = np.vstack([np.ones(len(x)), x.T])
        first, second, third = self.factors.T
        values = (entries[first] * entries[second] * entries[third]).T
        return Local(x, values, values)

    def jacobian(self, local: Local, weights: Array) -> Array:
        """`(point, output, argument)`."""
        slopes = np.einsum("imn,on->moi", self._derivatives, weights)
        return np.tensordot(local.values, slopes, 1)

    def pull_back(self, local: Local, by_jacobian: Array) -> Array:
        """The gradient by the weights, from that by the `jacobian`."""
        by_slopes = np.tensordot(local.values.T, by_jacobian[..., : self.factors.max()], 1)
        return np.einsum("imn,moi->on", self._derivatives, by_slopes)

    @cached_property
    def _derivatives(self) -> Array:
        """`(argument, function, function)`: a monomial's derivative is a multiple of another."""
        places = {tuple(factors): place for place, factors in enumerate(self.factors.tolist())}
        derivatives = np.zeros((self.factors.max(), self.size, self.size))
        for factors, place in places.items():
            for k, factor in enumerate(factors):
                if factor:
                    lower = places[0, *factors[:k], *factors[k + 1 :]]
                    derivatives[factor - 1, lower, place] += 1
        return derivatives


@dataclass(frozen=True, eq=False)
class Bumps:
    """A sparse GP of unit variance, whose weights are its whitened inducing values."""

    kernel: StationaryKernel
    points: Array
    lengthscale: Array

    @classmethod
    def covering(
        cls, x: Array, kernel: StationaryKernel, lengthscale: Array, least: int, most: int
    ) -> Bumps:
        """Each inducing point goes where the earlier ones explain least: a pivoted Cholesky."""
        x = x[:: len(x) // MOST_CANDIDATES + 1]
        scaled = x / lengthscale
        correlation = _profile(scaled, scaled, kernel)[0]
        factor, left, chosen = np.zeros((most, len(x))), np.ones(len(x)), []
        for count in range(most):
            if count >= least and left.max() < UNEXPLAINED:
                break
            chosen.append(pivot := int(left.argmax()))
            column = correlation[pivot] - factor[:count, pivot] @ factor[:count]
            factor[count] = column / np.sqrt(max(left[pivot], UNEXPLAINED**2))
            left -= factor[count] ** 2
        return cls(kernel, x[chosen], lengthscale)

    @property
    def size(self) -> int:
        return len(self.points)

    def at(self, x: Array) -> Local:
        heights, falls = _profile(x / self.lengthscale, self.points / self.lengthscale, self.kernel)
        return Local(x, heights @ self._whitener.T, falls)

    def jacobian(self, local: Local, weights: Array) -> Array:
        heights = (weights @ self._whitener).T
        towards = np.tensordot(local.falls, heights[:, :, None] * self.points[:, None], 1)
        away = (local.falls @ heights)[:, :, None] * local.x[:, None]
        return (towards - away) / self.lengthscale**2

    def pull_back(self, local: Local, by_jacobian: Array) -> Array:
        scaled = by_jacobian / self.lengthscale**2
        towards = np.einsum("moi,mi->mo", np.tensordot(local.falls.T, scaled, 1), self.points)
        away = local.falls.T @ np.einsum("koi,ki->ko", scaled, local.x)
        return (self._whitener @ (towards - away)).T

    @cached_property
    def _whitener(self) -> Array:
        points, lengthscale = torch.tensor(self.points), torch.tensor(self.lengthscale[None])
        return SparseGP(self.kernel, points, lengthscale, torch.ones(1), 1).whitener[0].numpy()


class _WithSlopes:
    """Its `falls` are the slopes of its functions by the first few arguments, which are all that
    they depend on: `(point, function, argument)`."""

    def jacobian(self, local: Local, weights: Array) -> Array:
        others = local.x.shape[1] - local.falls.shape[2]
        return np.pad(weights @ local.falls, [(0, 0), (0, 0), (0, others)])

    def pull_back(self, local: Local, by_jacobian: Array) -> Array:
        return np.tensordot(by_jacobian[..., : local.falls.shape[2]], local.falls, ((0, 2), (0, 2)))


class Waves(_WithSlopes):
    """The `Periodic` kernel's functions."""

    size = Periodic.size

    def at(self, x: Array) -> Local:
        multiples, phases = harmonics()
        angles = x[:, :1] * multiples + phases
        return Local(x, np.cos(angles), (-multiples * np.sin(angles))[..., None])


@dataclass(frozen=True, eq=False)
class Pairs(_WithSlopes):
    """The `Pairwise` kernel's functions. The last arguments are the places of the other objects."""

    neighbours: int
    size = Pairwise.size

    def at(self, x: Array) -> Local:
        apart = torch.from_numpy(
            x[:, None, :2] - x[:, -2 * self.neighbours :].reshape(len(x), -1, 2)
        )
        values = pair_features(apart)
        slopes = [(pair_features(apart + step) - values) / NUDGE for step in NUDGE * torch.eye(2)]
        return Local(x, values.numpy(), torch.stack(slopes, -1).numpy())


Basis = Monomials | Bumps | Pairs | Waves


def _profile(a: Array, b: Array, kernel: StationaryKernel) -> tuple[Array, Array]:
    first, second = torch.from_numpy(a), torch.from_numpy(b)
    norms = first.square().sum(1, keepdim=True) + second.square().sum(1)
    squares = norms.addmm_(first, second.T, alpha=-2).clamp_(0, 200)  # no denormal numbers
    heights, falls = profile(squares, SMOOTHNESS[type(kernel)])
    return heights.numpy(), falls.numpy()
