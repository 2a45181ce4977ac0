"""Checks on a mode: whether its model could have made the data, and whether its draws fit too."""

import math
from dataclasses import replace

import numpy as np
from scipy import stats

from pyro_gpode.laplace.newton import Mode
from pyro_gpode.laplace.point import Point
from pyro_gpode.laplace.subsets import inverse_root

CHANCE = 1e-3
LAGS = 10

NARROWINGS = (0, 1, 4, 15, 60, 250, 1e3, 1e4, 1e5)
"""Precisions that may be added to the prior's 1."""

DRAWS = 4


def looks_right(point: Point) -> bool:
    """Under a right model the filter's misses are standard normal and independent. This tests their
    shape (Jarque and Bera), and that neither they nor their sizes go on (Box and Pierce)."""
    chances = []
    for channel in np.unique(point.course.channels):
        z = point.residuals[point.course.channels == channel]
        if len(z) <= 2 * LAGS:
            continue
        chances.append(stats.jarque_bera(z).pvalue)
        for values in (stats.zscore(z), stats.zscore(abs(z))):
            correlations = [values[lag:] @ values[:-lag] / len(z) for lag in range(1, LAGS + 1)]
            chances.append(stats.chi2.sf(len(z) * np.square(correlations).sum(), LAGS))
    return bool(min(chances, default=1) * len(chances) >= CHANCE or not chances)


def is_law(point: Point) -> bool:
    """Whether the field may be trusted beyond the data: one path fits all rows, or the channels
    are the whole state and the model looks right."""
    is_whole = point.steps.path.shape[1] == point.course.series.channels
    return not point.noise.drives or (is_whole and looks_right(point))


@np.errstate(all="ignore")
def narrowed(mode: Mode) -> Mode:
    """With the loosest directions pulled in, as far as that raises the ELBO.

    A hidden state and the weights trade off along ridges that bend, and wide draws leave them.
    """
    point, prior = mode.point, mode.point.prior
    precision = point.information * np.outer(prior.spreads, prior.spreads)
    noise = np.random.default_rng(0).normal(size=(DRAWS, len(precision)))
    best, best_bound = mode.weights_root, -math.inf
    for extra in NARROWINGS:
        root = inverse_root(precision + (1 + extra) * np.eye(len(precision)))
        steps = prior.spreads * (np.vstack([noise, -noise]) @ root.T)
        bound = np.log(root.diagonal()).sum() + np.mean([_score(point, step) for step in steps])
        if math.isfinite(best_bound) and not bound > best_bound:
            break
        best, best_bound = root, bound
    return replace(mode, weights_root=best)


def _score(point: Point, step: np.ndarray) -> float:
    moved = point.stepped(step)
    return moved.log_likelihood - np.square(moved.weights / point.prior.spreads).sum() / 2
