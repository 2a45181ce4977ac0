"""A forecast of images, whose bands also hold the decoder's own error."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pyro_gpode.forecasting.forecast import Forecast
from pyro_gpode.forecasting.pixels import PixelErrors

PIXELS_AT_ONCE = 200_000


@dataclass(frozen=True)
class FrameForecast(Forecast):
    pixel_errors: PixelErrors | None = None
    """A draw from the prior has none."""

    def quantile(self, levels: float | list[float]) -> np.ndarray:
        if self.pixel_errors is None:
            return super().quantile(levels)
        rows = self.samples.reshape(len(self.samples), self.t.size, -1)
        parts = np.array_split(rows, min(self.t.size, self.mean.size // PIXELS_AT_ONCE + 1), 1)
        found = [np.quantile(self.pixel_errors.added_to(part), levels, axis=0) for part in parts]
        return np.concatenate(found, -2).reshape(*np.shape(levels), *self.mean.shape)

    def _spread_of_mixture(
        self, members: list[Forecast], shares: np.ndarray, mean: np.ndarray
    ) -> np.ndarray:
        """By the law of total variance, since the samples may hold only some of the pixels."""
        squares = [one.std**2 + (one.mean - mean) ** 2 for one in members]
        return np.asarray(np.sqrt(np.average(squares, 0, shares)), mean.dtype)
