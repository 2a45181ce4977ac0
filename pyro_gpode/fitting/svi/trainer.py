"""The training loop. Each step's randomness depends on the seed and the step's number alone."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from pyro.infer import SVI

from pyro_gpode.data.batch import Batch
from pyro_gpode.errors import NumericalError
from pyro_gpode.fitting.svi.objective import TERMS, Objective, Training, elbo_of
from pyro_gpode.fitting.svi.optimizer import GuardedAdam
from pyro_gpode.forecasting.contexts.base import Estimator
from pyro_gpode.guides.fitted import ModelAndGuide
from pyro_gpode.guides.tensors import INDUCING_MEAN
from pyro_gpode.models.plan import ASKED, LEFT_TO_SVI, Budget
from pyro_gpode.runtime import progress
from pyro_gpode.runtime.randomness import Stream, seeded

TRIAL = 0.3
"""The share of the steps that each restart gets before the best one is chosen."""

PATIENCE = 10
"""Bad steps in a row, after which training goes back to its last good state."""

MOST_RETREATS = 4

COLLAPSE = 20.0
"""A step is bad if its ELBO has fallen by so many times its own size and the number of values."""

MORE_PARTICLES = 4
"""A check of the ELBO takes so many times as many as a step."""

CHECK_EVERY, LEAST_GAIN = 10, 0.5
"""A guide that starts at Laplace's approximation has its ELBO checked every so many steps, always
with the same draws. Training ends once that gains less, and goes back if it has lost more."""


class Trainer:
    """`done` counts steps over all restarts; `state` is all that a later run needs to go on."""

    def __init__(self, fitted: ModelAndGuide, estimator: Estimator, budget: Budget) -> None:
        self.fitted, self.estimator, self.budget = fitted, estimator, budget
        self.plan = fitted.model.plan
        trained = {
            value: fitted.roles[key]
            for key, value in fitted.parameters.items()
            if value.requires_grad
        }
        self.objective = Objective(
            self.plan.particles, list(trained), fitted.model.takes_draws_together
        )
        self.optimizer = GuardedAdam(
            trained, self.budget.learning_rate, lambda: math.isfinite(sum(self.objective.terms))
        )
        handler = Training()
        self.svi = SVI(handler(fitted.model), handler(fitted.guide), self.optimizer, self.objective)
        self.trial_steps = int(TRIAL * self.budget.steps) if self.budget.restarts > 1 else 0
        self.total = self.budget.steps + (self.budget.restarts - 1) * self.trial_steps
        self.history = torch.full((self.budget.steps, len(TERMS)), math.nan)
        self.done = self.failures = self.retreats = 0
        # `good` is the last snapshot that a finite step was taken from.
        self.kept: dict[str, Any] = {"good": self._snapshot()}
        if self.trial_steps:
            self.kept["first"] = self.kept["good"]

    def run(
        self,
        checkpoint: Callable[[], None] = lambda: None,
        interrupted: Callable[[], bool] = lambda: False,
        until: float = 1.0,
    ) -> None:
        """Train `until` this share of the steps, calling `checkpoint` after each twentieth."""
        every = max(1, self.total // 20)
        with self.fitted.training():
            if self._refines and not self.done:
                self.kept["best"] = self._snapshot() | {"elbo": self._checked_elbo()}
            while self.done < until * self.total:
                try:
                    loss = self.step(keep=self.done % every == 0)
                except NumericalError:
                    checkpoint()
                    raise
                if self.done < self.total and progress.is_late():
                    self._end_now()
                progress.reach(self.done / self.total, self._doing(loss))
                stop = interrupted()
                if stop or self.done % every == 0 or self.done == self.total:
                    checkpoint()
                if stop:
                    raise KeyboardInterrupt
        if until == 1 and self.history[-PATIENCE:].isnan().all() and not self._refines:
            raise NumericalError(self._advice())

    def rehearse(self) -> None:
        """Run the model once, so that what it refuses is refused before anything is written."""
        with (
            seeded(self.plan.seed, Stream.TRAINING),
            self.fitted.scope(),
            torch.no_grad(),
            suppress(NumericalError),
        ):
            self.objective.loss(self.fitted.model, self.fitted.guide, self._batch(0.0))

    def step(self, keep: bool = False) -> float:
        """One step of SVI. One whose numbers are not finite changes no parameter."""
        trial = self.done // self.trial_steps if self.trial_steps else 0
        index = self.done - min(trial, self.budget.restarts - 1) * self.trial_steps
        before = self._snapshot() if keep else None
        self.optimizer.schedule(index / self.budget.steps, 0.3**self.retreats)
        with seeded(self.plan.seed, Stream.TRAINING, index, self.retreats), self.fitted.scope():
            self.svi.step(self._batch(index / self.budget.steps))
        terms = torch.tensor(self.objective.terms)
        is_sound = self.optimizer.stepped and not self._has_collapsed(terms)
        self.history[index] = terms if is_sound else math.nan
        self.failures = 0 if is_sound else self.failures + 1
        if before and is_sound:
            recent = self.history[max(0, index - PATIENCE) : index + 1]
            self.kept["good"] = before | {"level": float(elbo_of(recent).nanmedian())}
        if self.failures >= PATIENCE:
            self._return_to(self.kept["good"])
            self.failures = 0
            # A Laplace fit is sound without SVI, and training ends at its best check.
            if self.retreats == MOST_RETREATS and not self._refines:
                raise NumericalError(self._advice())
            self.retreats += 1
        self.done += 1
        if index + 1 == self.trial_steps:
            self._end_trial(trial)
        if self._refines and (self.done % CHECK_EVERY == 0 or self.done == self.total):
            self._check()
        return -float(elbo_of(terms))

    def state(self) -> dict[str, Any]:
        counters = {name: getattr(self, name) for name in ("done", "failures", "retreats")}
        return counters | {"optimizer": self.optimizer.get_state(), "kept": self.kept}

    def restore(self, state: dict[str, Any], history: torch.Tensor) -> None:
        self.done, self.failures, self.retreats = (
            state["done"],
            state["failures"],
            state["retreats"],
        )
        self.optimizer.set_state(state["optimizer"])
        self.kept, self.history = state["kept"], history
        if self._refines or len(history) < self.budget.steps:  # it ended early
            self.total = len(history)

    @property
    def ends_by_itself(self) -> bool:
        """Once the ELBO has settled, which after a Laplace fit takes a few steps."""
        return self._refines and self.plan.reasons["steps"] not in (ASKED, LEFT_TO_SVI)

    @property
    def _refines(self) -> bool:
        """Networks are far from their optimum, and a check of their ELBO is too noisy to end on."""
        return self.plan.from_laplace and self.fitted.model.coding is None

    def _has_collapsed(self, terms: torch.Tensor) -> bool:
        """Whether the ELBO lies far below where it was at the last good state."""
        level, values = self.kept["good"].get("level", -math.inf), self.estimator.rows.all.y.numel()
        has_collapsed = bool(elbo_of(terms) < level - COLLAPSE * (abs(level) + values))
        if has_collapsed:
            self.objective.failure = "the ELBO collapsed"
        return has_collapsed

    def _checked_elbo(self) -> float:
        model, guide = self.fitted.model, self.fitted.guide
        objective = Objective(MORE_PARTICLES * self.plan.particles, [], model.takes_draws_together)
        with seeded(self.plan.seed, Stream.CHECK), self.fitted.scope(), torch.no_grad():
            try:
                loss = objective.loss(model, guide, self._batch(1.0))
            except (NumericalError, torch.linalg.LinAlgError):
                return -math.inf
        return -loss if math.isfinite(loss) else -math.inf

    def _check(self) -> None:
        elbo, best = self._checked_elbo(), self.kept["best"]["elbo"]
        if elbo > best:
            self.kept["best"] = self._snapshot() | {"elbo": elbo}
        if not elbo > best + LEAST_GAIN and self.ends_by_itself:
            self.total, self.history = self.done, self.history[: self.done]
        if self.done == self.total and not elbo > best - LEAST_GAIN:
            self._return_to(self.kept["best"])

    def _end_now(self) -> None:
        taken = int((~self.history[:, 0].isnan()).cumsum(0).argmax()) + 1
        self.total, self.history = self.done, self.history[:taken]
        if self._refines:
            self._check()

    def _doing(self, loss: float) -> str:
        has_settled = (
            self.done == self.total < self.budget.steps and not progress.deadline().has_cut
        )
        return f"SVI, ELBO {-loss:.4g}" + ". It ends early, since that has settled" * has_settled

    def _batch(self, share: float) -> Batch:
        batch = self.estimator.training_batch(share if self.budget.grows_windows else 1.0)
        return self.fitted.model.observation.for_training(batch)

    def _end_trial(self, trial: int) -> None:
        """All trials see the same windows and draws, so their last losses can be compared."""
        recent = self.history[self.trial_steps * 2 // 3 : self.trial_steps]
        elbo = float(elbo_of(recent).nan_to_num(-1e30).median())
        if "best" not in self.kept or elbo > self.kept["best"]["elbo"]:
            self.kept["best"] = self._snapshot() | {"elbo": elbo, "history": self.history.clone()}
        if trial + 1 == self.budget.restarts:
            self.history = self.kept["best"]["history"]
            self._return_to(self.kept["best"])
        else:
            self._return_to(self.kept["first"])
            with seeded(self.plan.seed, Stream.RESTART, trial), torch.no_grad():
                for name, value in self.fitted.parameters.items():
                    if self.fitted.roles[name] is INDUCING_MEAN:
                        value.add_(0.3 * torch.randn_like(value))
        rest = {} if trial + 1 == self.budget.restarts else self.kept
        self.kept = rest | {"good": self._snapshot()}

    def _snapshot(self) -> dict[str, Any]:
        return {
            "parameters": self.fitted.state(),
            "optimizer": copy.deepcopy(self.optimizer.get_state()),
        }

    def _return_to(self, snapshot: dict[str, Any]) -> None:
        self.fitted.restore(snapshot["parameters"])
        self.optimizer.set_state(copy.deepcopy(snapshot["optimizer"]))

    def _advice(self) -> str:
        remedy = "Lower --variance or --max-step."
        return (
            f"Training stopped at step {self.done}, with its last good state kept: "
            f"{self.objective.failure.rstrip('.')}. Lower --learning-rate, or try --likelihood "
            "student-t if the data has outliers. "
            + (self.plan.solver_remedy if self.plan.physics else remedy)
        )
