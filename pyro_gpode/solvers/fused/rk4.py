"""Whole RK4 rollouts as one autograd function. The tableau is torchdiffeq's: the 3/8 rule."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_gpode.fields.drawn import DrawnField
from pyro_gpode.solvers.fused.field import Pointer, cost, evaluate, pack, pull_back, scratch_size
from pyro_gpode.solvers.fused.runtime import entry, inner, share_out, threads
from pyro_gpode.solvers.fused.simd import LANES, address, shift


def integrate(
    field: DrawnField, state: Tensor, steps: Tensor, inputs: Tensor, kicks: Tensor | None = None
) -> Tensor:
    """The state before the first step and after each: `(draw, row, step + 1, state)`.

    `kicks`, `(draw, row, step, state)`, are added to the state just before each step.
    """
    rows, layout = pack(field, state, inputs.shape[-1])
    return _Rollout.apply(rows, state, inputs, steps, layout, kicks)


def integrator(
    field: DrawnField, like: Tensor, inputs: int
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """`integrate` with the field packed once, for many calls."""
    rows, layout = pack(field, like, inputs)
    return lambda state, steps, held: _Rollout.apply(rows, state, held, steps, layout, None)


def workspace(layout: np.ndarray, count: int, dtype: torch.dtype) -> np.ndarray:
    """Working memory for `step` and `step_back`, one cache-aligned row for each thread."""
    return torch.empty(
        count, scratch_size(layout) + 2 * LANES * int(layout[1]), dtype=dtype
    ).numpy()


def array(tensor: Tensor) -> np.ndarray:
    """The tensor's numbers, laid out as the compiled loops expect."""
    return tensor.detach().contiguous().numpy()


class _Rollout(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        state: Tensor,
        inputs: Tensor,
        steps: Tensor,
        layout: np.ndarray,
        kicks: Tensor | None,
    ) -> Tensor:
        ctx.kicked = kicks is not None
        draws, count, size = state.shape
        path = state.new_empty(draws, count, steps.shape[1] + 1, size)
        path[:, :, 0] = state
        kept = steps.shape[1] if any(ctx.needs_input_grad) else 1
        stages = state.new_empty(draws * count, kept, 4, int(layout[1])).numpy()
        ctx.work = draws * count, 4 * draws * steps.numel() * cost(layout)
        scratch = workspace(layout, threads(*ctx.work), state.dtype)
        share_out(
            _forward,
            len(scratch),
            array(rows),
            layout,
            array(steps),
            array(inputs),
            array(state.new_empty(0, 0, 0, 0) if kicks is None else kicks),
            path.numpy(),
            stages,
            scratch,
        )
        ctx.save_for_backward(rows, steps, inputs)
        ctx.layout, ctx.stages = layout, stages
        return path

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, seed: Tensor) -> tuple[Tensor | None, ...]:
        rows, steps, inputs = ctx.saved_tensors
        count = threads(*ctx.work, is_summed=True)
        by_rows, by_inputs = (
            rows.new_zeros(count, *rows.shape),
            rows.new_zeros(count, *inputs.shape),
        )
        by_state = seed.new_zeros(seed[:, :, 0].shape)
        by_kicks = seed.new_zeros(seed[:, :, 1:].shape if ctx.kicked else (0, 0, 0, 0))
        share_out(
            _backward,
            count,
            array(rows),
            ctx.layout,
            array(steps),
            ctx.stages,
            array(seed),
            by_rows.numpy(),
            by_state.numpy(),
            by_inputs.numpy(),
            by_kicks.numpy(),
            workspace(ctx.layout, count, rows.dtype),
        )
        return (
            by_rows.sum(0),
            by_state,
            by_inputs.sum(0),
            None,
            None,
            by_kicks if ctx.kicked else None,
        )


@inner
def step(
    row: Pointer,
    layout: Pointer,
    y: Pointer,
    u: Pointer,
    h: float,
    out: Pointer,
    stages: Pointer,
    scratch: Pointer,
) -> None:
    """One step from `y` to `out`, which may be the same. `stages` keeps the four points."""
    size, width = layout[0], layout[1]
    k1, k2, k3, k4 = (
        scratch,
        shift(scratch, size),
        shift(scratch, 2 * size),
        shift(scratch, 3 * size),
    )
    rest = shift(scratch, LANES * width)
    for stage in range(4):
        x = shift(stages, stage * width)
        for i in range(size):
            if stage == 0:
                x[i] = y[i]
            elif stage == 1:
                x[i] = y[i] + h * (1 / 3) * k1[i]
            elif stage == 2:
                x[i] = y[i] + h * k2[i] - h * (1 / 3) * k1[i]
            else:
                x[i] = y[i] + h * (k1[i] - k2[i] + k3[i])
        for i in range(size, width):
            x[i] = u[i - size]
        evaluate(row, layout, x, shift(scratch, stage * size), rest)
    for i in range(size):
        out[i] = y[i] + h / 8 * (k1[i] + 3 * (k2[i] + k3[i]) + k4[i])


