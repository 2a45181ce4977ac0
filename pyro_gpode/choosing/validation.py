"""The rows that candidates do not train on, and how well each forecasts them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pyro_gpode.data.holdout import ENOUGH_SEQUENCES
from pyro_gpode.data.scaling import held_inputs
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError
from pyro_gpode.prediction.baselines import Autoregression
from pyro_gpode.prediction.calibration import Calibration
from pyro_gpode.prediction.forecast import forecast
from pyro_gpode.prediction.metrics import crps, gaussian_crps
from pyro_gpode.prediction.origins import Origins
from pyro_gpode.prediction.posterior import Posterior
from pyro_gpode.prediction.questions import from_context
from pyro_gpode.tables import COUNTS

KEPT_BACK, MOST_KEPT_BACK = 0.25, 2000
"""The share of each sequence's rows, or of the sequences if there are many; and a limit in rows."""

LEAST_KEPT_BACK = 6
"""Fewer rows than this cannot tell candidates apart."""

SAMPLES, MOST_ORIGINS, ROWS_FORECAST = 64, 24, 1500
"""Long horizons get fewer origins, so that about so many rows are forecast."""

MOST_PAST = 36
"""Rows given to each forecast."""


@dataclass(frozen=True)
class Score:
    by_origin: np.ndarray
    """The CRPS, with each channel divided by its spread."""
    calibration: Calibration

    @property
    def crps(self) -> float:
        return float(self.by_origin.mean())


@dataclass(frozen=True)
class Validation:
    fitted_rows: np.ndarray
    """`(sequence, time)`: the rows that candidates train on."""
    training: Sequences
    origins: Origins
    horizon: int
    spread: np.ndarray
    trends: bool
    """Whether most of the rows kept back lie outside the range of those before, in some channel."""

    @classmethod
    def of(cls, data: Sequences, horizon: int, least: float) -> Validation | None:
        """None with under `least` rows to keep back. The horizon leaves room for a few origins."""
        rows = data.observed.sum(1)
        if len(data) >= ENOUGH_SEQUENCES:
            held = np.arange(len(data))[::-1] % round(1 / KEPT_BACK) == 0
            trained = np.where(held, 0, rows)
            first = np.where(held, (rows // 4).clip(1, MOST_PAST), rows)
        else:
            first = trained = rows - np.minimum((KEPT_BACK * rows).astype(int), MOST_KEPT_BACK)
        left = rows - first
        fitted_rows = (data.observed.cumsum(1) - data.observed < trained[:, None]) & np.isfinite(
            data.t
        )
        kept = fitted_rows.any(1)
        training = Sequences(data.y, data.t, held_inputs(data), data.labels)[kept].packed(
            fitted_rows[kept]
        )
        if left.sum() < max(least, LEAST_KEPT_BACK) or np.isnan(
            training.packed(training.observed).spacing
        ):
            return None
        horizon = min(horizon, max(1, 2 * int(left.max()) // 3))
        count = int(np.clip(ROWS_FORECAST // horizon, 4, MOST_ORIGINS))
        origins = Origins.of(data, first, horizon, count, MOST_PAST)
        spread = np.nanstd(data.y[data.observed], 0)
        before, after = data.y[data.observed & fitted_rows], data.y[data.observed & ~fitted_rows]
        outside = (after < np.fmin.reduce(before)) | (after > np.fmax.reduce(before))
        trends = bool((outside.mean(0) > 0.5).any())
        return cls(fitted_rows, training, origins, horizon, np.where(spread > 0, spread, 1), trends)

    @property
    def independent_forecasts(self) -> float:
        """About how many of the overlapping forecasts could have gone another way."""
        rows = self.origins.distinct / len(self.spread)
        return min(len(self.origins.context), 2 * rows / self.horizon)

    def score(self, posterior: Posterior) -> Score | None:
        """None if the forecasts blow up."""
        windows, scaling = self.origins.windows, posterior.model.scaling
        try:
            seed = posterior.model.plan.seed
            question = from_context(posterior, windows, self.origins.context)
            samples = forecast(posterior, question, SAMPLES, seed).samples
        except NumericalError:
            return None
        by_origin = self._by_origin(crps(samples, windows.y))
        if posterior.model.plan.likelihood in COUNTS:
            return Score(by_origin, Calibration())  # stretched counts would skip whole numbers
        with np.errstate(all="ignore"):  # padding
            drawn = scaling.channel_units.to_model(scaling.select(samples))
            errors = (scaling.values(windows) - drawn.mean(0)) / drawn.std(0, ddof=1)
        errors = self.origins.by_rows_ahead(np.where(np.isfinite(errors), errors, np.nan))
        return Score(by_origin, Calibration.of(errors, self.origins.distinct))

    def autoregression_crps(self) -> float:
        windows, context = self.origins.windows, self.origins.context
        fitted = Autoregression.of(self.training, int(context.max()))
        mean, variance = fitted.forecast(windows, windows.context_rows(context))
        return float(self._by_origin(gaussian_crps(mean, variance, windows.y)).mean())

    def _by_origin(self, distances: np.ndarray) -> np.ndarray:
        return np.nanmean(self.origins.by_rows_ahead(distances / self.spread), (1, 2))
