"""Find inputs by bounded least squares, with derivatives through the solver.

The outputs are those of the drift under each draw, plus deviations that the state's doubt and the
process noise cause along the first guess. For a linear system that is exact.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from pyro_gpode.control.goal import Goal
from pyro_gpode.control.memory import Memory
from pyro_gpode.control.rows import Rows
from pyro_gpode.errors import DivergenceError, UsageError
from pyro_gpode.fields.process import Sites, count_draws
from pyro_gpode.models.replay import replay
from pyro_gpode.randomness import Stream, seeded
from pyro_gpode.solvers.belief import Belief

Array = np.ndarray

SAMPLES, SMOOTHNESS = 128, 0.02

THINNING = 8
"""Derivatives only give the search its direction, so they take one draw in so many."""

LIMIT_WEIGHT = 100.0
"""A limit that is broken by some amount costs as much as a miss of so many times that."""

NEAR, KEPT = 0.05, 0.01
"""In training spreads: a target is reached within the first, and a limit kept within the second."""

MOST_SOLVES, TOLERANCE = 40, 1e-3

STEPS_AT_ONCE = 200_000
"""Draws, copies and times, multiplied."""

FAR = 1e3
"""In the model's units. A path that blows up is held there."""


@dataclass(frozen=True)
class Planned:
    inputs: Array
    shortfall: dict[str, float]
    keeps_limits: bool


@torch.inference_mode(False)
def planned(
    memory: Memory, future: Rows, goal: Goal, smoothness: float, earlier: Rows | None
) -> Planned:
    """The inputs of `future` stand where the goal has no bounds."""
    if not 0 <= smoothness < np.inf:
        raise UsageError(f"smoothness is {smoothness}; expected a number from 0 up.")
    low, high = goal.bounds
    guess = future.u
    if earlier is not None:
        guess = earlier.u[(np.searchsorted(earlier.t, future.t, "right") - 1).clip(0)]
    guess = np.where(np.isnan(low), future.u, guess.clip(low, high))
    problem = _Problem(_Response(memory, future._replace(u=guess)), goal, guess, smoothness)
    shares = ((guess - low)[problem.is_free] / problem.widths).clip(0.01, 0.99)
    if len(shares):
        shares = optimize.least_squares(
            problem.residuals,
            shares,
            problem.jacobian,
            (0, 1),
            ftol=TOLERANCE,
            xtol=TOLERANCE / 10,
            max_nfev=MOST_SOLVES,
        ).x
        shares = np.where(abs(shares - shares.round()) < TOLERANCE, shares.round(), shares)
    return problem.outcome(shares)


class _Response:
    """The noise-free channels as a differentiable function of the inputs to come."""

    def __init__(self, memory: Memory, future: Rows) -> None:
        self.posterior, self.seed, self.count = memory.result._posterior, memory.seed, len(future.t)
        self.model, self.past = self.posterior.model.unchecked(), torch.tensor(memory.rows.u)
        self.labels = memory.result.data.labels
        rows = memory.rows.then(future)
        self.whole = self.model.as_tensors(rows.sequence(self.labels)).blind()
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
        if (drift.abs() >= FAR).any((1, 2, 3)).float().mean() > 0.5:
            raise DivergenceError(
                "Most drawn paths blow up within these times. Plan less far ahead."
            )
        deviations = (noisy - drift[owners]).unflatten(0, (-1, draws))
        self.deviations = deviations - deviations.mean((0, 1))  # its mean is mostly chance
        if (offsets := memory.offsets(future.t)) is not None:
            self.deviations += torch.tensor(offsets).to(drift)

    def __call__(self, inputs: Tensor, draws: slice = slice(None)) -> Tensor:
        """`(sample, copy, time, channel)` from `(copy, time, input)`, in the user's units."""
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


