"""A first look at the data: how fast it moves, and whether its state is all in view."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np

from pyro_gpode.data.smoothing import Smoother, unexplained
from pyro_gpode.fitting.defaults.features import Features

_MOST_POINTS = 1500

FASTEST = 0.7
"""In rows to a radian. Faster motion cannot be told from noise."""

HIDDEN_SHARE_OF_ONE, HIDDEN_SHARE, MOST_HIDDEN = 0.15, 0.7, 2
"""A slope is a hidden state if this share of its variance is unexplained. A lone channel seldom
is a whole state, so it needs less."""


@dataclass(frozen=True)
class Survey:
    """Smoothed features at a sample of the observed rows. Times are in median spacings."""

    features: Features
    smoother: Smoother
    sequences: np.ndarray
    rows: np.ndarray
    estimates: np.ndarray
    """Value, slope and curvature: `(3, point, feature)`."""
    noise: np.ndarray

    @classmethod
    def from_features(cls, features: Features, t: np.ndarray) -> Survey:
        points = np.argwhere(np.isfinite(features.values).any(-1))
        sequences, rows = points[
            np.sort(np.random.default_rng(0).permutation(len(points))[:_MOST_POINTS])
        ].T
        smoother, noise = Smoother.tuned(t, features.values, sequences, rows)
        return cls(features, smoother, sequences, rows, smoother.at(sequences, rows), noise)

    @property
    def rows_per_radian(self) -> float:
        """The time in which the features move by their own spread: a radian of an oscillation."""
        values, slopes = self.estimates[:2]
        speed = np.sqrt(np.mean(slopes**2) / max(values.var(0).mean(), 1e-6))
        longest = np.nanmax(np.nanmax(self.smoother.t, 1) - np.nanmin(self.smoother.t, 1))
        # Rounding keeps the choices that follow from flipping with the user's units.
        return float(f"{np.clip(1 / max(speed, 1e-12), FASTEST, max(longest / 2, FASTEST)):.3g}")

    def hidden_slopes(self, inputs: np.ndarray) -> np.ndarray:
        """Combinations of the slopes, `(feature, hidden)`, that the state should also hold.

        They are those that neither the features nor the inputs determine, as when a pendulum's
        angle is seen without its speed. Data that wanders like a diffusion has none.
        """
        values, slopes = self.estimates[:2]
        count = values.shape[1]
        if len(values) < 8 or not self.has_momentum:
            return np.zeros((count, 0))
        place = self.sequences * 2 * self.smoother.t.shape[1] + self.rows
        known = np.hstack([values, inputs[self.sequences, self.rows]])
        spread = slopes.std(0).clip(1e-3 * slopes.std() + 1e-12)
        # Neighbours follow any shape, but need the data to pass the same place twice.
        by_neighbours = unexplained(known, slopes / spread, place, 2 * self.smoother.bandwidth)
        left = min(by_neighbours, _polynomial_residual(known, slopes / spread), key=np.linalg.norm)
        if count == 1:
            return np.ones((1, int(np.mean(left**2) > HIDDEN_SHARE_OF_ONE)))
        # Noise in the slopes cannot be explained either, and is no sign of a hidden state.
        noise = (self.noise / spread) ** 2 / (4 * self.smoother.bandwidth**3)
        shares, axes = np.linalg.eigh(left.T @ left / len(left) - np.diag(noise))
        axes = (axes * np.sign(np.sum(axes**3, 0)))[:, shares > HIDDEN_SHARE] / spread[:, None]
        return axes[:, ::-1][:, :MOST_HIDDEN]

    @cached_property
    def has_momentum(self) -> bool:
        """Whether, at some lag, a change tends to go on. A diffusion's changes tend to reverse."""
        values = self.features.values
        for lag in 2 ** np.arange(int(np.log2(max(values.shape[1] // 3, 1))) + 1):
            changes = values[:, lag:] - values[:, :-lag]
            first, second = changes[:, :-lag], changes[:, lag:]
            both = np.isfinite(first * second)
            first, second = np.where(both, first, 0), np.where(both, second, 0)
            sizes = np.sqrt((first**2).sum((0, 1)) * (second**2).sum((0, 1))).clip(1e-12)
            chance = np.minimum(2 * np.sqrt(lag / both.sum((0, 1)).clip(1)), 0.2 * np.sqrt(lag))
            if ((first * second).sum((0, 1)) / sizes > np.maximum(chance, 0.1)).any():
                return True
        return False


def _polynomial_residual(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """What the best polynomial leaves of `y`, up to the third degree as the points allow."""
    columns = [np.ones(len(x))]
    for degree in (1, 2, 3):
        if degree == 1 or math.comb(x.shape[1] + degree, degree) <= min(len(x) / 5, 100):
            products = combinations_with_replacement(x.T, degree)
            columns += [np.prod(factors, 0) for factors in products]
    design = np.column_stack(columns)
    return y - design @ np.linalg.lstsq(design, y)[0]
