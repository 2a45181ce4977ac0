"""One stage of the moment equations: carry 2D points along the drift, then add noise.

The points lie `reach` times as far out as the cubature rule's. A small reach turns the rule into
linearization, by central differences that are exact to about `reach^2`.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from pyro_gpode.solvers.fused import mapped
from pyro_gpode.solvers.fused.field import map_in
from pyro_gpode.solvers.fused.gaussian import (
    Array,
    cholesky,
    cholesky_back,
    residual,
    residual_back,
)
from pyro_gpode.solvers.fused.rk4 import step, step_back
from pyro_gpode.solvers.fused.runtime import allocating, inner
from pyro_gpode.solvers.fused.simd import LANES, address


class Drawn(NamedTuple):
    """One draw's SDE, or the gradient by it."""

    field: Array
    gram: Array
    """The row that `residual` reads."""
    rates: Array
    """The GP's variance for each state, and then the process noise's covariance."""


class Workspace(NamedTuple):
    """What one thread needs besides. A stage leaves in it what its reverse pass reads."""

    layout: Array
    kernel: tuple[int, int]
    """The number of blocks of inducing points, and the smoothness."""
    reach: float
    at_mean: bool
    """Whether the GP's variance is taken at the mean, instead of being averaged over the points."""
    scratch: Array
    lower: Array
    points: Array
    kept: Array
    by_lower: Array
    by_point: Array
    centre: Array
    """The mean, followed by the inputs."""
    shapes_noise: bool
    gain: Array
    """By which a field map multiplies the noise, at the mean."""
    by_noise: Array


@allocating
def memory(
    layout: Array, kernel: tuple[int, int], reach: float, at_mean: bool, shapes_noise: bool
) -> Any:
    size, width = layout[0], layout[1]
    scratch = np.zeros(LANES * (6 * width + 2 * kernel[0] + 1))
    points, kept = np.zeros((2 * size, width)), np.zeros((2 * size, 4 * width))
    return Workspace(
        layout,
        kernel,
        reach,
        at_mean,
        scratch,
        np.zeros((size, size)),
        points,
        kept,
        np.zeros((size, size)),
        np.zeros(width),
        np.zeros(width),
        shapes_noise,
        np.zeros((size, size)),
        np.zeros((size, size)),
    )


@inner
def stage(
    drawn: Drawn, work: Workspace, mean: Array, covariance: Array, u: Array, h: float, weight: float
) -> None:
    """Move the moments in place, by the time `h`, and add `weight` times the noise's rate."""
    size, width, left = len(mean), len(work.centre), 0.0
    gram, scratch = address(drawn.gram, 0), address(work.scratch, 0)
    if h != 0 or not work.at_mean:
        _carry(drawn, work, mean, covariance, u, h)
    if work.at_mean:
        for i in range(width):
            work.centre[i] = mean[i] if i < size else u[i - size]
        left = residual(gram, work.kernel, width, address(work.centre, 0), scratch)
    else:
        for p in range(2 * size):
            x = address(work.points, p * width)
            left += residual(gram, work.kernel, width, x, scratch) / (2 * size)
    if work.shapes_noise:
        _add_shaped_noise(drawn, work, mean, covariance, weight, left)
        return
    for i in range(size):
        for j in range(size):
            covariance[i, j] += weight * drawn.rates[(1 + i) * size + j]
        covariance[i, i] += weight * drawn.rates[i] * left


@inner
def _add_shaped_noise(
    drawn: Drawn, work: Workspace, mean: Array, covariance: Array, weight: float, left: float
) -> None:
    """`G Q G^T`, with the gain `G = M d` at the mean. It leaves `G Q` in `by_noise`."""
    size, gain, half = len(mean), work.gain, work.by_noise
    row = map_in(address(drawn.field, 0), address(work.layout, 0))
    for i in range(size):
        for j in range(size):
            level = mapped.level(row, address(mean, 0), j, size)
            gain[i, j] = mapped.mixing(row, size)[i * size + j] * level
    for i in range(size):
        for j in range(size):
            half[i, j] = gain[i, j] * drawn.rates[j] * left
            for k in range(size):
                half[i, j] += gain[i, k] * drawn.rates[(1 + k) * size + j]
    for i in range(size):
        for j in range(size):
            for k in range(size):
                covariance[i, j] += weight * half[i, k] * gain[j, k]


@inner
def _shaped_noise_back(
    drawn: Drawn, work: Workspace, weight: float, by_mean: Array, by_covariance: Array
) -> None:
    """Add to `by_mean`, and leave the gradient by `Q` in `by_noise`."""
    size, gain = len(by_mean), work.gain
    row = map_in(address(drawn.field, 0), address(work.layout, 0))
    for k in range(size):
        for i in range(size):
            slope = weight * mapped.mixing(row, size)[i * size + k] * row[size + k]
            for j in range(size):
                both = by_covariance[i, j] + by_covariance[j, i]
                by_mean[k] += slope * both * work.by_noise[j, k]
    for k in range(size):
        for m in range(size):
            work.by_noise[k, m] = 0
            for i in range(size):
                for j in range(size):
                    work.by_noise[k, m] += gain[i, k] * by_covariance[i, j] * gain[j, m]


