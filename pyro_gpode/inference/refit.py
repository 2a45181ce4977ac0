"""Refit initial states with the field held fixed: Gauss-Newton, then a Laplace approximation.

Each drawn field gets its own fit, so a drawn state goes with the field that will carry it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.process import Sites, count_draws
from pyro_gpode.models import LatentModel
from pyro_gpode.models.emission import Emission
from pyro_gpode.models.replay import replay

TRUST = 0.5
"""The standard deviation of a state around its first guess, in standardized units."""

DIFFERENCE = 3e-3
"""The step of the finite differences, about the square root of a rollout's rounding error."""

PREFIX_ITERATIONS, FINAL_ITERATIONS, HALVINGS = 2, 6, 3
VALUES_AT_ONCE = 8_000_000


@dataclass(frozen=True)
class Refit:
    """The model should not raise on a blow-up, since wild states are tried."""

    model: LatentModel
    sites: Sites

    def best_guess(self, bank: Tensor, window: Batch) -> Tensor:
        """For each draw, one of the states in `bank` that explain the window well."""
        draws, costs = count_draws(self.sites), []
        for part in bank.split(max(1, VALUES_AT_ONCE // (draws * window.y.numel()))):
            costs.append(
                self._misfit(part[None, :, None].expand(draws, -1, len(window), -1), window)
            )
        cost = torch.cat(costs, 1)
        # The bank is coarse, so a state within twice the best one's margin is as plausible.
        cost = cost - cost.amin(1, keepdim=True)
        temperature = cost.kthvalue(min(4, len(bank)), 1, keepdim=True).values.div(2).clamp(1, 1e30)
        gumbel = -torch.empty_like(cost).exponential_().log()
        return bank[(gumbel - cost.nan_to_num(0, torch.inf) / temperature).argmax(1)]

    def draw(self, guess: Tensor, window: Batch, noise: Tensor) -> Tensor:
        """A state for each `(draw, sequence)` at the first row. A `noise` of 0 gives the mode."""
        cost = len(guess) * (guess.shape[-1] + 1) * window.y[0].numel()
        groups = torch.arange(len(window), device=guess.device).split(
            max(1, VALUES_AT_ONCE // cost)
        )
        drawn = [self._draw(guess[:, some], window.select(some), noise[:, some]) for some in groups]
        return torch.cat(drawn, 1)

    def _draw(self, guess: Tensor, window: Batch, noise: Tensor) -> Tensor:
        state = guess
        for length in self._prefix_lengths(window.t.shape[1]):
            prefix = window.up_to(window.lengths.clamp(max=length) - 1)
            state = self._descend(state, guess, prefix, PREFIX_ITERATIONS)[0]
        state, cost, factor = self._descend(state, guess, window, FINAL_ITERATIONS)
        spread = torch.linalg.solve_triangular(factor.mT, noise.double()[..., None], upper=True)
        spread = spread[..., 0].to(state)
        # In a curved valley a straight step can land far up the side. Such a draw is pulled back.
        allowed = cost + noise.square().sum(-1) + 4
        for _ in range(HALVINGS):
            reached = self._misfit((state + spread)[:, None], window)[:, 0]
            spread = torch.where((reached <= allowed)[..., None], spread, spread / 2)
        return state + spread

    def _prefix_lengths(self, rows: int) -> list[int]:
        """A long rollout has a local optimum for every turn it could slip, so the window grows."""
        lengths = []
        if rows // 9 >= self.model.plan.context:
            lengths.append(rows // 9)
        if rows // 3 >= 4:
            lengths.append(rows // 3)
        return lengths

    def _descend(
        self, state: Tensor, guess: Tensor, window: Batch, iterations: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The best state found, its cost, and the Cholesky factor of the curvature there."""
        cost, gradient, factor = self._linearize(state, guess, window)
        length = torch.ones_like(cost)
        for _ in range(iterations):
            step = torch.cholesky_solve(gradient[..., None], factor)[..., 0]
            step = step * (length / step.norm(dim=-1).clamp(min=1))[..., None]
            trial = state - step.to(state)
            new_cost, new_gradient, new_factor = self._linearize(trial, guess, window)
            better = new_cost < cost
            cost = torch.minimum(cost, new_cost)
            length = torch.where(better, 2 * length, length / 4).clamp(max=1)
            state = torch.where(better[..., None], trial, state)
            gradient = torch.where(better[..., None], new_gradient, gradient)
            factor = torch.where(better[..., None, None], new_factor, factor)
        return state, cost, factor

    def _linearize(
        self, state: Tensor, guess: Tensor, window: Batch
    ) -> tuple[Tensor, Tensor, Tensor]:
        identity = torch.eye(state.shape[-1]).to(state)
        nudged = self._emission(state[:, None] + DIFFERENCE * identity[:, None], window).location
        centre = self._emission(state[:, None], window)
        changes = nudged.unflatten(1, (-1, len(window))) - centre.location[:, None]
        jacobian = (changes / DIFFERENCE).flatten(3).transpose(1, 2).double()
        slope, information = (
            torch.where(window.mask, part, 0).expand_as(centre.location).flatten(2)
            for part in centre.slope_and_information(window.y)
        )
        away = (state - guess).double() / TRUST
        gradient = (jacobian @ slope.double()[..., None])[..., 0] + away / TRUST
        curvature = (jacobian * information[:, :, None]) @ jacobian.mT + identity / TRUST**2
        factor, failed = torch.linalg.cholesky_ex(curvature)
        sound = (failed == 0) & gradient.isfinite().all(-1) & factor.isfinite().all(-1).all(-1)
        return (
            torch.where(sound, _cost(centre, window) + away.square().sum(-1) / 2, torch.inf),
            torch.where(sound[..., None], gradient, 0),
            torch.where(sound[..., None, None], factor, identity.double() / TRUST),
        )

    def _misfit(self, states: Tensor, window: Batch) -> Tensor:
        cost = _cost(self._emission(states, window), _repeated(window, states.shape[1]))
        return cost.unflatten(1, states.shape[1:3])

    def _emission(self, states: Tensor, window: Batch) -> Emission:
        """From several tries, `(draw, try, sequence, state)`, which run as so many sequences."""
        first = torch.zeros_like(window.context)
        first[:, 0] = True
        tries = _repeated(replace(window, context=first, scored=False), states.shape[1])
        values = self.sites | self.model.as_sites(states.flatten(1, 2))
        return replay(self.model, tries, values, drift_only=True).emission


def _repeated(window: Batch, times: int) -> Batch:
    if times == 1:
        return window
    return window.select(torch.arange(len(window), device=window.t.device).repeat(times))


def _cost(emission: Emission, window: Batch) -> Tensor:
    """`-log p(y)` of each `(draw, sequence)`; infinite where the rollout blew up."""
    each = torch.where(window.mask, emission.distribution.log_prob(window.y), 0)
    total = each.flatten(2).sum(-1, dtype=torch.float64)
    return (-total).nan_to_num(torch.inf, torch.inf, torch.inf)
