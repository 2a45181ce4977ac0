"""From what the user asked and a survey of the data to a plan."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from pyro_gpode.data.outliers import without_wild_values
from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import MAX_SOLVER_STEPS, UsageError, check_size
from pyro_gpode.fields.physics import Physics
from pyro_gpode.fitting.defaults import seasons, subjects
from pyro_gpode.fitting.defaults.base import Defaults
from pyro_gpode.fitting.defaults.delay import estimate_delays
from pyro_gpode.fitting.defaults.images import ImageDefaults
from pyro_gpode.fitting.defaults.linear import LinearDefaults, TrialSetup
from pyro_gpode.fitting.defaults.refusals import (
    laplace_obstacle,
    population_cause,
    refuse_mismatches,
)
from pyro_gpode.fitting.defaults.survey import Survey
from pyro_gpode.fitting.defaults.vectors import VectorDefaults
from pyro_gpode.fitting.knowledge import on_their_zeros
from pyro_gpode.fitting.laplace.search import Found
from pyro_gpode.fitting.linear.refining import Refined
from pyro_gpode.models.dynamics import forcing_of
from pyro_gpode.models.plan import ASKED, USUAL, Draft, Plan, lengths_in
from pyro_gpode.settings import Settings, flag, names_in, number
from pyro_gpode.solvers.grid import STEPS_REMEDY
from pyro_gpode.statements import stated_in
from pyro_gpode.tables import COUNTS

DURATIONS = ("period", "seasons", "delay", "max_step")
"""The options that are lengths of time."""

LEAST_HORIZON = 16


@dataclass(frozen=True)
class Settled:
    plan: Plan
    scaling: Scaling
    survey: Survey | None
    """None for a state in natural units, which does not start from smoothed channels."""
    hidden_slopes: np.ndarray
    """`(feature, hidden)`: the combinations of slopes that are coordinates of the state."""
    linear: Refined | None = None
    found: Found | None = None

    @property
    def features(self) -> int:
        return self.survey.features.count if self.survey else self.scaling.modelled[0]


def settle(data: Sequences, draft: Draft, setup: TrialSetup | None = None) -> Settled:
    """Fill every open option, and refuse what cannot work."""
    data.require_values()
    physics = draft.settings.physics
    if physics is not None and not isinstance(physics, Physics):
        raise UsageError(f"physics is a {type(physics).__name__}; expected a pg.Physics.")
    if physics:
        physics.require_arguments(data.labels.held)
    if physics and draft.settings.model != "sde":
        draft.default("no fixed step suits every draw of the physics", solver="auto")
    draft.default(USUAL, solver="rk4")
    natural = bool(data.labels.doses or (physics and physics.states))
    if math.isnan((data if natural else data.packed(data.observed)).spacing):
        raise UsageError(
            "No sequence has values at two different times, so there is no motion to learn."
        )
    draft.settings = in_numbers(data, draft.settings)
    kind = defaults_for(data)
    draft.default("usual for this kind of data", likelihood=kind.likelihood)
    draft.default(
        USUAL, start="slopes", guide_start="guess", scale="plain", between_rows="hold", harmonics=1
    )
    refuse_mismatches(data, draft.settings)
    asked = draft.filled
    if asked.guide_start == "laplace" and (obstacle := laplace_obstacle(data, draft.settings)):
        raise UsageError(f"--guide-start laplace does not go with {obstacle}. Leave it out.")
    if asked.between_rows == "linear":
        draft.default("inputs run straight from each row to the next", stride=1)
    if asked.likelihood == "student-t":
        data = without_wild_values(data)  # they would set the scales, and spoil every first guess
    counts = asked.likelihood in COUNTS
    scaling = Scaling.from_data(data, asked.log, counts, asked.same_units, asked.scale)
    if not (counts or asked.log or draft.reasons["scale"] == ASKED):
        scaling = scaling.keeping_positive(data)
    if stated_in(vars(draft.settings)):
        draft.default("the statements are about the channels", decoder="identity")
        scaling = on_their_zeros(replace(scaling, channels=data.labels.channels), asked)
    if population_cause(data, draft.settings):
        subjects.choose_effort(data, draft)
    if natural:
        scaling = subjects.in_natural_units(data, draft, scaling)
        _check_steps(data, draft.filled.max_step)
        return Settled(draft.plan(), scaling, None, np.zeros((0, 0)))
    draft.default(USUAL, effects=0)
    defaults = kind(data, draft)
    if asked.start != "slopes":
        defaults = LinearDefaults(data, draft, setup or TrialSetup())
    defaults.choose_decoder(scaling.modelled)

    values = scaling.values(data)
    if asked.seasons:
        rows = setup.fitted_rows if setup else None
        pattern = seasons.pattern_of(data, scaling, tuple(asked.seasons), rows)
        scaling, values = pattern.added_to(scaling), pattern.rest
    survey = _survey(data, defaults, scaling, values)
    scaling = replace(scaling, delay=_delays(data, asked.delay, scaling, survey))
    clock = forcing_of(asked, scaling).clock
    if asked.max_step or asked.start != "slopes":
        _check_steps(data, asked.max_step or scaling.spacing)
    linear = (
        defaults.identify(survey, scaling, clock) if isinstance(defaults, LinearDefaults) else None
    )
    inputs = clock.extend(torch.tensor(scaling.inputs(data)), torch.tensor(scaling.times(data)))
    hidden_slopes = survey.hidden_slopes(inputs.numpy())
    defaults.choose_state(survey, hidden_slopes.shape[1])
    for term in defaults.terms:
        term.check(draft.filled.latent_dim, draft.filled.order)
    if draft.settings.decoder == "identity":
        structured = _keeping_structure(scaling, defaults)
        if structured is not scaling:
            scaling, survey = (
                structured,
                _survey(data, defaults, structured, structured.values(data)),
            )

    defaults.choose_times(survey, scaling.unit)
    _check_steps(data, draft.filled.max_step)
    defaults.choose_effort()
    draft.default("single steps show the noise, and forecasts the drift", forecast_share=0.5)
    if data.u.shape[2]:
        draft.default("inputs allow a long free run", horizon=2 * draft.filled.window)
    draft.default("about one cycle", horizon=max(LEAST_HORIZON, draft.filled.window // 2))
    if linear is None or draft.filled.guide_start == "laplace":  # a linear model counts in rows
        scaling = replace(scaling, unit=scaling.unit * survey.rows_per_radian)
    return Settled(draft.plan(), scaling, survey, hidden_slopes, linear)


def surveyed(data: Sequences, plan: Plan, scaling: Scaling) -> Settled:
    """The first look at other data, for a model that is settled already."""
    values = scaling.values(data)
    if scaling.season_weights:
        values = values - scaling.season(torch.tensor(scaling.times(data))).numpy()
    defaults = VectorDefaults(data, Draft(plan.settings, ()))
    survey = Survey.from_features(
        defaults.features(values), (data.t - scaling.origin) / scaling.spacing
    )
    return Settled(plan, scaling, survey, np.zeros((survey.features.count, 0)))


def defaults_for(seen: Sequences | Scaling) -> type[Defaults]:
    return ImageDefaults if seen.observation.is_images else VectorDefaults


def in_numbers(data: Sequences, settings: Settings) -> Settings:
    """The settings with their durations as numbers, which for dates are seconds."""
    lengths: dict[str, Any] = {}
    for name in (name for name in DURATIONS if getattr(settings, name) is not None):
        value = getattr(settings, name)
        parts = names_in(value) if isinstance(value, str) else value
        parts = list(parts) if isinstance(parts, list | tuple) else [parts]
        parts = [] if name == "seasons" and parts == ["none"] else parts
        found = tuple(data.labels.duration(part, flag(name)) for part in parts)
        if name != "delay" and 0 in found:
            raise UsageError(f"{flag(name)} must be longer than 0.")
        if len(found) != 1 and name not in ("period", "seasons"):
            raise UsageError(f"{flag(name)} is {value!r}; expected one length of time.")
        lengths[name] = found[0] if len(found) == 1 and name != "seasons" else found
    if settings.horizon is not None:
        rows = data.in_rows(settings.horizon, "--horizon")
        settings = settings.given(horizon=number("horizon", rows, int, 1, 10**7))
    clocked = settings.time_input or data.labels.time in data.labels.reading.get("inputs", ())
    clocked |= isinstance(settings.physics, Physics) and settings.physics.rates_need_time
    return settings.given(**lengths, time_input=clocked)


def as_durations(data: Sequences, options: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `in_numbers`, so that a plan's options can be given again."""
    if not data.labels.dates:
        return options
    lengths = {name: options[name] for name in DURATIONS if options.get(name) is not None}
    return options | {
        name: [timedelta(seconds=length) for length in lengths_in(value)]
        for name, value in lengths.items()
    }


