"""Fixed steps in torch: the reference, and the back end for GPUs and users' own parts."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torchdiffeq import odeint

from pyro_gpode.fields.drawn import LEAST_STATE, DrawnField


def integrate(
    field: DrawnField,
    state: Tensor,
    steps: Tensor,
    inputs: Tensor,
    kicks: Tensor | None = None,
) -> Tensor:
    """The state before the first step and after each: `(draw, row, step + 1, state)`.

    `kicks`, `(draw, row, step, state)`, are given just before each step, and a positive state is
    stopped at 0 after it.
    """
    lengths, held = steps.T[..., None].unbind(), inputs.unbind(1)
    if kicks is None and not field.positive:
        return _in_one_call(field, state, lengths, held)
    states, moves = [state], () if kicks is None else kicks.unbind(2)
    for j, (length, u) in enumerate(zip(lengths, held, strict=True)):
        state = state + moves[j] if moves else state
        state = rk4_step(partial(field, inputs=u), state, length)
        state = state.clamp(min=LEAST_STATE) if field.positive else state
        states.append(state)
    return torch.stack(states, 2)


def rk4_step(rate: Callable[[Tensor], Tensor], z: Tensor, h: Tensor) -> Tensor:
    """A single step of torchdiffeq's tableau, without the cost of setting a solver up."""
    k1 = h * rate(z)
    k2 = h * rate(z + k1 / 3)
    k3 = h * rate(z + k2 - k1 / 3)
    return z + (k1 + 3 * (k2 + k3) + h * rate(z + k1 - k2 + k3)) / 8


def _in_one_call(
    field: DrawnField, state: Tensor, lengths: tuple[Tensor, ...], held: tuple[Tensor, ...]
) -> Tensor:
    """torchdiffeq has one time grid for a whole batch. So step j runs from j to j + 1 in the
    solver's time, and the field is multiplied by each row's own step length."""
    calls = iter(range(4 * len(lengths)))

    def rate(_: Tensor, z: Tensor) -> Tensor:
        step = next(calls) // 4  # the time would not say, since a step ends where the next begins
        return lengths[step] * field(z, held[step])

    times = torch.arange(len(lengths) + 1).to(state)
    return odeint(rate, state, times, method="rk4").movedim(0, 2)
