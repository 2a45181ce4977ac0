"""How well a candidate forecasts the frames that are kept back."""

from __future__ import annotations

import math
from contextlib import suppress
from functools import cached_property

import numpy as np

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError
from pyro_gpode.fitting.choice.validation import Validation
from pyro_gpode.forecasting.forecast import Forecast
from pyro_gpode.forecasting.metrics import energy_score
from pyro_gpode.forecasting.posterior import Posterior
from pyro_gpode.forecasting.questions import after_context
from pyro_gpode.forecasting.sampling import forecast

FRAME_SAMPLES, SCORED_FRAMES = 19, 300
"""Frames are slow to draw, so only about so many are, from all over the horizon."""


class FrameValidation(Validation):
    def score(self, found: Forecast | None, pixel_error: float = 0.0) -> float:
        """The energy score, which is the CRPS of whole vectors, over that of the mean image."""
        if found is None:
            return math.inf
        rows = found.data.observed
        errors = np.nan_to_num(found.samples[:, rows] - found.data.y[rows])
        return energy_score(errors, pixel_error) / self._by_mean_image

    def forecast(self, posterior: Posterior) -> Forecast | None:
        """None if it is refused. Paths that ran away have stand-ins, and the score judges those."""
        with suppress(NumericalError):
            question = after_context(posterior, self._thinned, self.origins.context)
            return forecast(posterior, question, FRAME_SAMPLES, posterior.model.plan.seed)
        return None

    @cached_property
    def scored_frames(self) -> np.ndarray:
        """`(window, time)`."""
        windows = self.origins.windows
        later = windows.observed & ~windows.context_rows(self.origins.context)
        every = min(math.ceil(later.sum() / SCORED_FRAMES), max(1, int(later.sum(1).min())))
        return later & ((later.cumsum(1) + np.arange(len(later))[:, None]) % every == 0)

    @cached_property
    def _thinned(self) -> Sequences:
        """The windows, without the frames that are not scored. Rows that carry inputs stay."""
        windows = self.origins.windows
        kept = windows.context_rows(self.origins.context) | self.scored_frames
        if not windows.u.shape[2]:
            return windows.packed(kept)
        y = windows.y.copy()
        y[~kept] = np.nan
        return Sequences(y, windows.t, windows.u, windows.labels)

    @cached_property
    def _by_mean_image(self) -> float:
        frames = self.training.y[self.training.observed]
        mean = np.nansum(frames, 0) / np.isfinite(frames).sum(0).clip(1)
        errors = np.nan_to_num(self.origins.windows.y[self.scored_frames] - mean)
        return max(float(np.linalg.norm(errors.reshape(len(errors), -1), axis=1).mean()), 1e-12)
