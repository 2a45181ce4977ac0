"""Refine a linear system by quasi-Newton steps on its Kalman likelihood."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy import optimize

from pyro_gpode.linear.series import Series
from pyro_gpode.linear.system import LinearSystem
from pyro_gpode.solvers.linear_steps import LinearSteps
from pyro_gpode.solvers.updates import FAMILIES

Array = np.ndarray

LEAST_NOISE = 1e-4
"""Of observations, relative to a channel's spread."""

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
    states: np.ndarray
    """Filtered states followed by the inputs, `(row, state + input)`."""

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


def log_likelihood_of(series: Series, system: LinearSystem) -> float:
    objective = _Objective(series, system)
    with np.errstate(all="ignore"):
        return -objective(objective.start)[0]


def refine(series: Series, guess: LinearSystem, iterations: int) -> Refined:
    """A step that makes the likelihood infinite is refused, so the result is never worse."""
    objective = _Objective(series, guess)
    history: list[float] = []

    def stop_when_stalled(intermediate_result: optimize.OptimizeResult) -> None:
        history.append(intermediate_result.fun)
        if (
            len(history) > STALL_ITERATIONS
            and history[-STALL_ITERATIONS] - history[-1] < STALL_GAIN
        ):
            raise StopIteration

    with np.errstate(all="ignore"):
        point = optimize.minimize(
            objective,
            objective.start,
            jac=True,
            method="BFGS",
            callback=stop_when_stalled,
            options={"maxiter": iterations},
        ).x
    log_likelihood = -objective(point)[0]
    steps, parts = series.steps, objective.parts(point)
    system = LinearSystem(*parts)
    if not math.isfinite(log_likelihood):
        return Refined(system, -math.inf, series.values, np.empty((0, 0)))
    rows = np.isfinite(steps.y).any(-1)
    system, states = system.whitened(objective.means[rows])
    inputs = np.concatenate([steps.inputs, steps.inputs[:, -1:]], 1)[rows][:, :-1]
    return Refined(system, log_likelihood, series.values, np.hstack([states, inputs]))


class _Objective:
    """Minus the penalized log-likelihood and its gradient, around a guess.

    Each row of the matrices moves in units of its coordinate's noise over the square root of the
    number of rows, which is about its standard error. The derivatives are written out, since on
    matrices this small autograd would take longer than the filter.
    """

    def __init__(self, series: Series, guess: LinearSystem) -> None:
        self.series, self.guess = series, guess
        self.matrix = np.hstack([guess.drift, guess.forcing])
        self.error = (series.values / series.channels) ** -0.5
        self.row_units = (
            np.linalg.norm(guess.root, axis=1, keepdims=True).clip(1e-3, 1) * self.error
        )
        self.triangle = np.tril_indices(guess.size)
        self.noise_units = 3 * self.error * guess.noise
        self.ends = np.cumsum([self.matrix.size, len(self.triangle[0]), series.channels])
        self.start = np.zeros(self.ends[-1])
        self.means = np.zeros((*series.steps.y.shape[:2], guess.size))

    def parts(self, point: Array) -> tuple[Array, Array, Array, Array]:
        """The drift, forcing, root and noise."""
        moved, lower, _ = np.split(point, self.ends[:2])
        matrix = self.matrix + self.row_units * moved.reshape(self.matrix.shape)
        root = np.zeros_like(self.guess.root)
        root[self.triangle] = lower
        root = self.guess.root + self.row_units * root
        noise = np.hypot(self._free_noise(point), LEAST_NOISE)
        return matrix[:, : self.guess.size], matrix[:, self.guess.size :], root, noise

    def __call__(self, point: Array) -> tuple[float, Array]:
        from pyro_gpode.solvers.fused.linear import likelihood_and_gradients

        steps, (drift, forcing, root, noise) = self.series.steps, self.parts(point)
        if not np.isfinite(drift).all():
            return math.inf, np.zeros_like(point)
        stepped = LinearSteps(steps.lengths, steps.early_shares, drift, forcing, root)
        table = np.column_stack(
            [np.eye(len(noise), self.guess.size + 1), noise**2, 0 * noise, 0 * noise]
        )
        model = stepped.transitions, stepped.responses, stepped.noises, table
        gradients = tuple(np.zeros(part.shape) for part in model)
        log_likelihood = likelihood_and_gradients(
            model,
            gradients,
            (steps.kinds, steps.inputs, steps.counts),
            steps.y,
            FAMILIES.index(self.series.family),
            self.means,
        )
        by_drift, by_forcing, by_root = stepped.pull_back(*gradients[:3])
        penalty, penalty_by_drift = self._penalty(drift)
        by_matrix = self.row_units * np.hstack([by_drift - penalty_by_drift, by_forcing])
        by_noise = 2 * gradients[3][:, -3] * self._free_noise(point) * self.noise_units
        by_lower = (self.row_units * by_root)[self.triangle]
        gradient = -np.concatenate([by_matrix.ravel(), by_lower, by_noise])
        if not (math.isfinite(log_likelihood) and np.isfinite(gradient).all()):
            return math.inf, np.zeros_like(point)
        return penalty - log_likelihood, gradient

    def _free_noise(self, point: Array) -> Array:
        return self.guess.noise + self.noise_units * point[self.ends[1] :]

    def _penalty(self, drift: Array) -> tuple[float, Array | float]:
        """On modes that grow, or are too fast for the solver; and its gradient."""
        series, (modes, vectors) = self.series, np.linalg.eig(drift)
        spread = (DRIVEN_GROWTH if series.u.shape[2] else FREE_GROWTH) / series.span
        growth = modes.real.clip(0) / spread
        haste = (abs(modes) - FASTEST_PER_STEP / series.max_step).clip(0) / self.error
        if not (growth.any() or haste.any()):
            return 0.0, 0.0
        by_modes = growth / spread + haste / self.error * np.exp(-1j * np.angle(modes))
        gradient = (vectors * by_modes @ np.linalg.pinv(vectors)).real.T
        return float(growth @ growth + haste @ haste) / 2, gradient
