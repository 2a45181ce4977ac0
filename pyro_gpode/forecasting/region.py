"""The region that the data covers. Outside it, what the model says comes from its prior."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.sequences import Sequences

NEAR, FURTHEST = 0.6, 1.0
"""In standard deviations of the data. Sparse data reaches further: twice its usual gap."""

SAMPLES, LEAST_INSIDE = 25, 1 / 3

MOST_POINTS, MOST_COORDINATES = 4000, 3
"""In more coordinates every point is far from all others, so only each one's range counts."""


@dataclass(frozen=True)
class Region:
    low: np.ndarray
    high: np.ndarray
    spread: np.ndarray
    tree: KDTree | None
    reach: float

    @classmethod
    def around(cls, points: np.ndarray) -> Region:
        """From `(point, coordinate)`, in which values may be missing."""
        spread = np.nanstd(points, 0).clip(1e-9)
        whole = points[np.isfinite(points).all(1)] / spread
        tree, reach = None, NEAR
        if points.shape[1] <= MOST_COORDINATES and len(whole) > max(2, len(points) / 2):
            tree = KDTree(whole[:: len(whole) // MOST_POINTS + 1])
            gap = np.quantile(tree.query(tree.data, 2)[0][:, 1], 0.9)
            reach = float(np.clip(2 * gap, NEAR, FURTHEST))
        return cls(np.nanmin(points, 0), np.nanmax(points, 0), spread, tree, reach)

    def holds(self, points: np.ndarray) -> np.ndarray:
        """For each of `(..., coordinate)`."""
        beyond = np.maximum(self.low - points, points - self.high) / self.spread
        inside = (beyond <= NEAR).all(-1)
        if self.tree is not None and inside.any():
            inside[inside] = self.tree.query(points[inside] / self.spread)[0] <= self.reach
        return inside


def departures(
    samples: np.ndarray, rows: np.ndarray, t: np.ndarray, trained: Sequences, scaling: Scaling
) -> np.ndarray:
    """For each sequence, the first time among `rows` at which most samples lie outside; or NaN.

    Their median would not do: once a cycle's phase is lost, it falls into the empty middle.
    """
    values, some = (
        scaling.values(trained)[trained.observed],
        samples[:SAMPLES, rows & np.isfinite(t)],
    )
    with np.errstate(all="ignore"):
        inside = Region.around(values).holds(scaling.channel_units.to_model(scaling.select(some)))
    if scaling.doses:  # a subject has none of a drug before its first dose
        inside |= (some < np.nanmin(trained.y, (0, 1))).all(-1)
    outside = np.zeros(t.shape, bool)
    outside[rows & np.isfinite(t)] = inside.mean(0) < LEAST_INSIDE
    return np.where(outside.any(1), t[np.arange(len(t)), outside.argmax(1)], np.nan)
