"""Frames as the scenes see them: with a colour axis, and in steady light."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pyro_gpode.data.sequences import Sequences

DARK = 0.05
"""Darker pixels say little about the light."""

AGREEMENT = 0.2
"""Under another light, most pixels change by the same factor, give or take this share."""

STRETCH = 16
"""A sequence's look and light are taken to stay the same over so many frames."""

SHAKE, SHAKE_SHARE = 0.25, 0.3
"""A camera moves if shifts of so many pixels explain this share of the frames' changes."""


@dataclass(frozen=True)
class Film:
    """The rows of the data that hold a frame, one sequence after another."""

    frames: np.ndarray
    """`(frame, colour, height, width)`."""
    t: np.ndarray
    owners: np.ndarray

    @classmethod
    def of(cls, data: Sequences, background: np.ndarray | None = None) -> Film:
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
        """Whether the changes look like shifts of the whole picture."""
        if min(self.median.shape[-2:]) < 2:
            return False
        slopes = np.stack(np.gradient(self.median, axis=(-2, -1))).reshape(2, -1).T
        changes = (self.frames - self.median).reshape(len(self.frames), -1).T
        shifts = np.linalg.lstsq(slopes, changes)[0]
        explained = np.square(slopes @ shifts).sum() / max(np.square(changes).sum(), 1e-12)
        if shifts.std(1).max() > SHAKE and explained > SHAKE_SHARE:
            return True
        return self._far_shifts()

    def _far_shifts(self) -> bool:
        """By phase correlation, in which a still background's fine detail outvotes any object."""
        spectra = np.fft.rfft2(self.frames[:: len(self.frames) // 20 + 1].mean(1))
        cross = spectra[1:] * spectra[:1].conj()
        correlation = np.fft.irfft2(cross / abs(cross).clip(1e-9)).reshape(len(cross), -1)
        textured = np.median(abs(np.diff(self.frames[0]))) > 0
        changed = np.mean(self.frames.std(0) > self.frames[0].std() / 4)
        return bool(textured and changed > 0.5 and np.mean(correlation.argmax(1) > 0) > 0.5)
