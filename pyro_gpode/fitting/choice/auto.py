"""What `fit` trains: the model that the options name, or the pool that a contest gives."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from pyro_gpode import kernels, tables
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import LaplaceObstacle, NumericalError, UsageError
from pyro_gpode.fields.terms import SMOOTHNESS
from pyro_gpode.fitting.assembly import (
    build_as_asked,
    build_guide,
    checked_options,
    is_own_model,
    is_reopening,
)
from pyro_gpode.fitting.choice import statements
from pyro_gpode.fitting.choice.candidate import ODE_OPTIONS, Candidate
from pyro_gpode.fitting.choice.images.members import chosen_for_images
from pyro_gpode.fitting.choice.mechanisms import with_likeliest_noise
from pyro_gpode.fitting.choice.outcome import Choice
from pyro_gpode.fitting.choice.recipes import followed
from pyro_gpode.fitting.choice.tables import TableContest
from pyro_gpode.fitting.choice.variants import curved_channels, is_wide
from pyro_gpode.fitting.construction import kind_of_subclass
from pyro_gpode.fitting.defaults import effort
from pyro_gpode.fitting.defaults.refusals import (
    PAPERS_MODEL,
    codes_obstacle,
    laplace_obstacle,
    linear_obstacle,
    population_cause,
)
from pyro_gpode.fitting.starts.laplace_fit import follows_sequences
from pyro_gpode.guides import Guide
from pyro_gpode.guides.whitened import Whitened
from pyro_gpode.models import LatentModel
from pyro_gpode.models.plan import ASKED, LEFT_TO_SVI
from pyro_gpode.runtime.threads import one_blas_thread
from pyro_gpode.settings import Settings, flag
from pyro_gpode.solvers.updates import FAMILIES

Built = tuple[LatentModel, Callable[..., Any], Choice]

SDE_OPTIONS = ("diffusion", "start", "forecast_share")
"""Each of these belongs to the SDE alone, and so asks for it."""

GUIDE_OPTIONS = ("guide", "inducing_guide")

FROM_GUESS = {"model": "sde", "guide_start": "guess"}

LAPLACE_FIT = "the model allows a Laplace fit"
NOT_WHITENED = "this guide does not work in the coordinates of Laplace's approximation"


@one_blas_thread()
def build(data: Sequences, **options: Any) -> tuple[LatentModel, Callable[..., Any]]:
    """The Pyro model and guide that `fit` would train, at Laplace's approximation.

    Args:
        data: `Sequences`, which set the scaling and the start.
        **options: As for `fit`. With `guide_start="guess"` nothing is searched or chosen.

    Returns:
        The model and the guide. Call either with `model.batch(data)`.
    """
    options = checked_options(data, options)
    if is_reopening() or options.get("guide_start") == "guess":
        model = build_as_asked(data, options)
        return model, build_guide(model, data)
    return chosen(data, options, may_train=False)[:2]


@one_blas_thread()
def build_model(data: Sequences, **options: Any) -> LatentModel:
    """The model of `build` alone.

    Args:
        data: `Sequences`, which set the scaling and the start.
        **options: As for `fit`.
    """
    options = checked_options(data, options)
    if is_reopening() or options.get("guide_start") == "guess":
        return build_as_asked(data, options)
    return chosen(data, options, may_train=False)[0]


def chosen(data: Sequences, options: dict[str, Any], may_train: bool = True) -> Built:
    """The heaviest member alone."""
    model, guide, choice = next(pool_for(data, options, may_train, is_pool=False))
    return model, guide, replace(choice, weight=1.0)


def pool_for(
    data: Sequences, options: dict[str, Any], may_train: bool = True, is_pool: bool = True
) -> Iterator[Built]:
    """The members, heaviest first. With `may_train`, SVI may have trained some already."""
    asked = checked_options(data, options)
    if data.is_images:
        return iter(_for_images(data, asked, is_pool))
    return _for_table(data, asked, may_train, is_pool)


def _for_images(data: Sequences, asked: dict[str, Any], is_pool: bool) -> list[Built]:
    """Models of codes where the options and the frames allow, and else the paper's model."""
    settings = Settings().given(**asked)
    if not (obstacle := codes_obstacle(settings)):
        if found := chosen_for_images(data, asked, is_pool):
            return found
        asked = {name: value for name, value in asked.items() if name != "follow"}
        obstacle = "frames that no scene redraws"
    if is_own_model(settings.model):
        return [_own(data, asked)]
    kind, reason = _named(settings), ""
    if kind is None:
        kind, reason = "ode", f"images take the paper's model, because of {obstacle}"
    return [_guessed(data, asked, kind, reason, f"there is no Laplace fit for {PAPERS_MODEL}")]


