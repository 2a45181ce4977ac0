"""The latent GP-SDE, with a moment-matching likelihood."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, cast

import pyro
import torch
from torch import Tensor, nn

from pyro_gpode.data.batch import Batch
from pyro_gpode.errors import UsageError
from pyro_gpode.fields.drawn import DrawnField
from pyro_gpode.fields.process import Sites
from pyro_gpode.models.base import Gaussians, LatentModel, by_draw
from pyro_gpode.models.decoders import Decoder
from pyro_gpode.models.likelihoods import Gaussian
from pyro_gpode.solvers.gp_sde import GPDynamics
from pyro_gpode.solvers.moments import Measurement, Sweep, factor
from pyro_gpode.solvers.ode import checked
from pyro_gpode.solvers.smoother import sample_forward, sample_smoothed, smooth

LEAST_NOISE = 3e-3
"""Process noise that is always there, in standardized units. It keeps covariances regular."""


class GPSDE(LatentModel):
    """`dz = E[f](z) dt + L(z) dB`, with `L L^T = time_scale * Cov f(z) + process noise`.

    With Gaussian noise on a linear decoder, a filter integrates the path out. Otherwise each row
    is scored by its expected log-likelihood under the moments that follow from the initial state.
    """

    draws_functions = False

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        linear = isinstance(self.decoder, Decoder) and self.decoder.affine() is not None
        self.filters = linear and type(self.likelihood) is Gaussian and not self.scaling.is_images
        if self.filters and self.plan.state_prior is not None:
            raise UsageError(
                "The SDE's filter starts from a standard normal state. Leave state_prior out, or "
                "use the ODE."
            )
        # An expected log-likelihood would train these to zero, so only the filter learns them.
        noise = torch.full((self.process.outputs,), math.log(0.2 if self.filters else LEAST_NOISE))
        self.process_log_noise = nn.Parameter(noise, self.filters)
        row = self.scaling.spacing / self.scaling.unit
        self.log_time_scale = nn.Parameter(torch.tensor(math.log(row)), self.filters)
        self._posterior: Callable[[], Gaussians | None] = lambda: None

    def forward(self, batch: Batch) -> Tensor:
        sites = self.sample_field()
        draws = max(map(len, sites.values()))
        with batch.plate():
            if self.filters:
                state, lead = None, (draws,) * (draws > 1)
            else:
                first, lead = by_draw(self.sample_state(), draws)
                state = first, torch.zeros_like(first)
            if not batch.scored:
                path = self.paths(sites, batch, state)
                return self.emit(path.reshape(*lead, *path.shape[1:]), batch)
            found = self.sweep(self.dynamics(sites), batch, state)
            if self.filters:
                lead = lead if len(found.mean) > 1 else ()
                pyro.deterministic(
                    "path", found.mean.reshape(*lead, *found.mean.shape[1:]), event_dim=2
                )
                pyro.factor("obs", found.log_likelihood.reshape(*lead, -1))
                return batch.y
            # One draw from each row's Gaussian is an unbiased estimate of the expectation.
            drawn = (
                found.mean
                + (factor(found.covariance) @ torch.randn_like(found.mean)[..., None])[..., 0]
            )
            return self.emit(drawn.reshape(*lead, *drawn.shape[1:]), batch)

    @property
    def state_sites(self) -> tuple[str, ...]:
        return () if self.filters else super().state_sites

    @property
    def process_noise(self) -> Tensor:
        """The standard deviation that it adds in one unit of the model's time."""
        return self.process_log_noise.exp() + LEAST_NOISE

    def use_posterior(self, gaussians: Callable[[], Gaussians | None]) -> None:
        self._posterior = gaussians

    def dynamics(self, sites: Sites, conditional: bool = False) -> GPDynamics:
        """The SDE for each draw. The marginal form uses the guide's moments instead."""
        spreads: list[Tensor | None] = [None] * len(self.process.terms)
        if self.plan.diffusion == "marginal" and not conditional:
            gaussians = self._posterior()
            if gaussians is None:
                raise UsageError(
                    "--diffusion marginal needs the mean and covariance of a Gaussian "
                    "--inducing-guide. "
                    "With this guide, use --diffusion conditional."
                )
            sites = sites | {site: loc[None] for site, (loc, _) in gaussians.items()}
            spreads = [gaussians[term.site][1] for term in self.process.terms]
        gps = self.process.at(sites)
        rates = self.log_time_scale.exp(), self.process_noise
        return GPDynamics(self.process.field(sites, gps), gps, spreads, *rates, self.solver)

    def field(self, sites: Sites) -> DrawnField:
        drift = self.dynamics(sites).field
        return DrawnField(drift.terms, max(map(len, sites.values())), drift.order)

    def sweep(
        self,
        dynamics: GPDynamics,
        batch: Batch,
        state: tuple[Tensor, Tensor] | None,
        method: str | None = None,
    ) -> Sweep:
        """The moments from `state` at `batch.start` or, without one, the filter over the batch."""
        method, draws = method or self.plan.moments, dynamics.field.draws
        if state is None:
            assert isinstance(self.decoder, Decoder) and isinstance(self.likelihood, Gaussian)
            matrix, bias = cast(tuple[Tensor, Tensor], self.decoder.affine())
            matrix = nn.functional.pad(matrix, (0, self.plan.latent_dim - matrix.shape[1]))
            seen = Measurement(
                batch.y, batch.mask, batch.context, matrix, bias, self.likelihood.noise.square()
            )
            mean = batch.y.new_zeros(draws, len(batch), self.plan.latent_dim)
            found = dynamics.sweep(
                mean,
                torch.ones_like(mean).diag_embed(),
                dynamics.grid(batch.t, batch.u),
                method,
                seen,
            )
        else:
            loc, scale = (part.expand(max(draws, len(part)), -1, -1) for part in state)
            found = dynamics.sweep(
                loc,
                scale.square().diag_embed(),
                dynamics.grid(_from(batch, batch.start), batch.u),
                method,
            )
            found = found._replace(mean=self._with_past(dynamics, found.mean, batch))
        if self.solver.checks:
            checked(found.mean + found.covariance[..., 0] * 0)
        return found

    def smoothed(
        self,
        sites: Sites,
        batch: Batch,
        state: tuple[Tensor, Tensor] | None,
        method: str | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The mean and covariance of the state given the context, for each draw."""
        found = self.sweep(self.dynamics(sites), batch, state, method)
        return smooth(found) if state is None else (found.mean, found.covariance)

    def paths(
        self,
        sites: Sites,
        batch: Batch,
        state: tuple[Tensor, Tensor] | None,
        moments: str | None = None,
    ) -> Tensor:
        dynamics, draws = self.dynamics(sites), max(map(len, sites.values()))
        method = moments or self.plan.moments
        if state is not None:
            if method != "euler-maruyama":
                return sample_forward(self.sweep(dynamics, batch, state, method), draws)
            first = state[0] + state[1] * torch.randn(draws, *state[0].shape[1:]).to(state[0])
            return checked(
                self._with_past(
                    dynamics,
                    dynamics.paths(first, _from(batch, batch.start), batch.u, method),
                    batch,
                )
            )
        # Through the context the smoother's Gaussian serves. After it, paths take any shape.
        rows, everyone = (
            torch.arange(batch.t.shape[1]).to(batch.lengths),
            torch.arange(len(batch)).to(batch.lengths),
        )
        last = (batch.context * rows).amax(1)
        known = batch.cut(everyone, torch.zeros_like(last), last + 1)
        past = sample_smoothed(
            self.sweep(dynamics, known, None, None if method == "euler-maruyama" else method), draws
        )
        path = dynamics.paths(past[:, everyone, last], _from(batch, last), batch.u, method)
        count = past.shape[2]
        path[:, :, :count] = torch.where(
            (rows[:count] <= last[:, None])[..., None], past, path[:, :, :count]
        )
        return checked(path)

    def prior_paths(self, sites: Sites, batch: Batch, moments: str | None = None) -> Tensor:
        dynamics = self.dynamics(sites, conditional=True)
        first = self.prior_states(sites, batch)
        return checked(dynamics.paths(first, batch.t, batch.u, moments or self.plan.moments))

    def _with_past(self, dynamics: GPDynamics, path: Tensor, batch: Batch) -> Tensor:
        """An SDE only runs forward, so rows before the initial state follow the drift back."""
        if not batch.start.any():
            return path
        start = batch.t.gather(1, batch.start[:, None])
        past = self.solver.rollout(
            dynamics.field, path[:, :, 0], torch.minimum(batch.t, start), batch.u, batch.start
        )
        return torch.where((batch.t < start)[..., None], past, path)


def _from(batch: Batch, row: Tensor) -> Tensor:
    """The times, with those before each sequence's `row` moved up to it."""
    return torch.maximum(batch.t, batch.t.gather(1, row[:, None]))
