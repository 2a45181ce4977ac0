"""The latent GP-SDE, with a moment-matching likelihood."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from pyro_gpode.data.batch import Batch
from pyro_gpode.errors import UsageError
from pyro_gpode.fields.drawn import DrawnField
from pyro_gpode.fields.process import Sites, count_draws
from pyro_gpode.fields.terms import SMOOTHNESS, SparseGP, WeightGP
from pyro_gpode.kernels import RBF
from pyro_gpode.models.base import Gaussians, LatentModel
from pyro_gpode.models.decoders import Decoder
from pyro_gpode.models.filtering import run_filtered
from pyro_gpode.models.likelihoods import Gaussian, Poisson, StudentT
from pyro_gpode.models.noise_sites import PROCESS, noise_prior
from pyro_gpode.models.sde_dynamics import SDE
from pyro_gpode.solvers.jumps import Jumps
from pyro_gpode.solvers.sde_steppers import (
    EulerMaruyama,
    GaussianSteps,
    MappedSplitting,
    MomentMatching,
    Splitting,
)
from pyro_gpode.solvers.steppers import Stepper
from pyro_gpode.solvers.system import Diffusion

LEAST_NOISE = 3e-3
"""Process noise that is always there, in standardized units. It keeps covariances regular."""

START_NOISE = 0.2

HELD_NOISE = 1e-4
"""As `LEAST_NOISE`, beside a noise that a fit has found."""


class CorrelatedNoise(nn.Module):
    """A root of the process noise that the coordinates share, learned relative to a first guess."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.guess = nn.Buffer(torch.eye(size))
        self.ceiling = nn.Buffer(torch.tensor(math.inf))
        """On the site of the process noise, if the data shows none but rules out more than this."""
        self.jump_rate = nn.Buffer(torch.tensor(0.0))
        self.jump_root = nn.Buffer(torch.zeros(size, size))
        self.log_scale = nn.Parameter(torch.zeros(size))
        self.lower = nn.Parameter(torch.zeros(size, size))

    def forward(self) -> Tensor:
        unit = self.lower.tril(-1) + torch.eye(len(self.lower)).to(self.lower)
        return self.log_scale.exp()[:, None] * (self.guess @ unit)


