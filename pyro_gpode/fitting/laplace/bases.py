"""The functions whose weighted sums are the fields of one term of the prior.

`x` is `(point, argument)`: the state, and then the inputs. Weights are `(output, function)`.
Any kernel can take the `Coupled` basis, which asks the model's own GP. The others are shortcuts for
outputs that share one set of functions, which take a fraction of its time.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_gpode.fields.drawn import Part, profile
from pyro_gpode.fields.knowledge import Knowledge
from pyro_gpode.fields.terms import JITTERS, SMOOTHNESS, SparseGP, WeightGP
from pyro_gpode.kernels import RBF, Pairwise, Periodic, ScalarKernel, StationaryKernel
from pyro_gpode.kernels.of_codes import harmonics, pair_features

Array = np.ndarray

MOST_CANDIDATES = 800

NUDGE = 2.0**-20
"""The step of a finite difference."""


class Local(NamedTuple):
    """A basis at some points."""

    x: Array
    values: Array
    """`(point, function)`, before the basis has `mixed` them."""
    falls: Array
    """For bumps, the derivatives of the kernel by minus half the squared distance."""


class _Separable:
    """Each output is a weighted sum of the same functions."""

    def mixed(self, values: Array) -> Array:
        """The functions from a `Local`'s values, or the same of anything linear in those."""
        return values

    def rates(self, local: Local, weights: Array) -> Array:
        """`(point, output)`."""
        return local.values @ weights.T

    def pull_back(self, local: Local, by_rates: Array, by_jacobian: Array) -> Array:
        """The gradient by the weights, from those by the `rates` and by the `jacobian`."""
        return self.mixed(by_rates.T @ local.values) + self._through_jacobian(local, by_jacobian)

    def _through_jacobian(self, local: Local, by_jacobian: Array) -> Array:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Monomials(_Separable):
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

    def _through_jacobian(self, local: Local, by_jacobian: Array) -> Array:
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
class Bumps(_Separable):
    """A sparse GP of unit variance, whose weights are its whitened inducing values."""

    kernel: StationaryKernel
    points: Array
    lengthscale: Array

    @property
    def size(self) -> int:
        return len(self.points)

    def at(self, x: Array) -> Local:
        heights, falls = _profile(x / self.lengthscale, self.points / self.lengthscale, self.kernel)
        return Local(x, heights, falls)

    def mixed(self, values: Array) -> Array:
        """This costs more than the bumps do, so it is put off until few values are left."""
        return (values.reshape(-1, self.size) @ self._whitener.T).reshape(values.shape)

    def rates(self, local: Local, weights: Array) -> Array:
        return local.values @ (weights @ self._whitener).T

    def jacobian(self, local: Local, weights: Array) -> Array:
        heights = (weights @ self._whitener).T
        towards = np.tensordot(local.falls, heights[:, :, None] * self.points[:, None], 1)
        away = (local.falls @ heights)[:, :, None] * local.x[:, None]
        return (towards - away) / self.lengthscale**2

    def _through_jacobian(self, local: Local, by_jacobian: Array) -> Array:
        scaled = by_jacobian / self.lengthscale**2
        towards = np.einsum("moi,mi->mo", np.tensordot(local.falls.T, scaled, 1), self.points)
        away = local.falls.T @ np.einsum("koi,ki->ko", scaled, local.x)
        return (self._whitener @ (towards - away)).T

    @cached_property
    def _whitener(self) -> Array:
        return unit_gp(self.kernel, self.points, self.lengthscale, 1).whitener[0].numpy()


class _WithSlopes(_Separable):
    """Its `falls` are the slopes of its functions by the first few arguments, which are all that
    they depend on: `(point, function, argument)`."""

    def jacobian(self, local: Local, weights: Array) -> Array:
        others = local.x.shape[1] - local.falls.shape[2]
        return np.pad(weights @ local.falls, [(0, 0), (0, 0), (0, others)])

    def _through_jacobian(self, local: Local, by_jacobian: Array) -> Array:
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


