"""The compiled twin of `drawn.Cubic`. `row` holds its reach and ceiling, and then its weights."""

from typing import Any

from pyro_gpode.solvers.fused.runtime import inner
from pyro_gpode.solvers.fused.simd import aligned, shift

Pointer = Any


@inner
def evaluate(
    row: Pointer, x: Pointer, out: Pointer, scratch: Pointer, width: int, outputs: int
) -> None:
    """Add its value at `x` to `out`."""
    sums = _sums(row, x, scratch, width, outputs)
    for o in range(outputs):
        out[o] += min(max(sums[o], -row[width + o]), row[width + o])


@inner
def pull_back(
    row: Pointer,
    grad: Pointer,
    x: Pointer,
    seed: Pointer,
    dx: Pointer,
    scratch: Pointer,
    width: int,
    outputs: int,
) -> None:
    """Given `seed`, the gradient by its value, add to those by the weights and by `x`."""
    entries, adjoint = scratch, _sums(row, x, scratch, width, outputs)
    by_entries, at = shift(adjoint, outputs), aligned(width + outputs)
    for o in range(outputs):
        adjoint[o] = seed[o] if abs(adjoint[o]) < row[width + o] else 0
    for i in range(width + 1):
        by_entries[i] = 0
    for i in range(width + 1):
        for j in range(i, width + 1):
            for k in range(j, width + 1):
                value, by_value = entries[i] * entries[j] * entries[k], 0.0
                for o in range(outputs):
                    by_value += adjoint[o] * row[at + o]
                    grad[at + o] += adjoint[o] * value
                by_entries[i] += by_value * entries[j] * entries[k]
                by_entries[j] += by_value * entries[i] * entries[k]
                by_entries[k] += by_value * entries[i] * entries[j]
                at += outputs
    for i in range(width):
        if abs(x[i]) < row[i]:
            dx[i] += by_entries[1 + i]


@inner
def _sums(row: Pointer, x: Pointer, scratch: Pointer, width: int, outputs: int) -> Pointer:
    """Before the ceiling. They lie in `scratch`, after the entries of `[1, x]`."""
    entries, sums, at = scratch, shift(scratch, width + 1), aligned(width + outputs)
    entries[0] = 1
    for i in range(width):
        entries[1 + i] = min(max(x[i], -row[i]), row[i])
    for o in range(outputs):
        total, weight = 0.0, shift(row, at + o)
        for i in range(width + 1):  # by Horner's rule
            quadratic = 0.0
            for j in range(i, width + 1):
                linear = 0.0
                for k in range(j, width + 1):
                    linear += entries[k] * weight[0]
                    weight = shift(weight, outputs)
                quadratic += entries[j] * linear
            total += entries[i] * quadratic
        sums[o] = total
    return sums