def _for_table(
    data: Sequences, asked: dict[str, Any], may_train: bool, is_pool: bool
) -> Iterator[Built]:
    settings = Settings().given(**asked)
    if is_own_model(settings.model):
        return iter([_own(data, asked)])
    obstacle = laplace_obstacle(data, settings)
    if settings.guide_start == "laplace" and obstacle:
        raise UsageError(f"--guide-start laplace does not go with {obstacle}. Leave it out.")
    is_open = not (obstacle or settings.guide_start == "guess" or population_cause(data, settings))
    # The SDE's filter needs a linear decoder.
    may_curve = is_open and _implied(settings, asked)[0] != "sde"
    curved = curved_channels(data, asked) if may_curve else {}
    if is_open and not (curved or settings.guide_start) and is_wide(data, asked):
        obstacle = "channels that show so many factors"
    if settings.guide_start == "guess" or obstacle:
        return _from_guess(data, asked, f"there is no Laplace fit for {obstacle}")
    try:
        members = _from_laplace(data, asked, curved, may_train, is_pool)
        model, guide, choice = next(members)
    except (LaplaceObstacle, NumericalError, np.linalg.LinAlgError) as error:
        if population_cause(data, settings):
            raise
        why = str(error) if isinstance(error, LaplaceObstacle) else "the Laplace fit failed"
        if settings.guide_start == "laplace":
            raise UsageError(f"--guide-start laplace is not possible: {why}.") from error
        if not isinstance(error, LaplaceObstacle):
            warnings.warn(
                f"No model could be chosen, so SVI starts from a guess. {error}", stacklevel=1
            )
        model, guide, choice = next(_from_guess(data, asked, why, has_contest=False))
        factor = statements.of_channels_as_state(data, asked)
        return iter([(model, guide, replace(choice, log_bayes_factor=factor))])
    if _misses_laplace(model, guide) and not settings.guide_start:
        return _from_guess(data, asked, NOT_WHITENED, has_contest=False)
    return chain([(model, guide, choice)], members)


def _own(data: Sequences, asked: dict[str, Any]) -> Built:
    """A file, a function or an object, which `build_model` has fitted already."""
    model = build_as_asked(data, asked)
    may_rebuild = not (
        isinstance(asked["model"], LatentModel) or model.plan.was_asked("guide_start")
    )
    try:
        guide = build_guide(model, data)
    except UsageError:
        if model.coding is None or not may_rebuild:
            raise
        return _own_from_guess(data, asked)
    if _misses_laplace(model, guide):
        if may_rebuild:
            return _own_from_guess(data, asked)
        budget = {k: v for k, v in effort.FINISHING.options.items() if not model.plan.was_asked(k)}
        model = model.with_plan(model.plan.because(LEFT_TO_SVI, **budget))
    if isinstance(guide, Guide) and isinstance(guide.field, Whitened):
        guide.field.start_at(model)  # a guide that was built before the model was fitted again
    fitted = model.fitted_to
    return model, guide, Choice({}, fitted.log_evidence, fitted.converged) if fitted else Choice()


def _own_from_guess(data: Sequences, asked: dict[str, Any]) -> Built:
    model = build_as_asked(data, asked | {"guide_start": "guess"})
    model = model.with_plan(model.plan.because(NOT_WHITENED, guide_start="guess"))
    return model, build_guide(model, data), Choice()


def _misses_laplace(model: LatentModel, guide: Callable[..., Any]) -> bool:
    """Whether the model has a Laplace fit that this guide cannot start from."""
    is_whitened = isinstance(guide, Guide) and isinstance(guide.field, Whitened)
    return model.has_laplace_fit and not is_whitened


def _from_guess(
    data: Sequences, asked: dict[str, Any], why: str, has_contest: bool = True
) -> Iterator[Built]:
    settings = Settings().given(**asked | {"guide_start": "guess"})
    kind, reason = _implied(settings, asked)
    if kind is None and (obstacle := linear_obstacle(data, settings)):
        kind, reason = "ode", f"from a guess, SVI needs the ODE with {obstacle}"
    if kind is None and "guide" in asked:
        kind, reason = "ode", "from a guess, only the ODE has a guide of its states"
    is_open = kind in (None, "sde") and settings.start != "slopes" and "guide" not in asked
    if has_contest and is_open and not linear_obstacle(data, settings):
        with suppress(NumericalError, np.linalg.LinAlgError):
            members = followed(TableContest.opened(data, asked, FROM_GUESS)).members()
            told = {} if "guide_start" in asked else {"guide_start": "guess"}
            return (
                (
                    one.posterior.model.with_plan(one.plan.because(why, **told)),
                    one.posterior.fitted.guide,
                    choice,
                )
                for one, choice in members
            )
    return iter([_guessed(data, asked, kind or "sde", reason, why)])


