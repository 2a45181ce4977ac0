"""Where a search begins."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pyro_gpode.data.smoothing import Smoother
from pyro_gpode.kernels.linear import linear_factors
from pyro_gpode.laplace.bases import Monomials
from pyro_gpode.laplace.course import Course
from pyro_gpode.laplace.noise import Noise
from pyro_gpode.laplace.point import Point
from pyro_gpode.laplace.prior import Prior, Term

Array = np.ndarray

ROWS_AT_ONCE = 2000


@dataclass(frozen=True)
class FromSlopes:
    """The smoothed channels are the state, at order 2 with their slopes. The field begins at 0."""

    noise: Noise
    bandwidth: float
    order: int

    def path(self, course: Course) -> Array:
        t, y = course.series.t, course.series.y
        smoother, rows = Smoother(t, y, self.bandwidth), np.argwhere(np.isfinite(y).any(-1))
        states = np.full((*t.shape, self.order * y.shape[2]), np.nan)
        for some in np.array_split(rows, len(rows) // ROWS_AT_ONCE + 1):
            states[*some.T] = np.hstack([*smoother.at(some[:, 0], some[:, 1])[: self.order]])
        return course.interpolated(np.where(np.tile(np.isfinite(y), self.order), states, np.nan))


@dataclass(frozen=True)
class FromLinear:
    """A linear system that fits already: the channels, and then a chain of hidden states."""

    noise: Noise
    affine: Array
    """`(state, argument + 1)`, with the constant last."""

    def path(self, course: Course) -> Array:
        size, arguments = len(self.affine), self.affine.shape[1] - 1
        basis, nothing = Monomials(linear_factors(arguments)), 0 * self.affine
        prior = Prior((Term(basis, nothing, nothing),), self.affine)
        anywhere = np.zeros((len(course.steps), size))
        return Point.of(course, prior, np.zeros(0), self.noise, anywhere).smoothed.path


Guess = FromSlopes | FromLinear
