"""The curve that an object keeps to. One coordinate along it is easier to forecast than two."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.polynomial import Polynomial
from scipy.interpolate import make_interp_spline

MOST_STRAY, MOST_STRAY_SHARE = 0.4, 0.02
"""Places may lie off the curve by so many pixels, or by this share of their spread along it."""

DEGREE, POINTS = 4, 400


@dataclass(frozen=True)
class Rail:
    points: np.ndarray
    """`(point, 2)`; empty for an object that moves freely."""
    stray: float
    """The usual distance from it, in pixels."""

    @classmethod
    def of(cls, places: np.ndarray) -> Rail:
        places = places[np.isfinite(places[:, 0])]
        centre = places.mean(0)
        axes = np.linalg.svd(places - centre, full_matrices=False)[2]
        axes = axes * np.sign(axes[0, abs(axes[0]).argmax()])
        along, across = axes @ (places - centre).T
        curve = Polynomial.fit(along, across, min(DEGREE, len(np.unique(along.round())) - 1))
        stray = float(np.std(across - curve(along)))
        if stray > max(MOST_STRAY, MOST_STRAY_SHARE * along.std()):
            return cls(np.empty((0, 2)), 0.0)
        grid = np.linspace(along.min() - 1, along.max() + 1, POINTS)
        return cls(np.column_stack([grid, curve(grid)]) @ axes + centre, stray)

    @property
    def names(self) -> list[str]:
        return ["along"] if len(self.points) else ["y", "x"]

    def coordinates(self, places: np.ndarray) -> np.ndarray:
        """`(frame, 1 or 2)`, in pixels. Past its ends the curve goes straight on."""
        if not len(self.points):
            return places
        nearest = np.square(places[:, None] - self.points).sum(-1).argmin(1)
        tangents = np.gradient(self.points, self._lengths, axis=0)[nearest]
        beyond = np.vecdot(places - self.points[nearest], tangents)
        return (self._lengths[nearest] + beyond)[:, None]

    def places(self, coordinates: np.ndarray) -> np.ndarray:
        if not len(self.points):
            return coordinates
        return make_interp_spline(self._lengths, self.points, 1)(coordinates[..., 0])

    @property
    def _lengths(self) -> np.ndarray:
        lengths = np.append(0, np.linalg.norm(np.diff(self.points, axis=0), axis=1).cumsum())
        return lengths - lengths[-1] / 2
