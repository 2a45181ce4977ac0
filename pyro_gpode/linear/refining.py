"""Refine a linear system by the second-order fit's steps."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from pyro_gpode.kernels.linear import linear_factors
from pyro_gpode.laplace.bases import Monomials
from pyro_gpode.laplace.course import Course
from pyro_gpode.laplace.newton import searched
from pyro_gpode.laplace.noise import Noise, Sensors
from pyro_gpode.laplace.point import Point
from pyro_gpode.laplace.prior import Prior, Term
from pyro_gpode.laplace.series import Series
from pyro_gpode.linear.system import LinearSystem

Array = np.ndarray


@dataclass(frozen=True)
class Refined:
    system: LinearSystem
    log_likelihood: float
    values: int
    states: Array
    """Smoothed states followed by the inputs, `(row, state + input)`."""

    @property
    def criterion(self) -> float:
        """Akaike's, with the correction for few values."""
        count = self.system.parameters
        room = max(self.values - count - 1, 1)
        return -2 * self.log_likelihood + 2 * count + 2 * count * (count + 1) / room

    @property
    def strict_criterion(self) -> float:
        """Schwarz's, which asks more of each added parameter."""
        return -2 * self.log_likelihood + self.system.parameters * math.log(max(self.values, 8))


def point_of(course: Course, system: LinearSystem, path: Array | None = None) -> Point:
    """The system as the centre of a prior, around which all its entries may move."""
    series, affine = course.series, np.hstack([system.drift, system.forcing])
    sensors = Sensors(series.family, np.arange(series.channels))
    noise = Noise.of(sensors, system.noise, system.root, mixes=True)
    basis, ones = Monomials(linear_factors(affine.shape[1] - 1)), np.ones(affine.shape)
    path = np.zeros((len(course.steps), system.size)) if path is None else path
    prior = Prior((Term(basis, ones, ones, is_fixed=True),), affine)
    return replace(Point.of(course, prior, np.zeros(ones.size), noise, path), counts_volume=True)


@np.errstate(all="ignore")
def refine(series: Series, guess: LinearSystem, iterations: int) -> Refined:
    """With no `iterations`, the guess is only scored."""
    course, system = Course.of(series), guess.in_chain() if iterations else guess
    point = point_of(course, system)
    try:
        path = point.smoothed.path
        point = point.seeing(path).looked_at_again()
        if iterations and math.isfinite(point.log_likelihood):
            term = Term.along(point.prior.bases[0], course, path, system.size, is_chain=True)
            prior = Prior((replace(term, is_fixed=True),), point.prior.centre)
            point = Point.of(course, prior, np.zeros(len(prior.spreads)), point.noise, path)
            point = searched(replace(point, counts_volume=True), iterations).point
            system = _system_at(point)
        if math.isfinite(point.log_likelihood):
            nodes = np.unique(course.nodes)
            system, states = system.whitened(point.smoothed.path[nodes])
            states = np.hstack([states, course.inputs[nodes]])
            return Refined(system, point.log_likelihood, series.values, states)
    except np.linalg.LinAlgError:
        pass
    return Refined(guess, -math.inf, series.values, np.empty((0, 0)))


def _system_at(point: Point) -> LinearSystem:
    noise, size = point.noise, point.steps.states
    affine = point.prior.centre + point.prior.shaped(point.weights)[0]
    steady = np.exp(noise.values[noise.places[0]])
    return LinearSystem(affine[:, :size], affine[:, size:], noise.process(size)[0], steady)
