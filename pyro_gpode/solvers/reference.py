"""Rollouts by torchdiffeq: the reference, and the back end for GPUs and users' own parts."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torchdiffeq import odeint

from pyro_gpode.errors import DivergenceError
from pyro_gpode.fields.drawn import LEAST_STATE, DrawnField

# The norm makes the worst row set the step size, so that no row hides in an average.
_ADAPTIVE = {"max_num_steps": 2000, "norm": lambda error: error.abs().max()}


def integrate(
    field: DrawnField, state: Tensor, steps: Tensor, inputs: Tensor, method: str = "rk4"
) -> Tensor:
    """The state before the first step and after each: `(draw, row, step + 1, state)`.

    torchdiffeq has one time grid for a whole batch. So step j runs from j to j + 1 in the
    solver's time, and the field is multiplied by each row's own step length.
    """
    lengths, held = steps.T[..., None].unbind(), inputs.unbind(1)

    def rate(index: int, _: Tensor, z: Tensor) -> Tensor:
        return lengths[index] * field(z, held[index])

    if method == "rk4":
        calls = iter(range(4 * len(lengths)))
        times = torch.arange(len(lengths) + 1).to(state)
        path = odeint(lambda s, z: rate(next(calls) // 4, s, z), state, times, method="rk4")
        return path.movedim(0, 2)
    states, unit = [state], torch.tensor([0.0, 1.0]).to(state)
    for index in range(len(lengths)):
        try:
            ends = odeint(
                partial(rate, index),
                states[-1],
                unit,
                rtol=1e-5,
                atol=1e-6,
                method=method,
                options=_ADAPTIVE,
            )
        except AssertionError as error:
            raise DivergenceError(
                f"{method} could not finish solver step {index + 1}: the field is stiff or "
                "blows up there. Use --solver rk4, or a prior without a linear part."
            ) from error
        states.append(ends[-1])
    return torch.stack(states, 2)


def integrate_by_step(
    field: DrawnField,
    state: Tensor,
    steps: Tensor,
    inputs: Tensor,
    kicks: Tensor | None,
    method: str,
) -> Tensor:
    """As `integrate`, with `kicks`, `(draw, row, step, state)`, given just before each step, and
    a positive state stopped at 0 after it."""
    states, moves = [state], [] if kicks is None else kicks.unbind(2)
    for j, (length, held) in enumerate(zip(steps.T[..., None], inputs.unbind(1), strict=True)):
        state = state + moves[j] if moves else state
        if method == "rk4":
            state = rk4_step(partial(field, inputs=held), state, length)
        else:
            state = integrate(field, state, length, held[:, None], method)[:, :, 1]
        state = state.clamp(min=LEAST_STATE) if field.positive else state
        states.append(state)
    return torch.stack(states, 2)


def rk4_step(rate: Callable[[Tensor], Tensor], z: Tensor, h: Tensor) -> Tensor:
    """A single step of torchdiffeq's tableau, without the cost of setting a solver up."""
    k1 = h * rate(z)
    k2 = h * rate(z + k1 / 3)
    k3 = h * rate(z + k2 - k1 / 3)
    return z + (k1 + 3 * (k2 + k3) + h * rate(z + k1 - k2 + k3)) / 8
