"""One model on trial: built for all the data, fitted to a part, and scored on the rest."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pyro_gpode import kernels
from pyro_gpode.building.assembly import build_candidate, build_guide
from pyro_gpode.building.laplace_fit import GP_OPTIONS
from pyro_gpode.building.laplace_start import log_evidence_of
from pyro_gpode.building.linear_defaults import Groundwork
from pyro_gpode.building.settling import Settled
from pyro_gpode.choosing.stability import keeps_moving_on, strays_when_pushed
from pyro_gpode.choosing.validation import Validation
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.laplace.checks import is_law, looks_right
from pyro_gpode.laplace.trials import WORTHWHILE
from pyro_gpode.plan import Budget, Draft, Plan
from pyro_gpode.prediction.posterior import Posterior, prepared
from pyro_gpode.prediction.tuning import tune_refit_rows
from pyro_gpode.runs.record import Choice
from pyro_gpode.settings import Settings
from pyro_gpode.training.trainer import Trainer

CHOSEN = "part of the choice of model"

TRIAL_SHARE = 0.7
"""Of its steps, for a candidate that SVI has to train. A winner goes on from there."""

SLOWER = 2
"""It then divides its rate by this, since training starts each round at its peak rate."""


def needs_gp(asked: dict[str, Any]) -> bool:
    """Whether the user asked for a GP, so that a linear model is only a yardstick."""
    if "start" in asked:
        return asked["start"] != "linear-only"
    terms = kernels.parse(asked["prior"]).terms if "prior" in asked else ()
    curved = any(not isinstance(term, kernels.Linear) for term in terms)
    return curved or any(name in asked for name in GP_OPTIONS)


@dataclass(eq=False)
class Candidate:
    options: dict[str, Any]
    """Those that the choice adds to the user's."""
    posterior: Posterior
    plan: Plan
    """The model's, with what the contest has decided about the winner's last training."""
    settled: Settled
    by_origin: np.ndarray | None = None
    """The CRPS on the rows kept back, unless its paths do not stay in bounds."""
    is_trained_on_forecasts: bool = False
    """Whether its field comes from an ODE that SVI fitted to whole windows."""

    @classmethod
    def of(
        cls,
        data: Sequences,
        asked: dict[str, Any],
        options: dict[str, Any],
        groundwork: Groundwork,
        training: Sequences,
    ) -> Candidate:
        options = {
            name: value
            for name, value in options.items()
            if name not in asked and value is not None
        }
        if options.get("start") == "linear-only" and needs_gp(asked):  # it is only a yardstick
            asked = {k: v for k, v in asked.items() if k not in (*GP_OPTIONS, "prior")}
        draft = Draft(Settings().given(**asked, **options), asked)
        draft.reasons |= dict.fromkeys(options, CHOSEN)
        model, settled = build_candidate(data, draft, groundwork)
        posterior = prepared(model, build_guide(model, training), training)
        return cls(options, posterior, posterior.model.plan, settled)

    @property
    def crps(self) -> float:
        return math.inf if self.by_origin is None else float(self.by_origin.mean())

    @property
    def log_evidence(self) -> float:
        """In the user's units. Without the second-order fit, a linear model has its AIC's."""
        model, data = self.posterior.model, self.posterior.estimator.data
        if (found := self.settled.found) is not None:
            standardized, values = (
                log_evidence_of(model, found.mode),
                len(found.mode.point.course.values),
            )
        elif self.is_linear and (linear := self.settled.linear):
            standardized, values = -linear.criterion / 2, linear.values
        else:
            return -math.inf
        slopes = model.likelihood.log_jacobian(model.scaling.values(data)[data.observed])
        return standardized + values * float(np.nanmean(slopes))

    @property
    def log_odds(self) -> float:
        """The evidence, less what each claim has to earn: a hidden state, a curved scale, or no
        curve at all. A level that wanders is such a claim too, unless the data keeps moving on."""
        plan, hidden = self.plan, self.plan.latent_dim - self.posterior.model.features
        claims = hidden + self.is_linear
        if plan.wander:
            claims = -1 if self.is_for_new_ground else 1
        return self.log_evidence - WORTHWHILE * (claims + (plan.scale != "plain") / 2)

    @cached_property
    def is_for_new_ground(self) -> bool:
        """Whether it wanders, on data that has been leaving its earlier range. A field that was
        learned within that range would be put to use outside it."""
        return bool(self.plan.wander) and keeps_moving_on(self.settled.survey)

    @cached_property
    def looks_right(self) -> bool:
        return self.settled.found is not None and looks_right(self.settled.found.mode.point)

    @property
    def has_own_terms(self) -> bool:
        """Whether the user's program gives the coordinates a meaning, by its terms or its sites."""
        program = self.settled.found and self.settled.found.mode.point.program
        return bool(program and (program.has_rest or program.begins or program.others))

    @property
    def writes_likelihood(self) -> bool:
        program = self.settled.found and self.settled.found.mode.point.program
        return bool(program and program.emits and self.posterior.model.edits("forward", "emit"))

    @property
    def is_linear(self) -> bool:
        return self.plan.start == "linear-only"

    @property
    def is_deterministic(self) -> bool:
        return self.settled.found is not None and not self.settled.found.mode.point.noise.drives

    @property
    def name(self) -> str:
        plan = self.plan
        kinds = {"linear-only": "linear SDE", "linear": "linear SDE with a GP", "slopes": "GP-SDE"}
        parts = [
            "GP-ODE" if plan.model == "ode" else kinds[plan.start],
            f"{plan.latent_dim} state(s)",
        ]
        if plan.wander:
            parts = ["a level and a trend that wander"]
        if plan.from_laplace and not self.is_linear:
            parts.append("+".join(term.name for term in self.posterior.model.process.terms))
        if plan.order == 2:
            parts.append("second order")
        if plan.scale != "plain":
            parts.append(f"{plan.scale} scale")
        if plan.between_rows == "linear":
            parts.append("inputs linear between rows")
        if plan.harmonics > 1:
            parts.append(f"{plan.harmonics} harmonics")
        if plan.seasons:
            parts.append(f"{len(plan.seasons)} seasonal pattern(s)")
        if plan.likelihood != "gaussian":
            parts.append(f"{plan.likelihood} noise")
        if plan.time_input:
            parts.append("a trend")
        return ", ".join(parts)

    def train(self) -> None:
        budget = Budget(math.ceil(TRIAL_SHARE * self.plan.steps), self.plan.learning_rate)
        Trainer(self.posterior.fitted, self.posterior.estimator, budget).run()

    def take_field(self, other: Candidate) -> None:
        """Start from all the parameters that this ODE, trained on windows, has too."""
        fitted, theirs = self.posterior.fitted, other.posterior.fitted.state()
        fitted.restore({name: theirs.get(name, value) for name, value in fitted.state().items()})
        self.is_trained_on_forecasts = True

    def validate(self, validation: Validation) -> None:
        if not self.plan.from_laplace and not self.is_linear:
            self.train()
        if self.settled.found is not None and not self.is_linear:
            point, windows = self.settled.found.mode.point, validation.origins.windows
            if not is_law(point) and strays_when_pushed(self.posterior, point.steps.path, windows):
                return
        self.by_origin = validation.by_origin(tune_refit_rows(self.posterior))

    def fitted_again(self, data: Sequences, asked: dict[str, Any], trials: Groundwork) -> Candidate:
        """To all rows, from where its trial ended."""
        everything = Groundwork(systems=trials.systems, earlier=self.settled.found)
        return Candidate.of(data, asked, self.options, everything, data)

    def going_on(self, data: Sequences) -> Candidate:
        """As it is, for SVI to train on all rows."""
        plan, posterior = (
            self.plan,
            prepared(self.posterior.model, self.posterior.fitted.guide, data),
        )
        if not plan.was_asked("learning_rate"):
            plan = plan.because(
                "it goes on from its trial", learning_rate=plan.learning_rate / SLOWER
            )
        return replace(self, posterior=posterior, plan=plan)

    def choice(self, scores: dict[str, float]) -> Choice:
        """For one that has been fitted to all rows."""
        fitted = self.posterior.model.fitted_to
        return Choice(scores, fitted.log_evidence, fitted.converged) if fitted else Choice(scores)

    def as_ode(self, data: Sequences, asked: dict[str, Any], trials: Groundwork) -> Candidate:
        """The same mode, in the model that has no process noise."""
        groundwork = Groundwork(systems=trials.systems, found=self.settled.found)
        return Candidate.of(data, asked, self.options | {"model": "ode"}, groundwork, data)

    def explained(self, reason: str, horizon: int | None = None) -> None:
        """Put the choice's outcome in the plan."""
        plan = self.plan.because(reason, model=self.plan.model)
        if not plan.was_asked("horizon"):
            plan = plan.because("as far as the rows kept back allow", horizon=horizon)
        self.plan = plan