@inner
def _carry(
    drawn: Drawn, work: Workspace, mean: Array, covariance: Array, u: Array, h: float
) -> None:
    size, width = len(mean), len(work.centre)
    points, lower, scratch = work.points, work.lower, address(work.scratch, 0)
    field, layout = address(drawn.field, 0), address(work.layout, 0)
    cholesky(covariance, lower)
    for p in range(2 * size):
        side, axis = _side(p, size, work.reach), p % size
        for i in range(size):
            points[p, i] = mean[i] + side * lower[i, axis]
        for i in range(size, width):
            points[p, i] = u[i - size]
        if h != 0:
            x, kept = address(points, p * width), address(work.kept, p * 4 * width)
            step(field, layout, x, address(u, 0), h, x, kept, scratch)
    share = 1 / (2 * size * work.reach**2)
    for i in range(size):
        centre = 0.0
        for p in range(2 * size):
            centre += points[p, i]
        mean[i] = centre / (2 * size)
        for j in range(i + 1):
            product = 0.0
            for p in range(2 * size):
                product += (points[p, i] - mean[i]) * (points[p, j] - mean[j])
            covariance[i, j] = covariance[j, i] = product * share


@inner
def stage_back(
    drawn: Drawn,
    grad: Drawn,
    work: Workspace,
    mean: Array,
    h: float,
    weight: float,
    by_mean: Array,
    by_covariance: Array,
) -> None:
    """Carry the moments' gradients back over the stage that has just ended at `mean`."""
    size, width = len(mean), len(work.centre)
    points, by_point, by_lower = work.points, work.by_point, work.by_lower
    scratch, dx = address(work.scratch, 0), address(by_point, 0)
    field, by_field, layout = (
        address(drawn.field, 0),
        address(grad.field, 0),
        address(work.layout, 0),
    )
    by_noise = by_covariance
    if work.shapes_noise:
        _shaped_noise_back(drawn, work, weight, by_mean, by_covariance)
        by_noise = work.by_noise
    for i in range(size):
        by_point[i] = by_mean[i]
        for j in range(size):
            grad.rates[(1 + i) * size + j] += weight * by_noise[i, j]
            by_lower[i, j] = 0
    if work.at_mean:
        _variance_back(drawn, grad, work, address(work.centre, 0), weight, by_noise)
        for i in range(size):
            by_mean[i] = by_point[i]
        if h == 0:
            return
    share = 1 / (size * work.reach**2)
    for p in range(2 * size):
        for i in range(size):
            spread = 0.0
            for j in range(size):
                spread += by_covariance[i, j] * (points[p, j] - mean[j])
            by_point[i] = by_mean[i] / (2 * size) + spread * share
        if not work.at_mean:
            x = address(points, p * width)
            _variance_back(drawn, grad, work, x, weight / (2 * size), by_noise)
        if h != 0:
            kept, by_input = address(work.kept, p * 4 * width), address(by_point, size)
            step_back(field, by_field, layout, kept, h, dx, by_input, scratch)
        side, axis = _side(p, size, work.reach), p % size
        for i in range(size):
            by_lower[i, axis] += side * by_point[i]
            points[p, i] = by_point[i]
    for i in range(size):
        by_mean[i] = 0
        for p in range(2 * size):
            by_mean[i] += points[p, i]
    cholesky_back(work.lower, by_lower, by_covariance)


@inner
def _variance_back(
    drawn: Drawn, grad: Drawn, work: Workspace, x: Any, weight: float, by_covariance: Array
) -> None:
    """For the GP's variance at one point, add to `grad` and to `work.by_point`."""
    gram, scratch, width = address(drawn.gram, 0), address(work.scratch, 0), len(work.centre)
    left, by_left = residual(gram, work.kernel, width, x, scratch), 0.0
    for i in range(len(by_covariance)):
        grad.rates[i] += weight * by_covariance[i, i] * left
        by_left += weight * by_covariance[i, i] * drawn.rates[i]
    dx, by_gram = address(work.by_point, 0), address(grad.gram, 0)
    residual_back(gram, by_gram, work.kernel, width, x, by_left, dx, scratch)


@inner
def extend_transition(work: Workspace, transition: Array) -> None:
    """Multiply by the slope of the stage that has just ended."""
    size, solved = len(transition), work.by_point
    for j in range(size):
        for i in range(size):
            solved[i] = transition[i, j]
            for k in range(i):
                solved[i] -= work.lower[i, k] * solved[k]
            solved[i] /= work.lower[i, i]
        for i in range(size):
            stretched = 0.0
            for k in range(size):
                stretched += (work.points[k, i] - work.points[size + k, i]) * solved[k]
            transition[i, j] = stretched / (2 * _side(0, size, work.reach))


@inner
def shares(j: int, count: int, h: float) -> tuple[float, float]:
    """The time and the noise's weight in stage `j` of the `count + 1` that make up an interval."""
    weight = 1 / 2 if count == 1 else 1 / 3 if j == 0 or j == count else 2 * (1 + j % 2) / 3
    return (h if j else 0.0), h * weight


@inner
def _side(point: int, size: int, reach: float) -> float:
    return reach * math.sqrt(size) * (1 if point < size else -1)
