"""From the contest of images to its members, each with its process noise and its guide."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError, UsageError
from pyro_gpode.fitting.assembly import build_guide
from pyro_gpode.fitting.choice.images.contest import ImageContest, Trial
from pyro_gpode.fitting.choice.images.recipes import RECIPES, WITHIN_REACH
from pyro_gpode.fitting.choice.images.validation import FrameValidation
from pyro_gpode.fitting.choice.outcome import Choice
from pyro_gpode.fitting.construction import device_of, kind_of_subclass
from pyro_gpode.fitting.defaults.refusals import (
    option_of_codes,
    own_terms,
    refuse_mismatches,
)
from pyro_gpode.fitting.defaults.settling import in_numbers
from pyro_gpode.fitting.images.codes_fit import Coded
from pyro_gpode.fitting.images.codes_model import FittedCodes
from pyro_gpode.fitting.images.codes_program import program_on_codes
from pyro_gpode.fitting.images.first_codes import (
    LEARNED_SIZES,
)
from pyro_gpode.models import LatentModel
from pyro_gpode.models.images.finding import NOTHING_TO_FOLLOW
from pyro_gpode.models.plan import Draft
from pyro_gpode.runtime import progress
from pyro_gpode.settings import Settings

Built = tuple[LatentModel, Callable[..., Any], Choice]

LEAST_FRAMES, LEAST_LENGTH, MOST_AHEAD = 12, 4, 400

NOISE_STEP, MOST_NOISE_STEPS, CLEAR_GAIN = 2.0, 8, 0.97
"""The process noise is multiplied or divided by the first, if that cuts the score to the last."""

HONEST = 0.86
"""A 90% band has to hold this share of the codes. Pixels cannot tell a hundredth from a tenth."""

WORTH_REFITTING = 0.15
"""With a larger share of the frames kept back, the member is fitted again to all."""


def chosen_for_images(data: Sequences, asked: dict[str, Any], is_pool: bool) -> list[Built]:
    """Heaviest first. There are none if no codes were found, and the options do not need any."""
    data.require_values()
    settings, rows = in_numbers(data, Settings().given(**asked)), data.observed.sum(1)
    device_of(settings.device)
    horizon, is_enough = Draft(settings, ()).filled.horizon, rows.sum() >= LEAST_FRAMES
    validation = FrameValidation.kept_back(data, horizon or MOST_AHEAD, 1)
    if validation and is_enough and rows.max() >= LEAST_LENGTH:
        # The trials take the usual program and guide. The user's own come in at the end.
        usual = {"model": kind_of_subclass(settings.model), "guide": "amortized"}
        on_trial = replace(settings.given(**usual), segment=None)
        contest = ImageContest(data, asked, validation, settings=on_trial)
        refuse_mismatches(data, settings.given(model=contest.kinds[0]), with_codes=True)
        for term in own_terms(settings):
            term.check(settings.latent_dim or LEARNED_SIZES[-1], settings.order or 2 - term.square)
        progress.tell("Comparing models by their energy score, which is 1 for the mean image:")
        contest.follow(*RECIPES)
        members = contest.members()[: None if is_pool else 1] if contest.scores else []
        if built := _all_built(contest, members, settings):
            return built
    if settings.follow in ("objects", "angle"):
        raise UsageError(NOTHING_TO_FOLLOW)
    if option := option_of_codes(settings):
        raise UsageError(
            f"No codes that suit {option} were found in these frames. Leave it out, or give more."
        )
    return []


def _all_built(
    contest: ImageContest, members: list[tuple[float, Trial]], settings: Settings
) -> list[Built]:
    found: list[tuple[float, Built]] = []
    for weight, trial in members:
        if found and progress.is_late(progress.PROPOSING):
            break
        trial = _with_best_noise(contest, _without_needless_growth(contest, trial))
        if not (built := _built(contest, trial, settings)):
            break
        found.append((weight, built))
    total = sum(weight for weight, _ in found)
    return [
        (model, guide, replace(choice, weight=weight / total))
        for weight, (model, guide, choice) in found
    ]


def _without_needless_growth(contest: ImageContest, trial: Trial) -> Trial:
    """Learned codes are bounded, as frames are. So a linear term may grow only if that forecasts
    clearly better, as for something that topples."""
    terms = trial.fitted.mode.point.prior.terms
    has_linear = any(term.asked.name == "linear" for term in terms)
    if trial.guess in contest.scenes or not has_linear or trial.fitted.form.effects:
        return trial
    steady = contest.scored(replace(trial, fitted=replace(trial.fitted, never_grows=True)))
    return steady if CLEAR_GAIN * steady.score <= trial.score else trial


def _with_best_noise(contest: ImageContest, first: Trial) -> Trial:
    """More for as long as the band is too narrow or the score gains; or else less; or else none."""
    best = first
    if progress.is_late(progress.REFITTING):
        return best
    for _ in range(MOST_NOISE_STEPS):
        more = contest.scored(replace(best, level=best.level * NOISE_STEP))
        is_needed = best.held < HONEST and more.score < WITHIN_REACH * first.score
        if not (is_needed or more.score < CLEAR_GAIN * best.score):
            break
        best = more
    for _ in range(MOST_NOISE_STEPS if best is first else 0):
        less = contest.scored(replace(best, level=best.level / NOISE_STEP))
        if not (less.held >= HONEST and less.score < CLEAR_GAIN * best.score):
            break
        best = less
    # A film's few origins cannot show that a band holds, so there the evidence decides.
    if len(contest.kinds) == 1 or (contest.is_film and best.fitted.mode.point.noise.drives):
        return best
    ode = contest.scored(replace(best, kind="ode"))
    return (
        ode if ode.held >= min(HONEST, best.held) and CLEAR_GAIN * ode.score <= best.score else best
    )


def _built(contest: ImageContest, winner: Trial, settings: Settings) -> Built | None:
    """None if the user's program or guide cannot work on codes."""
    data, score = contest.data, winner.score
    kept_back = 1 - contest.validation.fitted_rows[data.observed].mean()
    if kept_back > WORTH_REFITTING and not progress.is_late(progress.REFITTING):
        winner = _on_all_frames(contest, winner)
    contest = replace(contest, settings=settings)
    try:
        winner = _under_own_forward(contest, winner)
        model, mode = contest.model(winner), winner.fitted.mode
        guide = build_guide(model, data)
    except UsageError as error:
        if option := option_of_codes(settings):
            raise UsageError(f"{option} is not possible. {error}") from error
        progress.tell(f"The paper's model takes the place of codes. {error}")
        return None
    why = f"{winner.name}: on frames kept back it scores {score:.3g}, and the mean image 1"
    progress.tell(f"Chose {why}.")
    plan = model.plan.because(
        winner.fitted.coded.coding.scene.description, follow=model.plan.follow
    )
    model = model.with_plan(
        plan if plan.was_asked("model") else plan.because(why, model=plan.model)
    )
    return model, guide, Choice(contest.scores, None, bool(mode.converged))


