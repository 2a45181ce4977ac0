"""Find the inputs that meet a goal, and check them by the live forecast itself.

The search holds `mean + z * spread` of a quick stand-in within each limit. The forecast's own
samples then say what each `z` has to be, and with what probability the limits are known to hold.
"""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from pyro_gpode.analysis.control.goal import Goal
from pyro_gpode.analysis.control.pool import Memories
from pyro_gpode.analysis.control.programming import LEAST_RADIUS, solved
from pyro_gpode.analysis.control.response import Response
from pyro_gpode.analysis.control.rows import Rows
from pyro_gpode.data.observation import Vectors
from pyro_gpode.errors import UsageError
from pyro_gpode.forecasting.forecast import Forecast

Array = np.ndarray

SMOOTHNESS = 0.02

STEPS_AT_ONCE = 200_000
"""Draws, copies and times, multiplied."""

NEAR, ROUNDING = 0.05, 1e-5
"""In training spreads: a target is reached within the first, and a limit kept within the second."""

CONFIDENCE = 0.95
"""With which the samples have to show that a limit holds with its probability."""

BREACHES, MOST_SAMPLES = 25, 40_000
"""A check takes enough samples to see about so many break a limit that just holds."""

MOST_CHECKS = 5

AIM, TOO_CAREFUL, MOST_Z = 0.03, 0.15, 30.0
"""In spreads of the forecast. The search aims so far inside a limit, and tries again if the check
finds it further inside than the second."""


@dataclass(frozen=True)
class Planned:
    inputs: Array
    forecast: Forecast
    shortfall: dict[str, float]
    probability: float
    keeps_limits: bool
    converged: bool


@torch.inference_mode(False)
def planned(
    memory: Memories, future: Rows, goal: Goal, smoothness: float, earlier: Rows | None
) -> Planned:
    """The inputs of `future` stand where the goal has no bounds."""
    if not 0 <= smoothness < np.inf:
        raise UsageError(f"smoothness is {smoothness}; expected a number from 0 up.")
    low, high = goal.bounds
    guess = future.u
    if earlier is not None:
        guess = earlier.u[(np.searchsorted(earlier.t, future.t, "right") - 1).clip(0)]
    guess = np.where(np.isnan(low), future.u, guess.clip(low, high))
    problem = _Problem(Response(memory, future._replace(u=guess)), goal, guess, smoothness)
    x, best = guess[problem.is_free] / problem.units, None
    for _ in range(MOST_CHECKS):
        x, converged = solved(problem, x) if len(x) else (x, True)
        inputs = problem.inputs(x, snaps=True)
        forecast = memory.forecast(future._replace(u=inputs), problem.samples)
        found, is_settled = problem.checked(inputs, forecast, converged)
        best = found if found.keeps_limits or not (best and best.keeps_limits) else best
        if is_settled:
            break
    assert best is not None
    _warn(best, goal)
    return best


def _warn(plan: Planned, goal: Goal) -> None:
    for name in plan.shortfall:
        warnings.warn(
            f"{name} cannot reach its target by the last of these times, within the bounds and "
            "limits and beside the other costs. `shortfall` says by how much.",
            stacklevel=1,
        )
    if not plan.keeps_limits:
        warnings.warn(
            "No inputs were found that keep the limits with a probability of "
            f"{goal.probability:g}. These come closest: {len(plan.forecast.samples):,} samples "
            f"show that they do with {plan.probability:.6g}.",
            stacklevel=1,
        )
    if not plan.converged:
        warnings.warn(
            "The search for a plan did not settle, so a better one may exist.", stacklevel=1
        )


