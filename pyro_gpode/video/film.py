"""Frames as the scenes see them: with a colour axis, and in steady light."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pyro_gpode.data.sequences import Sequences

DARK = 0.05
"""Darker pixels say little about the light."""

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
            background = np.median(np.nan_to_num(frames), 0)
        frames = np.where(np.isnan(frames), background, frames)
        if (lit := background > DARK).mean() > 0.5:
            gains = np.median(frames[:, lit] / background[lit], 1).clip(0.2, 5)
            frames = frames / gains[:, None, None, None]
        return cls(frames.astype(np.float32), data.t[data.observed], data.observed.nonzero()[0])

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
