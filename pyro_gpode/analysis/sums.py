"""Find the weighted sums of the channels that stay constant along each sequence, up to noise.

Such a sum is white noise, whose variance is half that of its changes from row to row. For any sum
that moves, the ratio of the two is far above 1. This is slow feature analysis (Wiskott and
Sejnowski, 2002), read from its fast end.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import scipy.linalg

from pyro_gpode.data.sequences import Sequences

Array = np.ndarray

LEAST_ROWS_PER_CHANNEL, MOST_CHANNELS = 4, 12

WHITE = 4.0
"""Under white noise, the ratio lies within so many standard errors of 1."""

MOVING = 3.0
"""A channel takes part if its own ratio is so many times the most that passes for white."""

ROUNDING = 1e-12
"""A variance that is added to each standardized channel's, so that an exact sum counts as white."""

DENOMINATORS = range(1, 5)


def constant_sums(data: Sequences) -> list[dict[str, float]]:
    """Each by its channels' weights, which are whole numbers if the data allows that."""
    if not 1 < len(data.labels.channels) <= MOST_CHANNELS:
        return []
    runs = [y[np.isfinite(y).all(1)] for y in data.y]
    runs = [y for y in runs if len(y) > 1]
    count = sum(len(y) - 1 for y in runs)
    if count < LEAST_ROWS_PER_CHANNEL * data.y.shape[2]:
        return []
    centred = np.vstack([y - y.mean(0) for y in runs])
    scale = np.where(centred.std(0) > 0, centred.std(0), 1)
    changes = np.vstack([np.diff(y, axis=0) for y in runs]) / scale
    floor = ROUNDING * np.eye(len(scale))
    spread = (centred / scale).T @ (centred / scale) / count + floor
    noise = changes.T @ changes / (2 * count) + floor
    limit = 1 + WHITE / np.sqrt(count)
    moves = spread.diagonal() / noise.diagonal() > MOVING * limit
    if moves.sum() < 2:
        return []
    spread, noise, scale = spread[moves][:, moves], noise[moves][:, moves], scale[moves]
    ratios, axes = scipy.linalg.eigh(spread, noise)

    def is_white(weights: Array) -> bool:
        own = weights * scale
        return bool(own @ spread @ own < limit * (own @ noise @ own))

    names = np.array(data.labels.channels)[moves].tolist()
    found = (_plainest(row / scale, is_white) for row in _echelon(axes[:, ratios < limit].T))
    return [{k: float(v) for k, v in zip(names, row, strict=True) if v} for row in found]


def written(weights: dict[str, float]) -> str:
    terms = (
        f"{'-' if weight < 0 else '+'} {'' if abs(weight) == 1 else f'{abs(weight):.3g} '}{name}"
        for name, weight in weights.items()
    )
    return " ".join(terms).removeprefix("+ ")


def _echelon(rows: Array) -> Array:
    """The same sums, recombined so that each has a channel which the others lack."""
    if not len(rows):
        return rows
    pivots = scipy.linalg.qr(rows, pivoting=True)[2][: len(rows)]
    return np.linalg.solve(rows[:, np.sort(pivots)], rows)


def _plainest(weights: Array, is_white: Callable[[Array], bool]) -> Array:
    weights = weights / weights[abs(weights).argmax()]
    rounded = (np.round(denominator * weights) for denominator in DENOMINATORS)
    weights = next((whole for whole in rounded if is_white(whole)), weights)
    return weights * np.sign(weights[weights != 0][0])
