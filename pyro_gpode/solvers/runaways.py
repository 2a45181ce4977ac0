"""The one rule for paths that run away.

Under the user's equations such a path is a part of the answer, and stays. A learned field's prior
is that the system stays bounded, so there another draw stands in for it, as for any path that is
lost on the rows given. Where more than `MOST_LOST` need a stand-in, there is no answer.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_gpode.errors import DivergenceError
from pyro_gpode.fields.drawn import DrawnField

MOST_LOST = 0.2

BLOW_UP = 1e8
"""A standardized state past this size has blown up."""

REACH = 30.0
"""A learned field's path is on its way there at so many times the median draw's distance."""

INFINITY = 1e12
"""It stands for infinity inside the model, whose arithmetic would turn the real one into NaN."""

FURTHER = 10.0
"""Times its size: how much further out a rate must still point away, for a path to have escaped."""


class Judged(NamedTuple):
    """The masks are `(draw, sequence, time)`, and stay set from the first row that they mark."""

    states: Tensor
    escaped: Tensor
    """It has run away under the user's equations, and is held at `INFINITY`."""
    lost: Tensor
    """Another draw stands in for it, if one is left."""
    unsolved: Tensor
    """The user's equations gave no value, and not because it ran away. It counts as lost too."""

    @property
    def has_stand_ins(self) -> bool:
        return not self.lost[..., -1].all(0).any()


def judged(states: Tensor, start: Tensor, given: Tensor, has_physics: bool) -> Judged:
    """For `(draw, sequence, time, state)` from `start`, of which the `given` rows were measured."""
    escaped = unsolved = torch.zeros_like(states[..., 0], dtype=torch.bool)
    if not has_physics:
        lost = has_run_away(states)
    else:
        is_gone = (~states.isfinite().all(-1)).cummax(-1).values
        is_ruled_out = (is_gone & given).any(-1) | ~start.isfinite().all(-1)
        is_open = is_gone & ~is_ruled_out[..., None]
        if is_open.any():
            states, has_limit = _held_at_limits(states, start, is_gone)
            escaped, unsolved = is_open & has_limit, is_open & ~has_limit
        lost = is_gone & ~escaped
    if lost.any():
        index = stand_ins(lost[..., -1])
        states, escaped = states[index], escaped[index]
    return Judged(states, escaped, lost, unsolved)


def has_run_away(states: Tensor) -> Tensor:
    """`(draw, sequence, time)`, under a learned field. Later rows do not change earlier ones."""
    sizes = states.detach().abs().nan_to_num(BLOW_UP).amax(-1).cummax(-1).values
    limits = (REACH * sizes.median(0).values.clamp(min=1)).clamp(max=BLOW_UP)
    return (sizes >= limits).cummax(-1).values


def has_blown_up(states: Tensor, covariance: Tensor | None = None) -> Tensor:
    """For each of `(..., state)`."""
    sizes = states.detach().abs()
    if covariance is not None:
        sizes = sizes + 0 * covariance.detach().sum(-1)  # which is NaN where that is not finite
    return ~(sizes < BLOW_UP).all(-1)


def stand_ins(is_lost: Tensor) -> tuple[Tensor, Tensor]:
    """An index of `(draw, sequence)`, in which the sound draws take turns to replace the lost."""
    sound_first, counts = is_lost.byte().argsort(dim=0, stable=True), (~is_lost).sum(0)
    others = sound_first.gather(0, is_lost.cumsum(0) % counts.clamp(min=1))
    draws, sequences = (torch.arange(count).to(counts) for count in is_lost.shape)
    return torch.where(is_lost, others, draws[:, None]), sequences


def refuse_blow_up(states: Tensor, covariance: Tensor | None = None) -> None:
    """Say where `(draw, sequence, time, state)` first blows up, if it does."""
    if (is_bad := has_blown_up(states, covariance)).any():
        column, row = is_bad.any(0).T.nonzero()[0].tolist()
        raise DivergenceError(
            f"The rollout of row {row} blew up at time index {column}.", row, column
        )


@torch.no_grad()
def limits_of_fixed_steps(field: DrawnField, states: Tensor, seen: Tensor) -> Tensor:
    """What error control would leave of paths that overflowed: infinity in the coordinates that
    ran away, and NaN in the rest. Steps that are too long for a stiff system overflow too, but its
    rate points back. `seen` is what the field sees at each row."""
    row = states.isfinite().all(-1).cummin(-1).values.sum(-1, keepdim=True).clamp(min=1) - 1
    last = states.take_along_dim(row[..., None], 2)[:, :, 0]
    inputs = seen[None].take_along_dim(row[..., None], 2)[:, :, 0]
    rate = field(last, inputs).nan_to_num(0, INFINITY, -INFINITY)
    way = rate / rate.abs().amax(-1, keepdim=True)
    far = last + FURTHER * (1 + last.abs().amax(-1, keepdim=True)) * way
    has_escaped = field(far, inputs) * far.sign() > FURTHER * rate.abs()
    return torch.where(has_escaped, far * torch.inf, torch.nan)[:, :, None]


def _held_at_limits(states: Tensor, start: Tensor, is_gone: Tensor) -> tuple[Tensor, Tensor]:
    """Coordinates that did not run away keep their last values, since no solution goes on."""
    first = is_gone.byte().argmax(-1)[..., None, None]
    before = torch.cat([start.expand_as(states[:, :, 0])[:, :, None], states], 2)
    last, limit = before.take_along_dim(first, 2), states.take_along_dim(first, 2)
    held = torch.where(limit.isinf(), limit.sign() * INFINITY, last)
    return torch.where(is_gone[..., None], held, states), limit.isinf().any(-1)
