"""What `fit` trains: the model that the options name, or the winner of a contest."""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from pyro_gpode import kernels, tables
from pyro_gpode.building.assembly import (
    build_as_asked,
    build_guide,
    checked_options,
    is_own_model,
    is_reopening,
)
from pyro_gpode.building.construction import kind_of_subclass
from pyro_gpode.building.laplace_fit import FINISHING, follows_sequences
from pyro_gpode.building.linear_defaults import Groundwork
from pyro_gpode.building.refusals import (
    codes_obstacle,
    laplace_obstacle,
    linear_obstacle,
    population_cause,
)
from pyro_gpode.building.settling import settle
from pyro_gpode.choosing.by_evidence import likeliest
from pyro_gpode.choosing.candidate import Candidate
from pyro_gpode.choosing.contest import run_contest
from pyro_gpode.choosing.entries import Entries
from pyro_gpode.choosing.images import chosen_for_images
from pyro_gpode.choosing.mechanisms import with_likeliest_noise
from pyro_gpode.choosing.validation import Validation
from pyro_gpode.choosing.variants import likelihoods_to_try, whole_states
from pyro_gpode.data.outliers import without_wild_values
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import LaplaceObstacle, NumericalError, UsageError
from pyro_gpode.fields.terms import SMOOTHNESS
from pyro_gpode.guides import Guide
from pyro_gpode.guides.whitened import Whitened
from pyro_gpode.laplace.probing import program_of
from pyro_gpode.models import LatentModel
from pyro_gpode.plan import ASKED, LEFT_TO_SVI, Draft
from pyro_gpode.runs.record import Choice
from pyro_gpode.settings import Settings, flag
from pyro_gpode.solvers.updates import FAMILIES

Built = tuple[LatentModel, Callable[..., Any], Choice]

ODE_OPTIONS = ("encoder", "segment", "num_features", "stride")
SDE_OPTIONS = ("diffusion", "start", "forecast_share")
"""Each of these belongs to one model alone, and so asks for it."""

GUIDE_OPTIONS = ("guide", "inducing_guide")

ENOUGH_KEPT_BACK = 20
"""Fewer rows than this must hold half a cycle. Otherwise the rest may not hold a whole one, and a
model that has to see the whole cycle would lose for that alone."""

VALUES_PER_CHANNEL = 12
"""With fewer left for training, no rows are kept back."""

SECOND_ORDER_FIT = "the model allows a second-order fit"
NOT_WHITENED = "this guide does not work in the coordinates of Laplace's approximation"


def build(data: Sequences, **options: Any) -> tuple[LatentModel, Callable[..., Any]]:
    """The Pyro model and guide that `fit` would train, at Laplace's approximation.

    Args:
        data: `Sequences`, which set the scaling and the start.
        **options: As for `fit`. With `guide_start="guess"` nothing is searched or chosen.

    Returns:
        The model and the guide. Call either with `model.batch(data)`.
    """
    options = checked_options(data, options)
    if is_reopening() or data.is_images or options.get("guide_start") == "guess":
        model = build_as_asked(data, options)
        return model, build_guide(model, data)
    return chosen(data, options, progress=False, may_train=False)[:2]


def build_model(data: Sequences, **options: Any) -> LatentModel:
    """The model of `build` alone.

    Args:
        data: `Sequences`, which set the scaling and the start.
        **options: As for `fit`.
    """
    options = checked_options(data, options)
    if is_reopening() or data.is_images or options.get("guide_start") == "guess":
        return build_as_asked(data, options)
    return chosen(data, options, progress=False, may_train=False)[0]


def chosen(
    data: Sequences, options: dict[str, Any], progress: bool, may_train: bool = True
) -> Built:
    """With `may_train`, a candidate that SVI has trained may win, along with its guide."""
    asked = checked_options(data, options)
    settings = Settings().given(**asked)
    if data.is_images and not codes_obstacle(settings):
        if found := chosen_for_images(data, asked, progress):
            return found
        asked = {name: value for name, value in asked.items() if name != "follow"}
    if is_own_model(settings.model):
        return _own(data, asked)
    obstacle = laplace_obstacle(data, settings)
    if settings.guide_start == "laplace" and obstacle:
        raise UsageError(f"--guide-start laplace does not go with {obstacle}. Leave it out.")
    if settings.guide_start == "guess" or obstacle:
        return _from_guess(data, asked, f"there is no second-order fit for {obstacle}", progress)
    try:
        model, guide, choice = _from_laplace(data, asked, progress, may_train)
    except (LaplaceObstacle, NumericalError, np.linalg.LinAlgError) as error:
        if population_cause(data, settings):
            raise
        why = str(error) if isinstance(error, LaplaceObstacle) else "the second-order fit failed"
        if settings.guide_start == "laplace":
            raise UsageError(f"--guide-start laplace is not possible: {why}.") from error
        if not isinstance(error, LaplaceObstacle):
            warnings.warn(
                f"No model could be chosen, so SVI starts from a guess. {error}", stacklevel=1
            )
        return _from_guess(data, asked, why, progress, has_contest=False)
    if model.plan.from_laplace and not _is_whitened(model, guide) and not settings.guide_start:
        return _from_guess(data, asked, NOT_WHITENED, progress, has_contest=False)
    return model, guide, choice


