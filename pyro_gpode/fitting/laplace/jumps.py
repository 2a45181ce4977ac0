"""Process noise with heavy tails: the rows at which the state jumped, and how far it tends to.

Jumps come as a Poisson process, and each is Gaussian. Given their rows the model is Gaussian again,
so the search alternates between those rows, the jumps' covariance, and all other unknowns.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from scipy.ndimage import maximum_filter1d

from pyro_gpode.fitting.laplace.newton import Mode, searched
from pyro_gpode.fitting.laplace.noise import LEAST, FoundJumps
from pyro_gpode.fitting.laplace.point import Point
from pyro_gpode.fitting.laplace.trials import SHORT_SEARCH, WORTHWHILE

Array = np.ndarray

FIRST_SIZES = (5.0, 50.0)
"""A jump's variance at first, over that of a row's usual change."""

ROUNDS, PASSES = 5, 10

NEARBY = 11
"""Among so many rows, a pass adds or drops one jump at most. Each could explain the others."""

MOST_SHARE = 0.04
"""Of the rows. More jumps than this are no rare shocks."""

PRIOR_JUMPS, PRIOR_ROWS = 0.5, 10
"""The rate has the gamma prior that so many jumps in so many rows would give."""


def with_jumps(mode: Mode) -> Mode:
    """The mode itself, unless jumps have clearly more evidence."""
    point = mode.point
    if not point.noise.drives or not len(gaps := _gaps(point)[1]):
        return mode
    firsts = [_with(point, [], size * _usual_change(point, gaps)) for size in FIRST_SIZES]
    point = max(map(_with_likeliest_rows, firsts), key=lambda one: one.log_likelihood)
    best = mode
    for _ in range(ROUNDS):
        assert point.jumps is not None
        if not 0 < len(point.jumps.nodes) <= MOST_SHARE * len(gaps):
            break
        found = searched(_with_likeliest_covariance(point), SHORT_SEARCH)
        if best is not mode and found.log_evidence < best.log_evidence + 1:
            break
        best, point = found, _with_likeliest_rows(found.point)
    return best if best.log_evidence > mode.log_evidence + WORTHWHILE else mode


def _usual_change(point: Point, gaps: Array) -> Array:
    """The covariance of a row's process noise, and of a move that makes a channel's usual error."""
    rows, noise = point.measured.rows, point.noise
    root = noise.process(rows.shape[1])[0]
    moves = rows / np.square(rows).sum(1, keepdims=True).clip(LEAST) * root.any(1)
    of_innovations = moves.T * point.filtered.variances @ moves / len(gaps)
    return gaps.mean() * root @ root.T + of_innovations


def _gaps(point: Point) -> tuple[Array, Array]:
    """The nodes at which a jump could show, and the time since the one before each."""
    timeline = point.timeline
    nodes, clock = np.unique(point.measured.nodes), np.cumsum(timeline.steps) - timeline.steps
    follows = np.diff(timeline.owners[nodes]) == 0
    return nodes[1:][follows], np.diff(clock[nodes])[follows]


def _with(point: Point, chosen: Array | list[int], covariance: Array) -> Point:
    """With jumps at these nodes. Their prior has the rate integrated out, and their covariance,
    which is fitted, is charged as in Schwarz's criterion for each rate that it acts on."""
    nodes, gaps = _gaps(point)
    count, prior_time = PRIOR_JUMPS + len(chosen), PRIOR_ROWS * gaps.mean()
    time = prior_time + gaps.sum()
    log_prior = np.log(gaps[np.isin(nodes, chosen)]).sum()
    log_prior -= point.noise.outputs * math.log(len(nodes)) / 2
    log_prior += math.lgamma(count) - count * math.log(time)
    log_prior -= math.lgamma(PRIOR_JUMPS) - PRIOR_JUMPS * math.log(prior_time)
    jumps = FoundJumps(np.array(chosen, int), covariance, count / time, float(log_prior))
    return replace(point, jumps=jumps)


def _with_likeliest_rows(point: Point) -> Point:
    """With the gradient `r` and the information `N` about the state there, a jump of covariance `J`
    adds `r' J (1 + N J)^-1 r / 2 - log|1 + N J| / 2`. One of `-J` takes a jump away."""
    nodes, gaps = _gaps(point)
    for _ in range(PASSES):
        jumps, smoothed = point.jumps, point.smoothed
        assert jumps is not None
        is_there = np.isin(nodes, jumps.nodes)
        signs = np.where(is_there, -1, 1)
        added, r = signs[:, None, None] * jumps.covariance, smoothed.by_ends[nodes - 1, :, None]
        widened = np.eye(r.shape[1]) + smoothed.end_information[nodes - 1] @ added
        gains = (r.mT @ added @ np.linalg.solve(widened, r))[:, 0, 0] / 2
        gains += signs * np.log(jumps.rate * gaps) - np.linalg.slogdet(widened)[1] / 2
        changes = (gains > 0) & (gains == maximum_filter1d(gains, NEARBY))
        trial = _with(point, nodes[is_there ^ changes], jumps.covariance)
        if not trial.log_likelihood > point.log_likelihood:
            break
        point = trial
    return point


def _with_likeliest_covariance(point: Point) -> Point:
    """Steps of EM: the mean square of the jumps, given all rows."""
    for _ in range(PASSES):
        jumps, smoothed = point.jumps, point.smoothed
        assert jumps is not None
        prior, before = jumps.covariance, jumps.nodes - 1
        means = smoothed.by_ends[before] @ prior
        left = prior - prior @ smoothed.end_information[before].mean(0) @ prior
        covariance = means.T @ means / len(means) + (left + left.T) / 2
        point = replace(point, jumps=jumps._replace(covariance=covariance))
    return point
