"""The SDE as dynamics: paths and moments from a state, or from a context by the filter."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.models.dynamics import Dynamics, by_draw
from pyro_gpode.solvers.gp_sde import GPDynamics
from pyro_gpode.solvers.moments import Measurement, Sweep, factor
from pyro_gpode.solvers.ode import checked
from pyro_gpode.solvers.smoother import sample_forward, sample_smoothed

if TYPE_CHECKING:
    from pyro_gpode.models.sde import GPSDE


@dataclass(frozen=True)
class SDE(GPDynamics, Dynamics):
    model: GPSDE
    draws: int
    """Of the global sites. Under the marginal diffusion they all share one field."""
    method: str
    """How paths are drawn: by one of the moment methods, or by `euler-maruyama`."""
    measurement: Measurement | None = None
    """What the filter reads, once the program has shown how it observes the state."""

    def integrate(self, state: Tensor, batch: Batch) -> Tensor:
        if self.method == "euler-maruyama" or not batch.context.any():
            ahead = self._onward(state, batch, batch.start)
            return checked(self.with_past(ahead, batch))
        sweep = self.model.sweep(self, batch, (state, torch.zeros_like(state)), self.method)
        if not batch.scored:
            return sample_forward(sweep, len(state))
        # One draw from each row's Gaussian is an unbiased estimate of the expected score.
        noise = torch.randn_like(sweep.mean)
        return sweep.mean + (factor(sweep.covariance) @ noise[..., None])[..., 0]

    def obstacle(self, like: Tensor) -> str | None:
        unfiltered = None if self.model.filters else "an SDE without its filter"
        return super().obstacle(like) or self.unusual_diffusion or unfiltered

    def integrate_from_context(self, batch: Batch) -> Tensor:
        """Through the context the smoother's Gaussian serves. After it, paths take any shape."""
        rows = torch.arange(batch.t.shape[1]).to(batch.lengths)
        everyone = torch.arange(len(batch)).to(batch.lengths)
        last = (batch.context * rows).amax(1)
        known = batch.cut(everyone, torch.zeros_like(last), last + 1)
        method = None if self.method == "euler-maruyama" else self.method
        past = sample_smoothed(self.model.sweep(self, known, None, method), self.draws)
        path = self._onward(past[:, everyone, last], batch, last)
        count = past.shape[2]
        in_context = (rows[:count] <= last[:, None])[..., None]
        path[:, :, :count] = torch.where(in_context, past, path[:, :, :count])
        return checked(path)

    def filtered(self, batch: Batch, measurement: Measurement, method: str) -> Sweep:
        """The filter over the batch, from a standard normal state or a subject's own."""
        draws = max(self.field.draws, measurement.draws)
        mean = batch.y.new_zeros(draws, len(batch), len(self.noise) * self.field.order)
        covariance = torch.ones_like(mean).diag_embed()
        if batch.subject is not None:
            mean, covariance = mean + batch.subject.state, 0 * covariance
        grid = self.grid(batch.t, batch.u)
        return self.sweep(mean, covariance, grid, method, measurement.of(batch))

    def propagated(self, batch: Batch, loc: Tensor, scale: Tensor, method: str) -> Sweep:
        """The moments that follow from a Gaussian state at `batch.start`."""
        loc, scale = (by_draw(part, self.field.draws)[0] for part in (loc, scale))
        grid = self.grid(*self._from(batch, batch.start))
        sweep = self.sweep(loc, scale.square().diag_embed(), grid, method)
        return sweep._replace(mean=self.with_past(sweep.mean, batch))

    def with_past(self, path: Tensor, batch: Batch) -> Tensor:
        """An SDE only runs forward, so rows before the initial state follow the drift back."""
        if not batch.start.any():
            return path
        start = batch.t.gather(1, batch.start[:, None])
        past = self.solver.rollout(
            self.field, path[:, :, 0], torch.minimum(batch.t, start), batch.u, batch.start
        )
        return torch.where((batch.t < start)[..., None], past, path)

    def _onward(self, state: Tensor, batch: Batch, row: Tensor) -> Tensor:
        return self.paths(state, *self._from(batch, row), self.method)

    def _from(self, batch: Batch, row: Tensor) -> tuple[Tensor, Tensor]:
        """The times, with those before each sequence's `row` moved up to it; and the inputs,
        without the doses that the state at that row has had already."""
        t, (held, doses) = (
            torch.maximum(batch.t, batch.t.gather(1, row[:, None])),
            self.solver.split(batch.u),
        )
        if doses is None:
            return t, held
        to_come = torch.arange(t.shape[1]).to(row) >= row[:, None]
        return t, torch.cat([held, doses * to_come[..., None]], -1)
