"""What differs between observing vectors and observing images.

Other code asks an `Observation` for what it needs. A folder whose own work differs by more than
that has a class for each kind, and reads `is_images` once, to pick it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from pyro_gpode.errors import UsageError

if TYPE_CHECKING:
    from torch import Tensor

    from pyro_gpode.data.batch import Batch

DECODED_FRAMES = 6
"""How many frames of an image window are decoded in a step."""

GLIMPSED_FRAMES = 2

REFIT_CONTEXTS, IMAGE_REFIT_CONTEXTS = (1, 3, 9, 27), 4
"""The lengths of segment that a refit tries, in contexts."""

MOST_NAMES = 8
LEAST_SHADE = 1e-3
"""Pure black and white have no logit."""


class Vectors:
    """A few channels in the user's own units. The numbers say how much work each job can afford."""

    name, is_images = "a table", False
    dtype: type = np.float64
    formats: tuple[str, ...] = (".npz", ".csv")
    """That a forecast can be saved in."""
    animations: tuple[str, ...] = ()
    is_bounded = False
    """Whether `bounded` bends the decoder's output, so that it is never linear in the state."""
    is_small = True
    """Whether a row can be kept for each draw, read whole, and refitted at little cost."""
    samples = 200
    """Of a forecast, by default."""
    figure_samples = row_samples = 100
    """Of a figure, and of what the live filter expects of a row."""
    evidence_draws, held_out_draws = 1000, 128
    backtest_origins, backtest_samples = 10, 64
    """In a summary."""
    surveyed_rows = 2000
    """So many of the training data show where the states lie."""

    def channels(self, y: np.ndarray, leading: int = 1) -> np.ndarray:
        """`(..., channel)` of `(..., *event)`, which has so many `leading` axes."""
        return y

    def reordered(self, y: np.ndarray, channels: Sequence[int]) -> np.ndarray:
        return y[..., channels]

    def described(self, event: Sequence[int], channels: Sequence[str]) -> str:
        names = ", ".join(channels[:MOST_NAMES]) + (", ..." if len(channels) > MOST_NAMES else "")
        return f"{len(channels)} channel(s): {names}"

    def require_channels(self, message: str) -> None:
        """Images are refused with this message."""

    def require_frames(self) -> None:
        """For a run's own data, before new frames are read like it."""
        raise UsageError("These are images, but the run learned from vectors.")

    def compact(self, y: np.ndarray) -> np.ndarray:
        """As small as it can be stored with no loss."""
        return y

    def bounded(self, decoded: Tensor) -> Tensor:
        """The decoder's output, in the range of the values."""
        return decoded

    def unbounded(self, values: Tensor) -> Tensor:
        """The inverse of `bounded`."""
        return values

    def mask(self, present: np.ndarray) -> np.ndarray:
        """A mask that broadcasts to `present`, which marks each value that is not missing."""
        return present

    def for_training(self, batch: Batch) -> Batch:
        """The batch, with the rows marked that a training step should decode."""
        return batch

    def glimpse(self, batch: Batch) -> Batch:
        """As many of its rows as a quick check can afford."""
        return batch

    def refit_lengths(self, context: int, longest: int) -> list[int]:
        """The numbers of rows that a state may be refitted to. Trial forecasts pick one."""
        return sorted({min(context * count, longest) for count in REFIT_CONTEXTS} | {longest})


class Images(Vectors):
    """Many values in [0, 1], which are costly to decode and to keep. They have no channels."""

    name, is_images = "images", True
    dtype = np.float32
    formats, animations = (".npz",), (".gif",)
    is_bounded, is_small = True, False
    samples = figure_samples = evidence_draws = held_out_draws = 16
    row_samples = 8
    backtest_origins, backtest_samples = 4, 8
    surveyed_rows = 200

    def channels(self, y: np.ndarray, leading: int = 1) -> np.ndarray:
        return np.zeros((*y.shape[:leading], 0))

    def reordered(self, y: np.ndarray, channels: Sequence[int]) -> np.ndarray:
        return y

    def described(self, event: Sequence[int], channels: Sequence[str]) -> str:
        return "images of " + " x ".join(map(str, event))

    def require_channels(self, message: str) -> None:
        raise UsageError(message)

    def require_frames(self) -> None:
        """These are frames."""

    def compact(self, y: np.ndarray) -> np.ndarray:
        if np.isnan(y).any():
            return y
        small = np.round(y * 255).astype(np.uint8)
        return small if np.array_equal(small / np.float32(255), y) else y

    def bounded(self, decoded: Tensor) -> Tensor:
        return decoded.sigmoid()

    def unbounded(self, values: Tensor) -> Tensor:
        return values.logit(LEAST_SHADE)

    def mask(self, present: np.ndarray) -> np.ndarray:
        pixels = tuple(range(2, present.ndim))
        whole = np.asarray(present.all(pixels, keepdims=True))
        return whole if (whole == present.any(pixels, keepdims=True)).all() else present

    def for_training(self, batch: Batch) -> Batch:
        return batch if batch.frames is not None else batch.decoding(DECODED_FRAMES)

    def glimpse(self, batch: Batch) -> Batch:
        return batch.head(GLIMPSED_FRAMES)

    def refit_lengths(self, context: int, longest: int) -> list[int]:
        """Frames say so much about the state, and cost so much, that one short length serves."""
        return [min(longest, IMAGE_REFIT_CONTEXTS * context)]


Observation = Vectors | Images


def observation_of(event: Sequence[int]) -> Observation:
    """From the shape of one row."""
    return Images() if len(event) > 1 else Vectors()
