"""The contest of images: their codes, the field and the process noise. Many sequences kept back
show which is best. One film's few origins leave that to luck, so a film gets a pool."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, Self

import numpy as np
import torch

from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError, UsageError
from pyro_gpode.fitting.assembly import build_guide
from pyro_gpode.fitting.choice.contest import Contest, Options
from pyro_gpode.fitting.choice.outcome import Choice
from pyro_gpode.fitting.choice.validation import Validation
from pyro_gpode.fitting.construction import device_of, kind_of_subclass
from pyro_gpode.fitting.defaults.refusals import (
    asks_networks,
    asks_pairs,
    option_of_codes,
    own_terms,
    refuse_mismatches,
)
from pyro_gpode.fitting.defaults.settling import in_numbers
from pyro_gpode.fitting.images.codes_fit import Coded, Form
from pyro_gpode.fitting.images.codes_model import FittedCodes
from pyro_gpode.fitting.images.codes_prior import first_forms
from pyro_gpode.fitting.images.codes_program import program_on_codes
from pyro_gpode.fitting.images.first_codes import (
    LEARNED_SIZES,
    FirstGuess,
    first_guesses,
    has_own_zeros,
    learned_guesses,
)
from pyro_gpode.fitting.laplace.newton import Mode
from pyro_gpode.forecasting.posterior import prepared
from pyro_gpode.models import LatentModel
from pyro_gpode.models.images.finding import NOTHING_TO_FOLLOW
from pyro_gpode.models.plan import Draft
from pyro_gpode.runtime import parallel, progress
from pyro_gpode.settings import Settings, is_portable

Built = tuple[LatentModel, Callable[..., Any], Choice]

LEAST_FRAMES, LEAST_LENGTH, MOST_AHEAD = 12, 4, 400

SHORTLIST, FINALISTS = 4, 2
"""So many first guesses try other forms, and so many then get the whole search."""

WITHIN_REACH = 1.3
"""A finalist scores within this factor of the best, and the shortlist within its square."""

MOST_EFFECTS = 2

GOOD_SCORE, POOR_MISFIT = 0.16, 0.2
"""Networks seldom reach the first, which is about 5% of the mean image's squared error, and nearly
always redraw better than the second."""

WHOLE_SEARCH = {"is_final": True, "may_curve": True}

NOISE_STEP, MOST_NOISE_STEPS, CLEAR_GAIN = 2.0, 8, 0.97
"""The process noise is multiplied or divided by the first, if that cuts the score to the last."""

HONEST = 0.86
"""A 90% band has to hold this share of the codes. Pixels cannot tell a hundredth from a tenth."""

MOST_MEMBERS = 3

WORTH_REFITTING = 0.15
"""With a larger share of the frames kept back, the member is fitted again to all."""


@dataclass(eq=False)
class Trial:
    guess: FirstGuess
    fitted: FittedCodes
    kind: str
    level: float = 1.0
    """The process noise, as a multiple of the fitted one."""
    score: float = math.inf
    held: float = 0.0
    """The share of the codes between their least and their greatest sample, which should be 90%."""
    log_evidence = -math.inf  # that of different codes cannot be compared
    looks_right = is_linear = False

    @property
    def states(self) -> float:
        """For each code. More codes mostly redraw more, so doubling them counts as one state. An
        angle stands for the two codes of a circle."""
        scene = self.fitted.coded.coding.scene
        codes = self.fitted.coded.codes.shape[-1] + (scene.is_phase or scene.is_loop)
        form = self.fitted.form
        return form.order + form.momenta + form.effects + math.log2(codes)

    @property
    def name(self) -> str:
        parts = [self.fitted.coded.coding.scene.description, str(self.fitted.form)]
        parts += ["a GP"] * bool(self.fitted.mode.point.prior.gp) + [self.kind.upper()]
        return ", ".join(parts + [f"{self.level:g} times the fitted noise"] * (self.level != 1))

    def proposed(self, is_final: bool = False, **change: Any) -> Options:
        """The same codes again, with this change of form."""
        form = replace(self.fitted.form, **change)
        return {"guess": self.guess, "coded": self.fitted.coded, "form": form, "is_final": is_final}


@dataclass
class ImageContest(Contest[Trial]):
    validation: Validation
    settings: Settings = field(default_factory=Settings)
    has_tried_scenes: bool = False
    _coded: dict[FirstGuess, Coded] = field(default_factory=dict)
    _ahead: list[tuple[Options, Mode | NumericalError]] = field(default_factory=list)
    """The outcomes of the proposals that have been fitted, some before their turn."""
    _seconds: float = 1.0
    """The time of the last fit. It decides who does the work, and never what is done."""

    @cached_property
    def scaling(self) -> Scaling:
        return Scaling.of(self.data, False, False, False)

    @cached_property
    def unseen(self) -> Sequences:
        rows = self.data.observed & ~self.validation.fitted_rows
        return self.data[rows.any(1)].packed(rows[rows.any(1)])

    @cached_property
    def scenes(self) -> list[FirstGuess]:
        if asks_networks(self.settings):
            return []
        return first_guesses(self.validation.training, self.unseen, self.settings)

    @cached_property
    def networks(self) -> list[FirstGuess]:
        return learned_guesses(self.validation.training, self.unseen, self.settings)

    @property
    def kinds(self) -> tuple[str, ...]:
        """Of `sde` and `ode`, those that the options allow."""
        settings = self.settings
        if settings.model != "auto":
            return (settings.model,)
        if settings.solver not in (None, "rk4") or self.asked.get("guide") == "shooting":
            return ("ode",)
        return ("sde",) if settings.diffusion or settings.moments != "cubature" else ("sde", "ode")

    @property
    def is_film(self) -> bool:
        """Whether it is the ends of sequences that are kept back, and not whole ones."""
        return len(self.validation.training) == len(self.data)

    def members(self) -> list[tuple[float, Trial]]:
        """The best form of each way to read the frames. Networks are slow to train, so they are a
        member only if they lead."""
        best = [self.best_of(guess) for guess in {one.guess: None for one in self.candidates}]
        first, *others = self.weighed(best)
        others = [pair for pair in others if self.is_film and pair[1].guess in self.scenes]
        return [first, *others][:MOST_MEMBERS]

    def coded(self, guess: FirstGuess) -> Coded:
        if guess not in self._coded:
            self._coded[guess] = Coded.of(guess.coding, self.validation.training, self.scaling)
        return self._coded[guess]

    def expect(
        self, options: Options, recipes: Iterable[Callable[[Self], Iterable[Options]]]
    ) -> None:
        """Idle workers fit what the present recipe would propose next if the leaders stayed."""
        known = [tried for tried, _ in self._ahead]
        if options in known:
            return
        count = parallel.workers(self._seconds, is_portable(self.asked))
        upcoming = (one for one in next(iter(recipes))(self) if one not in [*known, options])
        batch = [options, *islice(upcoming, count - 1)]
        fits = [{name: value for name, value in one.items() if name != "guess"} for one in batch]
        found = parallel.side_by_side(partial(_timed_fit, self.settings), fits, count)
        for tried, (outcome, self._seconds) in zip(batch, found, strict=True):
            self._ahead.append((tried, outcome))

    def entered(self, options: Options) -> Trial:
        outcome = next(outcome for tried, outcome in self._ahead if tried == options)
        if isinstance(outcome, NumericalError):
            raise outcome
        fitted = FittedCodes(options["coded"], options["form"], outcome)
        return self.scored(Trial(options["guess"], fitted, self.kinds[0]))

    def scored(self, trial: Trial) -> Trial:
        model, validation = self.model(trial), self.validation
        few, coding = validation.origins.windows[:1], model.coding
        found = validation.forecast(prepared(model, build_guide(model, few), few))
        if found is None:
            return replace(trial, score=math.inf, held=0.0)
        assert coding is not None and coding.motion is not None
        paths = torch.tensor(found.latent[:, found.data.observed])
        drawn = (
            coding.in_state(paths, model.process.outputs).numpy() - coding.centre
        ) / coding.scale
        drawn += coding.motion.noise * np.random.default_rng(0).normal(size=drawn.shape)
        truth = coding.read(validation.origins.windows).codes[validation.scored_frames]
        missed = (truth < drawn.min(0)) | (truth > drawn.max(0))
        score = validation.score(found, trial.guess.misfit * coding.variance)
        return replace(trial, score=score, held=1 - missed.sum() / max(np.isfinite(truth).sum(), 1))

    def model(self, trial: Trial) -> LatentModel:
        shocks = trial.level * trial.fitted.shocks
        return trial.fitted.model(self.asked, self.settings, trial.kind, shocks, self.data)

    def best_of(self, guess: FirstGuess) -> Trial:
        return self.best([one for one in self.candidates if one.guess is guess])

    def leaders(self, most: int, reach: float) -> list[Trial]:
        """The best form of each of the best scenes."""
        best = map(self.best_of, {one.guess: None for one in self.candidates})
        ranked = sorted(best, key=lambda trial: trial.score)[:most]
        near = [trial for trial in ranked if trial.score <= reach * ranked[0].score]
        return [trial for trial in near if trial.guess in self.scenes]


def _timed_fit(settings: Settings, options: Options) -> tuple[Mode | NumericalError, float]:
    started = time.monotonic()
    try:
        return FittedCodes.of(settings=settings, **options).mode, time.monotonic() - started
    except NumericalError as error:
        return error, time.monotonic() - started


def codes(contest: ImageContest) -> Iterator[Options]:
    """Each way of reading the frames, unless the options rule it out."""
    data, settings = contest.data, contest.settings
    has_inputs = bool(data.u.shape[2] or settings.period or settings.time_input)
    contest.has_tried_scenes = True
    for guess in contest.scenes:
        # No forecast is much better than the redrawn frames, so such a guess could not win.
        if any(one.score < math.sqrt(guess.misfit / 2) for one in contest.candidates):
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
    for trial in contest.leaders(FINALISTS, WITHIN_REACH):
        if trial.score <= WITHIN_REACH * contest.best(contest.candidates).score:
            yield trial.proposed(is_final=True) | {"may_curve": trial.fitted.leaves_something}


def chosen_for_images(data: Sequences, asked: dict[str, Any], is_pool: bool) -> list[Built]:
    """Heaviest first. There are none if no codes were found, and the options do not need any."""
    data.require_values()
    settings, rows = in_numbers(data, Settings().given(**asked)), data.observed.sum(1)
    device_of(settings.device)
    horizon, is_enough = Draft(settings, ()).filled.horizon, rows.sum() >= LEAST_FRAMES
    validation = Validation.of(data, horizon or MOST_AHEAD, 1)
    if validation and is_enough and rows.max() >= LEAST_LENGTH:
        # The trials take the usual program and guide. The user's own come in at the end.
        usual = {"model": kind_of_subclass(settings.model), "guide": "amortized"}
        on_trial = replace(settings.given(**usual), segment=None)
        contest = ImageContest(data, asked, validation, settings=on_trial)
        refuse_mismatches(data, settings.given(model=contest.kinds[0]), with_codes=True)
        for term in own_terms(settings):
            term.check(settings.latent_dim or LEARNED_SIZES[-1], settings.order or 2 - term.square)
        progress.tell("Comparing models by their energy score, which is 1 for the mean image:")
        contest.follow(learned_codes, codes, forms, whole_searches, learned_codes)
        members = contest.members()[: None if is_pool else 1] if contest.scores else []
        if built := _all_built(contest, members, settings):
            return built
    if settings.follow in ("objects", "angle"):
        raise UsageError(NOTHING_TO_FOLLOW)
    if option := option_of_codes(data, settings):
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
        if option := option_of_codes(data, settings):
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
    coded = Coded.of(before.coded.coding, contest.data, contest.scaling)
    if (program := program_on_codes(model, coded, contest.data)) is None:
        return winner
    may_curve = bool(before.mode.point.prior.gp)
    fitted = FittedCodes.of(coded, before.form, contest.settings, True, may_curve, program)
    return replace(winner, fitted=replace(before, coded=coded, mode=fitted.mode))


def _on_all_frames(contest: ImageContest, winner: Trial) -> Trial:
    """Unless that forecasts the frames kept back far worse, though it has seen them."""
    data, settings, before = contest.data, contest.settings, winner.fitted
    with suppress(NumericalError):
        if scene := winner.guess.refit(data):
            coded = Coded.of(
                winner.guess.coding.of(scene, data, settings.content), data, contest.scaling
            )
            fitted = FittedCodes.of(coded, before.form, settings, True, before.leaves_something)
            fitted = replace(fitted, never_grows=before.never_grows)
            again = contest.scored(replace(winner, fitted=fitted))
            return again if again.score <= WITHIN_REACH * winner.score else winner
    return winner
