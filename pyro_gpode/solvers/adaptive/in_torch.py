"""The explicit method in torch, for fields that have no graph. Each path has its own steps."""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_gpode.fields.drawn import DrawnField
from pyro_gpode.solvers.adaptive import tableaux
from pyro_gpode.solvers.adaptive.tableaux import EXPLICIT
from pyro_gpode.solvers.schedule import Schedule

MOST_STEPS = 300
"""In one interval, besides those that `max_step` asks for. All paths wait for the slowest."""


def solve(
    field: DrawnField, state: Tensor, schedule: Schedule, tolerance: float, max_step: float
) -> Tensor:
    """`(draw, row, time, state)`. A path that blows up, or is too stiff, is NaN from there on."""
    kicks, states = field.kicks(schedule.doses, len(state)), [state]
    tolerance = max(tolerance, 100 * torch.finfo(state.dtype).eps)
    wanted, peaks = schedule.t.new_full(state.shape[:2], max_step), torch.zeros_like(state)
    for k, gap in enumerate(schedule.t.diff().T):
        state = state if kicks is None else state + kicks[:, :, k]
        since = torch.where(state.isnan().any(-1), gap, 0)
        for _ in range(MOST_STEPS + int(gap.abs().max() / max_step)):
            left = (gap - since).abs()
            if not left.any():
                break
            h, peaks = gap.sign() * torch.minimum(wanted, left), peaks.maximum(state.detach().abs())
            with torch.no_grad():
                end, change = _step(field, state, schedule, k, since, h)
                error = _size(change, state, end, peaks) / tolerance
            is_good = (error <= 1) & (left > 0)
            if torch.is_grad_enabled():  # a step that overflows would spoil the gradient
                end = _step(field, state, schedule, k, since, h * is_good)[0]
            state = torch.where(
                is_good[..., None], end.clamp(min=0) if field.positive else end, state
            )
            since = torch.where(is_good, torch.where(wanted >= left, gap, since + h), since)
            factor = (tableaux.SAFETY * error**-EXPLICIT.exponent).clamp(
                tableaux.SHRINK, tableaux.GROW
            )
            was_cut = (left == 0) | (is_good & (wanted > left))
            wanted = torch.where(was_cut, wanted, h.abs() * factor).clamp(max=max_step)
        states.append(state := state.masked_fill((since != gap)[..., None], torch.nan))
    return torch.stack(states, 2)


def _step(
    field: DrawnField, state: Tensor, schedule: Schedule, k: int, since: Tensor, h: Tensor
) -> tuple[Tensor, Tensor]:
    """Its end, and the estimate of its error."""
    moves = state.new_zeros(*state.shape, 0)
    for weights, share in zip(EXPLICIT.weights, EXPLICIT.times, strict=True):
        stage, at = state + moves @ state.new_tensor(weights[: moves.shape[-1]]), since + share * h
        inputs = schedule.inputs[:, k] + (at[..., None] * schedule.slopes[:, k]).to(state)
        rate = field(stage, schedule.clock.extend(inputs, schedule.t[:, k] + at))
        moves = torch.cat([moves, (h[..., None].to(state) * rate)[..., None]], -1)
    return stage, moves @ state.new_tensor(EXPLICIT.errors)


def _size(change: Tensor, start: Tensor, end: Tensor, peaks: Tensor) -> Tensor:
    floors = tableaux.OWN_FLOOR * peaks + tableaux.COMMON_FLOOR * end.abs().amax(-1, keepdim=True)
    scale = start.abs().maximum(end.abs()) + floors + torch.finfo(start.dtype).tiny
    return (change.abs() / scale).amax(-1).nan_to_num(torch.inf, torch.inf)