def _under_own_forward(contest: ImageContest, winner: Trial) -> Trial:
    """Fitted again, if the user's `forward` adds terms to the field."""
    model, before = contest.model(winner), winner.fitted
    if not model.edits("forward"):
        return winner
    coded = Coded.from_frames(before.coded.coding, contest.data, contest.scaling)
    if (program := program_on_codes(model, coded, contest.data)) is None:
        return winner
    may_curve = bool(before.mode.point.prior.gp)
    fitted = FittedCodes.searched(coded, before.form, contest.settings, True, may_curve, program)
    return replace(winner, fitted=replace(before, coded=coded, mode=fitted.mode))


def _on_all_frames(contest: ImageContest, winner: Trial) -> Trial:
    """Unless that forecasts the frames kept back far worse, though it has seen them."""
    data, settings, before = contest.data, contest.settings, winner.fitted
    with suppress(NumericalError):
        if scene := winner.guess.refit(data):
            coded = Coded.from_frames(
                winner.guess.coding.from_scene(scene, data, settings.content), data, contest.scaling
            )
            fitted = FittedCodes.searched(
                coded, before.form, settings, True, before.leaves_something
            )
            fitted = replace(fitted, never_grows=before.never_grows)
            again = contest.scored(replace(winner, fitted=fitted))
            return again if again.score <= WITHIN_REACH * winner.score else winner
    return winner
