"""What `fit` trains: the model that the options name, or the winner of a contest."""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from pyro_gpode.building.assembly import build
from pyro_gpode.building.linear_defaults import Groundwork
from pyro_gpode.building.refusals import (
    codes_obstacle,
    laplace_obstacle,
    linear_obstacle,
    population_cause,
    searches_paths,
)
from pyro_gpode.building.settling import settle
from pyro_gpode.choosing.candidate import Candidate
from pyro_gpode.choosing.contest import run_contest
from pyro_gpode.choosing.counts import with_likelier_noise
from pyro_gpode.choosing.entries import Entries
from pyro_gpode.choosing.images import chosen_for_images
from pyro_gpode.choosing.stability import runs_away
from pyro_gpode.choosing.validation import Validation
from pyro_gpode.choosing.variants import whole_states
from pyro_gpode.data.outliers import without_wild_values
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError
from pyro_gpode.models import LatentModel
from pyro_gpode.plan import Draft
from pyro_gpode.runs.record import Choice
from pyro_gpode.settings import Settings, flag

ODE_OPTIONS = ("guide", "encoder", "segment", "num_features", "stride")
SDE_OPTIONS = ("diffusion", "start", "forecast_share")
"""With `--model auto`, each of these asks for its model."""

ENOUGH_KEPT_BACK = 20
"""Fewer rows than this must hold half a cycle. Otherwise the rest may not hold a whole one, and a
model that has to see the whole cycle would lose for that alone."""

VALUES_PER_CHANNEL = 12
"""With fewer left for training, no rows are kept back."""

SECOND_ORDER_FIT = "the model allows a second-order fit"


def chosen(
    data: Sequences, options: dict[str, Any], progress: bool
) -> tuple[LatentModel, Callable[..., Any], Choice]:
    asked, settings, reason = dict(options), Settings().given(**options), None
    if data.is_images and not codes_obstacle(settings):
        if found := chosen_for_images(data, asked, progress):
            return found
        asked = {name: value for name, value in asked.items() if name != "follow"}
    if settings.model == "auto":
        kind, reason = _implied(data, settings, asked)
        if kind:
            asked["model"] = kind
    settings = Settings().given(**asked)
    common = {"guide_start": "guess" if laplace_obstacle(data, settings) else "laplace"}
    common = {"guide_start": settings.guide_start} if settings.guide_start else common
    is_fixed = settings.start == "slopes" or "guide" in asked or settings.encoder is not None
    if settings.model not in ("auto", "sde") or is_fixed or linear_obstacle(data, settings):
        model, guide, choice = _as_asked(data, asked, common)
        if reason:
            model = model.with_plan(model.plan.because(reason, model=model.plan.model))
        return model, guide, choice
    try:
        winner, choice = run_contest(_no_entries(data, asked, common, progress))
    except (NumericalError, np.linalg.LinAlgError) as error:
        warnings.warn(
            f"No model could be chosen, so the plain GP-SDE is fitted. {error}", stacklevel=1
        )
        return *build(data, **{"model": "sde"} | asked), Choice()
    if progress:
        print(f"Chose {winner.plan.reasons['model']}.", file=sys.stderr)
    return winner.posterior.model.with_plan(winner.plan), winner.posterior.fitted.guide, choice