def _guessed(data: Sequences, asked: dict[str, Any], kind: str, reason: str, why: str) -> Built:
    """With no contest. There is a `reason` for this `kind` of model, and `why` it is a guess."""
    model = build_as_asked(data, asked, model=kind)
    plan = model.plan.because(reason, model=model.plan.model) if reason else model.plan
    if "guide_start" not in asked:
        plan = plan.because(why, guide_start="guess")
    model = model.with_plan(plan)
    return model, build_guide(model, data), Choice()


def _from_laplace(
    data: Sequences, asked: dict[str, Any], curved: dict[str, Any], may_train: bool, is_pool: bool
) -> Iterator[Built]:
    settings = Settings().given(**asked)
    kind, reason = _implied(settings, asked)
    common = {"guide_start": "laplace", "model": kind or "sde"} | curved
    if cause := population_cause(data, settings):
        may_drive = kind != "ode"
        model = with_likeliest_noise(data, asked, common | {"model": kind or "ode"}, may_drive)
        if kind is None and model.plan.model == "ode":
            reason = f"with {cause}, no process noise was found"
        choice = Choice(log_bayes_factor=statements.of_population(model, data, asked))
        yield _explained(model, reason), build_guide(model, data), choice
        return

    # Candidates take the usual guide. The user's own is built for the members alone.
    guides = {name: asked[name] for name in GUIDE_OPTIONS if name in asked}
    is_named = isinstance(settings.guide, str) and settings.guide in tables.STATE_GUIDES
    usual = {
        k: v for k, v in asked.items() if k not in guides or (kind and k == "guide" and is_named)
    }
    settings = Settings().given(**usual | common)
    is_filtered = settings.decoder in (None, "identity", "linear")
    if kind is None and not (is_filtered and settings.likelihood in (None, *FAMILIES)):
        common["model"] = "ode"  # an SDE without its filter could not use its process noise
    contest = TableContest.opened(data, usual, common)
    contest.may_train = may_train and not guides and not isinstance(asked.get("model"), type)
    contest.is_pool = is_pool
    contest.may_shoot = bool(settings.physics) and kind != "sde"
    members = followed(contest).members()
    winner, choice = next(members)
    choice = replace(choice, log_bayes_factor=statements.of_contest(contest, winner))
    reason = winner.plan.reasons["model"] if contest.has_linear or kind is None else reason
    found, plan = winner.settled.found, winner.plan
    # With no process noise the two models differ in little, but only the ODE has a first state to
    # guide, a solver for any physics, and draws that keep a prior's structure.
    suits_ode = "guide" in guides or plan.physics or _is_unusual(plan.prior)
    is_quiet = found is not None and not plan.wander and not found.mode.point.noise.drives
    if kind is None and plan.model == "sde" and suits_ode and is_quiet:
        assert found is not None
        if plan.physics or not winner.posterior.model.filters or follows_sequences(found.mode):
            named = {"guide": guides["guide"]} if is_named and "guide" in guides else {}
            winner = winner.as_ode(data, usual | named, contest.setup)
            plan = winner.plan.because(plan.reasons["horizon"], horizon=plan.horizon)
            reason = reason.replace("GP-SDE", "GP-ODE")
    model = _explained(winner.posterior.model.with_plan(plan), reason)
    yield _guided(model, winner, choice, data, guides)
    for other, choice in members:
        model = _explained(other.posterior.model.with_plan(other.plan), "")
        yield _guided(model, other, choice, data, guides)


def _guided(
    model: LatentModel, member: Candidate, choice: Choice, data: Sequences, guides: dict[str, Any]
) -> Built:
    if not guides:
        return model, member.posterior.fitted.guide, choice
    plan = model.plan.because(ASKED, **guides)
    model = model.with_plan(
        plan if plan.was_asked("inference") else replace(plan, inference="auto")
    )
    return model, build_guide(model, data), choice


def _is_unusual(prior: str | kernels.Kernel) -> bool:
    usual = *SMOOTHNESS, kernels.Linear, kernels.Polynomial
    return any(type(term) not in usual for term in kernels.parse(prior).terms)


def _explained(model: LatentModel, reason: str) -> LatentModel:
    plan = model.plan.because(reason, model=model.plan.model) if reason else model.plan
    if plan.from_laplace and not plan.was_asked("guide_start"):
        plan = plan.because(LAPLACE_FIT, guide_start="laplace")
    return model.with_plan(plan)


def _named(settings: Settings) -> str | None:
    """The kind of model that the user has named, or derived a class from."""
    if settings.model == "auto":
        return None
    return kind_of_subclass(settings.model) or str(settings.model)


def _implied(settings: Settings, asked: dict[str, Any]) -> tuple[str | None, str]:
    """The model that the options already decide on, and why."""
    if kind := _named(settings):
        return kind, ""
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
    if settings.moments != "cubature" or settings.inference == "filter" or settings.jumps:
        return "sde", "only the SDE has moments, jumps and a filter"
    return None, ""
