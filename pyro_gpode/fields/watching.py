"""Look on while a user's function runs, to learn what it does besides giving its value."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

WAYS_OUT = {"numpy", "array", "tolist", "dlpack", "data_ptr"}
"""The methods by which a tensor's numbers go where torch cannot follow them."""


class Watch(TorchFunctionMode):
    """In here, each call of torch is passed to `note`, under its name without underscores."""

    leaves_torch = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        result = func(*args, **kwargs)
        self.leaves_torch |= name in WAYS_OUT
        self.note(name, [*args, *kwargs.values()], result)
        return result

    def note(self, name: str, arguments: list[Any], result: Any) -> None:
        """For a subclass."""


class Transcript(Watch):
    """Every call, with the values that came from elsewhere than earlier calls.

    It changes if a number that the function reads from outside does, also one that makes no
    difference at the point where the function is called.
    """

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[Hashable] = []
        self._results: dict[int, tuple[int, Tensor]] = {}
        """By their identity, with their number. Holding them keeps that identity their own."""

    def note(self, name: str, arguments: list[Any], result: Any) -> None:
        self.lines.append((name, self._written(arguments)))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, Tensor):
                self._results.setdefault(id(tensor), (len(self._results), tensor))

    def _written(self, value: Any) -> Hashable:
        if isinstance(value, Tensor) and id(value) in self._results:
            return "result", self._results[id(value)][0]
        if isinstance(value, Tensor):
            return value.requires_grad, self._written(value.numpy(force=True))
        if isinstance(value, np.ndarray):
            return value.shape, value.tobytes()
        if isinstance(value, tuple | list):
            return tuple(map(self._written, value))
        return repr(value)


def leaves_torch(function: Callable[[], Any]) -> bool:
    with Watch() as watch:
        function()
    return watch.leaves_torch
