"""Raise the likelihood of a linear guess, until it is good enough to start the Laplace fit.

That fit moves the field and the noise in turn. From a rough linear guess it stalls, since the two
trade off closely and the best process noise is often singular. Here SciPy moves them together.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy import optimize

from pyro_gpode.fitting.laplace.course import Course
from pyro_gpode.fitting.laplace.noise import LEAST
from pyro_gpode.fitting.laplace.series import Series
from pyro_gpode.fitting.linear.likelihood import LinearLikelihood
from pyro_gpode.fitting.linear.system import LinearSystem

Array = np.ndarray

FASTEST_PER_STEP = 1.4
"""A mode's rate times the solver's step. Past this, RK4 no longer resembles the equation."""

FREE_GROWTH, DRIVEN_GROWTH = 0.5, 0.02
"""The prior spread of the logarithm of a mode's growth over the whole record. Data that truly
grows overrules the first. A system with inputs has to be stable to be simulated."""

STALL_ITERATIONS, STALL_GAIN = 15, 0.1
"""The search stops once so many iterations have gained so little log-likelihood."""


@dataclass(frozen=True)
class Refined:
    system: LinearSystem
    log_likelihood: float
    values: int
    states: Array
    """Smoothed states followed by the inputs, `(row, state + input)`."""

    @property
    def criterion(self) -> float:
        """Akaike's, with the correction for few values."""
        count = self.system.parameters
        room = max(self.values - count - 1, 1)
        return -2 * self.log_likelihood + 2 * count + 2 * count * (count + 1) / room

    @property
    def strict_criterion(self) -> float:
        """Schwarz's, which asks more of each added parameter."""
        return -2 * self.log_likelihood + self.system.parameters * math.log(max(self.values, 8))


@np.errstate(all="ignore")
def refine(series: Series, guess: LinearSystem, iterations: int) -> Refined:
    """With no `iterations`, the guess is only scored."""
    course, system = Course.of(series), guess
    if iterations:
        system = _climbed(LinearLikelihood.around(course, guess), guess, iterations)
    log_likelihood, _, path = LinearLikelihood.around(course, system)(system)
    if not math.isfinite(log_likelihood):
        return Refined(guess, -math.inf, series.values, np.empty((0, 0)))
    nodes = np.unique(course.nodes)
    system, states = system.whitened(path[nodes])
    return Refined(system, log_likelihood, series.values, np.hstack([states, course.inputs[nodes]]))


def _climbed(likelihood: LinearLikelihood, guess: LinearSystem, iterations: int) -> LinearSystem:
    """Each entry moves in units of about its standard error: its row's noise over the root of the
    number of rows."""
    series = likelihood.course.series
    error = math.sqrt(series.channels / series.values)
    rows = error * np.linalg.norm(guess.root, axis=1, keepdims=True).clip(1e-3, 1)
    drift, forcing = rows * np.ones_like(guess.drift), rows * np.ones_like(guess.forcing)
    units = LinearSystem(drift, forcing, rows * np.tri(guess.size), 3 * error * guess.noise).entries
    start, is_free = guess.entries, units > 0

    def system_at(steps: Array) -> LinearSystem:
        entries = start.copy()
        entries[is_free] += units[is_free] * steps
        return guess.with_entries(entries)

    def cost_and_gradient(steps: Array) -> tuple[float, Array]:
        system = system_at(steps)
        log_likelihood, gradient, _ = likelihood(system)
        if not (math.isfinite(log_likelihood) and np.isfinite(gradient).all()):
            return math.inf, np.zeros_like(steps)
        penalty, by_drift = _penalty(system.drift, series, error)
        gradient[: by_drift.size] -= by_drift.ravel()
        return penalty - log_likelihood, -(units * gradient)[is_free]

    costs: list[float] = []

    def stop_when_stalled(intermediate_result: optimize.OptimizeResult) -> None:
        costs.append(intermediate_result.fun)
        if len(costs) > STALL_ITERATIONS and costs[-STALL_ITERATIONS] - costs[-1] < STALL_GAIN:
            raise StopIteration

    steps = optimize.minimize(
        cost_and_gradient,
        np.zeros(is_free.sum()),
        jac=True,
        method="BFGS",
        callback=stop_when_stalled,
        options={"maxiter": iterations},
    ).x
    found = system_at(steps)
    return LinearSystem(found.drift, found.forcing, found.root, abs(found.noise).clip(LEAST))


def _penalty(drift: Array, series: Series, error: float) -> tuple[float, Array]:
    """On modes that grow, or are too fast for the solver; and its gradient."""
    modes, vectors = np.linalg.eig(drift)
    spread = (DRIVEN_GROWTH if series.u.shape[2] else FREE_GROWTH) / series.span
    growth = modes.real.clip(0) / spread
    haste = (abs(modes) - FASTEST_PER_STEP / series.max_step).clip(0) / error
    if not (growth.any() or haste.any()):
        return 0.0, np.zeros_like(drift)
    by_modes = growth / spread + haste / error * np.exp(-1j * np.angle(modes))
    gradient = (vectors * by_modes @ np.linalg.pinv(vectors)).real.T
    return float(growth @ growth + haste @ haste) / 2, gradient
