"""A drawn field as one flat row of numbers for each draw, with its value and its reverse pass.

A row holds the affine matrix, then for every other part its inverse lengthscale, its mixing matrix
if it has one, and its blocks. A block holds 32 inducing points or features, one vector for each
of their coordinates. `layout` is `states, inputs, outputs, parts`, then `kind, blocks, a, b, c`
for each part; for a plain one, `a` is its smoothness. A polynomial's part is as `cubic`
reads it. Last in `layout` come the number of a field map's images, or 0, and where the map
begins in the row. Gradients go to a row of the same form.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_gpode.fields.drawn import Affine, Cubic, DrawnField, Fourier, Radial
from pyro_gpode.solvers.fused import cubic, mapped
from pyro_gpode.solvers.fused.runtime import inner
from pyro_gpode.solvers.fused.simd import (
    LANES,
    accumulate,
    aligned,
    bell,
    cos,
    load,
    root,
    shift,
    sin,
    store,
    total,
    zeros,
)

Pointer = Any
WAVES, LEARNED_WAVES, PLAIN, STRUCTURED, CUBIC = range(5)


def pack(field: DrawnField, like: Tensor, inputs: int) -> tuple[Tensor, np.ndarray]:
    """The rows, `(draw, number)`, and their layout. `like` is `(draw, ..., state)`."""
    draws, states = len(like), like.shape[-1]
    outputs = states // field.order
    inside, outside = field.sides if field.field_map else (field.parts, ())
    matrices = [part.matrix for part in inside if isinstance(part, Affine)]
    affine = (
        sum(matrices[1:], matrices[0])
        if matrices
        else like.new_zeros(1, (states + inputs + 1) * outputs)
    )
    pieces, layout = [_aligned(affine)], [states, states + inputs, outputs, 0]
    for part in inside:
        if isinstance(part, Cubic):
            pieces += [
                _aligned(torch.cat([part.reach, part.ceiling])[None]),
                _aligned(part.weights),
            ]
            layout[3] += 1
            layout += [CUBIC, pieces[-1].shape[1] // LANES, 0, 0, 0]
            continue
        if isinstance(part, Fourier):
            learned = part.frequencies.requires_grad or part.phases.requires_grad
            kind, shape = LEARNED_WAVES if learned else WAVES, (0, 0, 0)
            columns = [part.frequencies, part.amplitudes, part.phases[..., None]]
            pieces.append(_aligned(part.inverse_lengthscale))
        elif isinstance(part, Radial):
            kind, shape = STRUCTURED, part.coefficients
            if part.mixing is None:
                kind, shape = PLAIN, (part.smoothness, 0, 0)
            columns = [part.centres, part.weights]
            pieces.append(_aligned(part.inverse_lengthscale))
            pieces += [] if part.mixing is None else [_aligned(part.mixing)]
        else:
            continue
        pieces.append(blocks(torch.cat([_per_draw(column, draws) for column in columns], -1)))
        layout[3] += 1
        layout += [kind, -(-columns[0].shape[1] // LANES), *shape]
    layout += [
        len(field.field_map.flips) if field.field_map else 0,
        sum(p.shape[1] for p in pieces),
    ]
    if field.field_map is not None:
        added = like.new_zeros(states + inputs + 1, outputs)
        added = sum((part.matrix[0] for part in outside if isinstance(part, Affine)), added)
        pieces.append(_aligned(mapped.pack(field.field_map, added)))
    return torch.cat([_per_draw(piece, draws) for piece in pieces], 1), np.array(layout, np.int64)


def blocks(table: Tensor) -> Tensor:
    """`(draw, item, column)` as flat blocks of `LANES` items. Padding has no weight."""
    if extra := -table.shape[1] % LANES:
        table = pad(table, (0, 0, 0, extra))
    return table.unflatten(1, (-1, LANES)).mT.flatten(1)


def scratch_size(layout: np.ndarray) -> int:
    """Numbers of working memory that `evaluate` and `pull_back` need."""
    return int(3 * LANES * layout[1])


def cost(layout: np.ndarray) -> int:
    """The number of blocks that one evaluation goes through."""
    return (int(layout[5:-2:5].sum()) + 2) * max(1, int(layout[-2]))


def _aligned(values: Tensor) -> Tensor:
    values = values.flatten(1)
    return pad(values, (0, -values.shape[1] % LANES))


def _per_draw(values: Tensor, draws: int) -> Tensor:
    return values if len(values) == draws else values.expand(draws, *values.shape[1:])


@inner
def evaluate(row: Pointer, layout: Pointer, x: Pointer, rate: Pointer, scratch: Pointer) -> None:
    """Write the field at `x`, the state and then the inputs, to `rate`."""
    width, outputs = layout[1], layout[2]
    for o in range(layout[0] - outputs):
        rate[o] = x[outputs + o]
    out = shift(rate, layout[0] - outputs)
    if not layout[4 + 5 * layout[3]]:
        _sum_of_parts(row, layout, x, out, scratch)
        return
    raw = _mean_over_images(row, layout, x, scratch)
    mapped.apply(map_in(row, layout), x, raw, out, width, outputs)


@inner
def map_in(row: Pointer, layout: Pointer) -> Pointer:
    return shift(row, layout[5 + 5 * layout[3]])


@inner
def _mean_over_images(row: Pointer, layout: Pointer, x: Pointer, scratch: Pointer) -> Pointer:
    """It lies in `scratch`, past what the parts use."""
    width, outputs, images = layout[1], layout[2], layout[4 + 5 * layout[3]]
    raw = shift(scratch, (2 * LANES + 8) * width)
    image, value = shift(raw, width), shift(raw, 2 * width)
    for o in range(outputs):
        raw[o] = 0
    for k in range(images):
        flips = mapped.flips(map_in(row, layout), k, width, outputs)
        for i in range(width):
            image[i] = flips[i] * x[i]
        _sum_of_parts(row, layout, image, value, scratch)
        for o in range(outputs):
            raw[o] += flips[o] * value[o] / images
    return raw


@inner
def _sum_of_parts(
    row: Pointer, layout: Pointer, x: Pointer, out: Pointer, scratch: Pointer
) -> None:
    width, outputs = layout[1], layout[2]
    sums, bent = scratch, shift(scratch, LANES * outputs)
    scaled = shift(bent, LANES * outputs)
    for o in range(outputs):
        value = row[width * outputs + o]
        for i in range(width):
            value += row[i * outputs + o] * x[i]
        out[o] = value
    row, has_sums = shift(row, aligned((width + 1) * outputs)), False
    for part in range(layout[3]):
        kind, count = layout[4 + 5 * part], layout[5 + 5 * part]
        if kind == CUBIC:
            cubic.evaluate(row, x, out, scaled, width, outputs)
            row = shift(row, aligned(width + outputs) + LANES * count)
            continue
        for i in range(width):
            scaled[i] = x[i] * row[i]
        row = shift(row, aligned(width))
        if kind == STRUCTURED:
            a, b, c = layout[6 + 5 * part], layout[7 + 5 * part], layout[8 + 5 * part]
            mixing, row = row, shift(row, aligned(outputs * outputs))
            for o in range(outputs):
                store(bent, o, zeros(row))
            for _ in range(count):
                own, along, decay = _geometry(row, scaled, width, outputs)
                outward, straight = a * along * decay, (b - c * own) * decay
                for o in range(outputs):
                    d = scaled[o] - load(row, o)
                    accumulate(bent, o, outward * d + straight * load(row, width + o))
                row = shift(row, LANES * (width + outputs))
            for j in range(outputs):
                value = total(load(bent, j))
                for o in range(outputs):
                    out[o] += mixing[o * outputs + j] * value
            continue
        for o in range(0 if has_sums else outputs):
            store(sums, o, zeros(row))
        has_sums = True
        for _ in range(count):
            if kind == PLAIN:
                height = profile(distance(row, scaled, 0, width), layout[6 + 5 * part])[0]
            else:
                height = cos(_angle(row, scaled, width, outputs))
            for o in range(outputs):
                accumulate(sums, o, height * load(row, width + o))
            row = shift(row, LANES * (width + outputs + (kind != PLAIN)))
    for o in range(outputs if has_sums else 0):
        out[o] += total(load(sums, o))


@inner
def pull_back(
    row: Pointer,
    grad: Pointer,
    layout: Pointer,
    x: Pointer,
    seed: Pointer,
    dx: Pointer,
    scratch: Pointer,
) -> None:
    """Given `seed`, the gradient by the rate, write that by `x` to `dx` and add to `grad`."""
    width, outputs, images = layout[1], layout[2], layout[4 + 5 * layout[3]]
    lead = layout[0] - outputs
    if not images:
        _sum_of_parts_back(row, grad, layout, x, shift(seed, lead), dx, scratch)
    else:
        by_raw = _mean_over_images(row, layout, x, scratch)
        mapped.apply_back(map_in(row, layout), x, by_raw, shift(seed, lead), dx, width, outputs)
        image, adjoint = shift(by_raw, width), shift(by_raw, 2 * width)
        by_image = shift(by_raw, 3 * width)
        for k in range(images):
            flips = mapped.flips(map_in(row, layout), k, width, outputs)
            for i in range(width):
                image[i] = flips[i] * x[i]
            for o in range(outputs):
                adjoint[o] = flips[o] * by_raw[o] / images
            _sum_of_parts_back(row, grad, layout, image, adjoint, by_image, scratch)
            for i in range(width):
                dx[i] += flips[i] * by_image[i]
    for o in range(lead):
        dx[outputs + o] += seed[o]


@inner
def _sum_of_parts_back(
    row: Pointer,
    grad: Pointer,
    layout: Pointer,
    x: Pointer,
    adjoint: Pointer,
    dx: Pointer,
    scratch: Pointer,
) -> None:
    width, outputs = layout[1], layout[2]
    sums, bent = scratch, shift(scratch, LANES * width)
    scaled = shift(bent, LANES * outputs)
    mixed = shift(scaled, width)
    for i in range(width):
        value = row[i * outputs] * adjoint[0]
        for o in range(1, outputs):
            value += row[i * outputs + o] * adjoint[o]
        dx[i] = value
        for o in range(outputs):
            grad[i * outputs + o] += x[i] * adjoint[o]
    for o in range(outputs):
        grad[width * outputs + o] += adjoint[o]
    at = aligned((width + 1) * outputs)
    for part in range(layout[3]):
        kind, count, inverse = layout[4 + 5 * part], layout[5 + 5 * part], at
        if kind == CUBIC:
            cubic.pull_back(shift(row, at), shift(grad, at), x, adjoint, dx, scaled, width, outputs)
            at += aligned(width + outputs) + LANES * count
            continue
        for i in range(width):
            scaled[i] = x[i] * row[inverse + i]
            store(sums, i, zeros(row))
        at += aligned(width)
        if kind == STRUCTURED:
            a, b, c = layout[6 + 5 * part], layout[7 + 5 * part], layout[8 + 5 * part]
            mixing, at = at, at + aligned(outputs * outputs)
            for j in range(outputs):
                store(bent, j, zeros(row))
                mixed[j] = 0
                for o in range(outputs):
                    mixed[j] += row[mixing + o * outputs + j] * adjoint[o]
            for _ in range(count):
                block, change = shift(row, at), shift(grad, at)
                _structured_back(block, change, scaled, mixed, sums, bent, width, outputs, a, b, c)
                at += LANES * (width + outputs)
            for j in range(outputs):
                value = total(load(bent, j))
                for o in range(outputs):
                    grad[mixing + o * outputs + j] += adjoint[o] * value
        elif kind == PLAIN:
            for _ in range(count):
                block, change = shift(row, at), shift(grad, at)
                height, fall = profile(distance(block, scaled, 0, width), layout[6 + 5 * part])
                slope = fall * _weights_back(block, change, adjoint, height, width, outputs)
                centres_back(block, change, scaled, sums, slope, 0, width)
                at += LANES * (width + outputs)
        else:
            for _ in range(count):
                block, change = shift(row, at), shift(grad, at)
                angle = _angle(block, scaled, width, outputs)
                slope = (
                    -1
                    * sin(angle)
                    * _weights_back(block, change, adjoint, cos(angle), width, outputs)
                )
                for i in range(width):
                    accumulate(sums, i, slope * load(block, i))
                if kind == LEARNED_WAVES:
                    accumulate(change, width + outputs, slope)
                    for i in range(width):
                        accumulate(change, i, slope * scaled[i])
                at += LANES * (width + outputs + 1)
        for i in range(width):
            value = total(load(sums, i))
            dx[i] += value * row[inverse + i]
            grad[inverse + i] += value * x[i]


@inner
def distance(block: Pointer, scaled: Pointer, start: int, stop: int) -> Any:
    """The squared distance to a block of centres, over some of the coordinates."""
    squares = zeros(block)
    for i in range(start, stop):
        d = scaled[i] - load(block, i)
        squares = squares + d * d
    return squares


@inner
def profile(squares: Any, smoothness: int) -> Any:
    """As `drawn.profile`."""
    if smoothness == 0:
        height = bell(squares)
        return height, height
    r = root(smoothness * squares)
    decay = bell(2 * r)
    if smoothness == 3:
        return (1 + r) * decay, 3 * decay
    return (1 + r + (1 / 3) * r * r) * decay, (5 / 3) * (1 + r) * decay


@inner
def centres_back(
    block: Pointer,
    change: Pointer,
    scaled: Pointer,
    sums: Pointer,
    slope: Any,
    start: int,
    stop: int,
) -> None:
    """Pass the gradient by `-|d|^2 / 2` on to the centres and to the scaled point."""
    for i in range(start, stop):
        push = slope * (scaled[i] - load(block, i))
        accumulate(change, i, push)
        store(sums, i, load(sums, i) - push)


@inner
def _angle(block: Pointer, scaled: Pointer, width: int, outputs: int) -> Any:
    angle = load(block, width + outputs)
    for i in range(width):
        angle = angle + scaled[i] * load(block, i)
    return angle


@inner
def _geometry(block: Pointer, scaled: Pointer, width: int, outputs: int) -> Any:
    own, along = zeros(block), zeros(block)
    for o in range(outputs):
        d = scaled[o] - load(block, o)
        own, along = own + d * d, along + d * load(block, width + o)
    return own, along, bell(own + distance(block, scaled, outputs, width))


@inner
def _weights_back(
    block: Pointer, change: Pointer, adjoint: Pointer, height: Any, width: int, outputs: int
) -> Any:
    by_height = zeros(block)
    for o in range(outputs):
        by_height = by_height + adjoint[o] * load(block, width + o)
        accumulate(change, width + o, adjoint[o] * height)
    return by_height


@inner
def _structured_back(
    block: Pointer,
    change: Pointer,
    scaled: Pointer,
    adjoint: Pointer,
    sums: Pointer,
    bent: Pointer,
    width: int,
    outputs: int,
    a: int,
    b: int,
    c: int,
) -> None:
    own, along, decay = _geometry(block, scaled, width, outputs)
    adjoint_d, adjoint_v = zeros(block), zeros(block)
    for o in range(outputs):
        adjoint_d = adjoint_d + adjoint[o] * (scaled[o] - load(block, o))
        adjoint_v = adjoint_v + adjoint[o] * load(block, width + o)
    outward, straight, across = a * along * decay, (b - c * own) * decay, a * adjoint_d * decay
    slope = outward * adjoint_d + straight * adjoint_v
    inward = slope + 2 * c * adjoint_v * decay
    for o in range(outputs):
        d, v = scaled[o] - load(block, o), load(block, width + o)
        accumulate(bent, o, outward * d + straight * v)
        accumulate(change, width + o, across * d + straight * adjoint[o])
        by_d = across * v + outward * adjoint[o] - inward * d
        accumulate(sums, o, by_d)
        store(change, o, load(change, o) - by_d)
    centres_back(block, change, scaled, sums, slope, outputs, width)
