"""What a user might pick instead: an autoregression, and last season's value.

The first counts in rows, and the second in time. Both give each value a Gaussian forecast.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pyro_gpode.data.scaling import held_inputs
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.models.images.base import principal_axes, some_of

MOST_LAGS, ROWS_PER_LAG = 24, 8
MOST_COEFFICIENTS, MOST_ROWS = 400, 20_000
"""For each channel. They keep the fit to a second or so."""

COMPONENTS, COMPONENT_FRAMES = 16, 2000
"""Of images, from so many frames."""

SAME_SPACING = 1.4
"""Spacings within this factor count as the same."""

LARGEST = 1e6
"""In standard deviations. An unstable autoregression is stopped here, and still loses."""

Gaussians = tuple[np.ndarray, np.ndarray]
"""Means and variances, each `(sequence, time, channel)`."""


@dataclass(frozen=True)
class Autoregression:
    """Least squares on `lags` past rows, and on the inputs of this row and `lags - 1` before it."""

    lags: int
    coefficients: np.ndarray
    covariance: np.ndarray
    centre: np.ndarray
    spread: np.ndarray
    """This and `centre` standardize the channels and then the inputs."""

    @classmethod
    def fitted(cls, data: Sequences, context: int) -> Autoregression:
        """AIC picks the number of lags, up to `context`."""
        channels = data.y.shape[2]
        columns = np.concatenate([data.y, held_inputs(data)], -1)
        rows = columns[np.isfinite(data.t)]
        centre, spread = np.nanmean(rows, 0), np.nanstd(rows, 0)
        spread = np.where(spread > 0, spread, 1)
        columns, width = (columns - centre) / spread, columns.shape[-1]
        most = min(MOST_LAGS, context, len(rows) // ROWS_PER_LAG, MOST_COEFFICIENTS // width)
        most = min(most, data.t.shape[1] - 1)
        while len(windows := _complete_windows(columns, most)) < 2 * (most * width + 1) and most:
            most -= 1
        best = np.inf, cls(0, np.zeros((1, channels)), np.eye(channels), centre, spread)
        for lags in range(1, most + 1):
            design, target = _design(windows, lags, channels), windows[:, -1, :channels]
            coefficients = np.linalg.lstsq(design, target)[0]
            residuals = target - design @ coefficients
            covariance = residuals.T @ residuals / len(residuals) + 1e-12 * np.eye(channels)
            criterion = len(residuals) * np.linalg.slogdet(covariance)[1] + 2 * coefficients.size
            if criterion < best[0]:
                best = criterion, cls(lags, coefficients, covariance, centre, spread)
        return best[1]

    def forecast(self, data: Sequences, given: np.ndarray) -> Gaussians:
        """From the rows that `given` marks. A gap among them is filled by the forecast itself."""
        channels, lags = data.y.shape[2], self.lags
        known = np.where(given[..., None], data.y, np.nan)
        columns = (np.concatenate([known, held_inputs(data)], -1) - self.centre) / self.spread
        columns = np.pad(columns, [(0, 0), (lags, 0), (0, 0)])
        for row in np.flatnonzero(np.isnan(columns).any((0, 2))):
            predicted = (
                _design(columns[:, row - lags : row + 1], lags, channels) @ self.coefficients
            )
            values = columns[:, row, :channels]
            np.copyto(values, predicted.clip(-LARGEST, LARGEST), where=np.isnan(values))
        ahead = rows_ahead(given)
        variance = self._variances(int(ahead.max()))[ahead - 1]
        centre, spread = self.centre[:channels], self.spread[:channels]
        return columns[:, lags:, :channels] * spread + centre, variance * spread**2

    def _variances(self, count: int) -> np.ndarray:
        """`(rows ahead, channel)`, from the response to each row's shock."""
        channels = len(self.covariance)
        responses = np.zeros((channels, self.lags + count, channels))
        responses[:, self.lags] = np.linalg.cholesky(self.covariance).T
        for row in range(1, count):
            past = responses[:, row : row + self.lags].reshape(channels, -1)
            response = past @ self.coefficients[: self.lags * channels]
            responses[:, row + self.lags] = response.clip(-LARGEST, LARGEST)
        return np.square(responses[:, self.lags :]).sum(0).cumsum(0)


def by_autoregression(trained: Sequences, data: Sequences, given: np.ndarray) -> Gaussians:
    """Each sequence by a model with no more lags than it has rows given. A longer one would take
    the mean for the rows that it lacks, and lose for that alone."""
    counts, (means, variances) = given.sum(1), np.zeros((2, *data.y.shape))
    is_left = np.ones(len(counts), bool)
    while is_left.any():
        fitted = Autoregression.fitted(trained, int(counts[is_left].max()))
        suits = is_left & (counts >= fitted.lags)
        means[suits], variances[suits] = (part[suits] for part in fitted.forecast(data, given))
        is_left &= ~suits
    return means, variances


