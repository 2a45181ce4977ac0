"""The latent GP-ODE, and multiple shooting: a path in segments that are tied end to start."""

from __future__ import annotations

from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.process import Sites
from pyro_gpode.models.base import LatentModel
from pyro_gpode.models.dynamics import Dynamics, by_draw
from pyro_gpode.solvers.belief import Belief

TIE = 0.02
"""The standard deviation of the jump between segments, in standardized units."""


class GPODE(LatentModel):
    """`f ~ GP`, `z(t0) ~ N(0, I)`, `dz/dt = f(z, u)`, `y ~ p(y | decoder(position))`."""

    def dynamics(self, sites: Sites) -> Dynamics:
        ode = super().dynamics(sites)
        if self.plan.segment:
            return Shooting(ode.system, ode.forcing, ode.stepper, self.plan.segment)
        return ode


@dataclass(frozen=True)
class Shooting(Dynamics):
    """The ODE, started afresh from the site `segments` at `every` so many rows of the context."""

    every: int

    def through(self, state: Tensor, batch: Batch) -> Tensor:
        if batch.context.sum(1).max() <= self.every:
            return super().through(state, batch)
        state, leading = by_draw(state, self.field.draws)
        chain = Chain(self, state, leading, batch, self.every)
        path = chain.path(pyro.sample("segments", chain))
        return path.reshape(*leading, *path.shape[1:])


class Chain(dist.TorchDistribution):
    """The states at which the later segments start: `(..., sequence, segment - 1, state)`.

    Each is Gaussian around the end of the segment before. Sampling has to go segment by segment,
    but scoring rolls all of them out at once, and the model reuses that rollout for its path.
    """

    support = dist.constraints.independent(dist.constraints.real, 2)
    has_rsample = True

    def __init__(
        self,
        dynamics: Dynamics,
        first: Tensor,
        leading: tuple[int, ...],
        batch: Batch,
        every: int,
    ) -> None:
        self.dynamics, self.first, self.batch = dynamics, first, batch
        self.anchors, self.exists = batch.anchors(every)
        count = self.anchors.shape[1]
        self.starts = torch.nn.functional.pad(self.anchors[:, 1:], (1, 0))
        stops = torch.cat([self.anchors[:, 1:] + 1, batch.lengths[:, None]], 1)
        owners = torch.arange(len(batch), device=first.device).repeat_interleave(count)
        self.pieces = batch.cut(owners, self.starts.flatten(), stops.flatten())
        self._scored: tuple[Tensor, Tensor] | None = None
        shapes = torch.Size([*leading, len(batch)]), torch.Size([count - 1, first.shape[-1]])
        super().__init__(*shapes, validate_args=False)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        count, states = self.anchors.shape[1], [self.first]
        for k in range(count - 1):
            piece = self.pieces.select(slice(k, None, count))
            anchor = (self.anchors - self.starts)[:, k]
            end = self._solved(states[-1], piece, anchor)[:, :, -1]
            states.append(end + TIE * torch.randn_like(end))
        return torch.stack(states[1:], 2).reshape(self.shape(torch.Size(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        ends = self._rollouts(value)[:, :, :-1, -1].reshape(self.shape())
        ties = dist.Normal(ends, TIE, validate_args=False).log_prob(value).sum(-1)
        return (ties * self.exists[:, 1:]).sum(-1)

    def path(self, value: Tensor) -> Tensor:
        """`(draw, sequence, time, state)`: each row from the last segment that starts by then."""
        rows = torch.arange(self.batch.t.shape[1], device=value.device)
        segment = ((self.anchors[:, None, 1:] <= rows[:, None]) & self.exists[:, None, 1:]).sum(-1)
        within = (rows - self.starts.gather(1, segment)).clamp(max=self.pieces.t.shape[1] - 1)
        return self._rollouts(value)[:, torch.arange(len(self.batch))[:, None], segment, within]

    def _solved(self, states: Tensor, pieces: Batch, anchor: Tensor) -> Tensor:
        time = pieces.t.gather(1, anchor[:, None])[:, 0]
        return self.dynamics.integrate(Belief(states, time=time), pieces)

    def _rollouts(self, value: Tensor) -> Tensor:
        if self._scored is None or self._scored[0] is not value:
            later = value.expand(self.shape()).reshape(*self.first.shape[:2], *self.event_shape)
            states = torch.cat([self.first[:, :, None], later], 2)
            anchor = (self.anchors - self.starts).flatten()
            paths = self._solved(states.flatten(1, 2), self.pieces, anchor)
            self._scored = value, paths.unflatten(1, states.shape[1:3])
        return self._scored[1]
