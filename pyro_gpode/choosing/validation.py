"""The rows that candidates do not train on, and how well each forecasts them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import stats

from pyro_gpode.choosing.stability import FEW
from pyro_gpode.data.holdout import ENOUGH_SEQUENCES
from pyro_gpode.data.scaling import held_inputs
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError
from pyro_gpode.prediction.baselines import Autoregression
from pyro_gpode.prediction.forecast import forecast
from pyro_gpode.prediction.metrics import crps, gaussian_crps
from pyro_gpode.prediction.origins import Origins
from pyro_gpode.prediction.posterior import Posterior
from pyro_gpode.prediction.questions import from_context

KEPT_BACK, MOST_KEPT_BACK = 0.25, 2000
"""The share of each sequence's rows, or of the sequences if there are many; and a limit in rows."""

LEAST_KEPT_BACK = 6
"""Fewer rows than this cannot tell candidates apart."""

SAMPLES, MOST_ORIGINS, ROWS_FORECAST = 64, 24, 1500
"""Long horizons get fewer origins, so that about so many rows are forecast."""

LEAST_INDEPENDENT = 1.2
"""Forecasts that overlap count as so many independent ones at least. One alone has no spread."""

MOST_PAST = 36
"""Rows given to each forecast."""


@dataclass(frozen=True)
class Validation:
    fitted_rows: np.ndarray
    """`(sequence, time)`: the rows that candidates train on."""
    training: Sequences
    origins: Origins
    horizon: int
    spread: np.ndarray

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
        return cls(fitted_rows, training, origins, horizon, np.where(spread > 0, spread, 1))

    def on(self, data: Sequences) -> Validation:
        """The same cut of other values in the same rows."""
        same = Validation.of(data, self.horizon, 0)
        assert same is not None
        return same

    def confidence(self, gains: np.ndarray) -> float:
        """That a gain at each origin is above 0 on average, by Student's test."""
        # Forecasts that share their rows agree with each other, even if those rows were luck.
        rows = self.origins.distinct / len(self.spread)
        independent = max(LEAST_INDEPENDENT, min(len(self.origins.context), rows / self.horizon))
        error = gains.std() / np.sqrt(independent - 1) + np.finfo(float).tiny
        return float(stats.t.cdf(gains.mean() / error, independent))

    def by_origin(self, posterior: Posterior) -> np.ndarray | None:
        """The CRPS, with each channel divided by its spread; None if paths run away."""
        windows = self.origins.windows
        try:
            question = from_context(posterior, windows, self.origins.context)
            found = forecast(posterior, question, SAMPLES, posterior.model.plan.seed)
        except NumericalError:
            return None
        return None if found.ran_away > FEW else self._by_origin(crps(found.samples, windows.y))

    def autoregression_crps(self) -> float:
        windows, context = self.origins.windows, self.origins.context
        fitted = Autoregression.of(self.training, int(context.max()))
        mean, variance = fitted.forecast(windows, windows.context_rows(context))
        return float(self._by_origin(gaussian_crps(mean, variance, windows.y)).mean())

    def _by_origin(self, distances: np.ndarray) -> np.ndarray:
        return np.nanmean(self.origins.by_rows_ahead(distances / self.spread), (1, 2))
