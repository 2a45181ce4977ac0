"""A model of images on trial: fitted to the codes of some frames, and scored on the others."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pyro_gpode import kernels
from pyro_gpode.building.assembly import build_guide
from pyro_gpode.building.codes_fit import Coded, Form
from pyro_gpode.building.codes_model import FittedCodes, gp_kernel, own_terms
from pyro_gpode.building.laplace_fit import (
    MOST_INDUCING,
    MOST_INDUCING_VALUES,
)
from pyro_gpode.building.vector_defaults import MOST_POLYNOMIAL_WEIGHTS
from pyro_gpode.choosing.first_guesses import FirstGuess
from pyro_gpode.choosing.kept_frames import KeptFrames
from pyro_gpode.data.scaling import Scaling
from pyro_gpode.errors import NumericalError
from pyro_gpode.laplace.wanted import Asked, Wanted
from pyro_gpode.models import LatentModel
from pyro_gpode.models.dynamics import forcing_of
from pyro_gpode.plan import Draft
from pyro_gpode.prediction.posterior import prepared
from pyro_gpode.settings import Settings
from pyro_gpode.video.scenes import Objects

TRIAL_ROWS, FINAL_ROWS = 1200, 5000
"""A field is first fitted to so many rows and without a GP, and the best ones again to so many."""

SLIGHT = 0.01
"""A process noise that leaves about 1% of a rate unexplained."""

TRACKED = 0.85
"""A factor on the tracker's scores. Its places are the objects' own, while a centre of change is
drawn aside by a shadow or a string, so it wins a near tie."""


@dataclass(frozen=True)
class Trial:
    guess: FirstGuess
    fitted: FittedCodes
    kind: str
    level: float = 1.0
    """The process noise, as a multiple of the fitted one."""
    score: float = math.inf
    held: float = 0.0
    """These two are as in `Scored`."""

    @property
    def rank(self) -> float:
        return self.score * preference(self.guess)

    @property
    def leaves_something(self) -> bool:
        """Whether a GP or an effect would have anything to explain."""
        return bool(self.fitted.shocks.max() > SLIGHT)

    @property
    def name(self) -> str:
        parts = [self.fitted.coded.coding.scene.description, str(self.fitted.form)]
        if self.fitted.mode.point.prior.gp:
            parts.append("a GP")
        parts.append("ODE" if self.kind == "ode" else "SDE")
        if self.level != 1:
            parts.append(f"{self.level:g} times the fitted noise")
        return ", ".join(parts)


def preference(guess: FirstGuess) -> float:
    return TRACKED if isinstance(guess.coding.scene, Objects) else 1.0


@dataclass
class Trials:
    """It fits and scores them. One whose numbers fail is left out of the list that comes back."""

    kept: KeptFrames
    scaling: Scaling
    asked: dict[str, Any]
    settings: Settings
    tell: Callable[[str], None]
    scores: dict[str, float] = field(default_factory=dict)

    @property
    def kinds(self) -> tuple[str, ...]:
        """Of `sde` and `ode`, those that the options allow."""
        settings = self.settings
        if settings.model != "auto":
            return (settings.model,)
        if settings.solver not in (None, "rk4"):
            return ("ode",)
        return ("sde",) if settings.diffusion or settings.moments != "cubature" else ("sde", "ode")

    def quick(self, guess: FirstGuess, coded: Coded, form: Form) -> list[Trial]:
        with suppress(NumericalError):
            fitted = self._fitted(coded, form, is_final=False, may_curve=False)
            return self._if_finite(Trial(guess, fitted, self.kinds[0]))
        return []

    def thorough(self, trial: Trial, coded: Coded) -> list[Trial]:
        """With the whole search. On many rows a GP is slow, and is tried only where it may help."""
        is_short = np.isfinite(coded.codes[..., 0]).sum() <= TRIAL_ROWS
        may_curve = is_short or trial.leaves_something or self.settings.prior is not None
        with suppress(NumericalError):
            fitted = self._fitted(coded, trial.fitted.form, True, may_curve)
            return self._if_finite(replace(trial, fitted=fitted))
        return []

    def scored(self, trial: Trial) -> Trial:
        model, few = self.model(trial), self.kept.unseen[:1]
        error = trial.guess.misfit * trial.guess.coding.variance
        score, held = self.kept.score(prepared(model, build_guide(model, few), few), error)
        if math.isfinite(score):
            self.scores[trial.name] = score
            self.tell(f"  score {score:<7.3g} codes in band {held:<5.0%} {trial.name}")
        return replace(trial, score=score, held=held)

    def model(self, trial: Trial) -> LatentModel:
        shocks = trial.level * trial.fitted.shocks
        return trial.fitted.model(self.asked, self.settings, trial.kind, shocks)

    def _if_finite(self, trial: Trial) -> list[Trial]:
        trial = self.scored(trial)
        return [trial] if math.isfinite(trial.score) else []

    def _fitted(self, coded: Coded, form: Form, is_final: bool, may_curve: bool) -> FittedCodes:
        settings, size = self.settings, coded.codes.shape[-1] + form.effects
        plan = Draft(settings.otherwise(harmonics=1), ()).filled
        forcing = forcing_of(plan, coded.scaling)
        arguments = form.order * size + coded.u.shape[2] + forcing.clock.size
        polynomial = size * math.comb(arguments + 3, 3) <= MOST_POLYNOMIAL_WEIGHTS
        scene = coded.coding.scene
        may_curve &= arguments > (scene.is_phase or scene.is_loop)  # it needs something to see
        if terms := own_terms(settings):
            polynomial = any(isinstance(term, kernels.Polynomial) for term in terms)
            may_curve &= len(terms) > 1
        least, most = 1, min(MOST_INDUCING, MOST_INDUCING_VALUES // size)
        if settings.num_inducing:
            least = most = settings.num_inducing
        laws: list[kernels.Kernel] = [kernels.Polynomial() if polynomial else kernels.Linear()]
        laws += [kernels.Pairwise()] * form.pairwise + [kernels.Periodic()] * scene.is_loop
        *first, gp = (
            Asked(kernel.name, kernel, np.ones(size, bool), inducing=(least, most))
            for kernel in (*laws, gp_kernel(settings))
        )
        wanted = Wanted(
            tuple(first), gp if may_curve else None, is_final and not plan.max_step, is_final
        )
        step = plan.max_step / coded.scaling.unit if plan.max_step else None
        found = coded.fitted(form, forcing, wanted, FINAL_ROWS if is_final else TRIAL_ROWS, step)
        return FittedCodes(coded, form, found.mode)