@inner
def step_back(
    row: Pointer,
    grad: Pointer,
    layout: Pointer,
    stages: Pointer,
    h: float,
    dy: Pointer,
    du: Pointer,
    scratch: Pointer,
) -> None:
    """Carry `dy` from the end of a step to its start, and add to `grad` and `du`."""
    size, width = layout[0], layout[1]
    d1, d2, d3, d4 = (
        scratch,
        shift(scratch, width),
        shift(scratch, 2 * width),
        shift(scratch, 3 * width),
    )
    seed, rest = shift(scratch, 4 * width), shift(scratch, LANES * width)
    for stage in range(3, -1, -1):
        for i in range(size):
            if stage == 3:
                seed[i] = h / 8 * dy[i]
            elif stage == 2:
                seed[i] = h * (0.375 * dy[i] + d4[i])
            elif stage == 1:
                seed[i] = h * (0.375 * dy[i] + d3[i] - d4[i])
            else:
                seed[i] = h * (0.125 * dy[i] + d4[i]) + h * (1 / 3) * (d2[i] - d3[i])
        x, dx = shift(stages, stage * width), shift(scratch, stage * width)
        pull_back(row, grad, layout, x, seed, dx, rest)
    for i in range(size):
        dy[i] += d1[i] + d2[i] + d3[i] + d4[i]
    for i in range(size, width):
        du[i - size] += d1[i] + d2[i] + d3[i] + d4[i]


@entry
def _forward(
    rows: np.ndarray,
    layout: np.ndarray,
    steps: np.ndarray,
    inputs: np.ndarray,
    kicks: np.ndarray,
    path: np.ndarray,
    stages: np.ndarray,
    scratch: np.ndarray,
    worker: int,
    workers: int,
) -> None:
    draws, count, points, size = path.shape
    kept, width = stages.shape[1], stages.shape[3]
    memory = address(scratch, worker * scratch.shape[1])
    for job in range(
        draws * count * worker // workers,
        draws * count * (worker + 1) // workers,
    ):
        row, sequence = address(rows, job // count * rows.shape[1]), job % count
        for j in range(points - 1):
            y, h = address(path, (job * points + j + 1) * size), steps[sequence, j]
            for i in range(size):
                y[i] = y[i - size]
                if len(kicks):
                    y[i] += kicks[job // count, sequence, j, i]
            if h == 0:
                continue
            u = address(inputs, (sequence * (points - 1) + j) * (width - size))
            keep = address(stages, (job * kept + min(j, kept - 1)) * 4 * width)
            step(row, address(layout, 0), y, u, h, y, keep, memory)


@entry
def _backward(
    rows: np.ndarray,
    layout: np.ndarray,
    steps: np.ndarray,
    stages: np.ndarray,
    seed: np.ndarray,
    by_rows: np.ndarray,
    by_state: np.ndarray,
    by_inputs: np.ndarray,
    by_kicks: np.ndarray,
    scratch: np.ndarray,
    worker: int,
    workers: int,
) -> None:
    draws, count, points, size = seed.shape
    width = stages.shape[3]
    memory = address(scratch, worker * scratch.shape[1])
    # The running gradient sits in this thread's own memory, away from others' cache lines.
    dy = shift(memory, 8 * width)
    for job in range(draws * count * worker // workers, draws * count * (worker + 1) // workers):
        draw, sequence = job // count, job % count
        row = address(rows, draw * rows.shape[1])
        grad = address(by_rows, (worker * draws + draw) * rows.shape[1])
        for i in range(size):
            dy[i] = seed[draw, sequence, points - 1, i]
        for j in range(points - 2, -1, -1):
            if steps[sequence, j] != 0:
                du = address(
                    by_inputs, ((worker * count + sequence) * (points - 1) + j) * (width - size)
                )
                kept = address(stages, (job * (points - 1) + j) * 4 * width)
                step_back(row, grad, address(layout, 0), kept, steps[sequence, j], dy, du, memory)
            for i in range(size):
                if len(by_kicks):
                    by_kicks[draw, sequence, j, i] = dy[i]
                dy[i] += seed[draw, sequence, j, i]
        for i in range(size):
            by_state[draw, sequence, i] = dy[i]