def by_components(trained: Sequences, data: Sequences, given: np.ndarray) -> np.ndarray | None:
    """The mean frames by an autoregression on principal components, if `at_spacing_of` allows."""
    frames = trained.y[trained.observed].reshape(trained.observed.sum(), -1)
    frames = frames[some_of(len(frames), COMPONENT_FRAMES)]
    centre = np.nansum(frames, 0) / np.isfinite(frames).sum(0).clip(1)
    axes = principal_axes(np.nan_to_num(frames - centre).astype(np.float32), COMPONENTS)[0]

    def components(of: Sequences) -> Sequences:
        changes = (np.nan_to_num(y.reshape(len(y), -1) - centre) @ axes.T for y in of.y)
        return Sequences(np.where(of.observed[..., None], list(changes), np.nan), of.t, of.u)

    asked = components(data)
    if (alike := at_spacing_of(components(trained), asked)) is None:
        return None
    ahead = by_autoregression(alike, asked, given)[0]
    return (centre + ahead.astype(np.float32) @ axes).clip(0, 1).reshape(data.y.shape)


def seasonal_naive(
    trained: Sequences, data: Sequences, given: np.ndarray, period: float, history: Sequences
) -> Gaussians:
    """The last value at the same phase, or the training mean where there is none.

    Before a sequence's first row, it looks at the rows of that name in the `history`.
    """
    rows, season = trained.y[trained.observed], max(1, round(period / trained.spacing))
    variance = np.nanvar(rows, 0)
    squares = np.square(trained.y[:, season:] - trained.y[:, :-season])
    # One pair of independent values stands in where the data holds no two seasons.
    change = (np.nansum(squares, (0, 1)) + 2 * variance) / (np.isfinite(squares).sum((0, 1)) + 1)
    means, variances = np.full_like(data.y, np.nan), np.zeros_like(data.y)
    places = {name: place for place, name in enumerate(history.labels.ids)}
    for k, name in enumerate(data.labels.ids):
        t, y, real = data.t[k, given[k]], data.y[k, given[k]], np.isfinite(data.t[k])
        if (own := places.get(name)) is not None:
            earlier = history.observed[own] & (history.t[own] < data.t[k, 0])
            t, y = np.append(history.t[own, earlier], t), np.vstack([history.y[own, earlier], y])
        if len(t):
            slack = np.nan_to_num(data.spacing, nan=trained.spacing) / 2
            back = np.ceil((data.t[k, real] - t[-1] - slack) / period).clip(1)
            then = data.t[k, real] - back * period
            nearest = np.searchsorted((t[1:] + t[:-1]) / 2, then)
            is_near = (abs(t[nearest] - then) <= slack)[:, None]
            means[k, real], variances[k, real] = (
                np.where(is_near, y[nearest], np.nan),
                back[:, None] * change,
            )
    never = np.isnan(means)
    return np.where(never, np.nanmean(rows, 0), means), np.where(never, variance, variances)


def at_spacing_of(trained: Sequences, data: Sequences) -> Sequences | None:
    """The training data with rows as far apart as those of `data`. None if it has too few."""
    ratio = np.nan_to_num(data.spacing / trained.spacing, nan=1)
    if ratio < 1 / SAME_SPACING:
        return None
    if ratio < SAME_SPACING:
        return trained
    t = trained.t[:, :1] + data.spacing * np.arange(int(trained.t.shape[1] / ratio) + 1)
    y, u = (np.full((*t.shape, part.shape[2]), np.nan) for part in (trained.y, trained.u))
    for k, inputs in enumerate(held_inputs(trained)):
        real, inside = np.isfinite(trained.t[k]), t[k] <= np.nanmax(trained.t[k])
        rows = np.searchsorted(trained.t[k, real], t[k, inside] + trained.spacing / 2, "right") - 1
        y[k, inside], t[k, ~inside] = trained.y[k, rows], np.nan
        # An input acts up to the next row that is kept.
        u[k, inside] = (
            np.add.reduceat(inputs[real], rows) / np.diff(rows, append=real.sum()).clip(1)[:, None]
        )
    return Sequences(y, t, u, trained.labels)


def strongest_season(data: Sequences) -> int:
    """The lag, in rows, at which the data is most like itself after first being unlike. Else 1."""
    values = (data.y - np.nanmean(data.y, (0, 1))) / np.nanstd(data.y, (0, 1)).clip(1e-300)
    values, length = np.nan_to_num(values), values.shape[1]
    power = np.square(abs(np.fft.rfft(values, 2 * length, axis=1))).sum((0, 2))
    correlation = np.fft.irfft(power)[: length // 2 + 1]
    rising = np.flatnonzero(np.diff(correlation) > 0)
    return int(rising[0] + correlation[rising[0] :].argmax()) if len(rising) else 1


def rows_ahead(given: np.ndarray) -> np.ndarray:
    """`(sequence, time)`: how far each row lies past the last given one; at least 1."""
    rows = np.arange(given.shape[1])
    return (rows - (given * rows).max(1, keepdims=True)).clip(1)


def _complete_windows(columns: np.ndarray, lags: int) -> np.ndarray:
    """`(window, lags + 1, column)`: runs of rows in which nothing is missing."""
    complete = sliding_window_view(np.isfinite(columns).all(-1), lags + 1, 1).all(-1)
    sequence, first = np.argwhere(complete)[:: complete.sum() // MOST_ROWS + 1].T
    return columns[sequence[:, None], first[:, None] + np.arange(lags + 1)]


def _design(windows: np.ndarray, lags: int, channels: int) -> np.ndarray:
    end = windows.shape[1]
    past, inputs = windows[:, end - 1 - lags : -1, :channels], windows[:, end - lags :, channels:]
    parts = past.reshape(len(windows), -1), inputs.reshape(len(windows), -1)
    return np.hstack([*parts, np.ones((len(windows), 1))])
