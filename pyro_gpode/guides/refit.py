"""A sequence's own unknowns under given global sites: damped Newton steps, and Laplace's Gaussian.

The unknowns are the free values of its own sites, and then its first state. Each draw of the global
sites gets its own fit, so a drawn state goes with the field that will carry it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.distributions import Normal

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.free_values import size_of
from pyro_gpode.fields.process import Sites, count_draws
from pyro_gpode.models import LatentModel
from pyro_gpode.models.emission import Emission
from pyro_gpode.models.replay import replay, replaying

TRUST = 0.5
"""The standard deviation of a state around its first guess, in standardized units."""

DIFFERENCE = 3e-3
"""The step of the finite differences, about the square root of a rollout's rounding error."""

PREFIX_ITERATIONS, STATE_ITERATIONS, ITERATIONS = 2, 6, 25
"""On the first rows, on all of them for a state alone, and for all of a sequence's unknowns."""

SETTLED = 0.01
"""The fall of the cost that a further step must promise."""

FRESH_CURVATURE = (1, 2, 4, 8, 16)
"""The iterations that compute a Hessian anew. It costs a gradient for each value."""

LEAST_CURVATURE = 0.1
"""Free values have a prior spread of about 1, so a true curvature is seldom below this."""

HALVINGS = 3
VALUES_AT_ONCE = 8_000_000

Slopes = tuple[Tensor, Tensor, Tensor | None]
"""The cost, its gradient, and a root of the inverse of its curvature."""


@dataclass(frozen=True)
class Refitted:
    """For each `(draw, sequence)`."""

    mode: Tensor
    root: Tensor
    """Of the covariance."""
    cost: Tensor

    def at(self, noise: Tensor) -> Tensor:
        return self.mode + (self.root @ noise[..., None])[..., 0]


def typical_effects(model: LatentModel) -> Sites:
    """Each per-sequence site at its prior's median, for any number of draws and sequences."""
    return {name: site.typical for name, site in model.sequence_sites.items()}


