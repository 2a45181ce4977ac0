"""The candidates for images. Each recipe proposes some, and may build on the best so far."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from pyro_gpode.errors import NumericalError
from pyro_gpode.fitting.choice.contest import Options
from pyro_gpode.fitting.choice.images.contest import ImageContest
from pyro_gpode.fitting.defaults.refusals import (
    asks_pairs,
    own_terms,
)
from pyro_gpode.fitting.images.codes_fit import Form
from pyro_gpode.fitting.images.codes_prior import first_forms
from pyro_gpode.fitting.images.first_codes import (
    LEARNED_SIZES,
    FirstGuess,
    has_own_zeros,
)
from pyro_gpode.fitting.images.first_networks import STEPS

SHORTLIST, FINALISTS = 4, 2
"""So many first guesses try other forms, and so many then get the whole search."""

WITHIN_REACH = 1.3
"""A finalist scores within this factor of the best, and the shortlist within its square."""

MOST_EFFECTS = 2

GOOD_SCORE, POOR_MISFIT = 0.16, 0.2
"""Networks seldom reach the first, which is about 5% of the mean image's squared error, and nearly
always redraw better than the second."""

WHOLE_SEARCH = {"is_final": True, "may_curve": True}


def codes(contest: ImageContest) -> Iterator[Options]:
    """Each way of reading the frames, unless the options rule it out."""
    data, settings = contest.data, contest.settings
    has_inputs = bool(data.u.shape[2] or settings.period or settings.time_input)
    contest.has_tried_scenes = True
    for guess in contest.scenes:
        if any(one.score < _least_score(guess) for one in contest.candidates):
            continue
        are_several, pairwise = guess.coding.objects > 1, asks_pairs(settings)
        for form in first_forms(guess.coding, settings):
            has_room = form.effects and not settings.effects
            if not (has_inputs or has_room) if are_several else not pairwise:
                with suppress(NumericalError):
                    coded = contest.coded(guess)
                    options = {"guess": guess, "coded": coded, "is_final": False}
                    yield options | {"form": (form := replace(form, pairwise=pairwise))}
                    if form.order == 2 and coded.bounces is not None:
                        yield options | {"form": replace(form, bounces=True)}


def learned_codes(contest: ImageContest) -> Iterator[Options]:
    """They take a while, so only if no scene redraws the frames well, or none forecasts them well.
    A linear field says little of how they would fare, so each gets the whole search at once."""
    settings = contest.settings
    misfit = min((guess.misfit for guess in contest.scenes), default=1)
    score = min((one.score for one in contest.candidates), default=math.inf)
    is_needed = score > GOOD_SCORE if contest.has_tried_scenes else misfit > POOR_MISFIT
    is_allowed = settings.follow in ("auto", "learned") and settings.encoder != "codes"
    if is_needed and is_allowed and not asks_pairs(settings):
        for guess in contest.networks:
            with suppress(NumericalError):
                if not any(one.guess is guess for one in contest.candidates):
                    coded = contest.coded(guess)
                    for form in _forms_of_learned(contest, guess):
                        yield {"guess": guess, "coded": coded, "form": form} | WHOLE_SEARCH


def _forms_of_learned(contest: ImageContest, guess: FirstGuess) -> list[Form]:
    """No single frame shows the zero of a sequence's codes, so an effect may stand for it."""
    settings, found = contest.settings, first_forms(guess.coding, contest.settings)
    is_open = settings.effects is None and not settings.latent_dim
    is_open &= not any(term.square for term in own_terms(settings))
    if (
        is_open
        and guess.coding.size <= LEARNED_SIZES[0]
        and has_own_zeros(guess.coding, contest.validation.training)
    ):
        return found + [replace(form, effects=1) for form in found]
    return found


def forms(contest: ImageContest) -> Iterator[Options]:
    """One change at a time, of those that the user left open."""
    settings, best_of = contest.settings, contest.best_of
    may_differ = settings.effects is None and not contest.is_film
    for guess in [trial.guess for trial in contest.leaders(SHORTLIST, WITHIN_REACH**2)]:
        if guess.coding.objects > 1 and not settings.prior:
            yield best_of(guess).proposed(pairwise=True)
            yield best_of(guess).proposed(pairwise=True, bounces=False)  # a smooth repulsion
        if settings.latent_dim or any(term.square for term in own_terms(settings)):
            continue
        for count in range(1, MOST_EFFECTS + 1) if may_differ else ():
            fitted = best_of(guess).fitted
            if fitted.leaves_something and fitted.form.effects == count - 1:
                yield best_of(guess).proposed(effects=count)
        if not (settings.order or best_of(guess).fitted.form.bounces):
            yield best_of(guess).proposed(order=1)


def whole_searches(contest: ImageContest) -> Iterator[Options]:
    """Before the field has its GP, an effect may only stand in for a curve that it lacks. So the
    same form without effects is searched too, unless it was far behind."""
    for leader in contest.leaders(FINALISTS, WITHIN_REACH):
        if leader.score > WITHIN_REACH * contest.best(contest.candidates).score:
            continue
        plain = replace(leader.fitted.form, effects=0)
        rivals = [
            one
            for one in contest.candidates
            if one.guess is leader.guess and one.fitted.form == plain and one is not leader
        ]
        for trial in [leader, *rivals]:
            if trial.score <= WITHIN_REACH**2 * leader.score:
                yield trial.proposed(is_final=True) | {"may_curve": trial.fitted.leaves_something}


def linear_laws(contest: ImageContest) -> Iterator[Options]:
    """With more codes than the system needs, the paths keep to a surface among them. Off it, no
    data holds a polynomial, and its draws may run wild. So where learned codes redraw far better
    than they forecast, a linear term takes its place."""
    for guess in {one.guess: None for one in contest.candidates if one.guess not in contest.scenes}:
        best, leading = contest.best_of(guess), min(one.score for one in contest.candidates)
        has_polynomial = best.fitted.mode.point.prior.named("polynomial") is not None
        has_room = leading > WITHIN_REACH**2 * _least_score(guess)
        if has_polynomial and has_room and not contest.settings.prior:
            yield best.proposed(linear_law=True) | WHOLE_SEARCH


def long_training(contest: ImageContest) -> Iterator[Options]:
    """It doubles a fit's time, so networks get it only if they are near a poor leader."""
    learned = [one for one in contest.candidates if one.guess not in contest.scenes]
    if not learned or (contest.settings.steps or math.inf) <= STEPS:
        return
    best = min(learned, key=lambda one: one.score)
    leading = min(one.score for one in contest.candidates)
    if leading <= GOOD_SCORE or best.score > WITHIN_REACH * leading:
        return
    guess = contest.long_trained(best.guess.coding.size)
    before = contest.best_of(best.guess).fitted.form
    # Better codes may no longer need the effect that stood for their zero.
    for form in [before, *first_forms(guess.coding, contest.settings)]:
        form = replace(form, linear_law=before.linear_law)
        yield {"guess": guess, "coded": contest.coded(guess), "form": form} | WHOLE_SEARCH


def _least_score(guess: FirstGuess) -> float:
    """No forecast is much better than the redrawn frames."""
    return math.sqrt(guess.misfit / 2)


RECIPES = (
    *(learned_codes, codes, forms, whole_searches),
    *(learned_codes, linear_laws),
    *(long_training, linear_laws),
)
"""A recipe that comes again proposes only what the ones in between have made worth a try."""
