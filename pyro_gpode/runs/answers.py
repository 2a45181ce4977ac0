"""How a run finishes and scores a forecast, for a table and for a film."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError, UsageError
from pyro_gpode.forecasting.forecast import Forecast
from pyro_gpode.forecasting.frame_forecast import FrameForecast
from pyro_gpode.forecasting.scores import ChannelScores, FrameScores, Scores, scored_pixels
from pyro_gpode.models.plan import ASKED, SAVED, USUAL, lengths_in
from pyro_gpode.runs.pool import Pool

Context = int | np.ndarray | None
Draws = tuple[int, int, str | None]
"""Their number, their seed, and how an SDE's paths are drawn."""


def answers_of(result: Pool) -> TableAnswers:
    return FilmAnswers(result) if result.data.is_images else TableAnswers(result)


@dataclass(frozen=True)
class TableAnswers:
    result: Pool

    def spread(self, predicted: Forecast) -> np.ndarray:
        """Of a measured value around the forecast's mean."""
        return predicted.std

    def completed(self, predicted: Forecast, asked: Sequences, context: Context) -> Forecast:
        """The forecast was given the `context` of the `asked` rows."""
        return predicted

    def scores(
        self, data: Sequences, context: Context, draws: Draws, history: Sequences | None
    ) -> Scores:
        result, plan = self.result, self.result.plan
        period = max(lengths_in(plan.period) or lengths_in(plan.seasons), default=None)
        predicted = result._forecast(data, context, *draws)
        return ChannelScores(predicted, result._record.modelled, period, history)

    def why_nothing_is_followed(self) -> str:
        return "it is not of a film"

    def facts(self) -> dict[str, str]:
        """For the summary, by their titles."""
        return {}

    def cautions(self) -> list[str]:
        plan = self.result.plan
        why = plan.reasons["guide_start"]
        if plan.from_laplace or why in (ASKED, USUAL, SAVED):
            return []
        return [f"SVI started from a rough guess: {why}."]


class FilmAnswers(TableAnswers):
    """A real frame also differs from a drawn one by the decoder's own error."""

    def spread(self, predicted: Forecast) -> np.ndarray:
        added = self.result._pixel_errors.variance(predicted.samples)
        return np.asarray(np.sqrt(predicted.std**2 + added))

    def completed(self, predicted: Forecast, asked: Sequences, context: Context) -> Forecast:
        assert isinstance(predicted, FrameForecast)
        errors = self.result._pixel_errors
        surprise = errors.surprise(asked, asked.context_rows(context), self.result._redrawn)
        return replace(
            predicted, std=self.spread(predicted), surprise=surprise, pixel_errors=errors
        )

    def scores(
        self, data: Sequences, context: Context, draws: Draws, history: Sequences | None
    ) -> Scores:
        result, pixels = self.result, scored_pixels(data, draws[0])
        predicted = result._forecast(data, context, *draws, pixels=pixels)
        assert isinstance(predicted, FrameForecast)
        return FrameScores(
            replace(predicted, pixel_errors=result._pixel_errors), result.data, pixels
        )

    def why_nothing_is_followed(self) -> str:
        return self.result.plan.reasons["follow"]

    def facts(self) -> dict[str, str]:
        text = self.result.plan.reasons["follow"]
        with suppress(NumericalError, UsageError):  # the backtest then says why
            missed = self.result._pixel_errors.share_missed
            text += f". Redrawn frames miss {missed:.1%} of what differs from the mean image"
        return {"Film": text}

    def cautions(self) -> list[str]:
        return []  # the paper's model always starts from a guess
