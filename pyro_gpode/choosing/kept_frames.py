"""The frames that no candidate is fitted to, and how well each forecasts them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError
from pyro_gpode.models.sketch import Sketch
from pyro_gpode.prediction.forecast import Forecast, forecast
from pyro_gpode.prediction.origins import Origins
from pyro_gpode.prediction.posterior import Posterior
from pyro_gpode.prediction.questions import after_context

LEAST_SEQUENCES, KEPT_SEQUENCES, MOST_SEQUENCES = 8, 0.15, 32
"""From so many sequences on, this share of them is kept back whole, up to the third number."""

CONTEXTS = (5, 3, 8)
"""They are given so many frames in turn."""

KEPT_FRAMES, MOST_AHEAD, MOST_PAST, ORIGINS = 0.25, 400, 100, 4
"""Otherwise this share at the end of each is kept back, and is forecast from a few origins."""

LEAST_FRAMES, LEAST_LENGTH = 12, 4

SCORED_FRAMES, SAMPLES = 300, 19
"""About so many of the frames are drawn, spread over all of the horizon."""


class Scored(NamedTuple):
    pixels: float = math.inf
    """The energy score of single frames, over that of the mean image. Less is better."""
    held: float = 0.0
    """The share of the codes that lie between their least and their greatest sample, which is 90%
    if the spread is right. Pixels cannot tell a hundredth of one from a tenth."""


@dataclass(frozen=True)
class KeptFrames:
    training: Sequences
    unseen: Sequences
    windows: Sequences
    context: np.ndarray
    has_whole_sequences: bool

    @classmethod
    def of(cls, data: Sequences, context: int | None, horizon: int | None) -> KeptFrames | None:
        """None if there are too few frames."""
        rows, ahead = data.observed.sum(1), horizon or MOST_AHEAD
        if rows.sum() < LEAST_FRAMES or rows.max() < LEAST_LENGTH:
            return None
        if len(long := np.flatnonzero(rows >= LEAST_LENGTH)) >= LEAST_SEQUENCES:
            count = min(MOST_SEQUENCES, math.ceil(KEPT_SEQUENCES * len(long)))
            held = long[np.linspace(0, len(long) - 1, count).astype(int)]
            training, unseen = data[np.delete(np.arange(len(data)), held)], data[held]
            given = np.minimum(context or np.resize(CONTEXTS, count), rows[held] // 2)
            is_near = unseen.observed.cumsum(1) <= (given + ahead)[:, None]
            return cls(
                training, unseen, unseen.packed(np.isfinite(unseen.t) & is_near), given, True
            )
        first = rows - np.minimum((KEPT_FRAMES * rows).astype(int), MOST_AHEAD)
        is_early = data.observed.cumsum(1) - data.observed < first[:, None]
        is_late = ~is_early & data.observed
        training, unseen = data.packed(is_early & np.isfinite(data.t)), data[is_late.any(1)]
        ahead = min(ahead, max(1, 3 * int((rows - first).max()) // 4))
        origins = Origins.of(data, first, ahead, ORIGINS, MOST_PAST)
        unseen = unseen.packed(is_late[is_late.any(1)])
        return cls(training, unseen, origins.windows, origins.context, False)

    def score(self, posterior: Posterior, error: float) -> Scored:
        """`error` is the decoder's mean squared one."""
        try:
            question = after_context(posterior, self._asked, self.context)
            found = forecast(posterior, question, SAMPLES, posterior.model.plan.seed)
        except NumericalError:
            return Scored()
        decoder = posterior.model.decoder
        assert isinstance(decoder, Sketch)
        return Scored(_energy(found, error) / self._by_mean_image, self._held(found, decoder))

    @staticmethod
    def least_score(misfit: float) -> float:
        """About the best score in pixels of a scene whose squared error is this share."""
        return math.sqrt(misfit / 2)

    def _held(self, found: Forecast, decoder: Sketch) -> float:
        coding = decoder.coding
        assert coding.motion is not None
        drawn = decoder.codes_of(torch.tensor(found.latent[:, found.data.observed])).numpy()
        drawn = (drawn - coding.centre) / coding.scale
        drawn += coding.motion.noise * np.random.default_rng(0).normal(size=drawn.shape)
        truth = coding.read(self.windows).codes[self._is_scored]
        missed = (truth < drawn.min(0)) | (truth > drawn.max(0))
        return 1 - missed.sum() / max(np.isfinite(truth).sum(), 1)

    @cached_property
    def _is_scored(self) -> np.ndarray:
        later = self.windows.observed & ~self.windows.context_rows(self.context)
        every = min(math.ceil(later.sum() / SCORED_FRAMES), max(1, int(later.sum(1).min())))
        return later & ((later.cumsum(1) + np.arange(len(later))[:, None]) % every == 0)

    @cached_property
    def _asked(self) -> Sequences:
        """The windows, without the frames that are not scored. Rows that carry inputs stay."""
        windows = self.windows
        kept = windows.context_rows(self.context) | self._is_scored
        if not windows.u.shape[2]:
            return windows.packed(kept)
        y = windows.y.copy()
        y[~kept] = np.nan
        return Sequences(y, windows.t, windows.u, windows.labels)

    @cached_property
    def _by_mean_image(self) -> float:
        frames = self.training.y[self.training.observed]
        mean = np.nansum(frames, 0) / np.isfinite(frames).sum(0).clip(1)
        misses = np.nan_to_num(self.windows.y[self._is_scored] - mean)
        return max(float(np.linalg.norm(misses.reshape(len(misses), -1), axis=1).mean()), 1e-12)


def _energy(found: Forecast, error: float) -> float:
    """`E|X - y| - E|X - X'| / 2`, for a frame `y` and samples `X`.

    It is least when the samples are sharp, and differ among each other as much as from the truth.
    Each also gets the decoder's `error`, or process noise would stand in for that.
    """
    rows = found.data.observed
    misses = np.nan_to_num(found.samples[:, rows] - found.data.y[rows])
    misses = misses.reshape(SAMPLES, rows.sum(), -1).swapaxes(0, 1)
    products, added = (misses @ misses.mT).astype(float), error * misses.shape[-1]
    squares, (first, second) = products.diagonal(axis1=1, axis2=2), np.triu_indices(SAMPLES, 1)
    apart = (squares[:, first] + squares[:, second] - 2 * products[:, first, second]).clip(0)
    return float(np.sqrt(squares + added).mean() - np.sqrt(apart + 2 * added).mean() / 2)
