"""Defaults for an SDE that starts from a linear model of the data."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError
from pyro_gpode.fitting.defaults import effort
from pyro_gpode.fitting.defaults.features import Features, of_vectors
from pyro_gpode.fitting.defaults.survey import Survey
from pyro_gpode.fitting.defaults.vectors import MOST_DIRECT_CHANNELS, VectorDefaults
from pyro_gpode.fitting.laplace.search import Found
from pyro_gpode.fitting.laplace.series import Series
from pyro_gpode.fitting.linear import search, wandering
from pyro_gpode.fitting.linear.refining import Refined
from pyro_gpode.models.plan import Draft
from pyro_gpode.solvers.grid import Clock
from pyro_gpode.solvers.schedule import Forcing

STEPS_PER_HARMONIC = 4
"""The clock is held during a step, so its fastest wave needs this many."""

ROWS_PER_STATE, LEAST_WINDOW = 3, 48
"""A context has so many rows for each state, and a window is at least so long."""

ROWS_PER_STEP, FULL_WORK = 640, 5
"""About how many rows a training step sees, up to so many states times solver steps a row. Larger
models see fewer, so that a step takes about the same time."""

Systems = dict[tuple[object, ...], list[Refined]]


@dataclass
class TrialSetup:
    """What the candidates of one choice share."""

    fitted_rows: np.ndarray | None = None
    """`(sequence, time)`: the rows that a linear model may be fitted to. By default, all."""
    systems: Systems = field(default_factory=dict)
    """The linear models so far, by the options that decide what they see, and by the size asked."""
    earlier: Found | None = None
    """The same candidate's Laplace fit to fewer rows."""
    found: Found | None = None
    """Its fit to these very rows, which spares the search."""
    shoots: bool = False
    """Whether physics takes the populations' search, whose solver can follow any equations."""
    in_pieces: bool = False
    """Whether the sequences are cut into windows, each of which one path of an ODE has to fit."""


def series_of(
    y: np.ndarray,
    data: Sequences,
    scaling: Scaling,
    fitted_rows: np.ndarray | None,
    step: float,
    forcing: Forcing,
    family: str,
    targets: np.ndarray | None = None,
) -> Series:
    """The standardized values `y` at the data's times, as far as `fitted_rows` allows."""
    t, places = scaling.times(data), np.dstack([*np.indices(y.shape[:2])])
    series = Series(y, t, scaling.inputs(data), step, forcing, family)
    series = replace(series, targets=targets, places=places)
    if fitted_rows is not None:
        series = series.only(fitted_rows)
    # Rows past the last value would only cost steps.
    present = np.isfinite(series.y).any(-1)
    series = replace(series, t=np.minimum(t, np.where(present, t, -np.inf).max(1, keepdims=True)))
    return series.at((present.any(1), slice(np.flatnonzero(present.any(0))[-1] + 1)))


class LinearDefaults(VectorDefaults):
    def __init__(self, data: Sequences, draft: Draft, setup: TrialSetup) -> None:
        super().__init__(data, draft)
        self.setup = setup

    def features(self, values: np.ndarray) -> Features:
        """Many channels give their usual components, and further states are hidden ones."""
        is_direct = (
            self.draft.settings.decoder == "identity" or values.shape[-1] <= MOST_DIRECT_CHANNELS
        )
        if is_direct or self.draft.settings.guide_start == "laplace":
            return super().features(values)
        usual = of_vectors(values, None)
        return usual if usual.count <= (self.positions or usual.count) else super().features(values)

    def identify(self, survey: Survey, scaling: Scaling, clock: Clock) -> Refined:
        """Fit the linear model, which settles the state's size and the solver's step."""
        draft, settings = self.draft, self.draft.settings
        series = self._series(survey, scaling, clock)
        if settings.wander:
            step = series.max_step if settings.max_step else min(1.0, self._clock_limit(clock))
            draft.default(
                "a level, a trend and a swerve",
                latent_dim=wandering.STATES * series.channels,
                max_step=step * scaling.unit,
            )
            return wandering.wandering(replace(series, max_step=step))
        key = settings.scale, settings.between_rows, settings.seasons, settings.likelihood, clock
        systems = self.setup.systems
        if settings.latent_dim is None:
            if (*key, None) not in systems:
                systems[*key, None] = search.by_size(series)
            size = search.best_of(systems[*key, None]).system.size
            draft.default("a linear model of this size has the most evidence", latent_dim=size)
        size = draft.filled.latent_dim
        if size < series.channels:
            raise UsageError("--start linear needs a state for each channel. Raise --latent-dim.")
        known = [one for one in systems.get((*key, None), ()) if one.system.size == size]
        if not known and (*key, size) not in systems:
            systems[*key, size] = [search.checked_of_size(series, size)]
        (guess,) = known or systems[*key, size]
        step = series.max_step
        if settings.max_step is None and guess.system.fastest_rate <= search.ONE_STEP_RATE:
            step = min(1.0, self._clock_limit(clock))
        draft.default("it follows the linear model's fastest mode", max_step=step * scaling.unit)
        if settings.guide_start == "laplace":  # that fit goes on to the other rows by itself
            return guess
        return search.finished(series, guess, step)

    def choose_times(self, survey: Survey, spacing: float) -> None:
        draft = self.draft
        typical = int(np.median(self.data.observed.sum(1)))
        context = min(max(ROWS_PER_STATE * draft.filled.latent_dim, 8), max(typical // 4, 1))
        window = int(np.clip(round(14 * survey.rows_per_radian), LEAST_WINDOW, 128))
        draft.default("the filter needs a few rows for each state", context=context)
        draft.default("a window holds about two cycles", window=window, stride=1)
        self.choose_segment(survey)

    def choose_effort(self) -> None:
        draft = self.draft
        if draft.settings.start == "linear-only":
            reason = "only uncertainty about the linear model is left to learn"
            draft.default(reason, **effort.LINEAR_ONLY.options)
        work = draft.filled.latent_dim * max(1, self.data.spacing / draft.filled.max_step)
        batch = max(4, int(ROWS_PER_STEP * min(1, FULL_WORK / work)) // draft.filled.window)
        reason = "the linear start leaves the GP little to learn"
        draft.default(reason, batch_size=batch, **effort.FROM_LINEAR.options)
        super().choose_effort()

    def _series(self, survey: Survey, scaling: Scaling, clock: Clock) -> Series:
        settings = self.draft.settings
        step = min(0.5, self._clock_limit(clock))
        if settings.max_step is not None:
            step = self.draft.filled.max_step / scaling.unit
        forcing = Forcing(clock, ramps=settings.between_rows == "linear")
        family = "student-t" if settings.likelihood == "student-t" else "gaussian"
        values, rows = survey.features.values, self.setup.fitted_rows
        return series_of(values, self.data, scaling, rows, step, forcing, family)

    @staticmethod
    def _clock_limit(clock: Clock) -> float:
        return min(clock.periods, default=np.inf) / clock.harmonics / STEPS_PER_HARMONIC
