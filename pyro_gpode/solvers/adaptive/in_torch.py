"""The explicit method in torch, for fields that have no graph. Each path has its own steps."""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_gpode.fields.drawn import DrawnField
from pyro_gpode.solvers.adaptive import tableaux
from pyro_gpode.solvers.adaptive.legs import Legs, seen_within
from pyro_gpode.solvers.adaptive.tableaux import EXPLICIT

MOST_STEPS = 300
"""In one leg, besides those that `max_step` asks for. All paths wait for the slowest."""


def solve(
    field: DrawnField, state: Tensor, legs: Legs, tolerance: float, max_step: float
) -> Tensor:
    """`(draw, row, leg, state)`. A path that blows up, or is too stiff, is not finite from there
    on: infinite in the coordinates that ran away, and NaN in the others."""
    states, tolerance = [state], max(tolerance, 100 * torch.finfo(state.dtype).eps)
    wanted, peaks = legs.t.new_full(state.shape[:2], max_step), torch.zeros_like(state)
    for k, gap in enumerate(legs.t.diff().unbind(-1)):
        state = state if legs.kicks is None else state + legs.kicks[:, :, k]
        since = torch.where(state.isfinite().all(-1), 0, gap)
        for _ in range(MOST_STEPS + int(gap.abs().max() / max_step)):
            left = (gap - since).abs()
            if not left.any():
                break
            h, peaks = gap.sign() * torch.minimum(wanted, left), peaks.maximum(state.detach().abs())
            end, change = _step(field, state, legs, k, since, h)
            error = _size(change.detach(), state.detach(), end.detach(), peaks) / tolerance
            is_good = (error <= 1) & (left > 0)
            if end.requires_grad and not change.isfinite().all():  # it would spoil the gradient
                end = _step(field, state, legs, k, since, h * is_good)[0]
            state = torch.where(
                is_good[..., None], end.clamp(min=0) if field.positive else end, state
            )
            since = torch.where(is_good, torch.where(wanted >= left, gap, since + h), since)
            factor = (tableaux.SAFETY * error**-EXPLICIT.exponent).clamp(
                tableaux.SHRINK, tableaux.GROW
            )
            was_cut = (left == 0) | (is_good & (wanted > left))
            wanted = torch.where(was_cut, wanted, h.abs() * factor).clamp(max=max_step)
        if (is_stuck := (since != gap)[..., None]).any():
            with torch.no_grad():
                outward = _rate(field, state, legs, k, since) * gap[..., None] * state.sign()
                limit = torch.where(outward > tableaux.ESCAPE, state * torch.inf, torch.nan)
            state = torch.where(is_stuck, limit, state)
        states.append(state)
    return torch.stack(states, 2)


def _step(
    field: DrawnField, state: Tensor, legs: Legs, k: int, since: Tensor, h: Tensor
) -> tuple[Tensor, Tensor]:
    """Its end, and the estimate of its error."""
    moves, length = state.new_zeros(*state.shape, 0), h[..., None].to(state)
    for weights, share in zip(EXPLICIT.weights, EXPLICIT.times, strict=True):
        stage = state + moves @ state.new_tensor(weights[: moves.shape[-1]])
        rate = _rate(field, stage, legs, k, since + share * h)
        moves = torch.cat([moves, (length * rate)[..., None]], -1)
    return stage, moves @ state.new_tensor(EXPLICIT.errors)


def _rate(field: DrawnField, state: Tensor, legs: Legs, k: int, since: Tensor) -> Tensor:
    seen = seen_within(legs.held[:, :, k], legs.schedule.clock, legs.t[..., k] + since, since)
    return field(state, seen.to(state))


def _size(change: Tensor, start: Tensor, end: Tensor, peaks: Tensor) -> Tensor:
    floors = tableaux.OWN_FLOOR * peaks + tableaux.COMMON_FLOOR * end.abs().amax(-1, keepdim=True)
    scale = start.abs().maximum(end.abs()) + floors + tableaux.LEAST_SCALE
    return (change.abs() / scale).amax(-1).nan_to_num(torch.inf, torch.inf)
