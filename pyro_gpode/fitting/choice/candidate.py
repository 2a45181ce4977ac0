"""One model on trial: built for all the data, fitted to a part, and scored on the rest."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pyro_gpode import kernels
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.fitting.assembly import build_candidate, build_guide
from pyro_gpode.fitting.choice.outcome import Choice
from pyro_gpode.fitting.choice.validation import Validation, goes_astray
from pyro_gpode.fitting.construction import kind_of_subclass
from pyro_gpode.fitting.defaults import effort
from pyro_gpode.fitting.defaults.linear import TrialSetup
from pyro_gpode.fitting.defaults.settling import Settled
from pyro_gpode.fitting.laplace.checks import looks_right
from pyro_gpode.fitting.starts.laplace_fit import GP_OPTIONS
from pyro_gpode.fitting.starts.laplace_start import log_evidence_of
from pyro_gpode.fitting.svi.trainer import Trainer
from pyro_gpode.forecasting.posterior import Posterior, prepared
from pyro_gpode.forecasting.tuning import tune_refit_rows
from pyro_gpode.models import LatentModel
from pyro_gpode.models.plan import ASKED, Budget, Draft, Plan
from pyro_gpode.runtime import progress
from pyro_gpode.settings import Settings

ODE_OPTIONS = "encoder", "segment", "num_features", "stride"

CHOSEN = "part of the choice of model"

TRIAL_SHARE = 0.7
"""Of its steps, for a candidate that SVI has to train. A winner goes on from there."""

FIRST_ROUND = 0.4
"""Of those, after which one that is far behind is stopped."""

SLOWER = 2
"""It then divides its rate by this, since training starts each round at its peak rate."""

SDE_ONLY = "model", "diffusion", "moments", "inference", "forecast_share"
ODE_ONLY = *ODE_OPTIONS, "model", "guide", "solver", "inference"


def needs_gp(asked: dict[str, Any]) -> bool:
    """Whether the user asked for a GP or the ODE, so that a linear SDE is only a yardstick."""
    if asked.get("start"):
        return asked["start"] != "linear-only"
    terms = kernels.parse(asked["prior"]).terms if "prior" in asked else ()
    curved = any(not isinstance(term, kernels.Linear) for term in terms)
    is_ode = (kind_of_subclass(asked.get("model")) or asked.get("model")) == "ode"
    return curved or is_ode or any(name in asked for name in GP_OPTIONS)


@dataclass(eq=False)
class Candidate:
    options: dict[str, Any]
    """Those that the choice adds to the user's."""
    posterior: Posterior
    plan: Plan
    """The model's, with what the contest has decided about the winner's last training."""
    settled: Settled
    log_evidence: float
    """In the user's units."""
    score: float = 0.0
    """As `Validation.score`."""
    on_all_rows: Candidate | None = None

    @classmethod
    def built(
        cls,
        data: Sequences,
        asked: dict[str, Any],
        options: dict[str, Any],
        setup: TrialSetup,
        training: Sequences,
    ) -> Candidate:
        is_ode = options.get("model") == "ode" or needs_gp({"model": asked.get("model")})
        is_yardstick = options.get("start") == "linear-only" and (is_ode or needs_gp(asked))
        is_yardstick &= asked.get("start") != "linear-only"
        if is_yardstick:
            left_out = *GP_OPTIONS, "prior", "start", *(ODE_ONLY if is_ode else ())
            asked = {k: v for k, v in asked.items() if k not in left_out}
        given = options = {k: v for k, v in options.items() if k not in asked and v is not None}
        if is_yardstick:
            given = options | {"model": asked.get("model", "sde")}
        draft = Draft(Settings().given(**asked | given), asked)
        draft.reasons |= dict.fromkeys(options, CHOSEN)
        model, settled = build_candidate(data, draft, setup)
        found, evidence = settled.found, _log_evidence(model, settled, training)
        if model.plan.model == "ode" and found and found.mode.point.noise.drives:
            # One path cannot follow whole sequences, so its noise has to hold what it misses.
            in_pieces = TrialSetup(setup.fitted_rows, setup.systems, in_pieces=True)
            return replace(
                cls.built(data, asked, options, in_pieces, training), log_evidence=evidence
            )
        posterior = prepared(model, build_guide(model, training), training)
        return cls(options, posterior, posterior.model.plan, settled, evidence)

    @classmethod
    def trained(
        cls,
        data: Sequences,
        asked: dict[str, Any],
        options: dict[str, Any],
        setup: TrialSetup,
        training: Sequences,
        after_first_round: Callable[[Candidate], None],
    ) -> Candidate:
        """As `built`, and then by SVI if it starts from a guess. An SDE on trial beside Laplace
        fits first takes the field of an ODE that was trained on windows."""
        is_from_guess = options.get("guide_start") == "guess"
        is_rival = is_from_guess and "prior" not in options
        if is_rival and options["model"] == "sde" and options["start"] == "slopes":
            usual = {name: value for name, value in asked.items() if name not in SDE_ONLY}
            as_ode = options | {"model": "ode"}
            ode = cls.trained(data, usual, as_ode, setup, training, after_first_round)
            sizes = {"latent_dim": ode.plan.latent_dim, "num_inducing": ode.plan.num_inducing}
            found = cls.built(
                data, asked, options | sizes | effort.FROM_ODE.options, setup, training
            )
            fitted, theirs = found.posterior.fitted, ode.posterior.fitted.state()
            fitted.restore({name: theirs.get(name, own) for name, own in fitted.state().items()})
        else:
            found = cls.built(data, asked, options, setup, training)
        if not (found.plan.from_laplace or found.is_linear):
            budget = Budget(math.ceil(TRIAL_SHARE * found.plan.steps), found.plan.learning_rate)
            with progress.step(0, 0):
                trainer = Trainer(found.posterior.fitted, found.posterior.estimator, budget)
                if is_from_guess and (not is_rival or options["model"] == "ode"):
                    trainer.run(until=FIRST_ROUND)
                    after_first_round(found)
                trainer.run()
        return found

    @property
    def states(self) -> int:
        """A level and its trend count as two. Their swerve stands in for noise, and does not."""
        return 2 * self.posterior.model.features if self.plan.wander else self.plan.latent_dim

    @property
    def family(self) -> tuple[bool, ...]:
        """Candidates that differ only in their size, scale, seasons or jumps tend to err alike."""
        return self.is_linear, bool(self.plan.wander), self.plan.from_laplace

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
    def has_jumps(self) -> bool:
        return bool(self.settled.found and self.settled.found.mode.point.jumps)

    @property
    def has_idle_states(self) -> bool:
        return self.settled.linear is not None and self.settled.linear.has_idle_states

    @property
    def is_linear(self) -> bool:
        return self.plan.start == "linear-only"

    @property
    def is_deterministic(self) -> bool:
        found = self.settled.found
        return found is not None and not (found.mode.point.noise.drives or self.is_in_pieces)

    @property
    def is_in_pieces(self) -> bool:
        found = self.settled.found
        return found is not None and found.is_in_pieces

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
        if "per_capita" in self.options:
            parts.append("per capita")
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
        if self.has_jumps:
            parts.append("jumps")
        if plan.time_input:
            parts.append("a trend")
        return ", ".join(parts)

    def validate(self, validation: Validation) -> None:
        self.score = validation.score(validation.forecast(tune_refit_rows(self.posterior)))

    def check_on_fitted_rows(self, data: Sequences) -> None:
        """The evidence judges the mode, and cannot see that draws around it leave the data. Such a
        candidate gets the score of one that runs away. Under process noise, paths may go as far
        and be right, as those of a random walk do."""
        self.validate(Validation.of_fitted_rows(data, self.plan.context))
        is_ode = self.is_deterministic or self.is_in_pieces
        if is_ode and math.isfinite(self.score) and goes_astray(self.posterior, data):
            self.score = math.inf

    def fitted_again(
        self, data: Sequences, asked: dict[str, Any], setup: TrialSetup, training: Sequences
    ) -> Candidate:
        """To other rows, from where its trial ended."""
        earlier = None if self.is_in_pieces else self.settled.found
        return Candidate.built(data, asked, self.options, replace(setup, earlier=earlier), training)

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

    def as_ode(self, data: Sequences, asked: dict[str, Any], trials: TrialSetup) -> Candidate:
        """The same mode, in the model that has no process noise."""
        setup = TrialSetup(systems=trials.systems, found=self.settled.found)
        return Candidate.built(data, asked, self.options | {"model": "ode"}, setup, data)

    def explained(self, reason: str, horizon: int | None = None) -> None:
        """Put the choice's outcome in the plan."""
        reason += f". This kind of model was {ASKED}" * self.plan.was_asked("model")
        plan = self.plan.because(reason, model=self.plan.model)
        if horizon and not plan.was_asked("horizon"):
            plan = plan.because("as far as the rows kept back allow", horizon=horizon)
        self.plan = plan


def _log_evidence(model: LatentModel, settled: Settled, data: Sequences) -> float:
    """A linear start's hidden states were themselves fitted to these rows. Each has two numbers
    for each channel, which are charged as in Schwarz's criterion."""
    if (found := settled.found) is not None:
        standardized, values = (
            log_evidence_of(model, found.mode),
            len(found.mode.point.timeline.values),
        )
    elif model.plan.start == "linear-only" and settled.linear:
        standardized, values = settled.linear.log_evidence, settled.linear.values
    else:
        return -math.inf
    if model.plan.starts_linear:
        hidden = 1 if model.plan.wander else model.plan.latent_dim - model.features
        standardized -= hidden * model.features * math.log(values)
        if settled.linear:
            standardized -= settled.linear.excess_of_final_fit if found else settled.linear.excess
    slopes = model.likelihood.log_jacobian(model.scaling.values(data)[data.observed])
    return standardized + values * float(np.nanmean(slopes))
