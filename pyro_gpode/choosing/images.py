"""Choose the codes, the field and the process noise of images, by forecasts of frames kept back."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pyro_gpode.building.assembly import build_guide
from pyro_gpode.building.codes_fit import Coded, Form
from pyro_gpode.building.construction import device_of
from pyro_gpode.building.refusals import asks_pairs, option_of_codes, refuse_mismatches
from pyro_gpode.building.settling import in_numbers
from pyro_gpode.choosing.first_guesses import FirstGuess, first_guesses
from pyro_gpode.choosing.image_trials import Trial, Trials, preference
from pyro_gpode.choosing.kept_frames import KeptFrames
from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError, UsageError
from pyro_gpode.models import LatentModel
from pyro_gpode.plan import Draft
from pyro_gpode.runs.record import Choice
from pyro_gpode.settings import Settings
from pyro_gpode.video.coding import Coding
from pyro_gpode.video.finding import NOTHING_TO_FOLLOW

SHORTLIST, FINALISTS = 4, 2
"""So many first guesses try other forms, and so many then get the whole search."""

WITHIN_REACH = 1.3
"""A finalist scores within this factor of the best, and the shortlist within its square."""

CLEAR_GAIN, GAIN_BY_EFFECT = 0.97, 0.85
"""The more complex of two trials has to cut the score to this share. An effect that explains
nothing still adds spread, which may gain a little before the noise has been set."""

MOST_EFFECTS = 2

NOISE_STEP, MOST_NOISE_STEPS = 2.0, 8
"""The process noise is multiplied or divided by the first."""

HONEST, MOST_LOSS = 0.86, 1.3
"""A 90% band has to hold this share of the codes. That may cost this factor in the score."""


def chosen_for_images(
    data: Sequences, asked: dict[str, Any], progress: bool
) -> tuple[LatentModel, Callable[..., Any], Choice] | None:
    """None if no codes could be found, and the options do not need any."""
    data.require_values()
    settings = in_numbers(data, Settings().given(**asked))
    device_of(settings.device)

    def tell(line: str) -> None:
        if progress:
            print(line, file=sys.stderr)

    if kept := KeptFrames.of(data, settings.context, Draft(settings, ()).filled.horizon):
        trials = Trials(kept, Scaling.of(data, False, False, False), asked, settings, tell)
        refuse_mismatches(data, settings.given(model=trials.kinds[0]), with_codes=True)
        tell("Comparing models by their forecasts of frames kept back (the mean image has 1):")
        if winner := _winner(trials):
            return _built(trials, winner, data)
    if settings.follow in ("objects", "angle"):
        raise UsageError(NOTHING_TO_FOLLOW)
    if option := option_of_codes(data, settings):
        raise UsageError(
            f"No codes that suit {option} were found in these frames. Leave it out, or give more."
        )
    return None


def _winner(trials: Trials) -> Trial | None:
    kept = trials.kept
    screened: list[Trial] = []
    for guess in first_guesses(kept.training, kept.unseen, trials.settings):
        # No forecast is much better than the redrawn frames, so such a guess could not win.
        least = preference(guess) * kept.least_score(guess.misfit)
        if not screened or least <= _best(screened).rank:
            screened += _screened(trials, guess)
    if not screened:
        return None
    shortlist = _leaders(screened, SHORTLIST, WITHIN_REACH**2)
    finalists = _leaders([_in_best_form(trials, one) for one in shortlist], FINALISTS, WITHIN_REACH)
    finished: list[Trial] = []
    for trial in finalists:
        if not finished or trial.rank < WITHIN_REACH * finished[0].rank:
            finished.append(_best([*trials.thorough(trial, trial.fitted.coded), trial]))
    return _with_best_noise(trials, _best(finished))


def _screened(trials: Trials, guess: FirstGuess) -> list[Trial]:
    """In the form by which codes are compared, unless the options rule these codes out."""
    settings, data = trials.settings, trials.kept.training
    has_inputs = bool(data.u.shape[2] or settings.period or settings.time_input)
    are_several = guess.coding.objects > 1
    if (are_several and has_inputs) or (asks_pairs(settings) and not are_several):
        return []
    try:
        coded = Coded.of(guess.coding, data, trials.scaling)
    except NumericalError:
        return []
    form = Form(settings.order or 2, settings.effects or 0, asks_pairs(settings))
    found = trials.quick(guess, coded, form)
    if form.order == 2 and coded.bounces is not None:
        found += trials.quick(guess, coded, replace(form, bounces=True))
    return [_best(found)] if found else []


def _in_best_form(trials: Trials, best: Trial) -> Trial:
    """One change at a time, of those that the user left open."""
    settings, guess, coded = trials.settings, best.guess, best.fitted.coded

    def changed(**change: Any) -> list[Trial]:
        return trials.quick(guess, coded, replace(best.fitted.form, **change))

    if coded.coding.objects > 1 and not settings.prior:
        best = _best([best, *changed(pairwise=True)])
        if best.fitted.form.bounces:  # what looks like a bounce may be a smooth repulsion
            best = _best([*changed(pairwise=True, bounces=False), best])
    may_differ = settings.effects is None and trials.kept.has_whole_sequences
    for count in range(1, MOST_EFFECTS + 1):
        if may_differ and best.leaves_something and best.fitted.form.effects == count - 1:
            best = _best([best, *changed(effects=count)], GAIN_BY_EFFECT)
    if not (settings.order or best.fitted.form.bounces):
        best = _best([*changed(order=1), best])
    return best


def _with_best_noise(trials: Trials, first: Trial) -> Trial:
    """More for as long as the band is too narrow or the score gains; or else less; or else none."""
    best = first
    for _ in range(MOST_NOISE_STEPS):
        more = trials.scored(replace(best, level=best.level * NOISE_STEP))
        is_needed = best.held < HONEST and more.score < MOST_LOSS * first.score
        if not (is_needed or more.score < CLEAR_GAIN * best.score):
            break
        best = more
    for _ in range(MOST_NOISE_STEPS if best is first else 0):
        less = trials.scored(replace(best, level=best.level / NOISE_STEP))
        if not (less.held >= HONEST and less.score < CLEAR_GAIN * best.score):
            break
        best = less
    # A film's few origins cannot show that a band holds, so there the evidence decides.
    is_driven = best.fitted.mode.point.noise.drives and not trials.kept.has_whole_sequences
    if len(trials.kinds) == 1 or is_driven:
        return best
    ode = trials.scored(replace(best, kind="ode"))
    return _best([ode, best]) if ode.held >= min(HONEST, best.held) else best


def _built(
    trials: Trials, winner: Trial, data: Sequences
) -> tuple[LatentModel, Callable[..., Any], Choice]:
    """A few sequences that were kept back would add little. A film's last part is its best."""
    scores, score = dict(trials.scores), winner.score
    if not trials.kept.has_whole_sequences:
        winner = _on_all_frames(replace(trials, tell=lambda line: None), winner, data)
    model, mode = trials.model(winner), winner.fitted.mode
    why = f"{winner.name}: on frames kept back it scores {score:.3g}, and the mean image 1"
    trials.tell(f"Chose {why}.")
    plan = model.plan.because(
        winner.fitted.coded.coding.scene.description, follow=model.plan.follow
    )
    model = model.with_plan(
        plan if plan.was_asked("model") else plan.because(why, model=plan.model)
    )
    return model, build_guide(model, data), Choice(scores, None, bool(mode.converged))


def _on_all_frames(trials: Trials, winner: Trial, data: Sequences) -> Trial:
    """Unless that forecasts the frames kept back far worse, though it has seen them."""
    with suppress(NumericalError):
        if scene := winner.guess.refit(data):
            coded = Coded.of(Coding.of(scene, data, trials.settings.content), data, trials.scaling)
            return _best([*trials.thorough(winner, coded), winner], 1 / WITHIN_REACH)
    return winner


def _leaders(trials: list[Trial], most: int, reach: float) -> list[Trial]:
    ranked = sorted(trials, key=lambda trial: trial.rank)[:most]
    return [trial for trial in ranked if trial.rank <= reach * ranked[0].rank]


def _best(trials: list[Trial], gain: float = CLEAR_GAIN) -> Trial:
    """The first, unless a later one cuts its score to this share."""
    best = trials[0]
    for trial in trials[1:]:
        best = trial if trial.rank < gain * best.rank else best
    return best