class GPSDE(LatentModel):
    """`dz = E[f](z) dt + L(z) dB`, with `L L^T = time_scale * Cov f(z) + process noise`.

    On a linear decoder of vectors, a filter integrates the path out. Otherwise each row is scored
    by its expected log-likelihood under the moments that follow from the initial state.
    """

    draws_functions = False

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.filters = self.plan.inference in ("auto", "filter", "subjects") and self._can_filter()
        if self.plan.inference == "auto" and not (self.filters or self.observation.is_bounded):
            warnings.warn(
                "The SDE's filter does not cover this decoder, likelihood or kind of state, so "
                "process noise is not learned, and the model is nearly an ODE.",
                stacklevel=1,
            )
        if self.plan.starts_linear and not self.filters:
            raise UsageError("--start linear needs the SDE's filter. Use --start slopes.")
        # An expected log-likelihood would train these to zero, so only the filter learns them.
        start = math.log(START_NOISE if self.filters else LEAST_NOISE)
        noise = torch.full((self.process.outputs,), start)
        self.process_log_noise = nn.Parameter(noise, self.filters)
        row = self.scaling.spacing / self.scaling.unit
        self.log_time_scale = nn.Parameter(torch.tensor(math.log(row)), self.filters)
        self.correlated_noise = (
            CorrelatedNoise(self.process.outputs) if self._is_fitted_at_its_steps else None
        )
        if self._is_fitted_at_its_steps and self.plan.from_laplace and self.coding is None:
            self.process.add_site(PROCESS, noise_prior(self.process.outputs))
        self._posterior: Callable[[], Gaussians | None] | None = None

    def _run(self, batch: Batch) -> Tensor:
        return run_filtered(self, super()._run, batch)  # around a subclass's own forward too

    def forward(self, batch: Batch) -> Tensor:
        return run_filtered(self, super().forward, batch)

    @property
    def state_sites(self) -> tuple[str, ...]:
        return () if self.filters else super().state_sites

    @property
    def process_noise(self) -> Tensor:
        """The standard deviation that it adds to each coordinate alone, in a unit of time."""
        return self.process_log_noise.exp() + (LEAST_NOISE if self.correlated_noise is None else 0)

    @property
    def jumps(self) -> Jumps | None:
        """The rare shocks of the state, if the evidence wanted any."""
        if self.correlated_noise is None or not self.correlated_noise.jump_rate > 0:
            return None
        positions = self.plan.latent_dim - self.process.outputs
        return Jumps(
            float(self.correlated_noise.jump_rate),
            pad(self.correlated_noise.jump_root, (0, 0, positions, 0)),
        )

    @property
    def _is_fitted_at_its_steps(self) -> bool:
        """Whether it starts from a fit that took the filter's own steps, and correlated shocks."""
        plan = self.plan
        return plan.starts_linear or (
            plan.from_laplace
            and not self.scaling.state_scale
            and (not plan.effects or self.coding is not None)
            and bool(self.process.terms)
        )

    def give_up_filter(self, obstacle: Exception) -> None:
        if self.plan.was_asked("inference") or self.plan.starts_linear:
            raise UsageError(f"{obstacle} Use the ODE, or --inference laplace.")
        warnings.warn(
            f"{obstacle} So the path is sampled instead, and process noise is not learned.",
            stacklevel=1,
        )
        self.filters = False
        self.process_log_noise.requires_grad_(False).fill_(math.log(LEAST_NOISE))
        self.log_time_scale.requires_grad_(False)

    @torch.no_grad()
    def hold_noise(self, root: Tensor, time_scale: float) -> None:
        """Take a root of the process noise from a fit, and do not learn it."""
        assert self.correlated_noise is not None
        self.correlated_noise.guess.copy_(root)
        self.process_log_noise.fill_(math.log(HELD_NOISE))
        self.log_time_scale.fill_(math.log(time_scale))
        for part in (self.correlated_noise, self.process_log_noise, self.log_time_scale):
            part.requires_grad_(False)

    def plausible(self, draws: Sites) -> Sites:
        if self.correlated_noise is None or PROCESS not in draws:
            return draws
        return draws | {PROCESS: draws[PROCESS].minimum(self.correlated_noise.ceiling)}

    def use_posterior(self, gaussians: Callable[[], Gaussians | None]) -> None:
        self._posterior = gaussians

    def dynamics(self, sites: Sites) -> SDE:
        """The SDE for each draw. The marginal form uses the guide's moments instead."""
        draws = count_draws(sites)
        spreads: list[Tensor | None] = [None] * len(self.process.terms)
        if self.plan.diffusion == "marginal":
            gaussians = self._posterior() if self._posterior else None
            if gaussians is None:
                raise UsageError(
                    "--diffusion marginal needs the mean and covariance of a Gaussian "
                    "--inducing-guide. With this guide, use --diffusion conditional."
                )
            sites = sites | {site: loc[None] for site, (loc, _) in gaussians.items()}
            spreads = [gaussians[term.site][1] for term in self.process.terms]
        gps = self.process.at(sites)
        field = self.field(sites) if self.edits("field") else self.process.field(sites, gps)
        noise = self.process_noise.diag()[None]
        if self.correlated_noise is not None:
            correlated_noise = self.correlated_noise() * (
                sites[PROCESS][:, None] if PROCESS in sites else noise.new_ones(1, 1, 1)
            )
            noise = torch.cat([noise.expand_as(correlated_noise), correlated_noise], 2)
        time_scale, at_mean = self.log_time_scale.exp(), self.correlated_noise is not None
        if self.has_objects:  # their GPs are of one object's state
            gps, spreads = [], []
        elif at_mean and self.plan.from_laplace and self.plan.diffusion != "marginal":
            gps = _as_one_rbf(gps)
            spreads = [None] * len(gps)
        if (field_map := field.field_map) is not None:
            noise = field_map.symmetric_root(noise)
            field_map = field_map if field_map.shapes_noise else None
        diffusion = Diffusion(
            gps, spreads, time_scale, noise, at_mean, self.process.learned, self.jumps, field_map
        )
        return SDE(self.system(field, diffusion), self.forcing, self.stepper, self._sampler, draws)

    @property
    def stepper(self) -> MomentMatching:
        method = (
            self.plan.moments if self.path_method in (None, "euler-maruyama") else self.path_method
        )
        max_step = self.plan.max_step / self.scaling.unit
        stepper = MomentMatching(max_step, self.plan.backend, self.checks, str(method))
        return stepper.finer() if self.is_finer else stepper

    @property
    def _sampler(self) -> Stepper:
        moments = self.stepper
        if self.process.knowledge and not self.process.knowledge.field_map.is_constant:
            return MappedSplitting(moments.max_step, moments.backend, moments.checks)
        if self.path_method == "euler-maruyama":
            return EulerMaruyama(moments.max_step, moments.backend, moments.checks)
        if self.has_objects or (self.coding and self.plan.encoder != "codes"):
            return Splitting(moments.max_step, moments.backend, moments.checks)
        return GaussianSteps(**vars(moments), in_pairs=self.correlated_noise is not None)

    def field(self, sites: Sites) -> DrawnField:
        is_marginal = self.plan.diffusion == "marginal"
        gaussians = self._posterior() if is_marginal and self._posterior else None
        means = {site: loc[None] for site, (loc, _) in (gaussians or {}).items()}
        return replace(self.process.field(sites | means), draws=count_draws(sites))

    def _can_filter(self) -> bool:
        linear = isinstance(self.decoder, Decoder) and self.decoder.affine() is not None
        if not linear or self.observation.is_bounded:
            return False
        if self.scaling.state_scale and (
            self.scaling.log or getattr(self.plan.physics, "positive", False)
        ):
            return False  # neither a logarithm nor a bound is linear in the state
        if type(self.likelihood) in (StudentT, Poisson):
            return self.plan.state_prior is None or self.plan.from_laplace
        return type(self.likelihood) is Gaussian


def _as_one_rbf(gps: list[SparseGP | WeightGP]) -> list[SparseGP | WeightGP]:
    """After a Laplace fit, the GP's uncertainty only tells how far the state is from the inducing
    points. An RBF on the same points does that too, and the compiled filter covers it."""
    sparse = [gp for gp in gps if isinstance(gp, SparseGP)]
    if len(sparse) <= 1 and all(type(gp.kernel) in SMOOTHNESS for gp in sparse):
        return gps
    largest = max(
        sparse,
        key=lambda gp: float(
            gp.variance.detach().mean()
            * (1 if gp.relevance is None else gp.relevance.square().mean())
        ),
    )
    return [replace(largest, kernel=RBF())]
