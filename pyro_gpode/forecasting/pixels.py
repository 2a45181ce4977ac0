"""The decoder's own error: how far real frames lie from those that the model draws for them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.data.uneven import stretches

SHADES, LEVELS = 32, 64
"""The errors of so many ranges of drawn shades are kept, each as so many quantiles."""

WINDOW, MOST_WINDOWS = 8, 48
"""So many frames are redrawn together, and so many such windows of the training data."""

REDRAWS = 8
"""A redrawn frame is the mean of so many."""

LEAST_DRAWS = 60
"""Fewer samples are each given several errors, so that quantiles reach into the tails."""

LEAST_SPREAD = 0.25
"""Of the logarithm of a window's squared error. Clean frames may all be redrawn alike."""

NEGLIGIBLE = 0.01
"""A squared error of this share of the frames' variance surprises nobody."""

Redraw = Callable[[Sequences], np.ndarray]
"""The mean frames of a forecast that is given all the frames."""


@dataclass(frozen=True)
class PixelErrors:
    table: np.ndarray
    """`(shade, level)`: quantiles of a real pixel less a drawn one."""
    floor: float
    usual: float
    spread: float
    """Over the training data, of the logarithm of a window's squared error plus the `floor`."""

    @classmethod
    def from_redrawn(cls, trained: Sequences, redraw: Redraw) -> PixelErrors:
        trained = trained.packed(trained.observed)
        lengths = trained.observed.sum(1)
        starts = [(k, row) for k, count in enumerate(lengths) for row in range(0, count, WINDOW)]
        owner, start = np.random.default_rng(0).permutation(starts)[:MOST_WINDOWS].T
        windows = stretches(trained, owner, start, np.minimum(start + WINDOW, lengths[owner]))
        drawn, known = redraw(windows), np.isfinite(windows.y)
        errors, shades = (windows.y - drawn)[known], _shade(drawn[known])
        levels, seen = (np.arange(LEVELS) + 0.5) / LEVELS, np.unique(shades)
        quantiles = np.array([np.quantile(errors[shades == shade], levels) for shade in seen])
        nearest = abs(np.arange(SHADES)[:, None] - seen).argmin(1)
        floor = NEGLIGIBLE * float(np.nanvar(windows.y, (0, 1))[known.any((0, 1))].mean()) + 1e-12
        misfits = _log_misfits(windows, drawn, floor)
        spread = max(float(misfits.std()), LEAST_SPREAD)
        return cls(quantiles[nearest].astype(np.float32), floor, float(misfits.mean()), spread)

    @property
    def share_missed(self) -> float:
        """The usual squared error of a redrawn frame, over that of the mean image."""
        return NEGLIGIBLE * (float(np.exp(self.usual)) / self.floor - 1)

    def surprise(self, data: Sequences, given: np.ndarray, redraw: Redraw) -> np.ndarray:
        """`(sequence,)`: how badly the last frames given are redrawn, in standard units."""
        windows = data.packed(given & (given[:, ::-1].cumsum(1)[:, ::-1] <= WINDOW))
        return (_log_misfits(windows, redraw(windows), self.floor) - self.usual) / self.spread

    def variance(self, samples: np.ndarray) -> np.ndarray:
        """What the errors add to that of the samples."""
        squares = np.square(self.table).mean(1)
        total = np.zeros_like(samples[0])
        for sample in samples:
            total += squares[_shade(sample)]
        return total / len(samples)

    def added_to(self, samples: np.ndarray) -> np.ndarray:
        """At least `LEAST_DRAWS` draws of real pixels, from `(sample, ...)` of drawn ones."""
        samples = samples.repeat(-(-LEAST_DRAWS // len(samples)), 0)
        # Evenly spread levels are steadier than random ones, and the samples are in no order.
        levels = np.random.default_rng(0).permutation(len(samples)) + 0.5
        levels = (levels * LEVELS / len(samples)).astype(int)
        for sample, level in zip(samples, levels, strict=True):
            sample += self.table[:, level][_shade(sample)]
        return samples.clip(0, 1, out=samples)


def _shade(pixels: np.ndarray) -> np.ndarray:
    """The ranges are finer near black, where a faint trace may stand for a line."""
    return (np.sqrt(np.nan_to_num(pixels).clip(0, 1)) * (SHADES - 0.001)).astype(np.uint8)


def _log_misfits(windows: Sequences, drawn: np.ndarray, floor: float) -> np.ndarray:
    squares = np.square(windows.y - drawn).reshape(len(windows), -1)
    return np.log(np.nanmean(squares, 1, dtype=float) + floor)