class _Problem:
    """The unknowns are shares of the way from each input's least to its most."""

    def __init__(self, response: _Response, goal: Goal, guess: Array, smoothness: float) -> None:
        self.response, self.goal, self.guess = response, goal, guess
        low, high = goal.bounds
        self.is_free = high > low
        self.widths = (high - low)[self.is_free]
        self.aimed, self.limited = np.isfinite(goal.target), np.isfinite(goal.limits)
        # The cost of effort is linear in the shares, so its matrix is found once.
        self.effort = self._effort(np.zeros(len(self.widths)), smoothness)
        slopes = [self._effort(one, smoothness) - self.effort for one in np.eye(len(self.widths))]
        self.effort_slopes = np.transpose(slopes)
        self.is_active = np.zeros(0, bool)
        """Which misses count: all of the targets, and of the limits those that are broken."""

    def residuals(self, shares: Array) -> Array:
        with torch.no_grad():
            misses = self._misses(self.response(torch.tensor(self._inputs(shares))[None]))[
                0
            ].numpy()
        self.is_active = (misses > 0) | (np.arange(len(misses)) < self.aimed.sum())
        return np.concatenate([misses * self.is_active, self.effort + self.effort_slopes @ shares])

    def jacobian(self, shares: Array) -> Array:
        """It follows `residuals` at the same point. Each miss gets a copy of the inputs, so that
        one pass back through the solver gives the derivatives of all."""
        active, draws = np.flatnonzero(self.is_active), count_draws(self.response.sites) // THINNING
        slopes = np.zeros((len(self.is_active), len(shares)))
        at_once = max(1, STEPS_AT_ONCE // (draws * len(self.guess)))
        for top in range(0, len(active), at_once):
            some = active[top : top + at_once]
            inputs = torch.tensor(self._inputs(shares)).repeat(len(some), 1, 1).requires_grad_()
            with torch.enable_grad():
                own = self._misses(self.response(inputs, slice(draws)))[np.arange(len(some)), some]
                (gradient,) = torch.autograd.grad(own.sum(), inputs)
            slopes[some] = gradient.nan_to_num(0, 0, 0).numpy()[:, self.is_free] * self.widths
        return np.vstack([slopes, self.effort_slopes])

    def outcome(self, shares: Array) -> Planned:
        goal, inputs = self.goal, self._inputs(shares)
        with torch.no_grad():
            values = self.response(torch.tensor(inputs)[None])
        mean, shortfall = values.mean(0)[0].numpy(), {}
        for channel in np.flatnonzero(self.aimed.any(0)):
            last, name = np.flatnonzero(self.aimed[:, channel])[-1], goal.channels[channel]
            if abs(gap := (goal.target - mean)[last, channel]) > NEAR * goal.spread[channel]:
                shortfall[name] = float(gap)
                warnings.warn(
                    f"{name} cannot reach its target by the last of these times, within the bounds "
                    "and limits and beside the other targets. `shortfall` says by how much.",
                    stacklevel=1,
                )
        keeps_limits = not (self._excess(values)[0].numpy() > KEPT).any()
        if not keeps_limits:
            warnings.warn(
                f"No inputs keep the limits with a probability of {goal.probability:g}. These come "
                "closest.",
                stacklevel=1,
            )
        return Planned(inputs, shortfall, keeps_limits)

    def _inputs(self, shares: Array) -> Array:
        inputs = self.guess.copy()
        inputs[self.is_free] = self.goal.bounds[0][self.is_free] + shares * self.widths
        return inputs

    def _effort(self, shares: Array, smoothness: float) -> Array:
        """An input pays for each change, and a dose for its size."""
        response, inputs = self.response, self._inputs(shares)
        scaling = response.model.scaling
        before = response.past[-1:].numpy() if len(response.past) else inputs[:1]
        inputs[:, scaling.held] = np.diff(inputs, axis=0, prepend=before)[:, scaling.held]
        return (smoothness * inputs / scaling.input_scale)[:, self.is_free.any(0)].ravel()

    def _misses(self, values: Tensor) -> Tensor:
        """`(copy, miss)`: of the targets, and then of the limits."""
        goal = self.goal
        misses = (values.mean(0) - torch.tensor(np.nan_to_num(goal.target))) * torch.tensor(
            goal.weights
        )
        return torch.cat([misses[:, self.aimed], LIMIT_WEIGHT * self._excess(values)], 1)

    def _excess(self, values: Tensor) -> Tensor:
        """`(copy, limit)`: how far the quantile lies beyond each, in training spreads."""
        goal, parts = self.goal, []
        beyond = max(1, int((1 - goal.probability) * (len(values) + 1)))
        for sign, limits, where in zip((-1, 1), goal.limits, self.limited, strict=True):
            spread = torch.tensor(np.broadcast_to(goal.spread, where.shape)[where])
            excess = sign * (values[:, :, where] - torch.tensor(limits[where])) / spread
            parts.append(excess.topk(beyond, 0).values[-1])
        return torch.cat(parts, 1)
