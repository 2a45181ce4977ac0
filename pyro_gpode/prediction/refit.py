"""Refit initial states with the field held fixed: Gauss-Newton, then a Laplace approximation.

Each drawn field gets its own fit, so a drawn state goes with the field that will carry it.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.drawn import DrawnField
from pyro_gpode.models import LatentModel

TRUST = 0.5
"""The standard deviation of a state around its first guess, in standardized units."""

_DIFFERENCE = 3e-3
_VALUES_AT_ONCE = 8_000_000


def misfit(model: LatentModel, decoded: Tensor, window: Batch) -> Tensor:
    """`-log p(y)` of each `(..., sequence)`; infinite where the rollout blew up."""
    each = torch.where(window.mask, model.likelihood(decoded).log_prob(window.y), 0)
    total = each.flatten(decoded.dim() - window.y.dim() + 1).sum(-1, dtype=torch.float64)
    return (-total).nan_to_num(torch.inf, torch.inf, torch.inf)


def decode_from(model: LatentModel, field: DrawnField, states: Tensor, window: Batch) -> Tensor:
    """`(draw, try, sequence, time, *event)` from several tries, `(draw, try, sequence, state)`."""
    tries = states.shape[1]
    t, u = window.t.repeat(tries, 1), window.u.repeat(tries, 1, 1)
    path = model.solver.unchecked().rollout(field, states.flatten(1, 2), t, u)
    return model.decode(path.unflatten(1, states.shape[1:3]))


def best_guess(model: LatentModel, field: DrawnField, bank: Tensor, window: Batch) -> Tensor:
    """For each draw, one of the states in `bank` that explain the window well."""
    costs = []
    for part in bank.split(max(1, _VALUES_AT_ONCE // (field.draws * window.y.numel()))):
        states = part[None, :, None].expand(field.draws, -1, len(window), -1)
        costs.append(misfit(model, decode_from(model, field, states, window), window))
    cost = torch.cat(costs, 1)
    # The bank is coarse, so a state that fits within twice the best one's margin is as plausible.
    cost = cost - cost.amin(1, keepdim=True)
    temperature = cost.kthvalue(min(4, len(bank)), 1, keepdim=True).values.div(2).clamp(1, 1e30)
    gumbel = -torch.empty_like(cost).exponential_().log()
    return bank[(gumbel - cost.nan_to_num(0, torch.inf) / temperature).argmax(1)]


def refit(
    model: LatentModel, field: DrawnField, guess: Tensor, window: Batch, noise: Tensor
) -> Tensor:
    """A state for each `(draw, sequence)` at the window's first row. No `noise` gives the mode."""
    cost = field.draws * (guess.shape[-1] + 1) * window.y[0].numel()
    pieces = torch.arange(len(window), device=guess.device).split(max(1, _VALUES_AT_ONCE // cost))
    return torch.cat(
        [_refit(model, field, guess[:, p], window.select(p), noise[:, p]) for p in pieces], 1
    )


def _refit(
    model: LatentModel, field: DrawnField, guess: Tensor, window: Batch, noise: Tensor
) -> Tensor:
    state, rows = guess, window.t.shape[1]
    everything = torch.arange(len(window), device=guess.device)
    # A long rollout has a local optimum for every turn it could slip, so the window grows.
    for length in [rows // 9] * (rows // 9 >= model.settings.context) + [rows // 3] * (rows >= 12):
        prefix = window.cut(
            everything, torch.zeros_like(everything), window.lengths.clamp(max=length)
        )
        state = _descend(model, field, state, guess, prefix, 2)[0]
    state, cost, factor = _descend(model, field, state, guess, window, 6)
    spread = torch.linalg.solve_triangular(factor.mT, noise.double()[..., None], upper=True)[
        ..., 0
    ].to(state)
    # In a curved valley a straight step can land far up the side. Such a draw is pulled back.
    allowed = cost + noise.square().sum(-1) + 4
    for _ in range(3):
        drawn = state + spread
        reached = misfit(model, decode_from(model, field, drawn[:, None], window)[:, 0], window)
        spread = torch.where((reached <= allowed)[..., None], spread, spread / 2)
    return state + spread


def _descend(
    model: LatentModel,
    field: DrawnField,
    state: Tensor,
    guess: Tensor,
    window: Batch,
    iterations: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The best state found, its cost, and the Cholesky factor of the curvature there."""
    cost, gradient, factor = _linearize(model, field, state, guess, window)
    length = torch.ones_like(cost)
    for _ in range(iterations):
        step = torch.cholesky_solve(gradient[..., None], factor)[..., 0]
        step = step * (length / step.norm(dim=-1).clamp(min=1))[..., None]
        trial = state - step.to(state)
        new_cost, new_gradient, new_factor = _linearize(model, field, trial, guess, window)
        better = new_cost < cost
        cost, length = (
            torch.minimum(cost, new_cost),
            torch.where(better, 2 * length, length / 4).clamp(max=1),
        )
        state = torch.where(better[..., None], trial, state)
        gradient = torch.where(better[..., None], new_gradient, gradient)
        factor = torch.where(better[..., None, None], new_factor, factor)
    return state, cost, factor


def _linearize(
    model: LatentModel, field: DrawnField, state: Tensor, guess: Tensor, window: Batch
) -> tuple[Tensor, Tensor, Tensor]:
    identity = torch.eye(state.shape[-1]).to(state)
    nudges = torch.nn.functional.pad(identity, (0, 0, 1, 0)) * _DIFFERENCE
    decoded = decode_from(model, field, state[:, None] + nudges[:, None], window)
    jacobian = ((decoded[:, 1:] - decoded[:, :1]) / _DIFFERENCE).flatten(3).transpose(1, 2).double()
    with torch.enable_grad():
        centre = decoded[:, 0].detach().requires_grad_()
        cost = misfit(model, centre, window)
        (slope,) = torch.autograd.grad(cost.sum(), centre)
    weights = (model.likelihood.information(decoded[:, 0], window.y) * window.mask).flatten(2)
    away = (state - guess).double() / TRUST
    gradient = (jacobian @ slope.flatten(2).double()[..., None])[..., 0] + away / TRUST
    curvature = (jacobian * weights[:, :, None]) @ jacobian.mT + identity / TRUST**2
    factor, failed = torch.linalg.cholesky_ex(curvature)
    sound = (failed == 0) & gradient.isfinite().all(-1) & factor.isfinite().all(-1).all(-1)
    return (
        torch.where(sound, cost.detach() + away.square().sum(-1) / 2, torch.inf),
        torch.where(sound[..., None], gradient, 0),
        torch.where(sound[..., None, None], factor, identity.double() / TRUST),
    )