def _as_asked(
    data: Sequences, asked: dict[str, Any], common: dict[str, Any]
) -> tuple[LatentModel, Callable[..., Any], Choice]:
    """The model that the options name, from the second-order fit if that suits it."""
    if common["guide_start"] != "laplace":
        return *build(data, **asked), Choice()
    if searches_paths(data, Settings().given(**asked)):
        try:
            model, guide = build(data, **asked | common)
        except NumericalError:
            if population_cause(data, Settings().given(**asked)):
                raise
            return *build(data, **asked | {"guide_start": None}), Choice()  # it takes short windows
        model, guide = with_likelier_noise((model, guide), data, asked | common)
        assert model.mode is not None
        is_needed = model.population is None and math.isfinite(model.mode.evidence)
        choice = Choice(log_evidence=model.mode.evidence if is_needed else None)
        return model.with_plan(model.plan.because(SECOND_ORDER_FIT, **common)), guide, choice
    found = []
    for options in whole_states(data, asked | common):
        with suppress(NumericalError):
            candidate = Candidate.of(data, asked, common | options, Groundwork(), data)
            if "guide_start" not in asked and _calls_the_motion_noise(candidate, data):
                continue
            found.append(candidate)
            if candidate.is_deterministic:
                break
    # An ODE that cannot follow whole sequences has to learn from windows what noise that takes.
    found = [one for one in found if one.is_deterministic or asked["model"] == "sde"]
    found = [one for one in found if "guide_start" in asked or not runs_away(one.posterior)]
    if not found:
        return *build(data, **asked | {"guide_start": None}), Choice()
    best = max(found, key=lambda candidate: candidate.log_odds)
    return best.posterior.model, best.posterior.fitted.guide, best.choice({})


def _calls_the_motion_noise(candidate: Candidate, data: Sequences) -> bool:
    """Whether one path "fits" only because its misses hold what even a linear model explains."""
    if not candidate.is_deterministic or candidate.looks_right:
        return False
    options = {"model": "sde", "start": "linear-only", "guide_start": "laplace"}
    if linear_obstacle(data, Settings().given(**options)):
        return False
    linear = Candidate.of(data, {}, options, Groundwork(), data)
    return linear.log_evidence > candidate.log_evidence


def _implied(data: Sequences, settings: Settings, asked: dict[str, Any]) -> tuple[str | None, str]:
    """The model that the other options or the data already decide on, and why."""
    if data.is_images:
        return "ode", "it is the default for images"
    for name in ODE_OPTIONS:
        if name in asked:
            return "ode", f"{flag(name)} is given"
    if settings.solver not in (None, "rk4"):
        return "ode", "only the ODE takes this --solver"
    for name in SDE_OPTIONS:
        if name in asked:
            return "sde", f"{flag(name)} is given"
    if settings.moments != "cubature" or settings.inference == "filter":
        return "sde", "only the SDE has moments and a filter"
    if obstacle := linear_obstacle(data, settings):
        return "ode", f"it is the default with {obstacle}"
    return None, ""


def _no_entries(
    data: Sequences, asked: dict[str, Any], common: dict[str, Any], progress: bool
) -> Entries:
    """A contest as it begins: with its rows kept back, and no candidate yet."""
    # This also refuses bad data and options, before any candidate is built.
    usual = {"model": "sde", "start": "slopes", "guide_start": "guess", "wander": False}
    settled = settle(data, Draft(Settings().given(**asked | usual), asked))
    assert settled.survey is not None
    plan, half_cycle = settled.plan, math.pi * settled.survey.rows_per_radian
    # Wild values would decide the scores, and they are no candidate's fault.
    scored = without_wild_values(data) if plan.likelihood == "student-t" else data
    validation = Validation.of(scored, plan.horizon, min(ENOUGH_KEPT_BACK, half_cycle))
    if validation and not _can_show_all(validation.training, data):
        validation = None
    if validation and "horizon" in asked and validation.horizon < plan.horizon:
        warnings.warn(
            f"The data leaves room to compare models {validation.horizon} row(s) ahead, not "
            f"{plan.horizon}.",
            stacklevel=1,
        )

    def tell(line: str) -> None:
        if progress:
            print(line, file=sys.stderr)

    if validation:
        tell(f"Comparing models up to {validation.horizon} row(s) ahead, on rows kept back:")
    groundwork = Groundwork(validation.fitted_rows if validation else None)
    return Entries(data, asked, common | {"model": "sde"}, validation, tell, groundwork)


def _can_show_all(training: Sequences, data: Sequences) -> bool:
    """Whether the rows left for training hold enough of every channel that the data has."""
    counts, everything = (np.isfinite(part.y).sum((0, 1)) for part in (training, data))
    return bool(counts.mean() >= VALUES_PER_CHANNEL and (counts >= everything.clip(max=2)).all())
