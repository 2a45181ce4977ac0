"""Rough estimates of values, slopes and curvatures along noisy sequences."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.spatial import KDTree


@dataclass(frozen=True)
class Smoother:
    """Local quadratic fits to `values`, `(sequence, time, channel)`, which may hold NaN.

    Weights fall off with the distance in rows, not in time, so uneven sampling does no harm.
    """

    t: np.ndarray
    values: np.ndarray
    bandwidth: float

    @classmethod
    def tuned(
        cls, t: np.ndarray, values: np.ndarray, sequences: np.ndarray, rows: np.ndarray
    ) -> tuple[Smoother, np.ndarray]:
        """The smoother that best predicts left-out rows, and its error on each channel."""
        best: tuple[float, Smoother, np.ndarray] | None = None
        for bandwidth in 1.5 ** np.arange(12):
            smoother = cls(t, values, float(bandwidth))
            residuals = smoother.at(sequences, rows, leave_out=True)[0] - values[sequences, rows]
            seen = np.isfinite(residuals)
            errors = np.nansum(np.minimum(residuals**2, 4), 0) / seen.sum(0).clip(1) + 1e-5
            score = float(np.log(errors).mean())
            # A wider fit has steadier slopes, so it wins a near tie.
            if best is None or score < best[0] + 0.02:
                best = score if best is None else min(score, best[0]), smoother, np.sqrt(errors)
            if score > best[0] + 0.3 or bandwidth > t.shape[1] / 8:
                break
        assert best is not None
        return best[1:]

    def at(self, sequences: np.ndarray, rows: np.ndarray, leave_out: bool = False) -> np.ndarray:
        """The value, slope and curvature at each point: `(3, point, channel)`."""
        reach = int(np.ceil(3 * self.bandwidth))
        offsets = np.arange(-reach, reach + 1)
        near = rows[:, None] + offsets
        index = sequences[:, None], near.clip(0, self.t.shape[1] - 1)
        weights = np.exp(-0.5 * (offsets / self.bandwidth) ** 2) * (near == index[1])
        weights[:, reach] *= not leave_out
        gaps = self.t[index] - self.t[sequences, rows][:, None]
        weights, gaps = weights * np.isfinite(gaps), np.nan_to_num(gaps)
        span = np.sqrt((weights * gaps**2).sum(1) / weights.sum(1).clip(1e-12))
        span = np.where(span > 0, span, 1)[:, None]
        powers = (gaps / span)[..., None] ** np.arange(5)
        values = self.values[index]
        weights = (weights[..., None] * np.isfinite(values)).transpose(0, 2, 1)
        gram = (weights @ powers)[..., np.add.outer(np.arange(3), np.arange(3))]
        moments = (weights * np.nan_to_num(values).transpose(0, 2, 1)) @ powers[..., :3]
        fit = np.linalg.solve(gram + np.diag([1e-6, 1e-3, 1e-2]), moments[..., None])[..., 0]
        return np.stack([fit[..., 0], fit[..., 1] / span, 2 * fit[..., 2] / span**2])


def unexplained(x: np.ndarray, y: np.ndarray, place: np.ndarray, apart: float) -> np.ndarray:
    """What is left of `y` after predicting it from the neighbours in `x`.

    Points whose `place` along the data is within `apart` would only repeat each other, and do not
    count as neighbours.
    """
    count = min(len(x), 48)
    near = KDTree(x).query(x, count)[1].reshape(len(x), count)
    usable = abs(place[near] - place[:, None]) > apart
    usable &= usable.cumsum(1) <= max(2, min(8, len(x) // 25))
    return y - (y[near] * usable[..., None]).sum(1) / usable.sum(1, keepdims=True).clip(1)


def speeds_of(values: np.ndarray, t: np.ndarray) -> np.ndarray:
    """Of `(time, channel)`, by differences. They are NaN where the values are."""
    speeds = np.full_like(values, np.nan)
    rows = np.isfinite(values).all(1) & (np.diff(t, prepend=-np.inf) > 0)
    if rows.sum() > 1:
        edge: Literal[1, 2] = 2 if rows.sum() > 2 else 1
        speeds[rows] = np.gradient(values[rows], t[rows], axis=0, edge_order=edge)
    return speeds
