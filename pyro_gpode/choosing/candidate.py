"""One model on trial: built for all the data, trained on a part, and scored on the rest."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyro_gpode import kernels
from pyro_gpode.building.assembly import build_candidate, build_guide
from pyro_gpode.building.linear_defaults import Groundwork
from pyro_gpode.choosing.validation import Score, Validation
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError
from pyro_gpode.linear.likelihood import Refined
from pyro_gpode.plan import ASKED, Budget, Draft, Plan
from pyro_gpode.prediction.posterior import Posterior, prepared
from pyro_gpode.prediction.tuning import tune_refit_rows
from pyro_gpode.settings import Settings
from pyro_gpode.training.trainer import Trainer

CHOSEN = "part of the choice of model"

SLOWER = 2
"""A candidate that goes on from a trained one divides its rate by this."""

PASSES, MOST_STEPS = 10, 2400
"""The winner's last training sees each row about so many times, in at most so many steps."""

GP_OPTIONS = ("lengthscale", "variance", "num_inducing")


def needs_gp(asked: dict[str, Any]) -> bool:
    """Whether the user asked for a GP, so that a linear model is only a yardstick."""
    if "start" in asked:
        return asked["start"] != "linear-only"
    terms = kernels.parse(asked["prior"]).terms if "prior" in asked else ()
    curved = any(isinstance(term, kernels.StationaryKernel) for term in terms)
    return curved or any(name in asked for name in GP_OPTIONS)


@dataclass
class Candidate:
    options: dict[str, Any]
    """Those that the choice adds to the user's."""
    posterior: Posterior
    plan: Plan
    """The model's, with what the contest has decided about the winner's last training."""
    linear: Refined | None
    score: Score | None = None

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
        if options.get("start") == "linear-only":
            asked = {name: value for name, value in asked.items() if name not in GP_OPTIONS}
        draft = Draft(Settings().given(**asked, **options), asked)
        draft.reasons |= dict.fromkeys(options, CHOSEN)
        model, linear = build_candidate(data, draft, groundwork)
        posterior = prepared(model, build_guide(model, training), training)
        return cls(options, posterior, posterior.model.plan, linear)

    @property
    def crps(self) -> float:
        return self.score.crps if self.score else math.inf

    @property
    def criterion(self) -> float:
        """The linear model's AIC in the user's units, so that scales can be compared."""
        assert self.linear is not None
        scaling, data = self.posterior.model.scaling, self.posterior.estimator.data
        slope = -np.nanmean(scaling.channel_units.log_slope(scaling.values(data)[data.observed]))
        return self.linear.criterion - 2 * self.linear.values * float(slope)

    @property
    def name(self) -> str:
        plan = self.plan
        kinds = {"linear-only": "linear SDE", "linear": "linear SDE with a GP", "slopes": "GP-SDE"}
        parts = [
            "GP-ODE" if plan.model == "ode" else kinds[plan.start],
            f"{plan.latent_dim} state(s)",
        ]
        if plan.scale != "plain":
            parts.append(f"{plan.scale} scale")
        if plan.between_rows == "linear":
            parts.append("inputs linear between rows")
        if plan.harmonics > 1:
            parts.append(f"{plan.harmonics} harmonics")
        if plan.time_input:
            parts.append("a trend")
        return ", ".join(parts)

    def train(self, share: float) -> bool:
        """Go on for this share of the plan's steps. False if training fails."""
        budget = Budget(math.ceil(share * self.plan.steps), self.plan.learning_rate)
        try:
            Trainer(self.posterior.fitted, self.posterior.estimator, budget).run()
        except NumericalError:
            return False
        return True

    def take_field(self, other: Candidate) -> None:
        """Start from all the parameters that the other candidate has too."""
        fitted, theirs = self.posterior.fitted, other.posterior.fitted.state()
        fitted.restore({name: theirs.get(name, value) for name, value in fitted.state().items()})

    def slow_down(self) -> None:
        """Training starts each round at its peak rate, which would undo a good fit."""
        if not self.plan.was_asked("learning_rate"):
            reason = "it goes on from a trained candidate"
            self.plan = self.plan.because(reason, learning_rate=self.plan.learning_rate / SLOWER)

    def lengthen(self, rows: int) -> None:
        """On a long record, the usual steps would hardly meet its rare large swings."""
        plan = self.plan
        steps = min(MOST_STEPS, PASSES * rows // (plan.batch_size * plan.window))
        if steps > plan.steps and not plan.was_asked("steps"):
            # So long a training has time to settle again, and needs the whole rate to get far.
            rate = plan.learning_rate * (1 if plan.was_asked("learning_rate") else SLOWER)
            reason = f"the data has {rows} rows"
            self.plan = plan.because(reason, steps=steps, learning_rate=rate)

    def validate(self, validation: Validation) -> None:
        self.score = validation.score(tune_refit_rows(self.posterior))

    def explained(self, reason: str, horizon: int) -> None:
        """Put the choice's outcome in the plan."""
        plan = self.plan.because(reason, model=self.plan.model)
        if plan.reasons["horizon"] != ASKED:
            plan = plan.because("as far as the rows kept back allow", horizon=horizon)
        self.plan = plan
