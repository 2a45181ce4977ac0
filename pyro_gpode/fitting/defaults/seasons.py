"""The pattern that repeats with each season, as a sum of harmonics that is added to the channels.

It is a regression on each row's change from a share of the row before, which allows for errors that
last. Each harmonic has a prior variance of its own, which the evidence may take to 0.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.ndimage import uniform_filter1d

from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.sequences import Sequences

Array = np.ndarray

DAY = 86_400.0
CALENDAR = DAY, 7 * DAY, 365.25 * DAY

LEAST_TURNS, LEAST_ROWS_PER_TURN = 2, 3
"""A season of the calendar is looked for if the data has so many, of so many rows each."""

MOST_HARMONICS, MOST_ROWS = 168, 20_000
ROUNDS, UPDATES = 3, 25

LEAST_GAIN = 5.0
"""In log evidence. Among many harmonics, a few always fit the noise a little."""


@dataclass(frozen=True)
class Pattern:
    frequencies: Array
    weights: Array
    """`(2 * frequency, channel)`: of the sines, and then the cosines."""
    rest: Array
    """`(sequence, time, channel)`: the values less a pattern that was not fitted to them. So it
    holds the pattern's own error, as the rest of new rows will."""
    gain: float
    """In log evidence, over no pattern."""

    def added_to(self, scaling: Scaling) -> Scaling:
        kept = np.asarray(self.weights.reshape(2, len(self.frequencies), -1).any((0, 2)))
        return replace(
            scaling,
            season_frequencies=self.frequencies[kept].tolist(),
            season_weights=self.weights[np.tile(kept, 2)].tolist(),
        )


def of_calendar(data: Sequences) -> tuple[float, ...]:
    """Of the day, the week and the year, those that these dates could show."""
    if not data.labels.dates:
        return ()
    span = np.nanmax(data.t) - np.nanmin(data.t) + data.spacing
    return tuple(
        p for p in CALENDAR if LEAST_ROWS_PER_TURN * data.spacing <= p <= span / LEAST_TURNS
    )


def pattern_of(
    data: Sequences, scaling: Scaling, periods: tuple[float, ...], fitted_rows: Array | None
) -> Pattern:
    """In the model's units, from the last of the `fitted_rows`."""
    frequencies, values = _frequencies(periods, scaling.spacing), scaling.values(data)
    weights, rest, gain = np.zeros((2 * len(frequencies), values.shape[2])), values.copy(), 0.0
    for channel in range(values.shape[2]):
        is_fitted = np.isfinite(values[..., channel]) & (
            True if fitted_rows is None else fitted_rows
        )
        owners, rows = (index[-MOST_ROWS:] for index in is_fitted.nonzero())
        t, y = data.t[owners, rows] - scaling.origin, values[owners, rows, channel]
        gaps = np.where(np.diff(owners) == 0, np.diff(t) / scaling.spacing, np.inf)
        found, leverage, own_gain = _regression(_waves(t, frequencies), y, gaps)
        if own_gain > 0:
            weights[:, channel], gain = found, gain + own_gain
            for sequence, times in enumerate(np.nan_to_num(data.t - scaling.origin)):
                rest[sequence, :, channel] -= _waves(times, frequencies) @ found
            left = rest[owners, rows, channel]
            # Left out, a row would pull the pattern less. Only its short-lived part pulls at all.
            quick = left - uniform_filter1d(left, math.ceil(max(periods) / scaling.spacing))
            rest[owners, rows, channel] += quick * leverage / (1 - leverage)
    return Pattern(frequencies, weights, rest, gain)


def _frequencies(periods: tuple[float, ...], spacing: float) -> Array:
    """Each period's multiples, as far as the rows can show them, and none of them twice."""
    found: list[float] = []
    for period in sorted(periods):
        count = min(MOST_HARMONICS, max(1, int(period / spacing / 2 + 0.05)))
        multiples = np.arange(1, count + 1) / period
        found += [f for f in multiples if not np.isclose(f, found, 1e-6, 0).any()]
    return np.array(found)


def _waves(t: Array, frequencies: Array) -> Array:
    angles = 2 * np.pi * t[:, None] * frequencies
    return np.hstack([np.sin(angles), np.cos(angles)])


def _regression(waves: Array, y: Array, gaps: Array) -> tuple[Array, float, float]:
    """The weights, a row's mean leverage, and the gain in log evidence. `gaps` are in rows."""
    nothing = np.zeros(waves.shape[1])
    if len(y) < 2 * LEAST_ROWS_PER_TURN:
        return nothing, 0.0, 0.0
    weights = nothing
    for _ in range(ROUNDS):
        shares = _lasting(y - waves @ weights, gaps)
        design, changes = _changes(waves, shares), _changes(y[:, None], shares)[:, 0]
        weights, determined, evidence = _sparse_ridge(design, changes)
    plain = _changes(y[:, None], _lasting(y, gaps))
    without = -len(plain) / 2 * (math.log(plain.var() + 1e-300) + 1)
    # Each tuned variance costs 1, as in Akaike's criterion.
    return weights, determined / len(y), evidence - without - np.count_nonzero(weights) / 2


def _lasting(errors: Array, gaps: Array) -> Array:
    """The share of each error that is left at the next row."""
    errors, within = errors - errors.mean(), np.isfinite(gaps)
    products = errors[1:][within] @ errors[:-1][within]
    return np.clip(products / (errors @ errors + 1e-300), 1e-6, 0.999) ** gaps.clip(1e-2)


def _changes(columns: Array, shares: Array) -> Array:
    """With the same variance after any gap, and without their mean."""
    spreads = np.sqrt((1 - shares**2) / (1 - np.median(shares) ** 2))
    changes = (columns[1:] - shares[:, None] * columns[:-1]) / spreads[:, None]
    return changes - changes.mean(0)


def _sparse_ridge(design: Array, y: Array) -> tuple[Array, float, float]:
    """MacKay's updates, with one variance for each sine and its cosine. It returns the weights, how
    many of them the data determine, and the log evidence."""
    gram, products, count = design.T @ design, design.T @ y, design.shape[1] // 2
    noise, spreads = y.var() + 1e-12, np.ones(2 * count)
    for _ in range(UPDATES):
        precision = np.eye(2 * count) + spreads[:, None] * gram * spreads / noise
        covariance = np.linalg.inv(precision)
        whitened = covariance @ (spreads * products) / noise
        weights, determined = spreads * whitened, (1 - covariance.diagonal()).clip(1e-12)
        residual_squares = np.square(y - design @ weights).sum()
        fit = residual_squares / noise + whitened @ whitened + len(y) * math.log(noise)
        evidence = -(fit + np.linalg.slogdet(precision)[1]) / 2
        noise = residual_squares / max(len(y) - determined.sum(), 1) + 1e-12
        pairs = (weights**2).reshape(2, -1).sum(0) / determined.reshape(2, -1).sum(0)
        spreads = np.tile(np.sqrt(pairs), 2)
    is_kept = np.tile(determined.reshape(2, -1).sum(0) > 0.1, 2)
    return weights * is_kept, float(determined.sum()), float(evidence)
