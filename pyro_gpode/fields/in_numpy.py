"""Run a function that calls NumPy on its tensors. Its gradients come from finite differences."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

NUDGE = 1e-4
"""Relative to each value. It is long enough for a function that rounds to single precision."""

LEAST_SIZE = 1e-3
"""A value counts as at least this share of the largest of its kind, so that 0 is nudged too."""


class Mixed(Tensor):
    """A tensor that NumPy's functions take and give back, so the two libraries mix freely."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.__array_function__(getattr(ufunc, method), (), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = tree_map_only(Tensor, lambda t: t.numpy(force=True), (args, kwargs))
        return tree_map_only(
            (np.ndarray, np.generic),
            lambda array: torch.tensor(np.array(array), device=self.device).as_subclass(Mixed),
            function(*args, **kwargs),
        )


def evaluated(function: Callable[..., Any], vectors: list[Tensor], named: dict[str, Tensor]) -> Any:
    """`function(*vectors, **named)` without gradients, as a tensor if it gives an array."""
    vectors, named = tree_map_only(
        Tensor, lambda t: t.detach().as_subclass(Mixed), (vectors, named)
    )
    with np.errstate(all="ignore"):  # like torch, it answers a wild state with NaN
        value = function(*vectors, **named)
    if isinstance(value, np.ndarray | np.generic):
        return torch.tensor(np.array(value))
    return value.as_subclass(Tensor) if isinstance(value, Tensor) else value


def differentiable(
    function: Callable[..., Any],
    vectors: list[Tensor],
    named: dict[str, Tensor],
    fixed: Collection[str],
) -> Any:
    """As `evaluated`, with first derivatives by all arguments but the `fixed` ones.

    The `vectors` are `(..., coordinate)`, and the `named` numbers broadcast with their `...`.
    """
    vectors, named = tree_map_only(Tensor, Tensor.double, (vectors, named))
    value = evaluated(function, vectors, named)
    if not (isinstance(value, Tensor) and torch.is_grad_enabled()):
        return value
    has_last_axis = bool(vectors) and value.dim() == vectors[0].dim()

    def term(argument: Tensor, moved: Callable[[Tensor], Tensor]) -> Tensor:
        """It is 0, and has the function's slope in this argument as its own."""
        sizes = argument.detach().abs().nan_to_num(0, 0)
        step = NUDGE * (sizes + LEAST_SIZE * (float(sizes.max()) or 1))
        above, below, nothing = (
            moved(step) - value,
            value - moved(-step),
            argument - argument.detach(),
        )
        change = nothing / step
        return _steady(above, below) * (change[..., None] if has_last_axis else change)

    def by_coordinate(place: int, unit: Tensor) -> Callable[[Tensor], Tensor]:
        def moved(step: Tensor) -> Tensor:
            nudged = list(vectors)
            nudged[place] = vectors[place].detach() + step[..., None] * unit
            return evaluated(function, nudged, named)

        return moved

    def by_name(name: str) -> Callable[[Tensor], Tensor]:
        return lambda step: evaluated(
            function, vectors, named | {name: named[name].detach() + step}
        )

    total = value
    for place, vector in enumerate(vectors):
        for k, unit in enumerate(torch.eye(vector.shape[-1]).to(vector)):
            if vector.requires_grad:
                total = total + term(vector[..., k], by_coordinate(place, unit))
    for name, number in named.items():
        if number.requires_grad and name not in fixed:
            total = total + term(number, by_name(name))
    return total


def _steady(above: Tensor, below: Tensor) -> Tensor:
    """The mean of two one-sided differences. If one crosses a jump or an edge, the other."""
    agree = (above - below).abs() <= torch.minimum(above.abs(), below.abs())
    smaller = torch.where((above.abs() < below.abs()) | below.isnan(), above, below)
    return torch.where(agree, (above + below) / 2, smaller).nan_to_num(0, 0, 0)
