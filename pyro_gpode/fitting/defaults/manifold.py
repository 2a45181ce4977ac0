"""Coordinates for many channels that depend on a few states through curves.

Linear factors need one more coordinate for each bend, and a field on so many is hard to learn.
Isomap (Tenenbaum et al., 2000) unrolls the surface on which the rows lie. Its coordinates are the
first targets of the dense encoder and decoder.
"""

from __future__ import annotations

import numpy as np
from scipy.interpolate import RBFInterpolator
from scipy.linalg import eigh
from scipy.sparse import csgraph
from scipy.spatial.distance import cdist

from pyro_gpode.fitting import last_layer
from pyro_gpode.fitting.defaults.features import (
    LEAST_NOISE,
    MOST_FACTORS,
    Features,
    interpolated,
    leading_axes,
    signed,
)
from pyro_gpode.settings import Settings

MOST_CODES, MOST_LANDMARKS, LEAST_ROWS = 4, 600, 80

COMPONENTS = 16
"""Distances are measured along so many principal axes, since the others hold mostly noise."""

NEIGHBOURS = 10, 25, 60
"""Too few do not reach from one path to the next, and too many cut across the bends."""

LAST_SHARE = 0.25

SMOOTHING, RIDGE = 0.1, 1e-3

CLOSE = 0.02
"""A share of the channels' variance. More coordinates have to redraw that much more."""

LEEWAY = 2.0
"""A factor on what many components leave. They are scored on their own rows, whose noise they
partly redraw."""


def may_unroll(settings: Settings) -> bool:
    """Only dense layers draw curves, and they start as a regression on the rows as they are."""
    is_plain = settings.likelihood in (None, "gaussian") and not settings.seasons
    return settings.decoder == "mlp" and is_plain


def curved_factors_of(y: np.ndarray, most: int | None) -> Features | None:
    """The fewest coordinates, up to `most`, that redraw the rows about best. None if twice as many
    principal components redraw them as well, or `MOST_FACTORS` of those far better."""
    observed = np.isfinite(y).any(-1)
    rows = interpolated(y)[observed]
    if len(rows) < LEAST_ROWS:
        return None
    chosen = np.sort(np.random.default_rng(0).permutation(len(rows))[:MOST_LANDMARKS])
    landmarks = rows[chosen]
    axes = leading_axes(landmarks, COMPONENTS)
    scores = landmarks @ axes.T
    distances = cdist(scores, scores) + 1e-6  # a length of 0 would count as no edge
    tree = csgraph.minimum_spanning_tree(distances).toarray() > 0
    unrolled = [_unrolled(distances, tree, k) for k in NEIGHBOURS]
    judges = last_layer.judges(len(landmarks)).numpy()
    misfits, best = [], []
    for count in range(1, MOST_CODES + 1):
        by_neighbours = [_misfit(codes[:, :count], landmarks, judges) for codes in unrolled]
        misfits.append(min(by_neighbours))
        best.append(unrolled[np.argmin(by_neighbours)][:, :count])
    close = CLOSE * landmarks.var(0).mean()
    count = min(1 + int(np.argmax(np.less(misfits, min(misfits) + close))), most or MOST_CODES)
    by_twice, by_most = (
        _usual_square(landmarks - scores[:, :size] @ axes[:size])
        for size in (2 * count, MOST_FACTORS)
    )
    if not misfits[count - 1] < min(by_twice, LEEWAY * by_most + close):
        return None
    # A record that never comes back lies on a curve too, but one that says nothing of what follows.
    is_last = np.arange(len(landmarks)) >= (1 - LAST_SHARE) * len(landmarks)
    if not _misfit(best[count - 1], landmarks, is_last) < by_twice:
        return None

    all_scores = rows @ axes.T
    codes = _smooth_map(scores, best[count - 1])(all_scores)
    values = np.full((*observed.shape, count), np.nan)
    values[observed] = codes
    gram = all_scores.T @ all_scores + RIDGE * len(rows) * np.eye(len(axes))
    projection = axes.T @ np.linalg.solve(gram, all_scores.T @ codes)
    loadings = np.linalg.lstsq(codes, rows)[0]
    redrawn = _smooth_map(codes[chosen], landmarks)(codes[chosen])
    noise = (redrawn - landmarks).std(0).clip(LEAST_NOISE)
    examples = codes[chosen], landmarks
    return Features(values, np.zeros(rows.shape[1]), projection, loadings, noise, True, examples)


def _unrolled(distances: np.ndarray, tree: np.ndarray, neighbours: int) -> np.ndarray:
    """Standardized coordinates that keep the lengths of the shortest ways through neighbours. The
    edges of the spanning `tree` join any islands."""
    is_near = tree | (distances <= np.partition(distances, neighbours, 1)[:, neighbours, None])
    squares = csgraph.shortest_path(distances * is_near, "D", directed=False) ** 2
    squares = squares - squares.mean(0)
    products = -(squares - squares.mean(1, keepdims=True)) / 2
    axes = eigh(products, subset_by_index=[len(tree) - MOST_CODES, len(tree) - 1])[1]
    return signed(axes.T[::-1]).T * np.sqrt(len(tree))


def _misfit(codes: np.ndarray, rows: np.ndarray, judges: np.ndarray) -> float:
    redrawn = _smooth_map(codes[~judges], rows[~judges])(codes[judges])
    return _usual_square(redrawn - rows[judges])


def _usual_square(residuals: np.ndarray) -> float:
    """Of the median row, since some of those that judge lie beyond all others."""
    return float(np.median(np.square(residuals).mean(1)))


def _smooth_map(x: np.ndarray, y: np.ndarray) -> RBFInterpolator:
    """A spline of distances. Beyond the data it levels off, and it needs no full rank of `x`."""
    return RBFInterpolator(x, y, kernel="linear", smoothing=SMOOTHING * np.sqrt(x.var(0).sum()))
