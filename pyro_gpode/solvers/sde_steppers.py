"""Steppers for a system with a diffusion: its Gaussian moments, or sample paths."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from pyro_gpode.fields.field_map import FieldMap
from pyro_gpode.fields.terms import SMOOTHNESS, SparseGP
from pyro_gpode.solvers import moments
from pyro_gpode.solvers.belief import Belief
from pyro_gpode.solvers.grid import Grid
from pyro_gpode.solvers.jumps import as_kicks
from pyro_gpode.solvers.moments import Measurement, Sweep, factor
from pyro_gpode.solvers.reference import rk4_step
from pyro_gpode.solvers.schedule import Schedule
from pyro_gpode.solvers.smoother import path_noise
from pyro_gpode.solvers.steppers import RK4, Path, Stepper
from pyro_gpode.solvers.system import Diffusion, System

EULER_SUBSTEPS = 32
"""Euler's method spirals outward, by a share of the step in each radian, so it needs many."""

LEVEL_STEP = 1e-3
"""Of the difference that gives a per-capita level's slope."""


@dataclass(frozen=True)
class MomentMatching(Stepper):
    """The mean and covariance of the state, as a Gaussian's."""

    method: str = "cubature"

    def advance(self, system: System, start: Belief, schedule: Schedule) -> Path:
        system = replace(system, diffusion=_diffusion_of(system).with_jumps_as_noise())
        sweep = self.sweep(system, start, schedule.grid(self.max_step, even=True))
        return Path(sweep.mean, sweep.covariance, sweep.transition)

    def sweep(
        self,
        system: System,
        start: Belief,
        grid: Grid,
        measurement: Measurement | None = None,
        noise: Tensor | None = None,
        drawn_jumps: Tensor | None = None,
    ) -> Sweep:
        """As `moments.sweep`. With one radial term, the conditional filter is compiled."""
        field, diffusion = system.field, _diffusion_of(system)
        mean, covariance = start.moments(max(field.draws, measurement.draws if measurement else 1))
        kicks = _kicks(system, grid, len(mean), drawn_jumps)
        shocks = noise, diffusion.at_mean, kicks, diffusion.jumps if measurement else None
        passage = mean, covariance, grid, self.method, measurement, *shocks
        is_covered = (measurement is not None or noise is not None) and not unusual(diffusion)
        if is_covered and self.fuses(field, mean):
            from pyro_gpode.solvers.fused.filter import fused_sweep  # Numba is slow to import

            root = diffusion.noise.double()
            return fused_sweep(
                field, _sparse(diffusion), diffusion.time_scale, root @ root.mT, *passage
            )
        return moments.sweep(_Stepped(system, self), *passage)


@dataclass(frozen=True)
class GaussianSteps(MomentMatching):
    """Sample paths that are Gaussian over two steps at most, and so can take any shape."""

    in_pairs: bool = False
    """Whether they take the filter's own steps, which keeps a field that was fitted at those exact.
    Otherwise they take steps of half the length, and are drawn after each."""

    def advance(self, system: System, start: Belief, schedule: Schedule) -> Path:
        state = start.sample(system.field.draws)
        if self.in_pairs:
            stops, wanted = schedule.grid(self.max_step, even=True).in_pairs()
        else:
            grid = schedule.grid(self.max_step / 2)
            every = torch.arange(grid.steps.shape[1] + 1).to(grid.ends).repeat(len(grid.ends), 1)
            stops, wanted = replace(grid, ends=every), grid.ends
        sequences, times = stops.ends.shape
        noise = path_noise(len(state), sequences, times, state.shape[-1]).to(state)
        jumps = _drawn_jumps(system, stops, len(state))
        states = self.sweep(system, Belief(state), stops, noise=noise, drawn_jumps=jumps).mean
        states = states if jumps is None else states + jumps
        return Path(replace(stops, ends=wanted).at_times(states))


class Splitting(Stepper):
    """Sample paths under a constant diffusion: RK4 steps of the drift, with the noise between."""

    def advance(self, system: System, start: Belief, schedule: Schedule) -> Path:
        field, grid = system.field, schedule.grid(self.max_step)
        state, root = start.sample(field.draws), _diffusion_of(system).noise
        sequences, steps = grid.steps.shape
        noise = path_noise(len(state), sequences, steps, root.shape[-1]).to(state)
        kicks = grid.steps.sqrt()[..., None] * noise @ root.mT[:, None]
        kicks = torch.nn.functional.pad(kicks, (state.shape[-1] - kicks.shape[-1], 0))
        return RK4(self.max_step, self.backend).through(field, state, grid, kicks)


class MappedSplitting(Stepper):
    """Sample paths under noise that a field map makes depend on the state.

    Each RK4 step lies between two halves of its noise. A per-capita level is multiplied by a
    log-normal factor, as in geometric Brownian motion, so it never reaches 0 or leaves it.
    """

    def advance(self, system: System, start: Belief, schedule: Schedule) -> Path:
        grid, stepped = schedule.grid(self.max_step), _Stepped(system, self)
        states, diffusion = [system.first_state(start)], _diffusion_of(system)
        sequences, steps = grid.steps.shape
        count, _, size = states[0].shape
        noise = path_noise(count, sequences, steps, 2 * size).to(states[0]).unflatten(-1, (2, size))
        doses = system.field.kicks(grid.doses, count)
        assert diffusion.field_map is not None
        for j, (h, u) in enumerate(zip(grid.steps.T, grid.inputs.unbind(1), strict=True)):
            first = states[-1] if doses is None else states[-1] + doses[:, :, j]
            root = (h / 2).sqrt()[:, None, None] * factor(diffusion.unmapped_covariance(first, u))
            state = _shocked(diffusion.field_map, first, root, noise[:, :, j, 0])
            state = _shocked(
                diffusion.field_map, stepped.flow(state, u, h), root, noise[:, :, j, 1]
            )
            states.append(diffusion.field_map.with_sums_of(first, state))
        return Path(grid.at_times(torch.stack(states, 2)))


