"""A drawn field as a graph, and its solution as a function that torch can differentiate."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import fields, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_gpode.fields.drawn import DrawnField, Function, Known, Part
from pyro_gpode.solvers.adaptive.graph import Graph, UntraceableError, traced
from pyro_gpode.solvers.adaptive.tableaux import EXPLICIT, IMPLICIT
from pyro_gpode.solvers.grid import Clock
from pyro_gpode.solvers.schedule import Schedule

MOST_KEPT = 32

AGREEMENT = 1e-3
"""Between a graph and its function, which may round in float32."""

_GRAPHS: dict[Hashable, Graph | str] = {}
"""By the structure of their fields; or why there is none."""


def graph_of(field: DrawnField, size: int, inputs: int, clock: Clock) -> Graph | str:
    """Or what keeps the field from having one. Its leaves are as `loops` lists them, where the held
    values are the inputs and their slopes, and the parameters are the parts' tensors."""
    if any(isinstance(part, Function) for part in field.parts):
        return "a kernel or term of your own"
    # A user's function may read a global that has changed since it was traced.
    probes = [_probed(part, size + inputs + clock.size) for part in field.parts]
    key = tuple(map(_structure, field.parts)), field.order, size, inputs, clock, *probes
    if key not in _GRAPHS:
        if len(_GRAPHS) >= MOST_KEPT:
            del _GRAPHS[next(iter(_GRAPHS))]
        _GRAPHS[key] = _traced(field, size, inputs, clock)
    return _GRAPHS[key]


def solve(
    graph: Graph,
    field: DrawnField,
    state: Tensor,
    schedule: Schedule,
    tolerance: float,
    max_step: float,
) -> Tensor:
    """`(draw, row, time, state)`. A path that blows up is NaN from there on."""
    columns = [state.new_zeros(*state.shape[:2], 0).double()]
    for part in field.parts:
        for name, tensor in _tensors(part):
            leading = _leading(part, name)
            count = math.prod(tensor.shape[leading:])
            by_row = tensor.reshape(*(*tensor.shape[:leading], 1, 1)[:2], count)
            columns.append(by_row.double().expand(*state.shape[:2], -1))
    held = torch.cat([schedule.inputs.double(), schedule.slopes], -1)
    kicks = field.kicks(schedule.doses, len(state))
    kicks = state.new_zeros(0, 0, 0, 0) if kicks is None else kicks
    fixed = graph, (EXPLICIT, IMPLICIT), (tolerance, max_step, field.positive), _array(schedule.t)
    learned = held, state.double(), kicks.double(), torch.cat(columns, -1)
    return _Solution.apply(fixed, *learned).to(state)


class _Solution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, fixed: tuple[Any, ...], *learned: Tensor) -> Tensor:
        from pyro_gpode.solvers.adaptive import loops  # Numba is slow to import
        from pyro_gpode.solvers.fused.runtime import share_out, threads

        (draws, rows, size), times = learned[1].shape, learned[0].shape[1]
        context.problem = *fixed, *map(_array, learned)
        paths, context.steps = np.empty((draws, rows, times, size)), np.empty((draws, rows), int)
        context.workers = threads(draws * rows, draws * rows * times * len(fixed[0].nodes))
        share_out(loops.forward, context.workers, context.problem, paths, context.steps)
        return torch.from_numpy(paths)

    @staticmethod
    def backward(context: Any, *pulls: Tensor) -> tuple[Tensor | None, ...]:
        from pyro_gpode.solvers.adaptive import loops
        from pyro_gpode.solvers.fused.runtime import share_out

        by_paths, (held, _, kicks, parameters) = _array(pulls[0]), context.problem[-4:]
        out = (
            np.zeros_like(by_paths),
            np.zeros((len(by_paths), *held.shape)),
            np.zeros_like(parameters),
        )
        share_out(loops.backward, context.workers, context.problem, by_paths, context.steps, out)
        by_states, by_held, by_parameters = map(torch.from_numpy, out)
        by_start, by_kicks = (
            by_states[:, :, 0] + pulls[0][:, :, 0],
            by_states if len(kicks) else None,
        )
        return None, by_held.sum(0), by_start, by_kicks, by_parameters


def _traced(field: DrawnField, size: int, inputs: int, clock: Clock) -> Graph | str:
    shapes = [
        {
            name: (1,) * _leading(part, name) + t.shape[_leading(part, name) :]
            for name, t in _tensors(part)
        }
        for part in field.parts
    ]
    sizes = [math.prod(shape) for own in shapes for shape in own.values()]

    def rate(varying: Tensor, fixed: Tensor) -> Tensor:
        state, time, since, held, slopes = varying[None].split([size, 1, 1, inputs, inputs], -1)
        values = iter(fixed.split(sizes))
        parts = tuple(
            replace(part, **{name: next(values).view(shape) for name, shape in own.items()})
            for part, own in zip(field.parts, shapes, strict=True)
        )
        seen = clock.extend(held + since * slopes, time[0])
        return DrawnField({"all": parts}, 1, field.order)(state[None], seen)

    varying = size + 2 + 2 * inputs
    try:
        graph = traced(rate, varying, sum(sizes))
    except UntraceableError as error:
        return f"physics that cannot be traced, since {error}"
    # Tracing cannot see what is done outside torch, as in NumPy.
    leaves = _ordinary(varying + sum(sizes)).to(next(_tensors(field.parts[0]))[1])
    with torch.no_grad():
        expected = _array(rate(leaves[:varying], leaves[varying:])).ravel()
    slack = AGREEMENT * np.nan_to_num(abs(expected), posinf=0).max()
    if not np.allclose(_evaluated(graph, _array(leaves)), expected, AGREEMENT, slack, True):
        return "physics that cannot be traced, since it computes outside torch"
    return graph


def _evaluated(graph: Graph, leaves: np.ndarray) -> np.ndarray:
    from pyro_gpode.solvers.adaptive import loops

    values = np.concatenate([leaves, graph.constants[len(leaves) :]])
    loops.evaluate(graph, values)
    return values[graph.outputs]


@torch.no_grad()
def _probed(part: Part, arguments: int) -> bytes:
    if not isinstance(part, Known):
        return b""
    values = _ordinary(arguments + part.parameters.shape[-1])[None, None].to(part.parameters)
    return part.rate(values[..., :arguments], values[..., arguments:]).numpy().tobytes()


@cache
@torch.inference_mode(False)
def _ordinary(count: int) -> Tensor:
    """Positive numbers with no relation between them."""
    return torch.tensor(np.random.default_rng(0).uniform(0.2, 0.8, count))


def _tensors(part: Part) -> Iterator[tuple[str, Tensor]]:
    values = ((own.name, getattr(part, own.name)) for own in fields(part))
    return ((name, value) for name, value in values if isinstance(value, Tensor))


def _leading(part: Part, name: str) -> int:
    """How many of the tensor's axes, of the draws and the rows, come before its own."""
    return {"reach": 0, "ceiling": 0, "parameters": 2}.get(name, 1)


def _structure(part: Part) -> tuple[Any, ...]:
    values = ((own.name, getattr(part, own.name)) for own in fields(part))
    return type(part), *(
        v.shape[_leading(part, k) :] if isinstance(v, Tensor) else v for k, v in values
    )


def _array(tensor: Tensor) -> np.ndarray:
    return np.array(tensor.detach().numpy(), float, order="C")
