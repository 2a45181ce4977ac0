"""The scale of a channel that has never been below 0, and comes near it.

Above a knee `k`, which lies under all positive values seen, the scale is the identity. Below, a
model's value `v` stands for `k^2 / (2 k - v)`, which is positive and has the same slope at the
knee. So a fit is the same with the scale as without it, and only its lower tail is bent.

Half of the knee is taken for the limit of detection. A channel that has held a 0 keeps its plain
scale, and its likelihood is censored at that limit instead: a value under it reads 0.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

Array = np.ndarray

NEAR = 1.0
"""In standard deviations: how close to 0 a channel has to come."""

SECOND_DIFFERENCE = 0.6745 * 6**0.5
"""Its median size under white noise of unit spread."""

NOISE_FREE_SHARE = 1e-3

LEAST_KNEE = 1e-6
"""In standard deviations."""


@dataclass(frozen=True)
class Positive:
    knees: Array
    """`(channel,)`, and 0 for one that may be negative."""
    has_zeros: Array

    @classmethod
    def from_values(cls, y: Array) -> Positive:
        """From `(sequence, time, channel)`. A knee lies under the noise too, so that it hardly
        moves a forecast that falls towards 0."""
        knees, least, spread = [], np.nanmin(y, (0, 1)), np.nanstd(y, (0, 1))
        for values in np.moveaxis(y, 2, 0):
            bends = abs(np.concatenate([np.diff(one[np.isfinite(one)], 2) for one in values]))
            noise = np.median(bends[bends > 0]) / SECOND_DIFFERENCE if bends.any() else 0
            knees.append(min(values[values > 0].min(initial=np.inf), noise))
        applies = (least >= 0) & (least <= NEAR * spread)
        return cls(np.maximum(knees, LEAST_KNEE * spread) * applies, least == 0)

    @property
    def limits(self) -> Array:
        """Of detection, and NaN for a channel that is not censored."""
        return np.where(self.has_zeros, self.knees / 2, np.nan)

    def unless(self, is_negative: Array) -> Positive:
        """Without the channels that have now been seen below 0."""
        return Positive(self.knees * ~is_negative, self.has_zeros & ~is_negative)

    @property
    def without_noise(self) -> Positive:
        """For noise-free values, which have to follow a decay far below the noise."""
        return Positive(NOISE_FREE_SHARE * self.knees, self.has_zeros)

    def to_user(self, values: Array) -> Array:
        values = np.where(values < self.limits, 0, values)
        is_low = self._is_bent(values)
        low = self.knees**2 / np.where(is_low, 2 * self.knees - values, 1)
        return np.where(is_low, low, values)

    def keeping_sums(self, values: Array, sums: Array) -> Array:
        """As `to_user`, with these `(sum, channel)` weighted sums unchanged. What lifts one channel
        to 0 is taken from the others in proportion to their sizes."""
        lifted = self.to_user(values)
        is_off = ((lifted - values) @ sums.T != 0).any(-1) & np.isfinite(values).all(-1)
        shares = abs(lifted[is_off])[..., None] * sums.T
        excess = (lifted - values)[is_off] @ sums.T
        lifted[is_off] -= (shares @ np.linalg.pinv(sums @ shares) @ excess[..., None])[..., 0]
        return lifted

    def to_model(self, y: Array) -> Array:
        """One under the limit of detection counts as 0, and a negative one stays as it is."""
        is_low = (y > 0) & self._is_bent(y)
        if not is_low.any():
            return y
        low = 2 * self.knees - self.knees**2 / np.where(is_low, y, 1)
        return np.where(is_low, low.clip(0), y)

    def log_slope(self, values: Array) -> Array:
        """Of `to_user`, between the limit of detection and the knee."""
        is_low = (values > 0) & self._is_bent(values)
        above, below = (np.where(is_low, part, 1) for part in (self.knees, 2 * self.knees - values))
        return 2 * np.log(above / below)

    def _is_bent(self, values: Array) -> Array:
        return (values < self.knees) & (self.knees > 0) & ~self.has_zeros
