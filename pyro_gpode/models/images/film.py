"""Frames as the scenes see them: with a colour axis, and in steady light."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from pyro_gpode.data.sequences import Sequences

DARK = 0.05
"""Darker pixels say little about the light."""

AGREEMENT = 0.2
"""Under another light, most pixels change by the same factor, give or take this share."""

STRETCH = 16
"""A sequence's look and light are taken to stay the same over so many frames."""

EVERYWHERE = 0.3
"""Under a moving camera, the median pixel changes by more than this share of the mean change."""

SHAKE, PAIRS, SHIFT_STEPS = 0.25, 20, 5
"""A camera moves if most of so many pairs of frames are shifted by more pixels than the first."""


@dataclass(frozen=True)
class Film:
    """The rows of the data that hold a frame, one sequence after another."""

    frames: np.ndarray
    """`(frame, colour, height, width)`."""
    t: np.ndarray
    owners: np.ndarray

    @classmethod
    def from_data(cls, data: Sequences, background: np.ndarray | None = None) -> Film:
        """Each frame is divided by its brightness relative to the background's."""
        frames = data.y[data.observed]
        frames = frames.reshape(len(frames), -1, *frames.shape[-2:])
        if background is None:
            background = np.median(np.nan_to_num(frames[:: len(frames) // 1000 + 1]), 0)
        frames = np.where(np.isnan(frames), background, frames)
        if (lit := background > DARK).mean() > 0.5:
            ratios = frames[:, lit] / background[lit]
            gains = np.median(ratios, 1, keepdims=True).clip(0.2, 5)
            # Where most pixels disagree, the picture has changed and not the light.
            agree = (abs(ratios - gains) < AGREEMENT * gains).mean(1, keepdims=True) > 0.5
            frames = frames / np.where(agree, gains, 1)[..., None, None]
        frames = frames.astype(np.float32, copy=False)
        return cls(frames, data.t[data.observed], data.observed.nonzero()[0])

    def only(self, frames: np.ndarray) -> Film:
        return Film(self.frames[frames], self.t[frames], self.owners[frames])

    @property
    def stretches(self) -> list[np.ndarray]:
        """The sequences' frames by number, cut into nearly equal parts of at most `STRETCH`."""
        parts = (np.array_split(own, -(-len(own) // STRETCH)) for own in self.sequences)
        return [stretch for stretches in parts for stretch in stretches]

    def by_stretch(self, values: np.ndarray) -> np.ndarray:
        """For each frame, the median of `(frame, ...)` over its stretch."""
        medians = np.empty_like(values)
        for frames in self.stretches if values.size else ():
            medians[frames] = np.median(values[frames], 0)
        return medians

    @cached_property
    def median(self) -> np.ndarray:
        return np.median(self.frames, 0)

    @property
    def sequences(self) -> list[np.ndarray]:
        """Each sequence's frames, by number."""
        return np.split(np.arange(len(self.t)), np.flatnonzero(np.diff(self.owners)) + 1)

    @property
    def camera_moves(self) -> bool:
        """Whether a shift of the whole picture mostly explains how its typical pixel changes. A
        moving object leaves that pixel alone, and no shift explains noise."""
        grey = self.frames.mean(1)
        pairs = [(own[0], later) for own in self.sequences for later in own[1:]]
        pairs = pairs[:: len(pairs) // PAIRS + 1]
        return (
            bool(pairs) and np.mean([_is_shifted(grey[a], grey[b]) for a, b in pairs]).item() > 0.5
        )


def _is_shifted(first: np.ndarray, later: np.ndarray) -> bool:
    """The shift is the best by least squares, near the peak of the phase correlation."""
    cross = np.fft.rfft2(first) * np.fft.rfft2(later).conj()
    correlation, sides = (
        np.fft.irfft2(cross / abs(cross).clip(1e-9), first.shape),
        np.array(first.shape),
    )
    if sides.min() < 2:
        return False
    peak = (
        np.unravel_index(correlation.argmax(), sides.tolist()) + sides // 2
    ) % sides - sides // 2
    first, later = (ndimage.gaussian_filter(frame, 1) for frame in (first, later))
    shift, slopes = peak.astype(float), np.reshape(np.gradient(first), (2, -1)).T
    for _ in range(SHIFT_STEPS):
        left = ndimage.shift(later, shift, order=1, mode="nearest") - first
        shift += np.linalg.lstsq(slopes, left.ravel())[0]
    changes = abs(later - first)
    is_everywhere = np.median(changes) > EVERYWHERE * changes.mean()
    is_explained = np.median(abs(left)) < np.median(changes) / 2
    return bool(abs(shift).max() > SHAKE and is_everywhere and is_explained)
