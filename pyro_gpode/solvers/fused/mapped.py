"""The compiled twin of a `FieldMap` that is affine.

Its row holds, for each output, the `zeros`, the slopes and the other levels. Then come `M`, the
affine part that is added after the map, and the changes of sign of each image.
"""

from typing import Any

import torch
from torch import Tensor

from pyro_gpode.fields.field_map import FieldMap
from pyro_gpode.solvers.fused.runtime import inner
from pyro_gpode.solvers.fused.simd import shift

Pointer = Any


def pack(field_map: FieldMap, added: Tensor) -> Tensor:
    """`(1, number)`. `added` is `(argument + 1, output)`."""
    zeros = torch.where(field_map.per_capita, field_map.zeros, 0)
    parts = zeros, *field_map.affine_levels, field_map.mixing(zeros), added, field_map.flips
    return torch.cat([part.flatten().to(added) for part in parts])[None]


@inner
def level(row: Pointer, x: Pointer, output: int, outputs: int) -> float:
    return row[outputs + output] * (x[output] - row[output]) + row[2 * outputs + output]


@inner
def mixing(row: Pointer, outputs: int) -> Pointer:
    return shift(row, 3 * outputs)


@inner
def flips(row: Pointer, image: int, width: int, outputs: int) -> Pointer:
    return shift(row, outputs * (4 + outputs + width) + image * width)


@inner
def apply(row: Pointer, x: Pointer, raw: Pointer, out: Pointer, width: int, outputs: int) -> None:
    """Write the rates to `out`, from the mean over the images in `raw`."""
    matrix, added = mixing(row, outputs), shift(row, outputs * (3 + outputs))
    for o in range(outputs):
        value = added[width * outputs + o]
        for i in range(width):
            value += added[i * outputs + o] * x[i]
        for j in range(outputs):
            value += matrix[o * outputs + j] * (level(row, x, j, outputs) * raw[j])
        out[o] = value


@inner
def apply_back(
    row: Pointer, x: Pointer, raw: Pointer, seed: Pointer, dx: Pointer, width: int, outputs: int
) -> None:
    """Write the gradient by `x` to `dx`, and that by `raw` over it."""
    matrix, added = mixing(row, outputs), shift(row, outputs * (3 + outputs))
    for i in range(width):
        dx[i] = 0
        for o in range(outputs):
            dx[i] += added[i * outputs + o] * seed[o]
    for j in range(outputs):
        adjoint = 0.0
        for o in range(outputs):
            adjoint += matrix[o * outputs + j] * seed[o]
        dx[j] += adjoint * raw[j] * row[outputs + j]
        raw[j] = adjoint * level(row, x, j, outputs)
