"""What a report shows of a run: which rows it scores, and which figures it draws."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from pyro_gpode import plots
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.data.uneven import stretches
from pyro_gpode.forecasting.forecast import Forecast
from pyro_gpode.result import Result

MOST_ROWS, MOST_PIXELS = 4000, 200_000
"""Vectors are scored on so many rows at most, and training images on so many pixels or three
sequences."""

MOST_ROWS_EACH, MOST_PAST = 2000, 500
SAMPLED_ROWS = 200_000
"""The default number of samples times the rows scored is no more than this."""


MOST_AHEAD = 500
"""In rows, for a forecast past the data's end."""


@dataclass(frozen=True)
class Showing:
    result: Result

    @property
    def trained_span(self) -> float:
        t = self.result._record.modelled.t
        return float(np.max(np.nanmax(t, 1) - t[:, 0]))

    def forecast(self, scored: Forecast | None = None) -> Forecast:
        """That of the held-out rows or, if there are none, the forecast past the data's end."""
        result = self.result
        if result.holdout or result.data.labels.inputs:
            if scored is not None:
                return scored
            data, context = self.sample()
            context = None if context is None else context[:3]
            return result._scores(data[:3], context, data.observation.figure_samples).forecast
        few = result.data[:3]
        if not result.model.starts_at_first_row:
            stop = few.flat.lengths
            few = stretches(few, np.arange(len(few)), (stop - MOST_PAST).clip(0), stop)
        ahead, given = self._ahead_and_context(few)
        until = np.nanmax(few.t) + min(ahead, MOST_AHEAD * few.spacing)
        count = few.observation.figure_samples
        return result.predict(few.extended(until, few.spacing), context=given, num_samples=count)

    def sample(self) -> tuple[Sequences, np.ndarray | None]:
        """A bounded part of the data to score, with its context if that is not the usual one."""
        raise NotImplementedError

    def samples_for(self, data: Sequences) -> int:
        return data.observation.samples

    def counts(self, data: Sequences) -> dict[str, int]:
        """What `metrics.json` says of the size of the sample."""
        return {}

    def remarks(self) -> list[str]:
        return []

    def figures(self, predicted: Forecast, place: Path) -> Iterator[tuple[str, Figure]]:
        """Those of this kind of data, by their files' names. Any other file goes to `place`."""
        raise NotImplementedError

    def _ahead_and_context(self, few: Sequences) -> tuple[float, int | None]:
        raise NotImplementedError


class TableShowing(Showing):
    def sample(self) -> tuple[Sequences, np.ndarray | None]:
        result = self.result
        data = result.holdout.data if result.holdout else result._record.modelled
        context = result.holdout.context if result.holdout else None
        flat = data.flat
        passed = np.zeros(len(data), int) if context is None else (context - MOST_PAST).clip(0)
        counts = np.bincount(flat.owners[flat.observed], minlength=len(data))
        if result.model.starts_at_first_row:
            passed[:] = 0  # a subject starts at its first row
        start = np.where(passed, flat.places[flat.observed][counts.cumsum() - counts + passed], 0)
        stop = np.minimum(flat.lengths, start + MOST_ROWS_EACH)
        some = np.flatnonzero((stop - start).cumsum() <= MOST_ROWS)
        sample = stretches(data, some, start[some], stop[some])
        return sample, None if context is None else (context - passed)[some]

    def samples_for(self, data: Sequences) -> int:
        return min(data.observation.samples, SAMPLED_ROWS // len(data.flat.t))

    def counts(self, data: Sequences) -> dict[str, int]:
        return {"rows": len(data.flat.t)}

    def figures(self, predicted: Forecast, place: Path) -> Iterator[tuple[str, Figure]]:
        result, terms = self.result, self.result.model.process.terms
        yield "phase.png", plots.phase(predicted)
        if not result.plan.wander:
            is_structured = all(term.kernel.square for term in terms) or bool(result.plan.physics)
            yield "field.png", plots.field(result, is_structured, predicted)
        if result.plan.physics and terms:
            yield "missing_terms.png", plots.missing_terms(result)

    def _ahead_and_context(self, few: Sequences) -> tuple[float, int | None]:
        return self.trained_span / 2, None


class FilmShowing(Showing):
    def sample(self) -> tuple[Sequences, np.ndarray | None]:
        data, holdout = self.result.data, self.result.holdout
        if holdout:
            return holdout.data, holdout.context
        return data[: max(3, MOST_PIXELS // data.y[0].size)], None

    def remarks(self) -> list[str]:
        return [f"What stands for the frames: {self.result.plan.reasons['follow']}."]

    def figures(self, predicted: Forecast, place: Path) -> Iterator[tuple[str, Figure]]:
        plots.animate(predicted, place / "forecast.gif")
        if self.result._record.followed:
            shown = predicted.data[0]
            track = self.result.track(shown, context=int(predicted.given[0].sum()))
            yield "track.png", plots.track(track, shown)

    def _ahead_and_context(self, few: Sequences) -> tuple[float, int | None]:
        return self.trained_span, self.result.plan.context if len(few) > 1 else None


def showing(result: Result) -> Showing:
    return FilmShowing(result) if result.data.is_images else TableShowing(result)
