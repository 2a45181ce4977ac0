"""Go on from a fit, on more data. The choice of model, its units and its kernels carry over."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pyro_gpode.building.assembly import build_guide
from pyro_gpode.building.subject_start import restart_population
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.guides import PerSequence
from pyro_gpode.guides.joint import JointGuide, SharedGuide
from pyro_gpode.models.base import Start
from pyro_gpode.plan import Budget
from pyro_gpode.prediction.posterior import Posterior, prepared
from pyro_gpode.prediction.questions import from_context, sample_paths
from pyro_gpode.randomness import Stream, seeded
from pyro_gpode.training.fitted import unsealed
from pyro_gpode.training.trainer import Trainer

STEP_SHARE, RATE_SHARE = 0.15, 0.25
"""Of the first fit's. At its peak rate, a few steps would undo more than they learn."""

LINEAR_STEP_SHARE = 0.6
"""A linear model's fit has few steps to begin with. With fewer still, it would not settle."""

POPULATION_STEP_SHARE = 0.3
"""A joint guide starts anew, at the new mode, and keeps its rate."""


@torch.inference_mode(False)
def updated(before: Posterior, data: Sequences, progress: bool) -> tuple[Posterior, Tensor]:
    """The new posterior, and the history of its training."""
    (model,), old_guide = unsealed(before.model), before.fitted.guide
    plan, kept = model.plan, before.fitted.state()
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
    budget = Budget(math.ceil(steps), rate, grows_windows=False)
    trainer = Trainer(posterior.fitted, posterior.estimator, budget)
    trainer.run(progress=progress)
    return posterior.with_refit_rows(before.estimator.refit_rows), trainer.history


@torch.no_grad()
def _along_paths(before: Posterior, data: Sequences) -> Start:
    """A guide that holds each sequence's states starts where the present fit puts them."""
    states = sample_paths(before, from_context(before, data, None), 4, 0).states.mean(0)
    states, nothing = states.float().cpu().nan_to_num(), torch.zeros(0)
    return Start({}, states, None, nothing, nothing, 1.0)
