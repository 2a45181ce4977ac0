"""A quick stand-in for the live forecast, with derivatives through the solver, for a plan's search.

The outputs are those of the drift under each draw, plus deviations that the state's uncertainty and
the process noise cause along the first guess. For a linear system that is exact.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from pyro_gpode.analysis.control.memory import Memory
from pyro_gpode.analysis.control.pool import Memories
from pyro_gpode.analysis.control.rows import Rows
from pyro_gpode.fields.process import Sites, count_draws
from pyro_gpode.models.replay import replay
from pyro_gpode.runtime.randomness import Stream, seeded
from pyro_gpode.solvers.belief import Belief

SAMPLES = 128

THINNING = 4
"""Derivatives only give the search its direction, so they take one draw in so many."""

FAR = 1e3
"""In the model's units. The search needs finite numbers, so a path that blows up is held there."""


TINY = 1e-30


class Response:
    """The noise-free channels as a differentiable function of the inputs to come."""

    def __init__(self, memories: Memories, future: Rows) -> None:
        self.members = [(weight, _OfMember(one, future)) for weight, one in memories.members]
        self.model, self.past = self.members[0][1].model, self.members[0][1].past
        self.thinned_draws = sum(count_draws(one.sites) for _, one in self.members) // THINNING

    def __call__(self, inputs: Tensor, thinned: bool = False) -> Tensor:
        """`(sample, copy, time, channel)` from `(copy, time, input)`, in the user's units.

        The search reads only means and spreads, so the heaviest member's samples take the pool's.
        """
        drawn = [one(inputs, thinned) for _, one in self.members]
        if len(drawn) == 1:
            return drawn[0]
        weights = drawn[0].new_tensor([weight for weight, _ in self.members])
        means = torch.stack([one.mean(0) for one in drawn], -1)
        variances = torch.stack([one.var(0, correction=0) for one in drawn], -1) + TINY
        mean = means @ weights
        variance = (variances + (means - mean[..., None]).square()) @ weights
        return mean + (drawn[0] - means[..., 0]) * (variance / variances[..., 0]).sqrt()


class _OfMember:
    def __init__(self, memory: Memory, future: Rows) -> None:
        self.posterior, self.seed, self.count = memory.result._posterior, memory.seed, len(future.t)
        self.model, self.past = self.posterior.model.unchecked(), torch.tensor(memory.rows.u)
        rows = memory.rows.then(future)
        self.whole = self.model.as_tensors(rows.sequence(memory.labels)).blind()
        self.now = max(len(self.past) - 1, 0)
        self.batch = self.whole.between(self.whole.lengths * 0 + self.now, self.whole.lengths)
        if not len(self.past):
            memory = replace(memory, rows=future.part(slice(1)))
        self.sites, belief = memory.present()
        self.belief = replace(belief, covariance=None, time=self.batch.t[:, 0])

        draws, guess = count_draws(self.sites), torch.tensor(future.u)[None]
        owners = torch.arange(SAMPLES) % draws
        sites = {name: values[owners] for name, values in self.sites.items()}
        belief = replace(belief, time=self.belief.time).select(slice(None), owners)
        with torch.no_grad():
            drift, noisy = (
                self._run(guess, self.sites, self.belief),
                self._run(guess, sites, belief, False),
            )
        deviations = (noisy - drift[owners]).unflatten(0, (-1, draws))
        self.deviations = deviations - deviations.mean((0, 1))  # its mean is mostly chance
        if (offsets := memory.offsets(future.t)) is not None:
            self.deviations += torch.tensor(offsets).to(drift)

    def __call__(self, inputs: Tensor, thinned: bool) -> Tensor:
        draws = slice(count_draws(self.sites) // THINNING if thinned else None)
        sites = {name: values[draws] for name, values in self.sites.items()}
        drift = self._run(inputs, sites, self.belief.select(slice(None), draws))
        locations = (drift + self.deviations[:, draws]).flatten(0, 1)
        return self.model.likelihood.location_units.to_user(locations.double()).cpu()

    def _run(self, inputs: Tensor, sites: Sites, belief: Belief, drift_only: bool = True) -> Tensor:
        copies = self.batch.lengths.new_zeros(len(inputs))
        inputs = torch.cat([self.past.expand(len(inputs), -1, -1), inputs], 1).to(self.whole.t)
        u = self.model.scaling.scaled_inputs(self.whole.t[copies], inputs)[:, self.now :]
        batch = replace(self.batch.select(copies), u=u.to(self.batch.y), size=len(inputs))
        with self.posterior.fitted.scope(), seeded(self.seed, Stream.FORECAST):
            run = replay(self.model, batch, sites, belief.select(copies), drift_only)
        return run.emission.standardized()[:, :, -self.count :].nan_to_num(FAR).clamp(-FAR, FAR)
