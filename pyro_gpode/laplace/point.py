"""One guess of all unknowns, with the likelihood and its derivatives there."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pyro_gpode.laplace.course import Course
from pyro_gpode.laplace.linearized import Linearized
from pyro_gpode.laplace.noise import Measured, Noise
from pyro_gpode.laplace.prior import Prior

Array = np.ndarray

PATH_STEPS = 3
"""Gauss-Newton steps of the path alone, when a field is put on other rows."""


class Filtered(NamedTuple):
    """As `sweeps.filtered` gives them."""

    misses: Array
    variances: Array
    gains: Array
    means: Array
    covariances: Array


class Smoothed(NamedTuple):
    """As `sweeps.smoothed` gives them."""

    path: Array
    by_ends: Array
    by_slopes: Array
    by_process: Array
    pulls: Array
    precisions: Array
    information: Array


@dataclass(frozen=True, eq=False)
class Point:
    """A guess of all unknowns, and the Gaussian model that holds around it."""

    course: Course
    prior: Prior
    weights: Array
    """The unknown ones, flat."""
    noise: Noise
    steps: Linearized
    seen: tuple[Array, Array]
    """The mean and variance of what each measurement sees, which its noise may depend on."""
    counts_volume: bool = False
    """Whether the weights also answer for the volume of the paths that fit. Otherwise they seek the
    joint mode with the path, which is biased under process noise. But while that noise is still
    too large, the volume would pull them far along directions that have little curvature."""

    @classmethod
    def of(cls, course: Course, prior: Prior, weights: Array, noise: Noise, path: Array) -> Point:
        steps = Linearized.of(course, prior.bases, prior.centre, prior.shaped(weights), path)
        seen = path[course.nodes, course.channels], np.zeros(len(course.nodes))
        return cls(course, prior, weights, noise, steps, seen)

    @cached_property
    def measured(self) -> Measured:
        return self.noise.measured(self.course, *self.seen)

    @cached_property
    def filtered(self) -> Filtered:
        root = self.noise.process(self.steps.path.shape[1])[0]
        y, noise = self.measured[:2]
        return Filtered(*_sweeps().filtered(self._layout, self._maps, root @ root.T, y, noise))

    @cached_property
    def smoothed(self) -> Smoothed:
        return Smoothed(*_sweeps().smoothed(self._layout, self._maps, self.filtered))

    @cached_property
    def residuals(self) -> Array:
        """The misses of the filter's predictions, over their spreads."""
        return self.filtered.misses / np.sqrt(self.filtered.variances)

    @cached_property
    def log_likelihood(self) -> float:
        total = -(np.log(2 * math.pi * self.filtered.variances) + self.residuals**2).sum() / 2
        return float(total + self.measured.correction) if np.isfinite(total) else -math.inf

    @property
    def fit(self) -> float:
        """The part of the log-likelihood that the weights are to raise."""
        if self.counts_volume or not math.isfinite(self.log_likelihood):
            return self.log_likelihood
        return -float(self.residuals @ self.residuals) / 2

    @cached_property
    def features(self) -> Array:
        return self.steps.features

    @cached_property
    def design(self) -> Array:
        """`(measurement, weight)`: the slopes of the filter's predictions, over their spreads."""
        return self.design_of(self.features, self.prior)

    @cached_property
    def information(self) -> Array:
        information = self.design.T @ self.design
        return information + self._volume_curvature() if self.counts_volume else information

    @cached_property
    def gradient(self) -> Array:
        """Of `fit`, by the flat weights."""
        if not self.counts_volume:
            return self.residuals @ self.design
        by_ends, by_slopes = self.smoothed.by_ends, self.smoothed.by_slopes
        return self.steps.pull_back(self.prior.bases, by_ends, by_slopes)[self.prior.free]

    @property
    def pull(self) -> Array:
        """The gradient that its quadratic form has at weights of 0."""
        return self.gradient + self.information @ self.weights

    def design_of(self, features: Array, prior: Prior) -> Array:
        return self.columns(self.steps.gains, features).compress(prior.free.ravel(), 1)

    def columns(self, gains: Array, features: Array, offsets: Array | None = None) -> Array:
        """As `sweeps.columns`."""
        parts = gains, features, np.zeros((0, 0)) if offsets is None else offsets
        arrays = map(np.ascontiguousarray, parts)
        return _sweeps().columns(self._layout, self.steps.slopes, self.filtered, *arrays)

    def doubt(self, columns: Array) -> tuple[Array, Array]:
        """As `sweeps.doubt`."""
        return _sweeps().doubt(self._layout, self.steps.slopes, self.filtered, columns)

    def solver_error(self) -> float:
        """How far steps of half the length would move the predictions, as a chi-squared."""
        half, ends = replace(self.course, steps=self.course.steps / 2), self.steps.path
        for _ in range(2):
            ends = Point.of(half, self.prior, self.weights, self.noise, ends).steps.ends
        errors = (ends - self.steps.ends)[None, :, :, None]
        return float(np.square(self.columns(errors, np.ones((1, len(ends), 1)))).sum())

    def on(self, course: Course, path: Array) -> Point:
        """The same unknowns for other rows or steps, from a guess of their path."""
        point = Point.of(course, self.prior, self.weights, self.noise, path)
        for _ in range(PATH_STEPS):
            point = point.stepped(np.zeros_like(self.weights))
        return replace(point.looked_at_again(), counts_volume=self.counts_volume)

    def left_out(self) -> tuple[Array, Array]:
        """The miss of each value's prediction from all others, and that prediction's variance."""
        pulls, precisions = self.smoothed.pulls, self.smoothed.precisions
        return pulls / precisions, (1 / precisions - self.measured.variances).clip(0)

    def looked_at_again(self) -> Point:
        """With `seen` brought up to date."""
        grows = self.noise.free[self.noise.places[1]].any()
        if self.noise.sensors.family == "gaussian" and not grows:
            return self
        values, variances = self.measured[:2]
        doubts = (variances - variances**2 * self.smoothed.precisions).clip(0)
        return replace(self, seen=(values - variances * self.smoothed.pulls, doubts))

    def stepped(self, step: Array) -> Point:
        """With this added to the weights."""
        change = self.features @ self.prior.shaped(step).T
        return self.moved(self.prior, self.weights + step, change)

    def moved(self, prior: Prior, weights: Array, change: Array) -> Point:
        """At other unknowns, along the path that they are expected to have.

        `change` is that of the rates at the present points, `(stage, node, output)`.
        """
        expected = replace(self.steps, ends=self.steps.ends + self.steps.response(change))
        path = replace(self, steps=expected).smoothed.path
        steps = Linearized.of(self.course, prior.bases, prior.centre, prior.shaped(weights), path)
        return replace(self, prior=prior, weights=weights, steps=steps)

    def _volume_curvature(self) -> Array:
        """Weights that leave the rates along the path alone still change how doubt about the state
        spreads. This is about how much they are known by that, from one draw of each state."""
        x, size = self.steps.arguments.copy(), self.steps.path.shape[1]
        variances, axes = np.linalg.eigh(self.filtered.covariances[:-1])
        signs = np.random.default_rng(0).choice([-1, 1], variances.shape)
        x[:, :size] += np.einsum("kij,kj->ki", axes, signs * np.sqrt(variances.clip(0)))
        changes = np.hstack([basis.at(x).values for basis in self.prior.bases]) - self.features[0]
        # A change lasts for as many steps as the filter takes to forget it.
        gain = np.mean(1 - self.measured.variances / self.filtered.variances)
        memory = len(x) / self.course.row_nodes.size / max(gain, 1 / len(x))
        outputs, free = self.noise.outputs, self.prior.free.ravel()
        ends = memory * self.smoothed.information[-outputs:, -outputs:] / len(x)
        return np.kron(ends, changes.T @ changes)[free][:, free]

    @property
    def _layout(self) -> tuple[Array, ...]:
        course = self.course
        return course.steps, course.early_shares, course.is_first, course.nodes, course.channels

    @property
    def _maps(self) -> tuple[Array, ...]:
        return self.steps.path, self.steps.ends, self.steps.slopes


def _sweeps() -> Any:
    from pyro_gpode.laplace import sweeps  # Numba is slow to import

    return sweeps
