"""The SDE as dynamics: paths from a state, or from a context by the filter."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.models.dynamics import Dynamics
from pyro_gpode.solvers import engine
from pyro_gpode.solvers.belief import Belief
from pyro_gpode.solvers.moments import Measurement, Sweep, factor
from pyro_gpode.solvers.sde_steppers import MomentMatching, unusual
from pyro_gpode.solvers.smoother import sample_forward, sample_smoothed
from pyro_gpode.solvers.steppers import Stepper


@dataclass(frozen=True)
class SDE(Dynamics):
    stepper: MomentMatching
    sampler: Stepper
    """It draws the paths that go on from a state."""
    draws: int
    """Of the global sites. Under the marginal diffusion they all share one field."""

    def integrate(self, start: Belief, batch: Batch) -> Tensor:
        schedule = self.schedule(batch)
        if not isinstance(self.sampler, MomentMatching) or not batch.context.any():
            return engine.solve(self.system, start, schedule, self.sampler).states
        # Without the filter, a model is trained on the moments, and so is forecast by them.
        mean, covariance, transition = engine.solve(self.system, start, schedule, self.stepper)
        assert covariance is not None and transition is not None
        if not batch.scored:
            return sample_forward(mean, covariance, transition)
        # One draw from each row's Gaussian is an unbiased estimate of the expected score.
        return mean + (factor(covariance) @ torch.randn_like(mean)[..., None])[..., 0]

    def obstacle(self, state: Tensor, batch: Batch) -> str | None:
        assert self.system.diffusion is not None
        return super().obstacle(state, batch) or unusual(self.system.diffusion)


@dataclass(frozen=True)
class StateSpace:
    """An SDE, with the initial state and the measurement that `forward` was seen to give it."""

    dynamics: SDE
    initial: Belief
    measurement: Measurement

    def filter(self, batch: Batch, belief: Belief | None = None) -> Sweep:
        """Over the batch, from the initial state or from a belief that earlier rows gave."""
        dynamics, measurement = (
            self.dynamics,
            self.measurement.of(batch.y, batch.mask, batch.context),
        )
        start = (
            self.initial if belief is None else replace(belief, parameters=self.initial.parameters)
        )
        schedule = dynamics.schedule(batch)
        return engine.run_filter(dynamics.system, start, schedule, measurement, dynamics.stepper)

    def sample_paths(self, batch: Batch) -> Tensor:
        """Through the context the smoother's Gaussian serves. After it, paths take any shape."""
        dynamics, last = self.dynamics, batch.last_context_row
        past = sample_smoothed(self.filter(batch.up_to(last)), dynamics.draws)
        state = dynamics.system.inferred(past[:, torch.arange(len(batch)).to(last), last])
        now = Belief(state, parameters=self.initial.parameters)
        onward = dynamics.schedule(batch).onward_from_row(last)
        path = engine.solve(dynamics.system, now, onward, dynamics.sampler).states
        count = past.shape[2]
        in_context = (torch.arange(count).to(last) <= last[:, None])[..., None]
        path[:, :, :count] = torch.where(in_context, past, path[:, :, :count])
        return path
