"""The SDE whose drift is a GP's mean and whose diffusion is a root of its covariance."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_gpode.fields.drawn import DrawnField, with_inputs
from pyro_gpode.fields.terms import SMOOTHNESS, SparseGP, WeightGP
from pyro_gpode.solvers.grid import Grid
from pyro_gpode.solvers.moments import Measurement, Sweep, factor, sweep
from pyro_gpode.solvers.ode import Solver
from pyro_gpode.solvers.reference import rk4_step
from pyro_gpode.solvers.sde import simulate
from pyro_gpode.solvers.smoother import path_noise


@dataclass(frozen=True)
class GPDynamics:
    """`L L^T = time_scale * Cov f(z) + noise noise^T`. At order 2 it acts on the velocity."""

    field: DrawnField
    gps: list[SparseGP | WeightGP]
    spreads: list[Tensor | None]
    """For each term, a factor of its whitened values' covariance; None where they are given."""
    time_scale: Tensor
    noise: Tensor
    """`(output, source)`."""
    solver: Solver
    lean: bool
    """Whether the GP's variance is taken at the mean alone, and paths take the filter's own steps.

    The first is three times as fast. The second keeps a field that was fitted at those steps exact.
    """

    learned: Tensor | None = dataclasses.field(default=None, kw_only=True)
    """`(GP output, state)`, if only some of the rates have a GP."""

    def drift(self, z: Tensor, u: Tensor) -> Tensor:
        return self.field(z, u)

    def jacobian(self, z: Tensor, u: Tensor) -> Tensor:
        return self.field.jacobian(z, u)

    def covariance(self, z: Tensor, u: Tensor) -> Tensor:
        x, total = with_inputs(z, u), (self.noise @ self.noise.T)[None, None]
        for gp, spread in zip(self.gps, self.spreads, strict=True):
            doubt = gp.covariance(x, spread)
            if self.learned is not None:
                doubt = self.learned.T @ doubt @ self.learned
            total = total + self.time_scale * doubt
        lead = z.shape[-1] - len(self.noise)
        return pad(total, (lead, 0, lead, 0))

    def root(self, z: Tensor, u: Tensor) -> Tensor:
        return factor(self.covariance(z, u))

    def flow(self, z: Tensor, u: Tensor, h: Tensor) -> Tensor:
        if self._fused_steps is None:
            return rk4_step(lambda state: self.field(state, u), z, h[:, None])
        # Several states may share one draw of the field, and are then just more rows.
        copies = len(z) // self.field.draws
        rows = z.reshape(self.field.draws, -1, z.shape[-1])
        ends = self._fused_steps(rows, h.repeat(copies)[:, None], u.repeat(copies, 1)[:, None])
        return ends[:, :, 1].reshape(z.shape)

    def sweep(
        self,
        mean: Tensor,
        covariance: Tensor,
        grid: Grid,
        method: str,
        measurement: Measurement | None = None,
        noise: Tensor | None = None,
    ) -> Sweep:
        """As `moments.sweep`. With one radial term, the conditional filter is compiled."""
        kicks = self.field.kicks(grid.doses, len(mean))
        wanted = measurement is not None or noise is not None
        if wanted and not self.unusual_diffusion and self.solver.fuses(self.field, mean):
            from pyro_gpode.solvers.fused.filter import fused_sweep

            rates = self.time_scale, self.noise.double() @ self.noise.double().T
            return fused_sweep(
                self.field,
                self._sparse,
                *rates,
                mean,
                covariance,
                grid,
                method,
                measurement,
                noise,
                self.lean,
                kicks,
            )
        return sweep(self, mean, covariance, grid, method, measurement, noise, self.lean, kicks)

    def grid(self, t: Tensor, u: Tensor, finer: int = 1, even: bool = True) -> Grid:
        return self.solver.grid(t, u, finer, even)

    def paths(self, state: Tensor, t: Tensor, u: Tensor, method: str) -> Tensor:
        """Sample paths `(draw, row, time, state)` that are Gaussian over two steps at most."""
        if method == "euler-maruyama":
            # Euler's method spirals outward, by a share of the step in each radian.
            grid = self.grid(t, u, finer=32, even=False)
            return simulate(self, state, grid, self.field.kicks(grid.doses, len(state)))
        if not self.lean:
            grid = self.grid(t, u, finer=2, even=False)
            every = torch.arange(grid.steps.shape[1] + 1, device=t.device).repeat(len(t), 1)
            stops, wanted = replace(grid, ends=every), grid.ends
        else:
            stops, wanted = self.grid(t, u).in_pairs()
        noise = path_noise(len(state), len(t), stops.ends.shape[1], state.shape[-1]).to(state)
        zero = torch.zeros_like(state).diag_embed()
        path = self.sweep(state, zero, stops, method, noise=noise).mean
        return replace(stops, ends=wanted).at_times(path)

    @property
    def unusual_diffusion(self) -> str | None:
        """What the compiled filter does not cover about `L`, if anything."""
        if any(spread is not None for spread in self.spreads):
            return "--diffusion marginal"
        if len(self._sparse) > 1 or any(type(gp.kernel) not in SMOOTHNESS for gp in self._sparse):
            return "an SDE's prior that is more than one RBF or Matern term and linear ones"
        return None

    @property
    def _sparse(self) -> list[SparseGP]:
        return [gp for gp in self.gps if isinstance(gp, SparseGP)]

    @cached_property
    def _fused_steps(self) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
        like = self.noise.new_empty(self.field.draws, 1, len(self.noise) * self.field.order)
        if not self.solver.fuses(self.field, like):
            return None
        from pyro_gpode.solvers.fused.rk4 import integrator

        return integrator(self.field, like, self.gps[0].inputs - like.shape[-1])