def _check_steps(data: Sequences, max_step: float) -> None:
    """Training begins on short windows, and would meet this limit only after a long while."""
    times = np.where(data.observed, data.t, np.nan)
    steps = float((np.nanmax(times, 1) - np.nanmin(times, 1)).max()) / max_step
    check_size(steps, "The number of solver steps", STEPS_REMEDY, MAX_SOLVER_STEPS)


def _survey(data: Sequences, defaults: Defaults, scaling: Scaling, values: np.ndarray) -> Survey:
    return Survey.from_features(defaults.features(values), (data.t - scaling.origin) / scaling.unit)


def _delays(data: Sequences, asked: float | None, scaling: Scaling, survey: Survey) -> np.ndarray:
    if asked is not None or not data.u.shape[2]:
        return np.full(data.u.shape[2], asked or 0.0)
    return estimate_delays(survey.features.values, scaling.inputs(data)) * data.spacing


def _keeping_structure(scaling: Scaling, defaults: Defaults) -> Scaling:
    """A scaling under which a structured prior has its structure in the user's units too."""
    offset, scale = scaling.offset, scaling.scale
    if not any(term.shift_invariant for term in defaults.terms):
        offset, scale = np.zeros_like(offset), np.hypot(offset, scale)
    for term in defaults.terms:
        scale = term.channel_scales(scale, defaults.draft.filled.latent_dim)
    return scaling if scale is scaling.scale else replace(scaling, offset=offset, scale=scale)
