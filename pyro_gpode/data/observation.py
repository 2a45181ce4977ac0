"""What differs between observing vectors and observing images."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

    from pyro_gpode.data.batch import Batch

DECODED_FRAMES = 6
"""How many frames of an image window are decoded in a step."""

REFIT_CONTEXTS, IMAGE_REFIT_CONTEXTS = (1, 3, 9, 27), 4
"""The lengths of segment that a refit tries, in contexts."""


class Vectors:
    """A few channels in the user's own units. The numbers say how much work each job can afford."""

    dtype: type = np.float64
    samples = 200
    """Of a forecast, by default."""
    figure_samples = row_samples = 100
    """Of a figure, and of what the live filter expects of a row."""
    evidence_draws, held_out_draws = 1000, 128
    backtest_origins, backtest_samples = 10, 64
    """In a summary."""
    surveyed_rows = 2000
    """So many of the training data show where the states lie."""

    def bounded(self, decoded: Tensor) -> Tensor:
        """The decoder's output, in the range of the values."""
        return decoded

    def mask(self, present: np.ndarray) -> np.ndarray:
        """A mask that broadcasts to `present`, which marks each value that is not missing."""
        return present

    def for_training(self, batch: Batch) -> Batch:
        """The batch, with the rows marked that a training step should decode."""
        return batch

    def refit_lengths(self, context: int, longest: int) -> list[int]:
        """The numbers of rows that a state may be refitted to. Trial forecasts pick one."""
        return sorted({min(context * count, longest) for count in REFIT_CONTEXTS} | {longest})


class Images(Vectors):
    """Many values in [0, 1], which are costly to decode and to keep."""

    dtype = np.float32
    samples = figure_samples = evidence_draws = held_out_draws = 16
    row_samples = 8
    backtest_origins, backtest_samples = 4, 8
    surveyed_rows = 200

    def bounded(self, decoded: Tensor) -> Tensor:
        return decoded.sigmoid()

    def mask(self, present: np.ndarray) -> np.ndarray:
        pixels = tuple(range(2, present.ndim))
        whole = np.asarray(present.all(pixels, keepdims=True))
        return whole if (whole == present.any(pixels, keepdims=True)).all() else present

    def for_training(self, batch: Batch) -> Batch:
        return batch if batch.frames is not None else batch.decoding(DECODED_FRAMES)

    def refit_lengths(self, context: int, longest: int) -> list[int]:
        """Frames say so much about the state, and cost so much, that one short length serves."""
        return [min(longest, IMAGE_REFIT_CONTEXTS * context)]


Observation = Vectors | Images
