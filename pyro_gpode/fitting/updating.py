"""Go on from a fit, on more data or with a finer solver. The choice of model carries over."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyro_gpode import tables
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError, UsageError
from pyro_gpode.fitting.assembly import build_guide
from pyro_gpode.fitting.choice.auto import chosen, pool_for
from pyro_gpode.fitting.choice.candidate import Candidate
from pyro_gpode.fitting.choice.outcome import Choice
from pyro_gpode.fitting.choice.statements import of_candidates
from pyro_gpode.fitting.defaults.linear import TrialSetup
from pyro_gpode.fitting.defaults.settling import as_durations
from pyro_gpode.fitting.populations.start import restart_population
from pyro_gpode.fitting.svi.trainer import Trainer
from pyro_gpode.forecasting.accuracy import solver_error
from pyro_gpode.forecasting.correction import corrected
from pyro_gpode.forecasting.posterior import Posterior, prepared
from pyro_gpode.forecasting.questions import from_context, sample_paths
from pyro_gpode.guides import PerSequence
from pyro_gpode.guides.fitted import unsealed
from pyro_gpode.guides.joint import JointGuide, SharedGuide
from pyro_gpode.models import LatentModel
from pyro_gpode.models.base import Start
from pyro_gpode.models.plan import Budget, Plan
from pyro_gpode.runtime import progress
from pyro_gpode.runtime.randomness import Stream, seeded

STEP_SHARE, RATE_SHARE = 0.15, 0.25
"""Of the first fit's. At its peak rate, a few steps would undo more than they learn."""

LINEAR_STEP_SHARE = 0.6
"""A linear model's fit has few steps to begin with. With fewer still, it would not settle."""

POPULATION_STEP_SHARE = 0.3
"""A joint guide starts anew, at the new mode, and keeps its rate."""

ERROR_THAT_MATTERS, MOST_REFINEMENTS = 0.2, 4
"""Of the solver, in units of the noise. It then adds 2% to the noise."""

KIND_OF_MODEL = (
    "per_capita",
    *("model", "guide_start", "start", "order", "latent_dim", "scale"),
    *("between_rows", "harmonics", "horizon", "follow", "seasons", "wander", "likelihood"),
    "jumps",
)


@torch.inference_mode(False)
def updated(
    before: Posterior, data: Sequences, choice: Choice, may_choose: bool
) -> tuple[Posterior, Tensor, Choice]:
    """The new posterior, the history of its training, and what its Laplace fit found.

    If the rows rule this kind of model out, it `may_choose` another, or else fails.
    """
    plan = before.model.plan
    if before.model.scaling.moved_constants(data):  # the model needs more channels
        if not may_choose or before.model.supplied or not isinstance(plan.guide, str):
            raise UsageError(
                f"Channel {before.model.scaling.moved_constants(data)[0]} never changed in "
                "training, and now does. Fit your model again."
            )
        model, guide, choice = chosen(data, _asked(plan, data))
        posterior, budget = prepared(model, guide, data), model.plan.budget
    elif before.model.has_laplace_fit:
        model, guide, found = _fitted_again(before.model, data, may_choose)
        posterior, budget = prepared(model, guide, data), model.plan.budget
        choice = replace(found, scores=found.scores or choice.scores)
    else:
        posterior, budget = _carried_over(before, data, plan)
    return *_trained(posterior, budget, before), choice


@torch.inference_mode(False)
def pool_of_codes(before: Posterior, data: Sequences) -> list[tuple[Posterior, Tensor, Choice]]:
    """As `updated`, for each member. The codes of images are chosen anew, in one contest."""
    return [
        (*_trained(prepared(model, guide, data), model.plan.budget, before), choice)
        for model, guide, choice in pool_for(data, _asked_of(before.model, data))
    ]


def _trained(posterior: Posterior, budget: Budget, before: Posterior) -> tuple[Posterior, Tensor]:
    trainer = Trainer(posterior.fitted, posterior.estimator, budget)
    trainer.run()
    posterior = posterior.with_refit_rows(before.estimator.refit_rows)
    return corrected(solved_accurately(posterior)), trainer.history


