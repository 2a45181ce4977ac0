"""Which terms of a regression are there at all: a spike-and-slab posterior, by best-first search.

The likelihood is `exp(information_vector . w - w . information . w / 2)`. A weight that is there
is standard normal, and `log_odds` are the prior's that it is.
"""

from __future__ import annotations

import heapq
from itertools import repeat
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack
from scipy.special import expit, logsumexp, softmax

Array = np.ndarray

PATIENCE = 25
"""The search ends once so many subsets in a row have not beaten the best."""

NEGLIGIBLE = 12.0
"""Subsets whose log probability is so far below the best are not followed."""


class Averaged(NamedTuple):
    log_evidence: float
    squares: Array
    """The posterior mean of each weight's square."""
    best: Array
    """The likeliest subset, as a mask."""


class _Subset(NamedTuple):
    mask: Array
    score: float
    changes: Array
    """Of the score, if each term alone were added or dropped."""
    squares: Array


def averaged(
    information: Array, information_vector: Array, log_odds: Array, start: Array
) -> Averaged:
    """Over the subsets that are found from `start`, and from dropping terms one by one."""
    precision = information + np.eye(len(information_vector))
    starts = start, _thinned(precision, information_vector, log_odds)
    waiting = [(-np.inf, mask.tobytes(), -1) for mask in starts]  # each with the term to flip
    found: dict[bytes, _Subset] = {}
    best, idle = -np.inf, 0
    while waiting and idle < PATIENCE:
        _, key, term = heapq.heappop(waiting)
        if term >= 0:
            key = key[:term] + bytes([not key[term]]) + key[term + 1 :]
        if key in found:
            continue
        subset = found[key] = _scored(
            precision, information_vector, log_odds, np.frombuffer(key, bool)
        )
        best, idle = (subset.score, 0) if subset.score > best else (best, idle + 1)
        promising = np.flatnonzero(subset.score + subset.changes > best - NEGLIGIBLE)
        losses = -subset.score - subset.changes[promising]
        for entry in zip(losses.tolist(), repeat(key), promising.tolist()):
            heapq.heappush(waiting, entry)
    subsets = list(found.values())
    scores = np.array([subset.score for subset in subsets])
    return Averaged(
        float(logsumexp(scores) - np.logaddexp(0, log_odds).sum()),
        softmax(scores) @ np.array([subset.squares for subset in subsets]),
        subsets[scores.argmax()].mask,
    )


def inverse_root(precision: Array) -> Array:
    """Upper triangular, with `root @ root.T` the inverse."""
    if not len(precision):
        return precision
    factor, failed = lapack.dpotrf(precision)
    if failed:
        raise np.linalg.LinAlgError("The curvature is not positive definite.")
    return lapack.dtrtri(factor)[0]


def _scored(precision: Array, information_vector: Array, log_odds: Array, mask: Array) -> _Subset:
    rows = precision[mask]
    root = inverse_root(rows[:, mask])
    whitened, shared = information_vector[mask] @ root, root.T @ rows
    score = whitened @ whitened / 2 + np.log(root.diagonal()).sum() + log_odds[mask].sum()
    # Each term's mean and variance if it is there, beside the other terms of the subset.
    variance = 1 / np.maximum(precision.diagonal() - (shared * shared).sum(0), 1)
    mean = variance * (information_vector - whitened @ shared)
    mean[mask], variance[mask] = root @ whitened, (root * root).sum(1)
    gain = (mean**2 / variance + np.log(variance)) / 2 + log_odds
    return _Subset(mask, score, np.where(mask, -gain, gain), expit(gain) * (mean**2 + variance))


def _thinned(precision: Array, information_vector: Array, log_odds: Array) -> Array:
    """From all terms, drop the weakest for as long as that raises the score."""
    root, mask = inverse_root(precision), np.ones(len(information_vector), bool)
    covariance = root @ root.T
    mean = covariance @ information_vector
    while mask.any():
        variance = covariance.diagonal().clip(1e-300)
        gain = np.where(mask, (mean**2 / variance + np.log(variance)) / 2 + log_odds, np.inf)
        if gain[weakest := gain.argmin()] > 0:
            break
        slope = covariance[weakest] / variance[weakest]
        mean, covariance = (
            mean - slope * mean[weakest],
            covariance - np.outer(slope, covariance[weakest]),
        )
        mask[weakest] = False
    return mask
