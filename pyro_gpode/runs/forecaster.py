"""The part of a result that forecasts, and scores its forecasts."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pyro_gpode.data.identity import rows_seen
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError
from pyro_gpode.forecasting import tracks
from pyro_gpode.forecasting.forecast import Forecast
from pyro_gpode.forecasting.origins import ALL_SEEN, Origins
from pyro_gpode.forecasting.questions import from_context
from pyro_gpode.forecasting.region import departures
from pyro_gpode.forecasting.sampling import forecast
from pyro_gpode.forecasting.scores import Scores
from pyro_gpode.runs.answers import answers_of
from pyro_gpode.runs.pool import Pool

SUBJECTS_BACKTEST = 4, 32
"""The most origins and samples of the backtest in a summary, if each needs its own sites fitted."""


@dataclass(frozen=True, repr=False, eq=False)
class Forecaster(Pool):
    """Methods take `Sequences`, or anything that `read` takes, which is then read as the training
    data was. With no data they use the held-out sequences, or else the training sequences."""

    def predict(
        self,
        data: Any = None,
        *,
        context: int | np.ndarray | None = None,
        until: Any = None,
        num_samples: int | None = None,
        seed: int = 0,
        moments: str | None = None,
        prior: bool = False,
        only_future: bool = False,
    ) -> Forecast:
        """Posterior predictive samples at the data's times, in the user's units.

        Args:
            data: Anything that `read` takes. By default the held-out or the training data.
            context: How many of the rows that hold a value are given, for all sequences or for
                each. By default all of them.
            until: A time or a date to go on to, at the data's own spacing.
            num_samples: By default 200, or 16 for images.
            seed: Questions with one seed share their draws of the field.
            moments: For the SDE, another way to draw paths than that of training.
            prior: Draw from the prior instead.
            only_future: Leave out the rows up to the last one given. On a long record that saves
                most of the time and memory.

        Returns:
            A `Forecast`, with `mean`, `std`, `samples` and `latent`, and for images `surprise`.

        Example:
            >>> low, high = result.predict(until=30).quantile([0.05, 0.95])
        """
        draws = self._draws(num_samples, seed, moments)
        self._warn_if_fitted(prior)
        asked = self._asked(data, until)
        predicted = self._forecast(asked, context, *draws, prior, only_future)
        return predicted if prior else self._completed(predicted, asked, context)

    def track(
        self,
        data: Any = None,
        *,
        context: int | np.ndarray | None = None,
        until: Any = None,
        num_samples: int = 200,
        seed: int = 0,
    ) -> pd.DataFrame:
        """Each object's `x` and `y` at each frame's time, in the file's pixels, with quantiles.

        It goes through occlusions and on to `until`. Something that turns has an `angle` instead.

        Args:
            data, context, until: As for `predict`.
            num_samples, seed: How many draws of the posterior to take, and their seed.

        Returns:
            A table with a row for each frame and object.
        """
        scene = self._record.followed
        if scene is None:
            why = answers_of(self).why_nothing_is_followed()
            raise UsageError(f"This run follows nothing: {why}. --follow objects insists.")
        frames, (count, seed, _) = (
            self._asked(data, until).first(context),
            self._draws(num_samples, seed, None),
        )
        if self.model.coding is not None:
            moved = tracks.of_codes(self._posterior, frames, count, seed)
        else:
            question = from_context(self._posterior, tracks.encoded(scene, frames), None)
            moved = forecast(self._posterior, question, count, seed)
        return tracks.track_table(scene, moved, seed)

    def evaluate(
        self,
        data: Any = None,
        *,
        context: int | np.ndarray | None = None,
        num_samples: int | None = None,
        seed: int = 0,
        moments: str | None = None,
        by_horizon: bool = False,
    ) -> dict[str, Any]:
        """Scores of the rows after the context, with those of the baselines.

        Rows that training saw are part of the context, unless it saw them all. It warns then,
        when a baseline wins, or when the intervals do not hold.

        Args:
            data, context, num_samples, seed, moments: As for `predict`.
            by_horizon: Add the error at each number of rows ahead.

        Returns:
            `mse`, `nll`, `crps` and `coverage90` in the user's units; under `trivial` the same
            for each baseline, and under `by_channel` for each channel of a table.
        """
        asked, context = self._to_score(data, context)
        scores = self._scores(asked, context, num_samples, seed, moments)
        for sentence in scores.shortcomings(self._was_fitted_to(asked)):
            warnings.warn(sentence, stacklevel=2)
        return scores.summary | ({"mse_by_horizon": scores.by_horizon()} if by_horizon else {})

    def backtest(
        self,
        data: Any = None,
        horizon: int | str | None = None,
        origins: int | None = None,
        *,
        num_samples: int | None = None,
        seed: int = 0,
    ) -> dict[str, Any]:
        """As `evaluate`, over forecasts of `horizon` rows from several origins, and by horizon.

        The origins lie after the rows that training saw. If there are none, it warns.

        Args:
            data, num_samples, seed: As for `predict`.
            horizon: A number of rows or, for dates, a duration such as `"24h"`.
            origins: The most forecasts to make.
        """
        asked = self._asked(data, None)
        windows = Origins.unseen(asked, self.data, self.model, horizon, origins)
        scores = self._scored(windows.windows, windows.context, num_samples, seed, None, asked)
        for sentence in scores.shortcomings(self._was_fitted_to(asked)):
            warnings.warn(sentence, stacklevel=2)
        curves = {"mse_by_horizon": scores.by_horizon()} | scores.intervals_by_horizon()
        return scores.summary | curves

    def _to_score(
        self, data: Any, context: int | np.ndarray | None
    ) -> tuple[Sequences, int | np.ndarray]:
        """The sequences that hold rows which training did not see, and their contexts."""
        asked = self._asked(data, None)
        seen, rows = rows_seen(asked, self.data), asked.observed.sum(1)
        if (seen == rows).all():
            warnings.warn(ALL_SEEN, stacklevel=3)
        elif context is None:
            context = np.maximum(self._usual_context(asked), seen)[seen < rows]
            if self.holdout and data is None and self.holdout.context is not None:
                context = self.holdout.context[seen < rows]
            asked = asked[seen < rows]
        elif np.any(np.less(context, seen)):
            warnings.warn(
                "--context is shorter than the training part, so rows that training saw are "
                "scored too. Leave it out to score the other rows alone.",
                stacklevel=3,
            )
        return asked, self._usual_context(asked) if context is None else context

    def _was_fitted_to(self, data: Sequences) -> bool:
        return bool((rows_seen(data, self.data) == data.observed.sum(1)).all())

    def _completed(
        self, predicted: Forecast, asked: Sequences, context: int | np.ndarray | None
    ) -> Forecast:
        """As the user gets it. It was given the `context` of the `asked` rows."""
        predicted = answers_of(self).completed(predicted, asked, context)
        return self._checked_for_region(predicted, ~predicted.given)

    def _checked_for_region(self, predicted: Forecast, rows: np.ndarray) -> Forecast:
        if predicted.ran_away:
            fate = "No data pins the field down there, and other draws stand in for them."
            if np.isinf(predicted.latent).any():
                fate = "They stay in the samples, so read quantiles and not the mean."
            warnings.warn(
                f"{100 * predicted.ran_away:.3g}% of the drawn paths ran away. {fate}",
                stacklevel=4,
            )
        if predicted.angles or not predicted.data.labels.channels:
            return predicted
        trained, labels = self._record.modelled, predicted.data.labels
        times = departures(predicted.samples, rows, predicted.t, trained, self.model.scaling)
        # A linear model's band holds its uncertainty about a trend. A curved field's may not.
        is_linear = self.plan.start == "linear-only" and self.plan.from_laplace
        for first in [] if is_linear else np.flatnonzero(np.isfinite(times))[:1]:
            which = f" of sequence {labels.ids[first]}" if len(times) > 1 else ""
            warnings.warn(
                f"From {labels.time} {labels.shown(times[[first]])[0]}, the forecast{which} leaves "
                "the region of the training data, so nothing has checked it there.",
                stacklevel=4,
            )
        return replace(predicted, leaves_data=times)

    def _warn_if_fitted(self, prior: bool) -> None:
        if prior and (self.plan.starts_linear or self.choice.converged is not None):
            warnings.warn(
                "This prior's terms were chosen by the data, so its draws resemble the data by "
                "construction. For a prior check, fit with --model ode --guide-start guess.",
                stacklevel=3,
            )

    def _scores(
        self,
        data: Sequences,
        context: int | np.ndarray | None = None,
        num_samples: int | None = None,
        seed: int = 0,
        moments: str | None = None,
    ) -> Scores:
        context = self._usual_context(data) if context is None else context
        return self._scored(data, context, num_samples, seed, moments)

    def _usual_context(self, data: Sequences) -> np.ndarray:
        least = 0 if self.model.starts_at_first_row else 1
        return np.minimum(self.plan.context, (data.observed.sum(1) - 1).clip(least))

    @cached_property
    def _backtest(self) -> tuple[Scores, bool]:
        """The scores from a few origins, and whether training saw those rows."""
        data = self._asked(None, None)
        seen = self._was_fitted_to(data)
        count, samples = data.observation.backtest_origins, data.observation.backtest_samples
        if self.model.sequence_sites:
            count, samples = map(min, (count, samples), SUBJECTS_BACKTEST)
        origins = Origins.unseen(data, self.data, self.model, None, count, quiet=True)
        return self._scored(origins.windows, origins.context, samples, 0, None, data), seen

    def _scored(
        self,
        data: Sequences,
        context: int | np.ndarray,
        count: int | None,
        seed: int,
        moments: str | None,
        history: Sequences | None = None,
    ) -> Scores:
        return answers_of(self).scores(data, context, self._draws(count, seed, moments), history)
