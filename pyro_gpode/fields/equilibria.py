"""Stated equilibria: `g(x) - sum_e c_e(x) g(x_e)` is 0 at each `x_e`, whatever `g` is.

The interpolant `c` is the polynomial of the lowest degree, so that a polynomial law stays one.
Under a structured prior it is a field of that prior, so that the structure stays.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pyro_gpode.errors import UsageError
from pyro_gpode.fields.drawn import Affine, Cubic, Part, monomials
from pyro_gpode.fields.terms import FARTHEST, SparseGP
from pyro_gpode.kernels.linear import polynomial_factors
from pyro_gpode.kernels.structured import StructuredKernel

LEAST_REACH, REACH = 4.0, 1.5
"""A curved interpolant levels off at the first, or at the second times the furthest equilibrium."""

LENGTHSCALE = 1.5
"""Of a structured interpolant."""


@dataclass(frozen=True, eq=False)
class Equilibria:
    points: Tensor
    """`(equilibrium, argument)`, with all their mirror images."""
    binds: Tensor
    """`(equilibrium, output)`. A per-capita rate is 0 anyway where its level is."""
    kernel: StructuredKernel | None = None

    def correction(self, values: Tensor) -> Part:
        """The part that cancels these values of a field, `(draw, equilibrium, output)`."""
        if self.kernel is not None and len(self.points) > 1:
            gp = self._gp(values)
            weights = -values.flatten(1).double() @ self._inverse_gram.to(values.device)
            return gp.expansion(weights.view_as(values).to(values))
        weights = -torch.einsum("oem,seo->smo", self._cardinals.to(values), values)
        arguments, outputs = self.points.shape[1], values.shape[-1]
        if not self._cardinals[..., 1 + arguments :].any():
            return Affine(weights[:, : 1 + arguments].roll(-1, 1))
        reach = (REACH * self.points.abs().amax(0)).clamp(min=LEAST_REACH)
        return Cubic(weights, reach.to(values), values.new_full((outputs,), FARTHEST**3))

    def matrices(self, x: Tensor) -> Tensor:
        """`(equilibrium, point, output, output)`: what `correction` makes of each value, at `x`."""
        count, outputs = self.binds.shape
        units = torch.eye(count * outputs).to(x).unflatten(1, (count, outputs))
        return self.correction(units)(x[None]).unflatten(0, (count, outputs)).movedim(1, -1)

    def check(self) -> None:
        ones = torch.ones(1, *self.binds.shape, dtype=torch.float64).cumsum(1).square().sin()
        left = (ones + self.correction(ones)(self.points[None])) * self.binds
        if not left.abs().max() < 1e-6:
            raise UsageError(
                "--equilibrium has points that lie too close together, or more than four on a "
                "line, counting mirror images. State fewer."
            )

    @cached_property
    def _cardinals(self) -> Tensor:
        """`(output, equilibrium, monomial)`: each is 1 at its own point, and 0 at the others."""
        design = monomials(self.points).numpy()
        degrees = np.count_nonzero(polynomial_factors(self.points.shape[1]), 1)
        found = np.zeros((self.binds.shape[1], *design.shape))
        for own, bound in zip(found, self.binds.T.numpy(), strict=True):
            for degree in range(4) if bound.any() else ():
                usable = design[bound] * (degrees <= degree)
                if np.linalg.matrix_rank(usable) == bound.sum():
                    break
            if bound.any():
                own[bound] = np.linalg.pinv(usable).T * (degrees <= degree)
        return torch.tensor(found)

    def _gp(self, like: Tensor) -> SparseGP:
        assert self.kernel is not None
        lengthscale = like.new_full((1, self.points.shape[1]), LENGTHSCALE)
        outputs = self.binds.shape[1]
        return SparseGP(self.kernel, self.points.to(like), lengthscale, like.new_ones(1), outputs)

    @cached_property
    def _inverse_gram(self) -> Tensor:
        gp = self._gp(self.points)
        return torch.linalg.pinv(gp.cross(gp.centres)[0], hermitian=True)
