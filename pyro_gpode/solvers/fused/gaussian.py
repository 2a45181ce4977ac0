"""The filter's small algebra and its reverse pass. Covariances' gradients are symmetric."""

import math
from typing import Any

import numpy as np

from pyro_gpode.solvers.fused.field import Pointer, centres_back, distance, profile
from pyro_gpode.solvers.fused.runtime import inner
from pyro_gpode.solvers.fused.simd import (
    LANES,
    accumulate,
    aligned,
    load,
    shift,
    store,
    total,
    zeros,
)
from pyro_gpode.solvers.fused.updates import tilt, tilt_back
from pyro_gpode.solvers.moments import JITTER

Array = np.ndarray


@inner
def copy_into(source: Array, target: Array) -> None:
    for i in range(source.shape[0]):
        for j in range(source.shape[1]):
            target[i, j] = source[i, j]


@inner
def cholesky(covariance: Array, lower: Array) -> None:
    for j in range(len(lower)):
        for i in range(j, len(lower)):
            left = covariance[i, j]
            for k in range(j):
                left -= lower[i, k] * lower[j, k]
            if i == j:
                lower[j, j] = math.sqrt(abs(left) + JITTER + 1e-15 * abs(covariance[j, j]))
            else:
                lower[i, j] = left / lower[j, j]


@inner
def cholesky_back(lower: Array, by_lower: Array, by_covariance: Array) -> None:
    """Writes `by_covariance`, and uses `by_lower` up."""
    for j in range(len(lower) - 1, -1, -1):
        for i in range(len(lower) - 1, j - 1, -1):
            by_left = by_lower[i, j] / lower[j, j]
            by_covariance[i, j] = by_covariance[j, i] = by_left / 2
            if i == j:
                by_left /= 2
            else:
                by_lower[j, j] -= by_left * lower[i, j]
            for k in range(j):
                by_lower[i, k] -= by_left * lower[j, k]
                by_lower[j, k] -= by_left * lower[i, k]


@inner
def update(moments: Array, seen: Any, notes: Array) -> float:
    """Condition on one channel after another, skipping NaN, and return the log-likelihood.

    `seen` holds the values, a table and their families. A row of the table is a channel's loadings
    and bias, and then the `variance`, `growth` and `zero` of a `Measurement`. One of `notes` gets
    its covariance with the state, the mean and variance of its location, and its noise.
    """
    (y, table, family), mean, covariance = seen, moments[0], moments[1:]
    size, total = len(mean), 0.0
    for c in range(len(y)):
        if math.isnan(y[c]):
            continue
        location, variance = table[c, size], 0.0
        for i in range(size):
            shared = 0.0
            for j in range(size):
                shared += covariance[i, j] * table[c, j]
            notes[c, i] = shared
            location += table[c, i] * mean[i]
            variance += table[c, i] * shared
        level = location - table[c, size + 3]
        noise = table[c, size + 1] + table[c, size + 2] * (level * level + variance)
        notes[c, size], notes[c, size + 1], notes[c, size + 2] = location, variance, noise
        score, gradient, curvature = tilt(family[c], y[c], location, variance, noise)
        total += score
        _move(mean, covariance, notes[c], gradient, curvature)
    return total