class _Problem:
    """The unknowns are the inputs to choose, in units of their training spreads."""

    def __init__(self, response: Response, goal: Goal, guess: Array, smoothness: float) -> None:
        self.response, self.guess, scaling = response, guess, response.model.scaling
        if scaling.angles:
            with torch.no_grad():
                present = response(torch.tensor(guess)[None])[:, 0, 0].mean(0).numpy()
            goal = goal.going_on_from(present, scaling)
        self.goal, self.is_free = goal, goal.bounds[1] > goal.bounds[0]
        self.units = np.broadcast_to(scaling.input_scale, guess.shape)[self.is_free]
        self.low, self.high = goal.bounds[:, self.is_free] / self.units
        self.prices = goal.prices[self.is_free] * self.units
        self.aimed, self.limited = np.isfinite(goal.target), np.isfinite(goal.limits)
        # The cost of effort is linear in the unknowns, so its matrix is found once.
        self.effort = self._effort(np.zeros(len(self.units)), smoothness)
        slopes = [self._effort(one, smoothness) - self.effort for one in np.eye(len(self.units))]
        self.effort_slopes = np.transpose(slopes)

        risk, self.samples = 1 - goal.probability, Vectors.samples
        if self.limited.any():
            self.samples = min(max(math.ceil(BREACHES / risk), self.samples), MOST_SAMPLES)
        self.allowed = max(int(stats.binom.ppf(1 - CONFIDENCE, self.samples, risk)) - 1, 0)
        """So many of the samples may break a limit (Wilks, 1941)."""
        self.z = np.full(
            self.limited.sum(), stats.norm.isf((self.allowed + 1) / (self.samples + 1))
        )

    def values(self, x: Array) -> tuple[Array, Array]:
        with torch.no_grad():
            terms = self._terms(self.response(torch.tensor(self.inputs(x))[None]))[0].numpy()
        errors, excesses = np.split(terms, [self.aimed.sum()])
        return np.concatenate([errors, self.effort + self.effort_slopes @ x]), excesses

    def slopes(self, x: Array) -> tuple[Array, Array]:
        """Each term gets a copy of the inputs, so one pass back through the solver serves all."""
        count, draws = self.aimed.sum() + len(self.z), self.response.thinned_draws
        slopes = np.zeros((count, len(x)))
        at_once = max(1, STEPS_AT_ONCE // (draws * len(self.guess)))
        for top in range(0, count, at_once):
            some = np.arange(top, min(top + at_once, count))
            inputs = torch.tensor(self.inputs(x)).repeat(len(some), 1, 1).requires_grad_()
            with torch.enable_grad():
                own = self._terms(self.response(inputs, thinned=True))[np.arange(len(some)), some]
                (gradient,) = torch.autograd.grad(own.sum(), inputs)
            slopes[some] = gradient.nan_to_num(0, 0, 0).numpy()[:, self.is_free] * self.units
        by_errors, by_excesses = np.split(slopes, [self.aimed.sum()])
        return np.vstack([by_errors, self.effort_slopes]), by_excesses

    def inputs(self, x: Array, snaps: bool = False) -> Array:
        """If it `snaps`, a value that the search has left next to a bound is that bound."""
        inputs = self.guess.copy()
        inputs[self.is_free] = x * self.units
        for bound in self.goal.bounds if snaps else []:
            is_near = (
                abs(inputs - bound) < LEAST_RADIUS / 10 * self.response.model.scaling.input_scale
            )
            inputs = np.where(is_near, bound, inputs)
        return inputs

    def checked(self, inputs: Array, forecast: Forecast, converged: bool) -> tuple[Planned, bool]:
        """The outcome, and whether another search would change it. That search gets a new `z`."""
        assert forecast.noise_free is not None
        turns = 0 if forecast.whole_turns is None else forecast.whole_turns
        paths = self.response.model.scaling.select(forecast.noise_free + turns)
        excesses = self._excesses(torch.tensor(paths))[:, 0].numpy()
        broken = (excesses > ROUNDING).sum(0).max(initial=0)
        probability = 1.0
        if len(self.z):
            least = stats.beta.ppf(1 - CONFIDENCE, self.samples - broken, broken + 1)
            probability = float(np.nan_to_num(least))
        keeps_limits, shortfall = probability >= self.goal.probability, self._shortfall(paths)
        found = Planned(inputs, forecast, shortfall, probability, keeps_limits, converged)
        if not (len(self.z) and self.is_free.any()):
            return found, True
        with torch.no_grad():
            stand_in = self._excesses(self.response(torch.tensor(inputs)[None]))
        mean, spread = (part[0].numpy() for part in _moments(stand_in))
        believed, bound = mean + self.z * spread, np.sort(excesses, 0)[-1 - self.allowed]
        z = ((bound - mean) / spread + AIM).clip(-MOST_Z, MOST_Z)
        is_breached = (bound > ROUNDING) & (z > self.z + AIM / 2)
        is_slack = (believed > -AIM * spread) & (z < self.z - TOO_CAREFUL)
        self.z = z
        return found, not (is_breached | is_slack).any()

    def _shortfall(self, paths: Array) -> dict[str, float]:
        goal, shortfall = self.goal, {}
        for channel in np.flatnonzero(self.aimed.any(0)):
            last = np.flatnonzero(self.aimed[:, channel])[-1]
            gap = goal.target[last, channel] - paths[:, 0, last, channel].mean()
            if abs(gap) > NEAR * goal.spread[channel]:
                shortfall[goal.channels[channel]] = float(gap)
        return shortfall

    def _effort(self, x: Array, smoothness: float) -> Array:
        """An input pays for each change, and a dose for its size."""
        response, inputs = self.response, self.inputs(x)
        scaling = response.model.scaling
        before = response.past[-1:].numpy() if len(response.past) else inputs[:1]
        inputs[:, scaling.held] = np.diff(inputs, axis=0, prepend=before)[:, scaling.held]
        return (smoothness * inputs / scaling.input_scale)[:, self.is_free.any(0)].ravel()

    def _terms(self, values: Tensor) -> Tensor:
        """`(copy, term)`: the weighted errors from the targets, and then the limits' excesses."""
        goal = self.goal
        # A target beyond a limit asks for no more than one at the limit does.
        target = np.nan_to_num(np.fmin(np.fmax(goal.target, goal.limits[0]), goal.limits[1]))
        errors = (values.mean(0) - torch.tensor(target)) * torch.tensor(goal.weights)
        mean, spread = _moments(self._excesses(values))
        return torch.cat([errors[:, self.aimed], mean + torch.tensor(self.z) * spread], 1)

    def _excesses(self, values: Tensor) -> Tensor:
        """`(sample, copy, limit)`: how far each lies beyond each limit, in training spreads."""
        goal, parts = self.goal, []
        for sign, limits, where in zip((-1, 1), goal.limits, self.limited, strict=True):
            spread = torch.tensor(np.broadcast_to(goal.spread, where.shape)[where])
            parts.append(sign * (values[:, :, where] - torch.tensor(limits[where])) / spread)
        return torch.cat(parts, -1)


def _moments(samples: Tensor) -> tuple[Tensor, Tensor]:
    """The spread stays above 0, where it has no derivative."""
    mean = samples.mean(0)
    return mean, ((samples - mean).square().mean(0) + ROUNDING**2).sqrt()