def _own(data: Sequences, asked: dict[str, Any]) -> Built:
    """A file, a function or an object, which `build_model` has fitted already."""
    model = build_as_asked(data, asked)
    guide = build_guide(model, data)
    if model.plan.from_laplace and not _is_whitened(model, guide):
        if not isinstance(asked["model"], LatentModel) and not model.plan.was_asked("guide_start"):
            model = build_as_asked(data, asked | {"guide_start": "guess"})
            model = model.with_plan(model.plan.because(NOT_WHITENED, guide_start="guess"))
            return model, build_guide(model, data), Choice()
        budget = {k: v for k, v in FINISHING.items() if not model.plan.was_asked(k)}
        model = model.with_plan(model.plan.because(LEFT_TO_SVI, **budget))
    if isinstance(guide, Guide) and isinstance(guide.field, Whitened):
        guide.field.start_at(model)  # a guide that was built before the model was fitted again
    fitted = model.fitted_to
    return model, guide, Choice({}, fitted.log_evidence, fitted.converged) if fitted else Choice()


def _is_whitened(model: LatentModel, guide: Callable[..., Any]) -> bool:
    return bool(model.population) or (
        isinstance(guide, Guide) and isinstance(guide.field, Whitened)
    )


def _from_guess(
    data: Sequences, asked: dict[str, Any], why: str, progress: bool, has_contest: bool = True
) -> Built:
    settings = Settings().given(**asked | {"guide_start": "guess"})
    kind, reason = _implied(data, settings, asked)
    if kind is None and (obstacle := linear_obstacle(data, settings)):
        kind, reason = "ode", f"from a guess, SVI needs the ODE with {obstacle}"
    if kind is None and "guide" in asked:
        kind, reason = "ode", "from a guess, only the ODE has a guide of its states"
    is_open = kind in (None, "sde") and settings.start != "slopes" and "guide" not in asked
    if has_contest and is_open and not linear_obstacle(data, settings):
        with suppress(NumericalError, np.linalg.LinAlgError):
            winner, choice = _contest(_no_entries(data, asked, {}, progress), progress)
            return (
                winner.posterior.model.with_plan(winner.plan),
                winner.posterior.fitted.guide,
                choice,
            )
    model = build_as_asked(data, asked, model=kind or "sde")
    plan = model.plan.because(reason, model=model.plan.model) if reason else model.plan
    if "guide_start" not in asked:
        plan = plan.because(why, guide_start="guess")
    model = model.with_plan(plan)
    return model, build_guide(model, data), Choice()


def _from_laplace(data: Sequences, asked: dict[str, Any], progress: bool, may_train: bool) -> Built:
    settings = Settings().given(**asked)
    kind, reason = _implied(data, settings, asked)
    common = {"guide_start": "laplace", "model": kind or "sde"}
    if cause := population_cause(data, settings):
        may_drive = kind != "ode"
        model = with_likeliest_noise(data, asked, common | {"model": kind or "ode"}, may_drive)
        if kind is None and model.plan.model == "ode":
            reason = f"with {cause}, no process noise was found"
        return _explained(model, reason), build_guide(model, data), Choice()

    # Candidates take the usual guide. The user's own is built for the winner alone.
    guides = {name: asked[name] for name in GUIDE_OPTIONS if name in asked}
    is_named = isinstance(settings.guide, str) and settings.guide in tables.STATE_GUIDES
    usual = {
        k: v for k, v in asked.items() if k not in guides or (kind and k == "guide" and is_named)
    }
    groundwork = Groundwork()
    if kind == "ode" or not _has_contest(data, usual, common):
        winner = _by_evidence(data, usual, common, is_open=kind is None)
        choice = winner.choice({})
        if kind is None:
            noise = (
                "one path fits all rows"
                if winner.is_deterministic
                else "process noise has more evidence"
            )
            reason = (
                noise if winner.settled.found else "only the ODE's solver can follow this physics"
            )
    else:
        entries = _no_entries(data, usual, common, progress)
        entries.may_start_from_guess = (
            may_train and not guides and not isinstance(settings.model, type)
        )
        winner, choice = _contest(entries, progress)
        groundwork, reason = entries.groundwork, winner.plan.reasons["model"]
    found, plan = winner.settled.found, winner.plan
    # With no process noise the two models differ in little, but only the ODE has a first state to
    # guide, a solver for any physics, and draws that keep a prior's structure.
    suits_ode = "guide" in guides or plan.physics or _is_unusual(plan.prior)
    is_quiet = found is not None and not plan.wander and not found.mode.point.noise.drives
    if kind is None and plan.model == "sde" and suits_ode and is_quiet:
        assert found is not None
        if plan.physics or not winner.posterior.model.filters or follows_sequences(found.mode):
            named = {"guide": settings.guide} if is_named and "guide" in guides else {}
            winner = winner.as_ode(data, usual | named, groundwork)
            plan = winner.plan.because(plan.reasons["horizon"], horizon=plan.horizon)
            reason = reason.replace("GP-SDE", "GP-ODE")
    model = _explained(winner.posterior.model.with_plan(plan), reason)
    if not guides:
        return model, winner.posterior.fitted.guide, choice
    plan = model.plan.because(ASKED, **guides)
    model = model.with_plan(
        plan if plan.was_asked("inference") else replace(plan, inference="auto")
    )
    return model, build_guide(model, data), choice