@inner
def update_back(
    moments: Array,
    seen: Any,
    notes: Array,
    seed: float,
    by: Array,
    by_table: Array,
    by_shared: Array,
) -> None:
    """Undo `update` on the moments, and carry their gradients back with them."""
    (y, table, family), mean, covariance = seen, moments[0], moments[1:]
    size, by_mean, by_covariance = len(mean), by[0], by[1:]
    for c in range(len(y) - 1, -1, -1):
        if math.isnan(y[c]):
            continue
        location, variance, noise = notes[c, size], notes[c, size + 1], notes[c, size + 2]
        _, gradient, curvature = tilt(family[c], y[c], location, variance, noise)
        _move(mean, covariance, notes[c], -gradient, -curvature)
        by_gradient, by_curvature = 0.0, 0.0
        for i in range(size):
            turned = 0.0
            for j in range(size):
                turned += by_covariance[i, j] * notes[c, j]
            by_shared[i] = by_mean[i] * gradient - 2 * turned * curvature
            by_gradient += by_mean[i] * notes[c, i]
            by_curvature -= turned * notes[c, i]
        by_location, by_variance, by_noise = tilt_back(
            family[c],
            y[c],
            location,
            variance,
            noise,
            (np.float64(seed), by_gradient, by_curvature),
        )
        level, growth = location - table[c, size + 3], table[c, size + 2]
        by_table[c, size + 2] += by_noise * (level * level + variance)
        by_location += by_noise * 2 * growth * level
        by_variance += by_noise * growth
        by_table[c, size] += by_location
        by_table[c, size + 1] += by_noise
        for i in range(size):
            by_shared[i] += by_variance * table[c, i]
        for i in range(size):
            by_loading = by_variance * notes[c, i] + by_location * mean[i]
            for j in range(size):
                by_loading += covariance[i, j] * by_shared[j]
                by_covariance[i, j] += (by_shared[i] * table[c, j] + by_shared[j] * table[c, i]) / 2
            by_table[c, i] += by_loading
            by_mean[i] += by_location * table[c, i]


@inner
def _move(mean: Array, covariance: Array, shared: Array, gradient: float, curvature: float) -> None:
    for i in range(len(mean)):
        mean[i] += shared[i] * gradient
        for j in range(len(mean)):
            covariance[i, j] -= curvature * shared[i] * shared[j]


@inner
def residual(row: Pointer, kernel: Any, width: int, x: Pointer, scratch: Pointer) -> Any:
    """`1 - k^T K^-1 k`: the share of a GP's variance that its inducing values leave at `x`.

    `row` is the inverse lengthscale, the blocks of centres, and `K^-1`. `scratch` keeps `k`,
    `K^-1 k` and the scaled point for the reverse pass. `kernel` is the number of blocks, and the
    smoothness.
    """
    blocks, smoothness = kernel
    count, centres = blocks * LANES, shift(row, aligned(width))
    inverse, scaled = shift(centres, count * width), shift(scratch, 2 * count)
    for i in range(width):
        scaled[i] = x[i] * row[i]
    for b in range(blocks):
        squares = distance(shift(centres, b * LANES * width), scaled, 0, width)
        store(scratch, b, profile(squares, smoothness)[0])
    explained = zeros(row)
    for b in range(blocks):
        solved = zeros(row)
        for m in range(count):
            solved = solved + scratch[m] * load(inverse, m * blocks + b)
        store(scratch, blocks + b, solved)
        explained = explained + solved * load(scratch, b)
    return 1 - total(explained)


@inner
def residual_back(
    row: Pointer,
    grad: Pointer,
    kernel: Any,
    width: int,
    x: Pointer,
    seed: float,
    dx: Pointer,
    scratch: Pointer,
) -> None:
    """Add to `grad` and `dx`, straight after `residual` at the same point."""
    blocks, smoothness = kernel
    count, first = blocks * LANES, aligned(width)
    scaled = shift(scratch, 2 * count)
    sums, by_inverse = shift(scaled, first), shift(grad, first + count * width)
    for i in range(width):
        store(sums, i, zeros(row))
    for b in range(blocks):
        height, at = -seed * load(scratch, b), first + b * LANES * width
        fall = load(scratch, b)
        if smoothness:
            fall = profile(distance(shift(row, at), scaled, 0, width), smoothness)[1]
        slope = -2 * seed * fall * load(scratch, blocks + b)
        centres_back(shift(row, at), shift(grad, at), scaled, sums, slope, 0, width)
        for m in range(count):
            accumulate(by_inverse, m * blocks + b, scratch[m] * height)
    for i in range(width):
        value = total(load(sums, i))
        dx[i] += value * row[i]
        grad[i] += value * x[i]
