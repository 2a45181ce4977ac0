"""Refine a linear system by quasi-Newton steps on its Kalman likelihood."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from pyro_gpode.linear.series import Series
from pyro_gpode.linear.system import LinearSystem
from pyro_gpode.solvers.updates import FAMILIES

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
    steps, parts = series.steps, objective.parts(torch.tensor(point))
    system = LinearSystem(*(part.numpy() for part in parts))
    if not math.isfinite(log_likelihood):
        return Refined(system, -math.inf, series.values, np.empty((0, 0)))
    rows = np.isfinite(steps.y).any(-1)
    system, states = system.whitened(objective.means[rows])
    inputs = np.concatenate([steps.inputs, steps.inputs[:, -1:]], 1)[rows][:, :-1]
    return Refined(system, log_likelihood, series.values, np.hstack([states, inputs]))


class _Objective:
    """Minus the penalized log-likelihood and its gradient, around a guess.

    Each row of the matrices moves in units of its coordinate's noise over the square root of the
    number of rows, which is about its standard error.
    """

    def __init__(self, series: Series, guess: LinearSystem) -> None:
        self.series, self.guess = series, guess
        self.matrix = torch.tensor(np.hstack([guess.drift, guess.forcing]))
        self.root, self.noise = torch.tensor(guess.root), torch.tensor(guess.noise)
        self.error = (series.values / series.channels) ** -0.5
        self.row_units = self.root.norm(dim=1, keepdim=True).clamp(1e-3, 1) * self.error
        self.triangle = tuple(torch.tril_indices(guess.size, guess.size))
        self.sizes = [self.matrix.numel(), len(self.triangle[0]), series.channels]
        self.start = np.zeros(sum(self.sizes))
        self.means = np.zeros((*series.steps.y.shape[:2], guess.size))

    def parts(self, point: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        matrix, root, noise = point.split(self.sizes)
        matrix = self.matrix + self.row_units * matrix.view_as(self.matrix)
        root = self.root + self.row_units * torch.zeros_like(self.root).index_put(
            self.triangle, root
        )
        noise = (self.noise * (1 + 3 * self.error * noise)).hypot(noise.new_tensor(LEAST_NOISE))
        return matrix[:, : self.guess.size], matrix[:, self.guess.size :], root, noise

    @torch.enable_grad()
    def __call__(self, values: np.ndarray) -> tuple[float, np.ndarray]:
        from pyro_gpode.solvers.fused.linear import likelihood_and_gradients

        point, steps = torch.tensor(values, requires_grad=True), self.series.steps
        drift, forcing, root, noise = self.parts(point)
        if not drift.isfinite().all():
            return math.inf, np.zeros_like(values)
        model = *self._per_step(drift, forcing, root), self._table(noise)
        gradients = tuple(np.zeros(part.shape) for part in model)
        log_likelihood = likelihood_and_gradients(
            tuple(part.detach().contiguous().numpy() for part in model),
            gradients,
            (steps.kinds, steps.inputs, steps.counts),
            steps.y,
            FAMILIES.index(self.series.family),
            self.means,
        )
        penalty = self._penalty(drift)
        along = sum(
            (part * torch.from_numpy(by)).sum() for part, by in zip(model, gradients, strict=True)
        )
        (gradient,) = torch.autograd.grad(penalty - along, point)
        if not (math.isfinite(log_likelihood) and gradient.isfinite().all()):
            return math.inf, np.zeros_like(values)
        return penalty.item() - log_likelihood, gradient.numpy()

    def _per_step(self, drift: Tensor, forcing: Tensor, root: Tensor) -> tuple[Tensor, ...]:
        """What one step of RK4 does to a linear system: the exponential's first five terms."""
        steps, identity = self.series.steps, torch.eye(len(drift), dtype=drift.dtype)
        lengths, early = (
            torch.from_numpy(x)[:, None, None] for x in (steps.lengths, steps.early_shares)
        )
        scaled = lengths * drift
        held = identity + scaled @ (identity / 2 + scaled @ (identity / 6 + scaled / 24))
        transitions = identity + scaled @ held
        carried = transitions @ root
        noises = lengths * (early * carried @ carried.mT + (1 - early) * (root @ root.T))
        return transitions, lengths * held @ forcing, noises

    def _table(self, noise: Tensor) -> Tensor:
        loadings = torch.eye(len(noise), self.guess.size + 1, dtype=noise.dtype)
        return torch.cat([loadings, noise.square()[:, None]], 1)

    def _penalty(self, drift: Tensor) -> Tensor:
        series, rates = self.series, np.linalg.eigvals(drift.detach().numpy())
        fastest = FASTEST_PER_STEP / series.solver.max_step
        if rates.real.max() <= 0 and abs(rates).max() <= fastest:
            return drift.new_zeros(())
        modes = torch.linalg.eigvals(drift)
        spread = DRIVEN_GROWTH if series.u.shape[2] else FREE_GROWTH
        growth = modes.real.relu() * series.span / spread
        haste = (modes.abs() - fastest).relu() / self.error
        return (growth.square().sum() + haste.square().sum()) / 2