@dataclass(frozen=True)
class SequenceFit:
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

    def state(self, guess: Tensor, window: Batch, is_close: bool = False) -> Refitted:
        """The state at the window's first row alone, with the own sites as they are given."""
        state = guess
        for length in () if is_close else self._prefix_lengths(window.t.shape[1]):
            prefix = window.up_to(window.lengths.clamp(max=length) - 1)
            state = _descended(_Residuals(self, prefix, guess), state, PREFIX_ITERATIONS).mode
        return _descended(_Residuals(self, window, guess), state, STATE_ITERATIONS)

    def everything(self, state: Tensor | None, batch: Batch) -> Refitted:
        """From the batch's context, under the program's own priors. `state` is a first guess."""
        density = self._density(batch)
        free = batch.y.new_zeros(
            count_draws(self.sites), len(batch), size_of(self.model.sequence_sites)
        )
        found = _descended(
            density, free if state is None else torch.cat([free, state], -1), ITERATIONS
        )
        root = density.at(found.mode, True)[2]
        assert root is not None
        return replace(found, root=root)

    def drawn_state(self, guess: Tensor, window: Batch, noise: Tensor) -> Tensor:
        """A `noise` of 0 gives the mode."""
        cost = len(guess) * (guess.shape[-1] + 1) * window.y[0].numel()
        everyone, drawn = torch.arange(len(window), device=guess.device), []
        for some in everyone.split(max(1, VALUES_AT_ONCE // cost)):
            rows = window.select(some)
            found = self.state(guess[:, some], rows)
            spread = found.at(noise[:, some]) - found.mode
            # In a curved valley a straight step can land far up the side, and is pulled back.
            allowed = found.cost + noise[:, some].square().sum(-1) + 4
            for _ in range(HALVINGS):
                is_near = self._misfit((found.mode + spread)[:, None], rows)[:, 0] <= allowed
                if is_near.all():
                    break
                spread = torch.where(is_near[..., None], spread, spread / 2)
            drawn.append(found.mode + spread)
        return torch.cat(drawn, 1)

    def drawn_sites(self, state: Tensor | None, batch: Batch) -> tuple[Sites, Tensor]:
        """`(draw, sequence, *event)` for each site in the plate, and the log importance weights,
        which estimate the context's likelihood given the global sites."""
        found = self.everything(state, batch)
        noise = torch.randn_like(found.mode)
        log_density = Normal(0, 1).log_prob(noise).sum(-1) - found.root.slogdet().logabsdet
        drawn = found.at(noise)
        return self.values(drawn)[0], -self._density(batch).at(drawn, False)[0] - log_density

    def values(self, free: Tensor) -> tuple[Sites, Tensor]:
        """The sites' values, and the map's log-Jacobian."""
        values, log_jacobian = {}, torch.zeros_like(free[..., 0])
        for name, site in self.model.sequence_sites.items():
            values[name], part = site.at(free[..., : site.size])
            free, log_jacobian = free[..., site.size :], log_jacobian + part
        return values | (self.model.as_sites(free) if self.model.state_sites else {}), log_jacobian

    def emission(self, states: Tensor, window: Batch) -> Emission:
        """From several tries, `(draw, try, sequence, state)`, which run as so many sequences."""
        first = torch.zeros_like(window.context)
        first[:, 0] = True
        tries = _repeated(replace(window, context=first, scored=False), states.shape[1])
        values = self.sites | self.model.as_sites(states.flatten(1, 2))
        return replay(self.model, tries, values, drift_only=True).emission

    def _density(self, batch: Batch) -> _Density:
        return _Density(self, replace(batch.up_to(batch.last_context_row), scored=True))

    def _prefix_lengths(self, rows: int) -> list[int]:
        """A long rollout has a local optimum for every turn it could slip, so the window grows."""
        lengths = []
        if rows // 9 >= self.model.plan.context:
            lengths.append(rows // 9)
        if rows // 3 >= 4:
            lengths.append(rows // 3)
        return lengths

    def _misfit(self, states: Tensor, window: Batch) -> Tensor:
        cost = _cost(self.emission(states, window), _repeated(window, states.shape[1]))
        return cost.unflatten(1, states.shape[1:3])


def _descended(objective: _Residuals | _Density, free: Tensor, iterations: int) -> Refitted:
    cost, gradient, root = objective.at(free, True)
    assert root is not None
    length = torch.ones_like(cost)
    for done in range(1, iterations + 1):
        step = (root @ (root.mT @ gradient[..., None]))[..., 0]
        if ((step * gradient).sum(-1) * length < SETTLED).all():
            break
        trial = free - (step * (length / step.norm(dim=-1).clamp(min=1))[..., None]).to(free)
        new_cost, new_gradient, new_root = objective.at(trial, done in FRESH_CURVATURE)
        better = new_cost < cost
        cost = torch.where(better, new_cost, cost)
        length = torch.where(better, 2 * length, length / 4).clamp(max=1)
        free = torch.where(better[..., None], trial, free)
        gradient = torch.where(better[..., None], new_gradient, gradient)
        root = root if new_root is None else torch.where(better[..., None, None], new_root, root)
    return Refitted(free, root.to(free), cost)


@dataclass(frozen=True)
class _Residuals:
    """A state's cost near its guess. Gauss and Newton's curvature needs no more than rollouts."""

    fit: SequenceFit
    window: Batch
    guess: Tensor

    def at(self, state: Tensor, wants_root: bool) -> Slopes:
        window, identity = self.window, torch.eye(state.shape[-1]).to(state)
        nudges = torch.cat([0 * identity[:1], DIFFERENCE * identity])
        tried = self.fit.emission(state[:, None] + nudges[:, None], window)
        tries = _repeated(window, len(nudges))
        slope, information = (
            torch.where(tries.mask, part, 0).expand_as(tried.location)[:, : len(window)].flatten(2)
            for part in tried.slope_and_information(tries.y)
        )
        locations = tried.location.unflatten(1, (-1, len(window)))
        changes = (locations[:, 1:] - locations[:, :1]) / DIFFERENCE
        jacobian, away = (
            changes.flatten(3).transpose(1, 2).double(),
            (state - self.guess).double() / TRUST,
        )
        gradient = (jacobian @ slope.double()[..., None])[..., 0] + away / TRUST
        curvature = (jacobian * information[:, :, None]) @ jacobian.mT + identity / TRUST**2
        factor, failed = torch.linalg.cholesky_ex(curvature)
        sound = (failed == 0) & gradient.isfinite().all(-1) & factor.isfinite().all(-1).all(-1)
        factor = torch.where(sound[..., None, None], factor, identity.double() / TRUST)
        cost = _cost(tried, tries)[:, : len(window)] + away.square().sum(-1) / 2
        return (
            torch.where(sound, cost, torch.inf),
            torch.where(sound[..., None], gradient, 0),
            torch.linalg.solve_triangular(factor.mT, identity.double(), upper=True),
        )


@dataclass(frozen=True)
class _Density:
    """Minus the program's log density in the plate, which also serves where a filter gives it."""

    fit: SequenceFit
    context: Batch

    def at(self, free: Tensor, wants_root: bool) -> Slopes:
        cost, gradient = self._cost_and_gradient(free)
        return cost, gradient, self._root(free, gradient) if wants_root else None

    @torch.enable_grad()
    def _cost_and_gradient(self, free: Tensor) -> tuple[Tensor, Tensor]:
        free, model = free.detach().requires_grad_(), self.fit.model
        values, density = self.fit.values(free)
        with replaying(model, self.context, self.fit.sites | values, drift_only=True) as run:
            model(self.context)
        for site in run.in_plate:
            density = density + site["fn"].log_prob(site["value"])
        (gradient,) = torch.autograd.grad(-density.sum(), free)
        return (-density).detach().nan_to_num(torch.inf), gradient.nan_to_num(0, 0, 0)

    def _root(self, free: Tensor, gradient: Tensor) -> Tensor:
        nudges = DIFFERENCE * torch.eye(free.shape[-1]).to(free)
        if self.fit.model.takes_draws_together:  # each nudge is then just more draws
            copies = {
                name: value.repeat(len(nudges), *[1] * (value.dim() - 1))
                if len(value) == len(free)
                else value
                for name, value in self.fit.sites.items()
            }
            nudged = (free + nudges[:, None, None]).flatten(0, 1)
            slopes = replace(self, fit=replace(self.fit, sites=copies))._cost_and_gradient(nudged)[
                1
            ]
            slopes = slopes.unflatten(0, (len(nudges), -1))
        else:
            slopes = torch.stack([self._cost_and_gradient(free + nudge)[1] for nudge in nudges])
        hessian = (slopes - gradient).movedim(0, -1).double() / DIFFERENCE
        curvatures, axes = torch.linalg.eigh((hessian + hessian.mT) / 2)
        return (axes * curvatures.abs().clamp(min=LEAST_CURVATURE).rsqrt()[..., None, :]).to(free)


def _repeated(window: Batch, times: int) -> Batch:
    if times == 1:
        return window
    return window.select(torch.arange(len(window), device=window.t.device).repeat(times))


def _cost(emission: Emission, window: Batch) -> Tensor:
    """`-log p(y)` of each `(draw, sequence)`; infinite where the rollout blew up."""
    each = torch.where(window.mask, emission.distribution.log_prob(window.y), 0)
    total = each.flatten(2).sum(-1, dtype=torch.float64)
    return (-total).nan_to_num(torch.inf, torch.inf, torch.inf)
