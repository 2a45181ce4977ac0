"""Least squares with a linear cost, under bounds and hard constraints.

Each step solves a quadratic program for the linearized problem, within a trust region, and a filter
accepts it (Fletcher and Leyffer, 2002). Constraints come first: the cost, however large, buys no
violation. If they cannot all hold, the cost is lowered among the points that come closest.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np
from scipy import linalg, optimize

Array = np.ndarray

MOST_STEPS = 60

FIRST_RADIUS, LEAST_RADIUS = 4.0, 1e-3
"""Of the trust region. The unknowns are scaled so that a usual change is 1."""

LEAST_GAIN, LEAST_VIOLATION = 1e-5, 1e-4

DAMPING = 1e-3
"""On the length of a step. It settles the unknowns that nothing else depends on."""


class Problem(Protocol):
    """Minimize `|residuals|^2 + prices . x`, with `excesses <= 0` and `low <= x <= high`."""

    prices: Array
    low: Array
    high: Array

    def values(self, x: Array) -> tuple[Array, Array]:
        """The residuals and the excesses."""

    def slopes(self, x: Array) -> tuple[Array, Array]:
        """Their Jacobians."""


class Solution(NamedTuple):
    x: Array
    converged: bool


def solved(problem: Problem, x: Array) -> Solution:
    def scores(x: Array, residuals: Array, excesses: Array) -> tuple[float, float]:
        violation = max(float(np.linalg.norm(excesses.clip(0))), LEAST_VIOLATION)
        return float(residuals @ residuals + problem.prices @ x), violation

    radius, values, slopes = FIRST_RADIUS, problem.values(x), None
    accepted = [scores(x, *values)]
    for _ in range(MOST_STEPS):
        slopes = slopes or problem.slopes(x)
        box = np.maximum(problem.low - x, -radius), np.minimum(problem.high - x, radius)
        try:
            step = _step(values, slopes, problem.prices, box)
        except RuntimeError:  # SciPy's NNLS has run out of iterations
            return Solution(x, False)
        linearized = (value + slope @ step for value, slope in zip(values, slopes, strict=True))
        gain, relief = np.subtract(accepted[-1], scores(x + step, *linearized))
        if radius < LEAST_RADIUS or (gain < LEAST_GAIN and relief < LEAST_VIOLATION):
            return Solution(x, True)
        trial = problem.values(x + step)
        cost, violation = scores(x + step, *trial)
        is_new = all(
            cost < other or violation < its - LEAST_VIOLATION / 2 for other, its in accepted
        )
        # The way back to the constraints may lead past points that the filter would turn down.
        restores = relief >= LEAST_VIOLATION and accepted[-1][1] - violation > relief / 2
        if is_new or restores:
            x, values, slopes = x + step, trial, None
            accepted.append((cost, violation))
            radius = max(radius, 2 * abs(step).max())
        else:
            radius = abs(step).max() / 4
    return Solution(x, False)


def _step(
    values: tuple[Array, Array],
    slopes: tuple[Array, Array],
    prices: Array,
    box: tuple[Array, Array],
) -> Array:
    (residuals, excesses), (by_residuals, by_excesses), unit = values, slopes, np.eye(len(prices))
    rows, room = np.vstack([by_excesses, unit, -unit]), np.concatenate([-excesses, box[1], -box[0]])
    closest, count = np.zeros(len(prices)), len(excesses)
    if (excesses > 0).any():  # first find how far the constraints have to give, if at all
        slack = -np.eye(len(rows), count)
        weights = np.diag(np.append(np.full(len(prices), DAMPING), np.ones(count)))
        found = _quadratic_program(weights, np.zeros(len(weights)), np.hstack([rows, slack]), room)
        closest = closest if found is None else found[: len(prices)].clip(*box)
    room[:count] = np.maximum(room[:count], by_excesses @ closest) + LEAST_VIOLATION / 100
    root = linalg.qr(np.vstack([by_residuals, DAMPING * unit]), mode="economic")[1]
    found = _quadratic_program(root, by_residuals.T @ residuals + prices / 2, rows, room)
    return closest if found is None else found.clip(*box)


def _quadratic_program(root: Array, linear: Array, rows: Array, room: Array) -> Array | None:
    """The least `|root x|^2 + 2 linear . x` with `rows x <= room`, for an upper triangular root;
    None if there is no such x. In whitened coordinates it is the nearest point of a polyhedron,
    which non-negative least squares finds (Lawson and Hanson, 1974)."""
    centre = linalg.solve_triangular(root, linear, trans="T")
    normals = linalg.solve_triangular(root, rows.T, trans="T")
    lengths = np.linalg.norm(normals, axis=0)
    normals, room = (part[..., lengths > 0] / lengths[lengths > 0] for part in (normals, room))
    distances = -(room + centre @ normals)
    if (scale := distances.max()) <= 0:
        return linalg.solve_triangular(root, -centre)
    scale += np.linalg.norm(centre)
    matrix, last = np.vstack([-normals, distances / scale]), np.eye(len(root) + 1)[-1]
    left = matrix @ optimize.nnls(matrix, last, maxiter=10 * matrix.shape[1])[0] - last
    if abs(left[-1]) < np.finfo(float).eps ** 0.5:
        return None
    return linalg.solve_triangular(root, -scale * left[:-1] / left[-1] - centre)