def _is_unusual(prior: str | kernels.Kernel) -> bool:
    usual = *SMOOTHNESS, kernels.Linear, kernels.Polynomial
    return any(type(term) not in usual for term in kernels.parse(prior).terms)


def _has_contest(data: Sequences, asked: dict[str, Any], common: dict[str, Any]) -> bool:
    """Whether linear models can stand beside the candidates, and the state may take any shape."""
    yardstick = {name: value for name, value in asked.items() if name != "prior"}
    settings = Settings().given(**yardstick | common)
    if settings.start == "slopes" or linear_obstacle(data, settings):
        return False
    if not isinstance(asked.get("model"), type):
        return True
    first = next(iter(whole_states(data, asked | common)), {}) | {"guide_start": "guess"}
    model = build_as_asked(data, {k: v for k, v in asked.items() if k != "guide_start"}, **first)
    program = program_of(model, data)
    return model.filters and not (
        program and (program.has_rest or program.begins or program.others)
    )


def _by_evidence(
    data: Sequences, asked: dict[str, Any], common: dict[str, Any], is_open: bool
) -> Candidate:
    """`is_open` says that the model may be either kind."""
    physics = asked.get("physics")
    may_shoot = physics and (is_open or common["model"] == "ode")
    found: list[Candidate] = []
    for likelihood in (None, *likelihoods_to_try(data, asked)):
        if found and found[0].writes_likelihood:
            break
        options = common | {"likelihood": likelihood}
        try:
            if not (may_shoot and physics and physics.rates_need_time):
                found.append(_with_filter(data, asked, options, is_open))
                continue
        except NumericalError:
            if not may_shoot and not found:
                raise
        if may_shoot and not found:
            return Candidate.of(
                data, asked, options | {"model": "ode"}, Groundwork(shoots=True), data
            )
    return max(found, key=lambda one: one.log_odds)


def _with_filter(
    data: Sequences, asked: dict[str, Any], options: dict[str, Any], is_open: bool
) -> Candidate:
    """An SDE without its filter could not use its process noise, so the ODE takes its place."""
    settings = Settings().given(**asked | options)
    is_filtered = settings.decoder in (None, "identity", "linear") and settings.likelihood in (
        None,
        *FAMILIES,
    )
    if is_open and not is_filtered:
        options = options | {"model": "ode"}
    return likeliest(data, asked, options)


def _contest(entries: Entries, progress: bool) -> tuple[Candidate, Choice]:
    winner, choice = run_contest(entries)
    if progress:
        print(f"Chose {winner.plan.reasons['model']}.", file=sys.stderr)
    return winner, choice


def _explained(model: LatentModel, reason: str) -> LatentModel:
    plan = model.plan.because(reason, model=model.plan.model) if reason else model.plan
    if plan.from_laplace and not plan.was_asked("guide_start"):
        plan = plan.because(SECOND_ORDER_FIT, guide_start="laplace")
    return model.with_plan(plan)


def _implied(data: Sequences, settings: Settings, asked: dict[str, Any]) -> tuple[str | None, str]:
    """The model that the options or the data already decide on, and why."""
    if settings.model != "auto":
        return kind_of_subclass(settings.model) or str(settings.model), ""
    if data.is_images:
        cause = codes_obstacle(settings) or "frames that no scene redraws"
        return "ode", f"images take the paper's model, because of {cause}"
    for name in ODE_OPTIONS:
        if name in asked:
            return "ode", f"only the ODE has {flag(name)}"
    if settings.solver not in (None, "rk4"):
        return "ode", "only the ODE takes this --solver"
    if settings.inference in ("encoder", "laplace", "stored"):
        return "ode", "only the ODE needs this --inference"
    for name in SDE_OPTIONS:
        if name in asked:
            return "sde", f"only the SDE has {flag(name)}"
    if settings.moments != "cubature" or settings.inference == "filter":
        return "sde", "only the SDE has moments and a filter"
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
