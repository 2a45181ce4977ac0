"""A drawn field as a graph, and its solution as a function that torch can differentiate."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import fields, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_gpode.fields.drawn import DrawnField, Function, Known, Part, ordinary_values
from pyro_gpode.fields.watching import Transcript
from pyro_gpode.solvers.adaptive.graph import Graph, UntraceableError, traced
from pyro_gpode.solvers.adaptive.legs import Legs, seen_within
from pyro_gpode.solvers.adaptive.tableaux import EXPLICIT, IMPLICIT
from pyro_gpode.solvers.grid import Clock

MOST_KEPT = 32

_GRAPHS: dict[Hashable, Graph | str] = {}
"""By the structure of their fields; or why there is none."""


def graph_of(field: DrawnField, size: int, inputs: int, clock: Clock) -> Graph | str:
    """Or what keeps the field from having one. Its leaves are as `loops` lists them, where the held
    values are those of `Legs`, and the parameters are the parts' tensors."""
    if any(isinstance(part, Function) for part in field.parts):
        return "a kernel or term of your own"
    # The drawn parameters must stay out of the transcript, or no two draws would share a graph.
    probes = [_probe(p, size + inputs + clock.size) for p in field.parts if isinstance(p, Known)]
    with torch.no_grad(), Transcript() as transcript:
        for probe in probes:
            probe()
    if transcript.leaves_torch:
        return "physics that cannot be traced, since it calls NumPy"
    # A user's function may read a variable that has changed since it was traced.
    stated = field.field_map, _are_mapped(field)
    structure = tuple(map(_structure, field.parts)), stated
    key = structure, field.order, size, inputs, clock, *transcript.lines
    if key not in _GRAPHS:
        if len(_GRAPHS) >= MOST_KEPT:
            del _GRAPHS[next(iter(_GRAPHS))]
        _GRAPHS[key] = _traced(field, size, inputs, clock)
    return _GRAPHS[key]


def solve(
    graph: Graph,
    field: DrawnField,
    state: Tensor,
    legs: Legs,
    tolerance: float,
    max_step: float,
) -> Tensor:
    """As `in_torch.solve`."""
    columns = [state.new_zeros(*state.shape[:2], 0).double()]
    for part in field.parts:
        for name, tensor in _tensors(part):
            leading = _leading(part, name)
            count = math.prod(tensor.shape[leading:])
            by_row = tensor.reshape(*(*tensor.shape[:leading], 1, 1)[:2], count)
            columns.append(by_row.double().expand(*state.shape[:2], -1))
    kicks = state.new_zeros(0, 0, 0, 0) if legs.kicks is None else legs.kicks
    fixed = graph, (EXPLICIT, IMPLICIT), (tolerance, max_step, field.positive), _array(legs.t)
    learned = legs.held, state.double(), kicks.double(), torch.cat(columns, -1)
    return _Solution.apply(fixed, *learned).to(state)


class _Solution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, fixed: tuple[Any, ...], *learned: Tensor) -> Tensor:
        from pyro_gpode.solvers.adaptive import loops  # Numba is slow to import
        from pyro_gpode.solvers.fused.runtime import share_out, threads

        (draws, rows, size), times = learned[1].shape, learned[0].shape[2]
        context.problem = *fixed, *map(_array, learned)
        paths, context.steps = np.empty((draws, rows, times, size)), np.empty((draws, rows), int)
        context.workers = threads(draws * rows, draws * rows * times * len(fixed[0].nodes))
        share_out(loops.forward, context.workers, context.problem, paths, context.steps)
        return torch.from_numpy(paths)

    @staticmethod
    def backward(context: Any, *adjoints: Tensor) -> tuple[Tensor | None, ...]:
        from pyro_gpode.solvers.adaptive import loops
        from pyro_gpode.solvers.fused.runtime import share_out

        by_paths, (held, _, kicks, parameters) = _array(adjoints[0]), context.problem[-4:]
        out = (
            np.zeros_like(by_paths),
            np.zeros_like(held),
            np.zeros_like(parameters),
        )
        share_out(loops.backward, context.workers, context.problem, by_paths, context.steps, out)
        by_states, by_held, by_parameters = map(torch.from_numpy, out)
        by_start, by_kicks = (
            by_states[:, :, 0] + adjoints[0][:, :, 0],
            by_states if len(kicks) else None,
        )
        return None, by_held, by_start, by_kicks, by_parameters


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
        state, time, since, held = varying[None].split([size, 1, 1, 2 * inputs + 2], -1)
        values = iter(fixed.split(sizes))
        parts = tuple(
            replace(part, **{name: next(values).view(shape) for name, shape in own.items()})
            for part, own in zip(field.parts, shapes, strict=True)
        )
        seen = seen_within(held, clock, time[0], since[0])
        terms: dict[str, tuple[Part, ...]] = {
            str(place): (part,) for place, part in enumerate(parts)
        }
        mapped = frozenset(compress(terms, _are_mapped(field)))
        one = DrawnField(terms, 1, field.order, field_map=field.field_map, mapped=mapped)
        return one(state[None], seen)

    try:
        return traced(rate, size + 2 * inputs + 4, sum(sizes))
    except UntraceableError as error:
        return f"physics that cannot be traced, since {error}"


def _are_mapped(field: DrawnField) -> tuple[bool, ...]:
    return tuple(name in field.mapped for name, parts in field.terms.items() for _ in parts)


def _probe(part: Known, arguments: int) -> Callable[[], Tensor]:
    values = ordinary_values(arguments + part.parameters.shape[-1])[None, None]
    values = values.to(part.parameters.dtype)
    return partial(part.rate, values[..., :arguments], values[..., arguments:])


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
