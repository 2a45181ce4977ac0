"""A linear system's likelihood and its gradient, from the Laplace fit's own filter and smoother."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse, stats

from pyro_gpode.fitting.laplace.course import Course
from pyro_gpode.fitting.laplace.noise import LEAST, excess
from pyro_gpode.fitting.laplace.point import Filtered, Smoothed
from pyro_gpode.fitting.linear.system import LinearSystem
from pyro_gpode.solvers.updates import FREEDOM

Array = np.ndarray

REWEIGHTINGS = 3


@dataclass(frozen=True)
class LinearLikelihood:
    course: Course
    widening: Array
    """`(measurement,)`: factors on the variances, by which Gaussians stand in for heavy tails."""
    correction: float = 0.0
    """The real log-likelihood less that of those Gaussians."""

    @classmethod
    def around(cls, course: Course, system: LinearSystem) -> LinearLikelihood:
        """Under heavy tails, with the values that this system finds wild weighted down."""
        found = cls(course, np.ones(len(course.values)))
        for _ in range(REWEIGHTINGS * (course.series.family == "student-t")):
            usual = system.noise[course.channels] ** 2 + LEAST**2
            variances, smoothed = usual * found.widening, found._swept(system)[1]
            doubts = (variances - variances**2 * smoothed.precisions).clip(0)
            misses = np.sqrt((variances * smoothed.pulls) ** 2 + doubts)
            widening = (FREEDOM + misses**2 / usual) / (FREEDOM + 1)
            real = stats.t.logpdf(misses, FREEDOM, scale=np.sqrt(usual))
            correction = excess(real, misses, usual * widening)
            found = replace(found, widening=widening, correction=correction)
        return found

    def __call__(self, system: LinearSystem) -> tuple[float, Array, Array]:
        """The log-likelihood, its gradient by the system's `entries`, and the smoothed path."""
        (misses, variances, *_), found, horner = self._swept(system)
        total = -(np.log(2 * math.pi * variances) + misses**2 / variances).sum() / 2
        lengths, by_length, inputs = self._steps[0], self._steps[2], self._inputs
        scaled, held = lengths * system.drift, lengths * horner[-2]
        by_responses, by_term = (
            (by_length @ part.reshape(len(part), -1)).reshape(-1, *part.shape[1:])
            for part in (found.by_ends[:, :, None] * inputs[:, None], found.by_slopes)
        )
        by_scaled = np.zeros_like(scaled)
        for inner in reversed(horner[:-1]):
            by_scaled += by_term @ inner.mT
            by_term = scaled.mT @ by_term
            if inner is horner[-2]:
                by_term += lengths * by_responses @ system.forcing.T
        by_variances = self.widening * (found.pulls**2 - found.precisions)
        gradient = LinearSystem(
            (lengths * by_scaled).sum(0),
            (held.mT @ by_responses).sum(0),
            2 * found.by_process[0] @ system.root,
            system.noise * np.bincount(self.course.channels, by_variances, len(system.noise)),
        )
        return float(total + self.correction), gradient.entries, found.path

    def _swept(self, system: LinearSystem) -> tuple[Filtered, Smoothed, list[Array]]:
        """An RK4 step is the first five terms of the matrix exponential, here by Horner's rule."""
        from pyro_gpode.fitting.laplace import sweeps  # Numba is slow to import

        course, identity = self.course, np.eye(system.size)
        lengths, kinds, _ = self._steps
        horner = [identity / 24]
        for coefficient in (1 / 6, 1 / 2, 1, 1):
            horner.append(coefficient * identity + lengths * system.drift @ horner[-1])
        responses = lengths * horner[-2] @ system.forcing
        ends = np.einsum("kij,kj->ki", responses[kinds], self._inputs)
        maps = np.zeros_like(ends), ends, horner[-1][kinds]
        rows, count = identity[course.channels], len(course.row_nodes)
        layout = course.steps, course.early_shares, course.is_first, course.nodes, rows
        first = np.zeros((count, system.size)), np.tile(identity, (count, 1, 1))
        noise = self.widening * (system.noise[course.channels] ** 2 + LEAST**2)
        shocks = (system.root @ system.root.T)[None], np.zeros(len(kinds), bool), 0 * identity
        filtered = Filtered(*sweeps.filtered(layout, maps, first, shocks, course.values, noise))
        gradients, informations = sweeps.smoothed(layout, maps, filtered, 1)
        return filtered, Smoothed(*gradients, *informations), horner

    @cached_property
    def _steps(self) -> tuple[Array, Array, sparse.csr_array]:
        """The lengths that steps have, each node's place among them, and `(length, node)` marks."""
        lengths, kinds = np.unique(self.course.steps.round(9), return_inverse=True)
        marks = sparse.csr_array((np.ones(len(kinds)), (kinds, np.arange(len(kinds)))))
        return lengths[:, None, None], kinds, marks

    @cached_property
    def _inputs(self) -> Array:
        return np.pad(self.course.inputs, [(0, 0), (0, 1)], constant_values=1)
