"""Choose the codes, the field and the process noise of images, by forecasts of frames kept back."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pyro_gpode import kernels
from pyro_gpode.building.assembly import build_guide
from pyro_gpode.building.codes_fit import Coded, Form
from pyro_gpode.building.codes_model import FittedCodes, gp_kernel
from pyro_gpode.building.construction import device_of
from pyro_gpode.building.laplace_fit import MOST_INDUCING, MOST_INDUCING_VALUES
from pyro_gpode.building.refusals import refuse_mismatches
from pyro_gpode.building.settling import in_numbers
from pyro_gpode.choosing.first_guesses import FirstGuess, first_guesses
from pyro_gpode.choosing.kept_frames import KeptFrames
from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError, UsageError
from pyro_gpode.laplace.gp_term import WantedGP
from pyro_gpode.laplace.search import Wanted
from pyro_gpode.models import LatentModel
from pyro_gpode.models.dynamics import forcing_of
from pyro_gpode.plan import Draft
from pyro_gpode.prediction.posterior import prepared
from pyro_gpode.runs.record import Choice
from pyro_gpode.settings import Settings
from pyro_gpode.video.coding import Coding
from pyro_gpode.video.finding import NOTHING_TO_FOLLOW
from pyro_gpode.video.scenes import Objects

TRIAL_ROWS, FINAL_ROWS = 1200, 6000
"""A field is first fitted to so many rows and without a GP, and the best ones again to so many."""

SHORTLIST, FINALISTS, WITHIN_REACH = 4, 2, 1.3
"""So many first guesses try other forms, and so many get the whole search, as far as their
scores are within this factor of the best; for the first, within its square."""

SLIGHT, MOST_EFFECTS = 0.01, 2
"""The first is a process noise that leaves about 1% of a rate unexplained."""

CLEAR_GAIN, GAIN_BY_EFFECT = 0.97, 0.85
"""A later trial, which is the more complex one, has to cut the score to this share. An effect that
explains nothing still adds spread, which may gain a little before the noise has been set."""

TRACKED = 0.85
"""A factor on the tracker's scores. Its places are the objects' own, while a centre of change
is drawn aside by a shadow or a string, so it wins a near tie."""

NOISE_STEP, MOST_NOISE_STEPS = 2.0, 8
"""The process noise is multiplied or divided by the first."""

HONEST, MOST_LOSS = 0.86, 1.3
"""A 90% band has to hold this share of the codes. That may cost this factor in the score."""

MOST_OBJECT_WEIGHTS = 300
"""With more monomials times outputs, the first term is linear."""


@dataclass(frozen=True)
class Trial:
    guess: FirstGuess
    fitted: FittedCodes
    kind: str
    level: float
    """The process noise, as a multiple of the fitted one."""
    score: float = math.inf
    held: float = 0.0
    """These two are as in `Scored`."""

    @property
    def rank(self) -> float:
        return self.score * _preference(self.guess)

    @property
    def name(self) -> str:
        terms = self.fitted.mode.point.prior
        noise = f"SDE with {self.level:g} times the fitted noise" if self.kind == "sde" else "ODE"
        parts = self.guess.coding.scene.description, self.fitted.form, *["a GP"] * bool(terms.gp)
        return ", ".join(map(str, (*parts, noise)))


def chosen_for_images(
    data: Sequences, asked: dict[str, Any], progress: bool
) -> tuple[LatentModel, Callable[..., Any], Choice] | None:
    """None if no codes could be found, and the options do not need any."""
    data.require_values()
    settings = in_numbers(data, Settings().given(**asked))
    device_of(settings.device)
    others = replace(settings, prior=None, effects=None, content=None, encoder=None, decoder=None)
    is_sde = settings.diffusion or settings.moments != "cubature"
    refuse_mismatches(
        data, replace(others, model="sde") if is_sde and others.model == "auto" else others
    )

    def tell(line: str) -> None:
        if progress:
            print(line, file=sys.stderr)

    kept = KeptFrames.of(data, settings.context, Draft(settings, ()).filled.horizon)
    if kept and (found := _Choosing(data, kept, asked, settings, tell).run()):
        return found
    if settings.follow in ("objects", "angle"):
        raise UsageError(NOTHING_TO_FOLLOW)
    if (others != settings and replace(settings, prior=None) != others) or _asks_pairs(settings):
        raise UsageError(
            "These frames are too few to be read as codes, or show nothing that can be. "
            "Leave --effects, --content and --prior pairwise out, or give more frames."
        )
    return None


@dataclass
class _Choosing:
    data: Sequences
    kept: KeptFrames
    asked: dict[str, Any]
    settings: Settings
    tell: Callable[[str], None]
    scores: dict[str, float] = field(default_factory=dict)

    def run(self) -> tuple[LatentModel, Callable[..., Any], Choice] | None:
        self.tell("Comparing models by their forecasts of frames kept back (the mean image has 1):")
        trials: list[Trial] = []
        for guess in first_guesses(self.kept.training, self.kept.unseen, self.settings):
            # No forecast is much better than the redrawn frames, so such a guess could not win.
            if (
                trials
                and _preference(guess) * self.kept.least_score(guess.misfit) > _best(trials).rank
            ):
                continue
            with suppress(NumericalError):
                trials += self._screened(guess, self._coded(guess.coding, self.kept.training))
        if not trials:
            return None
        formed = [
            self._in_best_form(trial) for trial in _leaders(trials, SHORTLIST, WITHIN_REACH**2)
        ]
        winner = _best(
            [self._finished(trial) for trial in _leaders(formed, FINALISTS, WITHIN_REACH)]
        )
        return self._on_all_frames(self._with_best_noise(winner))

    def _tried(self, guess: FirstGuess, coded: Coded, form: Form) -> list[Trial]:
        """The trial, unless it fails."""
        with suppress(NumericalError):
            trial = self._scored(
                Trial(guess, self._fitted(coded, form, False), self._kinds[0], 1.0)
            )
            if math.isfinite(trial.score):
                return [trial]
        return []

    def _screened(self, guess: FirstGuess, coded: Coded) -> list[Trial]:
        """In the form by which codes are compared, unless the options rule these codes out."""
        settings, pairs = self.settings, _asks_pairs(self.settings)
        has_inputs = bool(coded.u.shape[2] or settings.period or settings.time_input)
        if has_inputs if coded.coding.objects > 1 else pairs:
            return []
        form = Form(settings.order or 2, settings.effects or 0, pairs)
        trials = self._tried(guess, coded, form)
        if form.order == 2 and coded.bounces is not None:
            trials += self._tried(guess, coded, replace(form, bounces=True))
        return [_best(trials)] if trials else []

    def _in_best_form(self, best: Trial) -> Trial:
        """One change at a time, of those that the user left open."""
        settings, guess, coded = self.settings, best.guess, best.fitted.coded

        def changed(**change: Any) -> list[Trial]:
            return self._tried(guess, coded, replace(best.fitted.form, **change))

        if coded.coding.objects > 1 and not settings.prior:
            best = _best([best, *changed(pairwise=True)])
            if best.fitted.form.bounces:  # what looks like a bounce may be a smooth repulsion
                best = _best([*changed(pairwise=True, bounces=False), best])
        if not (settings.order or best.fitted.form.bounces):
            best = _best([*changed(order=1), best])
        # Where one field leaves nothing over, there is nothing for effects to explain.
        may_differ = self.kept.has_whole_sequences and best.fitted.shocks.max() > SLIGHT
        while may_differ and settings.effects is None and best.fitted.form.effects < MOST_EFFECTS:
            richer = _best([best, *changed(effects=best.fitted.form.effects + 1)], GAIN_BY_EFFECT)
            may_differ, best = richer is not best and richer.fitted.shocks.max() > SLIGHT, richer
        return best

    def _finished(self, trial: Trial) -> Trial:
        """With the whole search, unless that forecasts clearly worse."""
        with suppress(NumericalError):
            fitted = self._fitted_finally(trial.fitted.coded, trial)
            return _best([self._scored(replace(trial, fitted=fitted)), trial])
        return trial

    def _with_best_noise(self, trial: Trial) -> Trial:
        """More for as long as the band is too narrow or the score gains, and else less."""
        best = trial
        for factor in (NOISE_STEP, 1 / NOISE_STEP):
            for _ in range(MOST_NOISE_STEPS):
                other = self._scored(replace(best, level=best.level * factor))
                gains = other.score < CLEAR_GAIN * best.score and (
                    factor > 1 or other.held >= HONEST
                )
                is_needed = (
                    factor > 1 and best.held < HONEST and other.score < MOST_LOSS * trial.score
                )
                if not (gains or is_needed):
                    break
                best = other
            if best is not trial:
                break
        # A film's few origins cannot show that a band holds, so there the evidence decides.
        is_driven = best.fitted.mode.point.noise.drives and not self.kept.has_whole_sequences
        if len(self._kinds) == 1 or is_driven:
            return best
        ode = self._scored(replace(best, kind="ode"))
        return _best([ode, best]) if ode.held >= min(HONEST, best.held) else best

    def _on_all_frames(self, winner: Trial) -> tuple[LatentModel, Callable[..., Any], Choice]:
        """A few sequences that were kept back would add little. A film's last part is its most
        useful one."""
        if not self.kept.has_whole_sequences:
            with suppress(NumericalError):
                if scene := winner.guess.refit(self.data):
                    coding = Coding.of(scene, self.data, self.settings.content)
                    coded = self._coded(coding, self.data)
                    again = replace(winner, fitted=self._fitted_finally(coded, winner))
                    again = self._scored(again, recorded=False)
                    winner = (
                        replace(again, score=winner.score)
                        if again.score < WITHIN_REACH * winner.score
                        else winner
                    )
        model, mode = self._model(winner), winner.fitted.mode
        why = f"{winner.name}: its forecasts of frames kept back score {winner.score:.3g}"
        self.tell(f"Chose {why}.")
        plan = model.plan.because(winner.guess.coding.scene.description, follow=model.plan.follow)
        if not plan.was_asked("model"):
            plan = plan.because(f"{why}, and the mean image 1", model=plan.model)
        model = model.with_plan(plan)
        error = math.sqrt(mode.point.solver_error() / len(mode.point.course.values))
        return (
            model,
            build_guide(model, self.data),
            Choice(self.scores, None, bool(mode.converged), error),
        )

    @property
    def _kinds(self) -> tuple[str, ...]:
        settings = self.settings
        if settings.model != "auto":
            return (settings.model,)
        if settings.solver != "rk4":
            return ("ode",)
        return ("sde",) if settings.diffusion or settings.moments != "cubature" else ("sde", "ode")

    def _coded(self, coding: Coding, data: Sequences) -> Coded:
        return Coded.of(coding, data, Scaling.of(self.data, False, False, False))

    def _fitted_finally(self, coded: Coded, trial: Trial) -> FittedCodes:
        """On many rows a GP is slow. It is then tried only if the polynomial leaves something."""
        is_short = np.isfinite(coded.codes[..., 0]).sum() <= TRIAL_ROWS
        may_curve = (
            is_short or trial.fitted.shocks.max() > SLIGHT or self.settings.prior is not None
        )
        return self._fitted(coded, trial.fitted.form, True, may_curve)

    def _fitted(
        self, coded: Coded, form: Form, is_final: bool, may_curve: bool = False
    ) -> FittedCodes:
        settings, size = self.settings, coded.codes.shape[-1] + form.effects
        plan = Draft(settings.otherwise(harmonics=1), ()).filled
        forcing = forcing_of(plan, coded.scaling)
        arguments = form.order * size + coded.u.shape[2] + forcing.clock.size
        terms = [
            t for t in kernels.parse(settings.prior or "pairwise").terms if t.name != "pairwise"
        ]
        polynomial = size * math.comb(arguments + 3, 3) <= MOST_OBJECT_WEIGHTS
        has_gp = may_curve and arguments > coded.coding.scene.is_phase
        if terms:
            polynomial = any(isinstance(term, kernels.Polynomial) for term in terms)
            has_gp &= len(terms) > 1
        least, most = 1, min(MOST_INDUCING, MOST_INDUCING_VALUES // size)
        if settings.num_inducing:
            least = most = settings.num_inducing
        gp = WantedGP(gp_kernel(settings), least, most) if has_gp else None
        wanted = Wanted(polynomial, gp, is_final and not plan.max_step, is_final)
        step = plan.max_step / coded.scaling.unit if plan.max_step else None
        found = coded.fitted(form, forcing, wanted, FINAL_ROWS if is_final else TRIAL_ROWS, step)
        return FittedCodes(coded, form, found.mode)

    def _model(self, trial: Trial) -> LatentModel:
        shocks = trial.level * trial.fitted.shocks
        return trial.fitted.model(self.asked, self.settings, trial.kind, shocks)

    def _scored(self, trial: Trial, recorded: bool = True) -> Trial:
        model, few = self._model(trial), self.kept.unseen[:1]
        error = trial.guess.misfit * trial.guess.coding.variance
        score, held = self.kept.score(prepared(model, build_guide(model, few), few), error)
        if recorded and math.isfinite(score):
            self.scores[trial.name] = score
            self.tell(f"  score {score:<7.3g} band holds {held:<5.0%} {trial.name}")
        return replace(trial, score=score, held=held)


def _preference(guess: FirstGuess) -> float:
    return TRACKED if isinstance(guess.coding.scene, Objects) else 1.0


def _leaders(trials: list[Trial], most: int, reach: float) -> list[Trial]:
    ranked = sorted(trials, key=lambda trial: trial.rank)[:most]
    return [trial for trial in ranked if trial.rank <= reach * ranked[0].rank]


def _best(trials: list[Trial], gain: float = CLEAR_GAIN) -> Trial:
    best = trials[0]
    for trial in trials[1:]:
        best = trial if trial.rank < gain * best.rank else best
    return best


def _asks_pairs(settings: Settings) -> bool:
    return any(term.name == "pairwise" for term in kernels.parse(settings.prior or "rbf").terms)