def solved_accurately(posterior: Posterior) -> Posterior:
    """Trained on with ever shorter steps, for as long as the solver's error matters."""
    if posterior.model.has_laplace_fit:
        return posterior  # its search has refined the steps, and training cannot move its field
    for done in range(MOST_REFINEMENTS + 1):
        plan, error = posterior.model.plan, solver_error(posterior) or 0
        if error < ERROR_THAT_MATTERS:
            return posterior
        if done == MOST_REFINEMENTS or plan.was_asked("max_step") or progress.is_late():
            break
        step = min(plan.max_step, posterior.model.scaling.spacing) / 2
        plan = plan.because("longer steps were too far off", max_step=step)
        finer, budget = _carried_over(posterior, posterior.estimator.data, plan)
        Trainer(finer.fitted, finer.estimator, budget).run()
        posterior = finer.with_refit_rows(posterior.estimator.refit_rows)
    warnings.warn(
        f"The solver is off by {error:.2g} times the noise, which biases the fit. "
        + plan.solver_remedy,
        stacklevel=1,
    )
    return posterior


def _asked(plan: Plan, data: Sequences) -> dict[str, Any]:
    options = vars(plan.settings).items()
    return as_durations(data, {name: value for name, value in options if plan.was_asked(name)})


def _asked_of(model: LatentModel, data: Sequences) -> dict[str, Any]:
    """With the user's subclass, if it is one."""
    is_built_in = type(model) is tables.member(tables.MODELS, model.plan.model)
    return _asked(model.plan, data) | ({} if is_built_in else {"model": type(model)})


def _fitted_again(
    model: LatentModel, data: Sequences, may_choose: bool
) -> tuple[LatentModel, Callable[..., Any], Choice]:
    """The same kind of model, with the terms that the evidence now wants. If the new rows rule it
    out, a model is chosen anew."""
    plan, asked = model.plan, _asked_of(model, data)
    if model.supplied:
        guides = {name: getattr(plan, name) for name in ("guide", "inducing_guide")}
        return chosen(data, guides | {"model": model, "seed": plan.seed})
    if plan.physics or (plan.decoder == "mlp" and "decoder" not in asked):  # there is no contest
        return chosen(data, asked)
    kept = as_durations(data, {name: getattr(plan, name) for name in KIND_OF_MODEL})
    with suppress(NumericalError):
        same = Candidate.built(data, asked, kept, TrialSetup(), data)
        same.check_on_fitted_rows(data)
        if math.isfinite(same.score) and (not same.is_in_pieces or "model" in asked):
            explained = same.plan.because(plan.reasons["model"], model=plan.model)
            return (
                same.posterior.model.with_plan(explained),
                same.posterior.fitted.guide,
                replace(same.choice({}), log_bayes_factor=of_candidates([same], data, asked)),
            )
    if not may_choose:
        raise NumericalError("The new rows rule this model out.")
    return chosen(data, asked)


def _carried_over(before: Posterior, data: Sequences, plan: Plan) -> tuple[Posterior, Budget]:
    model, old_guide = unsealed(before.model)[0].with_plan(plan), before.fitted.guide
    kept = before.fitted.state()
    share = LINEAR_STEP_SHARE if plan.start == "linear-only" else STEP_SHARE
    steps, rate = share * plan.steps, RATE_SHARE * plan.learning_rate
    if isinstance(old_guide, JointGuide) and isinstance(old_guide.field, SharedGuide):
        with seeded(plan.seed, Stream.MODEL):
            model = restart_population(
                model, data, old_guide.field.free(old_guide.field.loc).detach()
            )
        kept = {name: value for name, value in kept.items() if name.startswith("store.")}
        steps, rate = POPULATION_STEP_SHARE * plan.steps, plan.learning_rate
    elif isinstance(getattr(old_guide, "states", None), PerSequence):
        model.start = _along_paths(before, data)
        del kept["guide.states.loc"]
    posterior = prepared(model, build_guide(model, data), data)
    fresh = posterior.fitted.state()
    posterior.fitted.restore(
        fresh | {k: v for k, v in kept.items() if k in fresh and fresh[k].shape == v.shape}
    )
    return posterior, Budget(math.ceil(steps), rate, grows_windows=False)


@torch.no_grad()
def _along_paths(before: Posterior, data: Sequences) -> Start:
    """A guide that holds each sequence's states starts where the present fit puts them."""
    states = sample_paths(before, from_context(before, data, None), 4, 0).states.mean(0)
    states, nothing = states.float().cpu().nan_to_num(), torch.zeros(0)
    return Start({}, states, None, nothing, nothing, 1.0)
