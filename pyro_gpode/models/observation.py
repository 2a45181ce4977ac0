"""What differs between observing vectors and observing images."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.models.likelihoods import Bernoulli, Likelihood

DECODED_FRAMES = 6
"""How many frames of an image window are decoded in a step."""


class Vectors:
    """A few channels in the user's own units."""

    dtype: type = np.float64
    samples = 200
    """How many samples a forecast has by default."""

    def bounded(self, decoded: Tensor, likelihood: Likelihood) -> Tensor:
        """The decoder's output, in the range that the likelihood takes."""
        return decoded

    def mask(self, present: np.ndarray) -> np.ndarray:
        """A mask that broadcasts to `present`, which marks each value that is not missing."""
        return present

    def for_training(self, batch: Batch) -> Batch:
        """The batch, with the rows marked that a training step should decode."""
        return batch

    def in_range(self, drawn: np.ndarray) -> np.ndarray:
        """Draws, `(draw, sequence, time, *event)`, as the user should get them."""
        return drawn


class Images(Vectors):
    """Many values in [0, 1], which are costly to decode and to keep."""

    dtype = np.float32
    samples = 16

    def bounded(self, decoded: Tensor, likelihood: Likelihood) -> Tensor:
        return decoded if isinstance(likelihood, Bernoulli) else decoded.sigmoid()

    def mask(self, present: np.ndarray) -> np.ndarray:
        pixels = tuple(range(2, present.ndim))
        whole = np.asarray(present.all(pixels, keepdims=True))
        return whole if (whole == present.any(pixels, keepdims=True)).all() else present

    def for_training(self, batch: Batch) -> Batch:
        return batch if batch.frames is not None else batch.decoding(DECODED_FRAMES)

    def in_range(self, drawn: np.ndarray) -> np.ndarray:
        return drawn.clip(0, 1)


Observation = Vectors | Images