def _shocked(field_map: FieldMap, z: Tensor, root: Tensor, noise: Tensor) -> Tensor:
    """The exact solution of `dz = d(z) dW` for a level `d` that is affine with the slope `b`."""
    shock, levels = (root @ noise[..., None])[..., 0], field_map.levels(z)
    b = (field_map.levels(z + LEVEL_STEP) - levels) / LEVEL_STEP
    is_sloped = b.abs() > LEVEL_STEP
    growth = (b * shock - b.square() * root.square().sum(-1) / 2).expm1()
    shock = torch.where(is_sloped, growth / torch.where(is_sloped, b, 1), shock)
    return z + field_map.conserving(z, levels * shock)


class EulerMaruyama(Stepper):
    def advance(self, system: System, start: Belief, schedule: Schedule) -> Path:
        state, grid = (
            start.sample(system.field.draws),
            schedule.grid(self.max_step / EULER_SUBSTEPS),
        )
        jumps = _drawn_jumps(system, grid, len(state))
        kicks = _kicks(system, grid, len(state), jumps)
        states = euler_maruyama_steps(_Stepped(system, self), state, grid, kicks)
        return Path(states if jumps is None else states + jumps)


def euler_maruyama_steps(
    dynamics: moments.Coefficients, state: Tensor, grid: Grid, kicks: Tensor | None = None
) -> Tensor:
    """Paths `(draw, row, time, state)`. Only the steps that end a time are kept."""
    wanted, kept = grid.ends.unique(), [state]
    stops = set(wanted.tolist())
    for j, (h, u) in enumerate(zip(grid.steps.T[..., None], grid.inputs.unbind(1), strict=True)):
        if kicks is not None:
            state = state + kicks[:, :, j]
        root = dynamics.root(state, u)
        noise = state.new_empty(*state.shape[:2], root.shape[-1]).normal_()
        shock = noise @ root[:, 0].mT if root.shape[1] == 1 else (root @ noise[..., None])[..., 0]
        state = state + h * dynamics.drift(state, u) + h.sqrt() * shock
        if j + 1 in stops:
            kept.append(state)
    among_kept = torch.searchsorted(wanted, grid.ends.contiguous())
    return replace(grid, ends=among_kept).at_times(torch.stack(kept, 2))


def unusual(diffusion: Diffusion) -> str | None:
    """What the compiled filter does not cover about this diffusion, if anything."""
    if any(spread is not None for spread in diffusion.spreads):
        return "--diffusion marginal"
    sparse = _sparse(diffusion)
    if len(sparse) > 1 or any(type(gp.kernel) not in SMOOTHNESS for gp in sparse):
        return "an SDE's prior that is more than one RBF or Matern term and linear ones"
    return None


def _drawn_jumps(system: System, grid: Grid, draws: int) -> Tensor | None:
    jumps = _diffusion_of(system).jumps
    return None if jumps is None else jumps.drawn(grid, draws)


def _kicks(system: System, grid: Grid, draws: int, jumps: Tensor | None) -> Tensor | None:
    """Of the doses and of drawn jumps. A sweep records each time before its kick."""
    doses = system.field.kicks(grid.doses, draws)
    if jumps is None:
        return doses
    return as_kicks(jumps, grid) + (0 if doses is None else doses)


def _sparse(diffusion: Diffusion) -> list[SparseGP]:
    return [gp for gp in diffusion.gps if isinstance(gp, SparseGP)]


def _diffusion_of(system: System) -> Diffusion:
    assert system.diffusion is not None
    return system.diffusion


@dataclass(frozen=True)
class _Stepped:
    """A system as `moments.Coefficients`, with compiled steps of the drift where possible."""

    system: System
    stepper: Stepper

    def drift(self, z: Tensor, u: Tensor) -> Tensor:
        return self.system.field(z, u)

    def jacobian(self, z: Tensor, u: Tensor) -> Tensor:
        return self.system.field.jacobian(z, u)

    def covariance(self, z: Tensor, u: Tensor) -> Tensor:
        return _diffusion_of(self.system).covariance(z, u)

    def root(self, z: Tensor, u: Tensor) -> Tensor:
        return factor(self.covariance(z, u))

    def flow(self, z: Tensor, u: Tensor, h: Tensor) -> Tensor:
        field = self.system.field
        if self._fused_steps is None:
            return rk4_step(lambda state: field(state, u), z, h[:, None])
        # Several states may share one draw of the field, and are then just more rows.
        copies = len(z) // field.draws
        rows = z.reshape(field.draws, -1, z.shape[-1])
        ends = self._fused_steps(rows, h.repeat(copies)[:, None], u.repeat(copies, 1)[:, None])
        return ends[:, :, 1].reshape(z.shape)

    @cached_property
    def _fused_steps(self) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
        field, diffusion = self.system.field, _diffusion_of(self.system)
        like = diffusion.noise.new_empty(field.draws, 1, diffusion.noise.shape[1] * field.order)
        if not self.stepper.fuses(field, like):
            return None
        from pyro_gpode.solvers.fused.rk4 import integrator

        return integrator(field, like, diffusion.gps[0].inputs - like.shape[-1])
