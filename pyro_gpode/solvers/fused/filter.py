"""The whole continuous-discrete filter as one autograd function, in float64.

Moments are stored as one `(1 + state, state)` matrix: the mean above the covariance.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_gpode.fields.drawn import DrawnField
from pyro_gpode.fields.terms import SMOOTHNESS, SparseGP
from pyro_gpode.solvers.fused.field import blocks, cost, pack
from pyro_gpode.solvers.fused.gaussian import Array, cholesky, copy_into, update_back
from pyro_gpode.solvers.fused.jumps import begin_both, merge, merge_back, update_either
from pyro_gpode.solvers.fused.rk4 import array
from pyro_gpode.solvers.fused.runtime import entry, inner, share_out, threads
from pyro_gpode.solvers.fused.simd import LANES
from pyro_gpode.solvers.fused.stage import (
    Drawn,
    extend_transition,
    memory,
    shares,
    stage,
    stage_back,
)
from pyro_gpode.solvers.fused.updates import CENSORED
from pyro_gpode.solvers.grid import Grid
from pyro_gpode.solvers.jumps import Jumps
from pyro_gpode.solvers.moments import Measurement, Sweep
from pyro_gpode.solvers.updates import FAMILIES

_REACH = {"cubature": 1.0, "linearized": 1e-3}


def fused_sweep(
    field: DrawnField,
    sparse: list[SparseGP],
    time_scale: Tensor,
    process_covariance: Tensor,
    mean: Tensor,
    covariance: Tensor,
    grid: Grid,
    method: str,
    measurement: Measurement | None,
    noise: Tensor | None,
    at_mean: bool,
    kicks: Tensor | None,
    jumps: Jumps | None,
) -> Sweep:
    """As `moments.sweep`, with at most one radial term. Only the log-likelihood has a gradient."""
    draws, _, size = mean.shape
    rows, layout = pack(field, mean, grid.inputs.shape[-1])
    gram, variance, kernel = rows.new_zeros(1, LANES * int(layout[1])), rows.new_zeros(1, 1), (0, 0)
    for gp in sparse:
        extra, inverse = -len(gp.points) % LANES, gp.lengthscale.reciprocal()
        solved = pad(gp.whitener.mT @ gp.whitener, (0, extra, 0, extra)).flatten(1)
        gram = torch.cat(
            [pad(inverse, (0, -inverse.shape[1] % LANES)), blocks(gp.centres), solved], 1
        )
        variance = gp.variance[:, None] * (1 if gp.relevance is None else gp.relevance**2)
        kernel = (len(gp.points) + extra) // LANES, SMOOTHNESS[type(gp.kernel)]
    # At order 2 the noise acts on the velocity alone.
    still = size - process_covariance.shape[1]
    from_gp = pad((time_scale * variance).expand(-1, size - still), (still, 0))
    constant = pad(process_covariance, (still, 0, still, 0)).flatten(1)
    rates = torch.cat([part.double().expand(draws, -1) for part in (from_gp, constant)], 1)
    table = rows.new_zeros(1, 1, 1, 0, size + 4)
    y, used = rows.new_zeros(*grid.ends.shape, 0), grid.ends < 0
    if measurement is not None:
        growing = measurement.growing or (rows.new_zeros(()), rows.new_zeros(()))
        columns = torch.broadcast_tensors(measurement.bias, measurement.variance, *growing)
        matrix = measurement.matrix.expand(*columns[0].shape, -1)
        table = torch.cat([matrix, torch.stack(columns, -1)], -1)
        y, used = measurement.y.masked_fill(~measurement.mask, torch.nan), measurement.used
    family = torch.full(y.shape, FAMILIES.index(measurement.family) if measurement else 0)
    if measurement is not None and (limits := measurement.limits) is not None:
        is_zero = limits.is_zero(y)
        y, family = (
            y.double().where(~is_zero, limits.limit.to(y.device)),
            family + CENSORED * is_zero,
        )
    steps, inputs, values = (array(part.double()) for part in (grid.steps, grid.inputs, y))
    rows_seen = array(grid.ends), values, array(used), array(family)
    jumps = jumps or Jumps(0.0, mean.new_zeros(size, 1))
    (chances, sizes), jump = jumps.in_intervals(grid), jumps.root.double() @ jumps.root.double().T
    rare = array(chances), array(sizes), array(jump)
    shapes_noise = field.field_map is not None and field.field_map.shapes_noise
    rule = _REACH[method], at_mean, shapes_noise
    fixed = layout, kernel, rule, steps, inputs, *rows_seen, rare
    learned = [part.double().expand(draws, -1) for part in (rows, gram, rates)]
    start = torch.cat([mean[:, :, None], covariance], 2).double()
    shocks = np.zeros((0, 0, 0, 0)) if noise is None else array(noise.double())
    kicks = start.new_zeros(0, 0, 0, 0) if kicks is None else kicks.double()
    learned += [table.double(), kicks, start]
    score, after, before, transition, jump_shares = _Filter.apply(*learned, fixed, shocks)
    predicted, jumped = before[..., 1:, :], jump.new_zeros(()).expand_as(transition)
    if jumps.rate:
        predicted = predicted + (chances * sizes)[..., None, None] * jump
        jumped = ((jump_shares - chances) * sizes)[..., None, None] * jump
    moments = after[..., 0, :], after[..., 1:, :], before[..., 0, :], predicted
    return Sweep(*(part.to(mean) for part in (score, *moments, transition, jumped)))


class _Filter(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        gram: Tensor,
        rates: Tensor,
        table: Tensor,
        kicks: Tensor,
        start: Tensor,
        fixed: tuple[Any, ...],
        noise: Array,
    ) -> tuple[Tensor, ...]:
        draws, count, _, size = start.shape
        layout, steps, times = fixed[0], fixed[3], fixed[5].shape[1]
        after, before = start.new_zeros(2, draws, count, times, size + 1, size).unbind()
        before[:, :, 0] = start
        score, transition = (
            start.new_zeros(draws, count),
            start.new_zeros(draws, count, times, size, size),
        )
        ctx.work = draws * count, 16 * size * draws * steps.size * cost(layout)
        ctx.arrays = (
            *map(array, (rows, gram, rates, table, kicks)),
            *fixed,
            after.numpy(),
            before.numpy(),
        )
        jump_shares = start.new_zeros(draws, count, times)
        results = score.numpy(), transition.numpy(), jump_shares.numpy()
        share_out(_forward, threads(*ctx.work), ctx.arrays, noise, results)
        ctx.mark_non_differentiable(after, before, transition, jump_shares)
        return score, after, before, transition, jump_shares

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, seed: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        workers = threads(*ctx.work, is_summed=True)
        grads = [np.zeros((workers, *part.shape)) for part in ctx.arrays[:5]]
        by_start = np.zeros_like(ctx.arrays[-1][:, :, 0])
        longest = int(np.diff(ctx.arrays[10], prepend=0).max())
        share_out(_backward, workers, ctx.arrays, array(seed), tuple(grads), by_start, longest)
        return (
            *(torch.from_numpy(grad.sum(0)) for grad in grads),
            torch.from_numpy(by_start),
            None,
            None,
        )


@inner
def _at(table: Array, draw: int, sequence: int, time: int) -> tuple[int, int, int]:
    """An index of the first three axes, of which any may be 1 and stand for all."""
    draws, sequences, times = table.shape[:3]
    return min(draw, draws - 1), min(sequence, sequences - 1), min(time, times - 1)


@inner
def _add(source: Array, target: Array) -> None:
    for i in range(len(source)):
        target[i] += source[i]


@entry
def _forward(shared: Any, noise: Array, results: Any, worker: int, workers: int) -> None:
    table, layout, kernel, rule, size = shared[3], shared[5], shared[6], shared[7], shared[5][0]
    work, other = memory(layout, kernel, *rule), np.zeros((size + 1, size))
    notes = np.zeros((2, table.shape[3], table.shape[4]))
    _filter(shared, noise, results, (work, other, notes), worker, workers)


@inner
def _filter(shared: Any, noise: Array, results: Any, room: Any, worker: int, workers: int) -> None:
    (score, transition, jump_shares), (work, other, notes) = results, room
    rows, gram, rates, table, kicks = shared[:5]
    steps, inputs, ends, y, used, family, rare, after, before = shared[8:]
    draws, sequences, times, _, size = after.shape
    for job in range(
        draws * sequences * worker // workers, draws * sequences * (worker + 1) // workers
    ):
        d, n = job // sequences, job % sequences
        drawn = Drawn(rows[d], gram[d], rates[d])
        for k in range(times):
            predicted, now, slope = before[d, n, k], after[d, n, k], transition[d, n, k]
            for i in range(size):
                slope[i, i] = 1
            if k:
                copy_into(after[d, n, k - 1], predicted)
                first, taken = ends[n, k - 1], ends[n, k] - ends[n, k - 1]
                if taken and len(kicks):
                    _add(kicks[d, n, first], predicted[0])
                for j in range(taken + 1 if taken else 0):
                    h, weight = shares(j, taken, steps[n, first])
                    stage(
                        drawn,
                        work,
                        predicted[0],
                        predicted[1:],
                        inputs[n, first + max(j - 1, 0)],
                        h,
                        weight,
                    )
                    if h != 0:
                        extend_transition(work, slope)
            seen = y[n, k], table[_at(table, d, n, k)], family[n, k]
            chance, added = rare[0][n, k], rare[1][n, k]
            found, share = update_either(predicted, seen, chance, added, rare[2], now, other, notes)
            score[d, n] += found
            if not used[n, k]:
                share = chance
                begin_both(predicted, added, rare[2], now, other)
            if chance > 0:
                merge(now, other, share)
            jump_shares[d, n, k] = share
            if k and len(noise):
                cholesky(now[1:], work.lower)
                for i in range(size):
                    for j in range(size):
                        now[0, i] += work.lower[i, j] * noise[d, n, k, j]
                        now[1 + i, j] = 0


@entry
def _backward(
    shared: Any, seed: Array, grads: Any, by_start: Array, longest: int, worker: int, workers: int
) -> None:
    """`longest` is the most steps between two rows."""
    table, layout, kernel, rule, size = shared[3], shared[5], shared[6], shared[7], shared[5][0]
    notes = np.zeros((2, table.shape[3], table.shape[4]))
    spare, tape = np.zeros((4, size + 1, size)), np.zeros((longest + 1, size + 1, size))
    room = memory(layout, kernel, *rule), notes, spare, np.zeros(size), tape
    _filter_back(shared, seed, grads, by_start, room, worker, workers)


@inner
def _filter_back(
    shared: Any, seed: Array, grads: Any, by_start: Array, room: Any, worker: int, workers: int
) -> None:
    rows, gram, rates, table, kicks = shared[:5]
    steps, inputs, ends, y, used, family, rare, after, before = shared[8:]
    draws, sequences, times, _, size = after.shape
    (work, notes, spare, by_shared, tape), by_table = room, grads[3][worker]
    other, by_other, now, aside = spare[0], spare[1], spare[2], spare[3]
    for job in range(
        draws * sequences * worker // workers, draws * sequences * (worker + 1) // workers
    ):
        d, n = job // sequences, job % sequences
        drawn, by = Drawn(rows[d], gram[d], rates[d]), by_start[d, n]
        grad = Drawn(grads[0][worker, d], grads[1][worker, d], grads[2][worker, d])
        for k in range(times - 1, -1, -1):
            seen, by_row = (
                (y[n, k], table[_at(table, d, n, k)], family[n, k]),
                by_table[_at(table, d, n, k)],
            )
            chance, added = rare[0][n, k], rare[1][n, k]
            share = update_either(before[d, n, k], seen, chance, added, rare[2], now, other, notes)[
                1
            ]
            # A row that is only scored is a side branch, whose gradient joins the main one.
            branch, by_jumped = by if used[n, k] else aside, 0.0
            if chance > 0:
                by_jumped = merge_back(now, other, share, seed[d, n], branch, by_other)
                update_back(other, seen, notes[1], by_jumped, by_other, by_row, by_shared)
            update_back(now, seen, notes[0], seed[d, n] - by_jumped, branch, by_row, by_shared)
            for i in range(size + 1):
                for j in range(size):
                    by[i, j] += aside[i, j] + by_other[i, j]
                    aside[i, j] = by_other[i, j] = 0
            first = ends[n, max(k - 1, 0)]
            taken = ends[n, k] - first
            if not taken:
                continue
            copy_into(after[d, n, k - 1], now)
            if len(kicks):
                _add(kicks[d, n, first], now[0])
            for j in range(taken + 1):
                copy_into(now, tape[j])
                h, weight = shares(j, taken, steps[n, first])
                stage(drawn, work, now[0], now[1:], inputs[n, first + max(j - 1, 0)], h, weight)
            for j in range(taken, -1, -1):
                h, weight = shares(j, taken, steps[n, first])
                if j < taken:
                    copy_into(tape[j], now)
                    stage(drawn, work, now[0], now[1:], inputs[n, first + max(j - 1, 0)], h, weight)
                stage_back(drawn, grad, work, now[0], h, weight, by[0], by[1:])
            if len(kicks):
                _add(by[0], grads[4][worker, d, n, first])
