"""Square-root and logarithmic scales that take any number, so new data always fits them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

POWERS = {"plain": 1.0, "sqrt": 0.5, "log": 0.0}

KNEE_SHARE = 0.01
"""Of the least value, if that is above 0: the curve is then its pure form over all the data."""


@dataclass(frozen=True)
class Curve:
    """Box and Cox's power of `|y| + knee`, with the sign of `y` (John and Draper, 1980)."""

    power: float
    knee: np.ndarray

    @classmethod
    def of(cls, scale: str, y: np.ndarray) -> Curve:
        """For `(row, channel)`. A measured 0 is taken to lie below the least value above it."""
        least = np.where(abs(y) > 0, abs(y), np.inf).min(0)
        return cls(POWERS[scale], least * np.where(np.nanmin(y, 0) > 0, KNEE_SHARE, 0.5))

    def bend(self, y: np.ndarray) -> np.ndarray:
        logarithm = np.log1p(abs(y) / self.knee)
        return np.sign(y) * (
            np.expm1(self.power * logarithm) / self.power if self.power else logarithm
        )

    def straighten(self, bent: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.sign(bent) * self.knee * np.expm1(self._logarithm(bent))

    def log_slope(self, bent: np.ndarray) -> np.ndarray:
        """The logarithm of the derivative of `bend`, at its results."""
        return (self.power - 1) * self._logarithm(bent) - np.log(self.knee)

    def _logarithm(self, bent: np.ndarray) -> np.ndarray:
        return np.log1p(self.power * abs(bent)) / self.power if self.power else abs(bent)
