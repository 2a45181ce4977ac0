"""Checks on a mode: whether its model could have made the data, and whether its draws fit too."""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy import stats

from pyro_gpode.fields.free_values import bending, size_of
from pyro_gpode.fitting.laplace.newton import Mode
from pyro_gpode.fitting.laplace.point import Point
from pyro_gpode.fitting.laplace.subsets import inverse_root

CHANCE = 1e-3
LAGS = 10

NARROWINGS = (0, 1, 4, 15, 60, 250, 1e3, 1e4, 1e5)
"""Precisions that may be added to the prior's 1."""

DRAWS = 4

HELD = 1e12
"""The precision of what the guide does not draw."""


def looks_right(point: Point) -> bool:
    """Under a right model the filter's innovations are standard normal and independent. This tests
    their shape (Jarque and Bera), and that neither they nor their sizes go on (Box and Pierce).

    Jumps are put just where the innovations are large, so after them the test would prove nothing.
    """
    if point.jumps is not None:
        return False
    chances = []
    for channel in np.unique(point.measured.channels):
        z = point.residuals[point.measured.channels == channel]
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
    is_whole = point.steps.states == point.timeline.series.channels
    return not point.noise.drives or (is_whole and looks_right(point))


@np.errstate(all="ignore")
def narrowed(mode: Mode, everything: bool) -> Mode:
    """With the loosest directions pulled in, as far as that raises the ELBO: those of the program's
    sites, or of `everything`. Its point estimates are held where they are.

    A hidden state and the weights trade off along ridges that bend, and wide draws leave them. A
    site's ridge bends too, but seldom in the site's own units, so the weights may follow those.
    """
    point, prior, program = mode.point, mode.point.prior, mode.point.program
    sites = program.shared if program else {}
    precision = point.information * np.outer(prior.spreads, prior.spreads)
    places = np.arange(len(precision)) - (len(precision) - prior.others)
    is_site, is_held = (places >= 0) & (places < size_of(sites)), places >= size_of(sites)
    precision += np.diag(np.where(is_held, HELD, 1))
    noise = np.random.default_rng(0).normal(size=(DRAWS, len(precision)))
    centre, found = torch.tensor(point.weights[is_site]), []
    for bends in (False, True) if sites and prior.terms else (False,):
        best_bound = -math.inf
        for extra in NARROWINGS if everything or (sites and prior.terms) else (0,):
            root = inverse_root(precision + extra * np.diag(is_site | everything))
            steps = np.vstack([noise, -noise]) @ root.T
            if bends:
                bent = bending(sites, centre, centre + torch.tensor(steps[:, is_site])).numpy()
                shared = root @ root[is_site].T
                steps += (places < 0) * (bent @ np.linalg.solve(shared[is_site], shared.T))
            scores = [_score(point, prior.spreads * step) for step in steps]
            bound = np.nan_to_num(
                np.log(root.diagonal()).sum() + np.mean(scores), nan=-math.inf, neginf=-math.inf
            )
            if math.isfinite(best_bound) and not bound > best_bound:
                break
            best_bound = bound
            found.append((bound, replace(mode, weights_root=root, bends=bends)))
    return max(reversed(found), key=lambda pair: pair[0])[1]


def _score(point: Point, step: np.ndarray) -> float:
    moved = point.stepped(step)
    return moved.log_likelihood - np.square(moved.weights / point.prior.spreads).sum() / 2
