"""Correct a forecast's spread by what its backtests showed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import optimize

PRIOR_SPREAD = 0.3
"""Of the logarithm of the factor. With few independent errors the model's own spread stands."""

NARROWING_SPREAD = 0.06
"""Below 1. A winner's errors are small partly by luck, and too sure is the worse fault."""

TAIL_FREEDOM = 8
"""Errors are scored as a Student-t, so that one wild value does not widen every forecast."""

LEAST_CHANGE = 0.05
"""A smaller correction is no correction."""


@dataclass(frozen=True)
class Calibration:
    """Factors on the spread one row ahead and `horizon` rows ahead, joined by a power law.

    Each path's distance from the mean is stretched, so paths stay as smooth as they were.
    """

    near: float = 1.0
    far: float = 1.0
    horizon: float = 1

    @classmethod
    def of(cls, errors: np.ndarray, distinct: int) -> Calibration:
        """`errors` is `(origin, rows ahead, channel)`, in standard deviations of the forecast.

        Origins may overlap, and `distinct` counts the different values behind the errors.
        """
        present, horizon = np.isfinite(errors), errors.shape[1]
        ahead = np.broadcast_to(np.arange(1, horizon + 1)[:, None], errors.shape)[present]
        weight = min(distinct, present.sum()) / _correlation_length(errors) / max(1, present.sum())

        def cost(logarithms: np.ndarray) -> float:
            factor = cls(np.exp(logarithms[0]), np.exp(logarithms[1]), horizon).factor(ahead)
            squares = (errors[present] / factor) ** 2 / (TAIL_FREEDOM - 2)
            misfit = np.log(factor) + (TAIL_FREEDOM + 1) / 2 * np.log1p(squares)
            spreads = np.where(logarithms > 0, PRIOR_SPREAD, NARROWING_SPREAD)
            return weight * misfit.sum() + np.square(logarithms / spreads).sum() / 4

        best = optimize.minimize(cost, np.zeros(2)).x
        if abs(best).max() < LEAST_CHANGE:
            return cls()
        near, far = np.exp(best).tolist()
        return cls(near, far, horizon)

    @property
    def corrects(self) -> bool:
        return (self.near, self.far) != (1, 1)

    def factor(self, ahead: np.ndarray) -> np.ndarray:
        """At so many rows past the context. It is 1 within it, and stays `far` past the horizon."""
        way = np.log(np.clip(ahead, 1, self.horizon)) / np.log(max(self.horizon, 2))
        return (self.near ** (1 - way) * self.far**way) ** np.clip(ahead, 0, 1)

    def stretched(self, samples: np.ndarray, ahead: np.ndarray) -> np.ndarray:
        """`(sample, sequence, time, coordinate)`, given `(sequence, time)`."""
        centre = samples.mean(0)
        return centre + self.factor(ahead)[..., None] * (samples - centre)


def _correlation_length(errors: np.ndarray) -> float:
    """How many successive errors say as much about the spread as one independent error."""
    length = 1.0
    for lag in range(1, errors.shape[1]):
        first, second = errors[:, :-lag], errors[:, lag:]
        both = np.isfinite(first * second)
        sizes = np.square(first[both]).sum() * np.square(second[both]).sum()
        if sizes > 0:
            length += 2 * (1 - lag / errors.shape[1]) * (first[both] @ second[both]) ** 2 / sizes
    return length
