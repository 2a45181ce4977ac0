"""A forecast beside the baselines, in the user's units, over the values after the context."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtri

from pyro_gpode.data.angles import nearest, unwrapped
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError
from pyro_gpode.forecasting.baselines import (
    at_spacing_of,
    by_autoregression,
    by_components,
    seasonal_naive,
    strongest_season,
)
from pyro_gpode.forecasting.forecast import Forecast
from pyro_gpode.forecasting.frame_forecast import FrameForecast
from pyro_gpode.forecasting.metrics import covered, crps, gaussian_crps
from pyro_gpode.forecasting.pixels import LEAST_DRAWS
from pyro_gpode.forecasting.verdict import doubts_of_intervals, losses_to_baselines

_LEAST_PROBABILITY = 1e-3
"""A trivial forecast of a pixel is kept this far from certainty."""

SHADE, SHOWS = 1 / 255, 0.1
"""A pixel is known to within the first. It shows something at this share of the contrast."""

MOST_PIXEL_DRAWS, LEAST_PIXELS = 20_000_000, 16

Intervals = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def scored_pixels(data: Sequences, samples: int) -> np.ndarray:
    """The pixels of a flat frame at which intervals are scored: as many as memory allows."""
    count = max(LEAST_PIXELS, MOST_PIXEL_DRAWS // (max(samples, LEAST_DRAWS) * data.t.size))
    return np.sort(np.random.default_rng(0).permutation(data.y[0, 0].size)[:count])


class Scores:
    """What is scored alike for channels and for frames."""

    def __init__(self, forecast: Forecast, trained: Sequences) -> None:
        self.forecast, self.trained, data = forecast, trained, forecast.data
        self.scored = ~np.isnan(data.y) & ~_by_value(forecast.given, data.y)
        if not self.scored.any():
            raise UsageError(
                "The context covers every observed row, so nothing is left to score. Lower "
                "--context."
            )
        self.ahead = (data.observed & ~forecast.given).cumsum(1)
        rows = trained.y[trained.observed]
        counts = (~np.isnan(rows)).sum(0).clip(1).astype(rows.dtype)
        centre = np.nansum(rows, 0) / counts
        self.variance = np.nansum((rows - centre) ** 2, 0) / counts
        self.varies = ~np.isnan(forecast.log_density) & self.scored
        last = np.broadcast_to(centre, data.y[:, 0].shape).copy()
        for k in np.flatnonzero(forecast.given.any(0)):
            np.copyto(last, data.y[:, k], where=~np.isnan(data.y[:, k]) & ~self.scored[:, k])
        self.means = {"model": forecast.mean, "mean": centre, "last": last[:, None]}
        self.variances: dict[str, np.ndarray] = {}
        """Of the baselines that are Gaussian."""

    @cached_property
    def summary(self) -> dict[str, Any]:
        scores = self._point("model")
        scores["mse_per_sample"] = self._mse_per_sample(scores["mse"])
        scores["nll"] = -_mean(self.forecast.log_density[self.varies])
        distances, inside, scored, counted = self._intervals
        scores |= {"crps": _mean(distances[scored]), "coverage90": _mean(inside[counted])}
        trivial = {name: self._trivial(name) for name in self.means if name != "model"}
        return scores | self._details() | {"trivial": trivial}

    def by_sequence(self) -> dict[str, np.ndarray]:
        """The `mse` and the `crps` of each; NaN for one with nothing to score."""
        distances, _, scored, _ = self._intervals
        squares = np.square(self.forecast.mean - self.forecast.data.y)

        def means(values: np.ndarray, counted: np.ndarray) -> np.ndarray:
            return (
                np.ma.array(values, mask=~counted).reshape(len(values), -1).mean(1).filled(np.nan)
            )

        return {"mse": means(squares, self.scored), "crps": means(distances, scored)}

    def by_horizon(self) -> dict[str, list[float]]:
        """The squared error of each forecast, by the number of observed rows since the context."""
        y = self.forecast.data.y
        return {
            name: self._curve((mean - y) ** 2, self.scored) for name, mean in self.means.items()
        }

    def intervals_by_horizon(self) -> dict[str, dict[str, list[float]]]:
        """As `by_horizon`, for the CRPS and the coverage."""
        y, (own_distances, own_inside, scored, counted) = self.forecast.data.y, self._intervals
        distances, inside = {"model": own_distances}, {"model": own_inside}
        with np.errstate(all="ignore"):  # the rows that are not scored
            for name, variance in self.variances.items():
                distances[name] = np.where(
                    self.varies, gaussian_crps(self.means[name], variance, y), 0
                )
                inside[name] = abs(y - self.means[name]) <= ndtri(0.95) * np.sqrt(variance)
        return {
            "crps_by_horizon": {k: self._curve(v, scored) for k, v in distances.items()},
            "coverage90_by_horizon": {k: self._curve(v, counted) for k, v in inside.items()},
        }

    def shortcomings(self, were_fitted: bool) -> list[str]:
        """Rows that `were_fitted` say nothing about how the intervals hold on others."""
        samples = len(self.forecast.samples)
        sentences = losses_to_baselines(self.summary, samples)
        if were_fitted:
            return sentences
        return sentences + doubts_of_intervals(self.summary, int(self.varies.sum()), samples)

    def _curve(self, values: np.ndarray, counted: np.ndarray) -> list[float]:
        def by_rows_ahead(each: np.ndarray) -> np.ndarray:
            return np.bincount(self.ahead.ravel(), each.reshape(self.ahead.size, -1).sum(1))[1:]

        return (
            by_rows_ahead(np.where(counted, values, 0)) / by_rows_ahead(counted).clip(1)
        ).tolist()

    def _point(self, name: str) -> dict[str, float]:
        errors = (self.means[name] - self.forecast.data.y) ** 2
        relative = errors[self.varies] / np.broadcast_to(self.variance, errors.shape)[self.varies]
        return {"mse": _mean(errors[self.scored]), "scaled_mse": _mean(relative)}

    @cached_property
    def _intervals(self) -> Intervals:
        """The CRPS of the values, whether they are covered, and which count for each of the two."""
        raise NotImplementedError

    def _mse_per_sample(self, of_mean: float) -> float:
        raise NotImplementedError

    def _trivial(self, name: str) -> dict[str, float]:
        """The scores of one baseline."""
        raise NotImplementedError

    def _details(self) -> dict[str, Any]:
        return {}


class ChannelScores(Scores):
    """The baselines are Gaussian with their training errors.

    Without a `period`, the seasonal forecast takes the data's strongest. It also sees the earlier
    rows of the `history`, by default the training data.
    """

    def __init__(
        self,
        forecast: Forecast,
        trained: Sequences,
        period: float | None,
        history: Sequences | None,
    ) -> None:
        super().__init__(forecast, trained)
        data = forecast.data
        self.variances = {"mean": self.variance, "last": self._drift()}
        given, path = forecast.given, unwrapped(data, forecast.angles)
        history = unwrapped(history or trained, forecast.angles)
        if (alike := at_spacing_of(trained, data)) is not None:
            name = "autoregression"
            self.means[name], self.variances[name] = by_autoregression(alike, path, given)
        period = period or strongest_season(trained) * trained.spacing
        self.means["seasonal_naive"], self.variances["seasonal_naive"] = seasonal_naive(
            trained, path, given, period, history
        )
        for name in self.variances:  # like the model, they miss an angle by the shorter way
            self.means[name] = nearest(self.means[name], data.y, forecast.angles)

    @cached_property
    def _intervals(self) -> Intervals:
        samples, y = self.forecast.samples, self.forecast.data.y
        return crps(samples, y), covered(samples, y), self.scored, self.varies

    def _mse_per_sample(self, of_mean: float) -> float:
        y = self.forecast.data.y[self.scored]
        return _mean([_mean((sample[self.scored] - y) ** 2) for sample in self.forecast.samples])

    def _trivial(self, name: str) -> dict[str, float]:
        y, scores = self.forecast.data.y, self._point(name)
        mean, truth = np.broadcast_to(self.means[name], y.shape)[self.varies], y[self.varies]
        variance = np.broadcast_to(self.variances[name], y.shape)[self.varies]
        z, share = (truth - mean) / np.sqrt(variance), self.varies.sum() / self.scored.sum()
        return scores | {
            "mse_per_sample": scores["mse"] + _mean(variance) * share,
            "nll": _mean(z * z + np.log(2 * np.pi * variance)) / 2,
            "crps": _mean(gaussian_crps(mean, variance, truth)) * share,
            "coverage90": _mean(abs(z) <= ndtri(0.95)),
        }

    def _details(self) -> dict[str, Any]:
        """The scores of each channel that has values to score."""
        found, (distances, inside, _, _) = self.forecast, self._intervals
        squares, scores = np.square(found.mean - found.data.y), {}
        for k, name in enumerate(found.data.labels.channels):
            if (rows := self.varies[..., k]).any():
                each = {
                    "mse": squares,
                    "nll": -found.log_density,
                    "crps": distances,
                    "coverage90": inside,
                }
                scores[name] = {key: _mean(values[..., k][rows]) for key, values in each.items()}
        return {"by_channel": scores}

    def _drift(self) -> np.ndarray:
        """The mean squared change of the training data over as many rows as each row lies ahead."""
        y = self.trained.packed(self.trained.observed).y
        lags = np.unique(
            np.geomspace(1, max(1, min(self.ahead.max(), y.shape[1] // 2)), 32).round().astype(int)
        )
        table = []
        for lag in lags:
            squares = (y[:, lag:] - y[:, :-lag]) ** 2
            total = (np.nansum(squares, (0, 1)) + 2 * self.variance) / (
                np.sum(~np.isnan(squares), (0, 1)) + 1
            )
            table.append(total)
        return np.array(table)[np.searchsorted(lags, self.ahead).clip(max=len(lags) - 1)]


class FrameScores(Scores):
    """The forecast's samples hold only the `pixels` of each flat frame."""

    def __init__(self, forecast: Forecast, trained: Sequences, pixels: np.ndarray) -> None:
        super().__init__(forecast, trained)
        self.pixels, rows = pixels, trained.y[trained.observed]
        self.variance = np.full_like(self.variance, max(self.variance.mean(), 1e-6))
        self.ground = np.median(np.nan_to_num(rows[:: len(rows) // 500 + 1]), 0)
        if (frames := by_components(trained, forecast.data, forecast.given)) is not None:
            self.means["autoregression"] = frames

    @cached_property
    def _intervals(self) -> Intervals:
        """Any band holds the bare ground of an image, so only pixels that show something count."""
        found, y = self.forecast, self.forecast.data.y
        assert isinstance(found, FrameForecast) and found.pixel_errors is not None
        y, mean, scored = (self._at_pixels(part) for part in (y, found.mean, self.scored))
        distances, inside = np.zeros_like(y), np.zeros_like(scored)
        for k in range(len(y)):
            draws = found.pixel_errors.added_to(found.samples[:, k])
            distances[k], inside[k] = crps(draws, y[k]), covered(draws, y[k], slack=SHADE)
        ground = self.ground.ravel()[self.pixels]
        away = np.maximum(abs(y - ground), abs(mean - ground))
        return distances, inside, scored, scored & (away >= SHOWS * away[scored].max(initial=0))

    def _at_pixels(self, frames: np.ndarray) -> np.ndarray:
        return frames.reshape(*frames.shape[:2], -1)[..., self.pixels]

    def _mse_per_sample(self, of_mean: float) -> float:
        return of_mean + _mean(self.forecast.std[self.scored] ** 2)

    def _trivial(self, name: str) -> dict[str, float]:
        y, scores = self.forecast.data.y, self._point(name)
        mean, truth = np.broadcast_to(self.means[name], y.shape)[self.varies], y[self.varies]
        errors = self._at_pixels(abs(self.means[name] - y))[self._at_pixels(self.scored)]
        p = mean.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        return scores | {
            "mse_per_sample": scores["mse"],
            "nll": -_mean(truth * np.log(p) + (1 - truth) * np.log1p(-p)),
            "crps": _mean(errors),
        }


def _by_value(rows: np.ndarray, like: np.ndarray) -> np.ndarray:
    return rows.reshape(*rows.shape, *[1] * (like.ndim - 2))


def _mean(values: Any) -> float:
    if not np.size(values):
        raise UsageError(
            "Only constant channels have values after the context, so nothing is left to score."
        )
    return float(np.mean(values, dtype=np.float64))