@dataclass(frozen=True, eq=False)
class Coupled:
    """Any term of the model, at unit variance. Its weights are one row: the site, flattened."""

    gp: SparseGP | WeightGP
    shape: tuple[int, int]
    """Of the site."""

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    def at(self, x: Array) -> Local:
        return Local(x, np.zeros(0), np.zeros(0))

    def functions(self, x: Array) -> Array:
        """`(point, output, weight)`."""
        return self.gp.basis(torch.from_numpy(x)[None])[0].numpy()

    def rates(self, local: Local, weights: Array) -> Array:
        return self._part(torch.from_numpy(weights))(torch.from_numpy(local.x)[None])[0].numpy()

    def jacobian(self, local: Local, weights: Array) -> Array:
        part = self._part(torch.from_numpy(weights))
        return part.jacobian(torch.from_numpy(local.x)[None])[0].numpy()

    @torch.enable_grad()
    def pull_back(self, local: Local, by_rates: Array, by_jacobian: Array) -> Array:
        weights = torch.zeros(1, self.size, dtype=torch.float64, requires_grad=True)
        part, x = self._part(weights), torch.from_numpy(local.x)[None]
        total = (part(x) * torch.from_numpy(by_rates)).sum()
        total = total + (part.jacobian(x) * torch.from_numpy(by_jacobian)).sum()
        return torch.autograd.grad(total, weights)[0].numpy()

    def _part(self, weights: Tensor) -> Part:
        return self.gp.parts(weights.reshape(1, *self.shape), None)[0]


Basis = Monomials | Bumps | Pairs | Waves | Coupled


def unit_gp(kernel: StationaryKernel, points: Array, lengthscale: Array, outputs: int) -> SparseGP:
    variance = torch.ones(1, dtype=torch.float64)
    return SparseGP(
        kernel, torch.tensor(points), torch.tensor(lengthscale[None]), variance, outputs
    )


def inducing_of(basis: Basis) -> tuple[Array, Array]:
    """The inducing points and the lengthscales of a sparse GP."""
    if isinstance(basis, Bumps):
        return basis.points, basis.lengthscale
    assert isinstance(basis, Coupled) and isinstance(basis.gp, SparseGP)
    return basis.gp.points.numpy(), basis.gp.lengthscale[0].numpy()


def covering(
    x: Array,
    kernel: StationaryKernel,
    lengthscale: Array,
    counts: tuple[int, int],
    share: float,
    knowledge: Knowledge | None = None,
) -> Array:
    """Inducing points among `x`, until they leave that `share` of the GP's variance there.

    Each goes where the earlier ones explain least: a pivoted Cholesky. `counts` bounds how many.
    Under stated knowledge, the equilibria come first, and each point brings its mirror images.
    """
    x, (least, most), images = x[:: len(x) // MOST_CANDIDATES + 1], counts, 1
    block = len(x)
    if knowledge is not None:
        x, images = knowledge.images(torch.tensor(x)).numpy(), len(knowledge.field_map.flips)
    waiting = list(range(images * block, len(x)))
    scaled = x / lengthscale
    correlation = _profile(scaled, scaled, kernel if isinstance(kernel, ScalarKernel) else RBF())[0]
    factor, left, chosen = np.zeros((most, len(x))), np.ones(len(x)), []
    for count in range(most):
        if not waiting and count >= least and left.max() < share:
            break
        waiting = waiting or list(range(int(left.argmax()) % block, images * block, block))
        chosen.append(pivot := waiting.pop(0))
        column = correlation[pivot] - factor[:count, pivot] @ factor[:count]
        factor[count] = column / np.sqrt(max(left[pivot], JITTERS[0]))
        left -= factor[count] ** 2
    return x[chosen]


def _profile(a: Array, b: Array, kernel: StationaryKernel) -> tuple[Array, Array]:
    first, second = torch.from_numpy(a), torch.from_numpy(b)
    norms = first.square().sum(1, keepdim=True) + second.square().sum(1)
    squares = norms.addmm_(first, second.T, alpha=-2).clamp_(min=0)
    if type(kernel) in SMOOTHNESS:
        heights, falls = profile(squares.clamp_(max=200), SMOOTHNESS[type(kernel)])  # no denormals
        return heights.numpy(), falls.numpy()
    assert isinstance(kernel, ScalarKernel)
    with torch.enable_grad():
        heights = kernel.correlation(squares.requires_grad_())
        (slopes,) = torch.autograd.grad(heights.sum(), squares)
    return heights.detach().numpy(), -2 * slopes.nan_to_num(0, 0, 0).numpy()
