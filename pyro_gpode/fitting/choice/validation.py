"""The rows that candidates do not train on, and how well each forecasts them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from pyro_gpode.data.holdout import ENOUGH_SEQUENCES
from pyro_gpode.data.scaling import held_inputs
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError
from pyro_gpode.forecasting.baselines import Autoregression, by_autoregression
from pyro_gpode.forecasting.forecast import Forecast
from pyro_gpode.forecasting.metrics import crps, gaussian_crps
from pyro_gpode.forecasting.origins import Origins
from pyro_gpode.forecasting.posterior import Posterior
from pyro_gpode.forecasting.questions import from_context
from pyro_gpode.forecasting.sampling import forecast
from pyro_gpode.solvers.runaways import MOST_LOST

PARTS, MOST_KEPT_BACK = 4, 2000
"""One of so many parts is kept back, of each sequence or of many; and a limit in rows."""

SAMPLES, MOST_ORIGINS, ROWS_FORECAST = 32, 24, 1500
"""Long horizons get fewer origins, so that about so many rows are forecast."""

MOST_PAST = 36
"""Rows given to each forecast."""

FEW = MOST_LOST / 4
"""The share of its paths that a candidate may lose. Trials are short and have few draws, so one
that came close to the limit would have its longer forecasts refused."""

ASTRAY = 2.0
"""In spreads of a channel: the root mean square error of a path that is always on the wrong side of
the mean. Paths that miss the fitted rows by more have left the data."""


@dataclass(frozen=True)
class Validation:
    fitted_rows: np.ndarray
    """`(sequence, time)`: the rows that candidates train on."""
    training: Sequences
    origins: Origins
    horizon: int

    @classmethod
    def kept_back(cls, data: Sequences, horizon: int, least: float, part: int = 0) -> Self | None:
        """Of the last `part`, or an earlier one. None with under `least` rows to keep back. The
        horizon leaves room for a few origins."""
        rows, before = data.observed.sum(1), data.observed.cumsum(1) - data.observed
        if len(data) >= ENOUGH_SEQUENCES:
            every = max(PARTS, math.ceil(len(data) / MOST_ORIGINS))
            is_held = np.arange(len(data))[::-1] % every == part
            begin, end = np.where(is_held, 0, rows), rows
            first = np.where(is_held, (rows // PARTS).clip(1, MOST_PAST), rows)
        else:
            length = np.minimum(rows // PARTS, MOST_KEPT_BACK)
            first = begin = rows - (part + 1) * length
            end = begin + length
        is_earlier, is_later = before < begin[:, None], (before >= end[:, None]) & data.observed
        fitted_rows, left = (is_earlier | is_later) & np.isfinite(data.t), end - first
        kept, whole = fitted_rows.any(1), Sequences(data.y, data.t, held_inputs(data), data.labels)
        training = whole[kept].packed(fitted_rows[kept])
        if left.sum() < least:
            return None
        if np.isnan(training.packed(training.observed).spacing):
            return None
        horizon = min(horizon, max(1, 2 * int(left.max()) // 3))
        count = int(np.clip(ROWS_FORECAST // horizon, 4, MOST_ORIGINS))
        so_far = whole.packed(np.isfinite(data.t) & (before < end[:, None])) if part else whole
        origins = Origins.spread_over(so_far, first, horizon, count, MOST_PAST)
        return cls(fitted_rows, training, origins, horizon)

    @classmethod
    def of_fitted_rows(cls, data: Sequences, context: int) -> Validation:
        """With nothing kept back, a forecast still shows whether a candidate's paths run away."""
        rows = data.observed.sum(1)
        first, horizon = np.minimum(context, rows - 1), min(int(rows.max()), ROWS_FORECAST // 8)
        return cls(
            np.isfinite(data.t),
            data,
            Origins.spread_over(data, first, horizon, 8, context),
            horizon,
        )

    def forecast(self, posterior: Posterior) -> Forecast | None:
        """None if its paths run away."""
        try:
            question = from_context(posterior, self.origins.windows, self.origins.context)
            found = forecast(posterior, question, SAMPLES, posterior.model.plan.seed)
        except NumericalError:
            return None
        return None if found.ran_away > FEW else found

    def score(self, found: Forecast | None) -> float:
        """The CRPS, with each channel divided by its spread."""
        if found is None:
            return math.inf
        return self._mean(crps(found.samples, self.origins.windows.y))

    @cached_property
    def autoregression(self) -> Autoregression:
        return Autoregression.fitted(self.training, int(self.origins.context.max()))

    @cached_property
    def baseline(self) -> float:
        """The autoregression's score."""
        windows = self.origins.windows
        given = windows.context_rows(self.origins.context)
        return self._mean(
            gaussian_crps(*by_autoregression(self.training, windows, given), windows.y)
        )

    @property
    def spread(self) -> np.ndarray:
        """The unit of each channel's errors."""
        spread = np.nanstd(self.training.y[self.training.observed], 0)
        return np.where(spread > 0, spread, 1)

    def _mean(self, distances: np.ndarray) -> float:
        by_rows_ahead = self.origins.by_rows_ahead(distances / self.spread)
        return float(np.nanmean(by_rows_ahead, (1, 2)).mean())


def goes_astray(posterior: Posterior, data: Sequences) -> bool:
    """Whether paths miss the fitted rows by more than any that spreads as the data does.

    Half of a short sequence is given. From its first few rows, which may lie in the noise, even
    the true field of something that grows would overshoot.
    """
    half = min(int(data.observed.sum(1).max()) // 2, MOST_PAST)
    later = Validation.of_fitted_rows(data, max(posterior.model.plan.context, half))
    if (found := later.forecast(posterior)) is None:
        return True
    errors = (found.noise_free - later.origins.windows.y) / later.spread
    return bool(np.sqrt(np.nanmean(np.square(errors[:, ~found.given]))) > ASTRAY)
