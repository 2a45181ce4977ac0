"""Kernels with finitely many weights, whose fields go on beyond the data."""

from functools import cache
from itertools import combinations_with_replacement

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from pyro_gpode.errors import UsageError
from pyro_gpode.kernels.base import Kernel, WeightKernel, equal_scales


class Linear(WeightKernel):
    """`f = A x + c` with independent Gaussian entries."""

    name = "linear"

    def weight_shape(self, inputs: int, outputs: int) -> tuple[int, int]:
        return inputs + 1, outputs

    def affine(self, weights: Tensor, inputs: int) -> Tensor:
        return weights


class Rotation(WeightKernel):
    """`f = (A - A^T) x`: steady turning about the origin, in planes and at rates to be learned."""

    name = "rotation"
    square = True
    min_states = 2
    shift_invariant = False

    def weight_shape(self, inputs: int, outputs: int) -> tuple[int, int]:
        return outputs, outputs

    def affine(self, weights: Tensor, inputs: int) -> Tensor:
        return pad(weights - weights.mT, (0, 0, 0, inputs + 1 - weights.shape[-1]))

    def channel_scales(self, scales: np.ndarray, states: int) -> np.ndarray:
        return equal_scales(scales)


class Gyroscopic(WeightKernel):
    """At order 2, an acceleration of `(A - A^T) velocity`: steady circling about any centre."""

    name = "gyroscopic"

    def check(self, states: int, order: int) -> None:
        if order != 2 or states < 4:
            raise UsageError("The gyroscopic prior needs --order 2, with two positions or more.")

    def weight_shape(self, inputs: int, outputs: int) -> tuple[int, int]:
        return outputs, outputs

    def affine(self, weights: Tensor, inputs: int) -> Tensor:
        size = weights.shape[-1]
        return pad(weights - weights.mT, (0, 0, size, inputs + 1 - 2 * size))

    def channel_scales(self, scales: np.ndarray, states: int) -> np.ndarray:
        return equal_scales(scales)


class Polynomial(Kernel):
    """All monomials up to the third degree. Each has a variance of its own, which can fall to 0."""

    name = "polynomial"


@cache
def polynomial_factors(inputs: int) -> np.ndarray:
    """`(monomial, 3)`: each monomial up to the third degree, as three entries of `[1, x]`."""
    return np.array(list(combinations_with_replacement(range(inputs + 1), 3)))


def linear_factors(inputs: int) -> np.ndarray:
    """Likewise those that `Linear` weighs, in its order."""
    return np.array([(0, 0, entry) for entry in (*range(1, inputs + 1), 0)])
