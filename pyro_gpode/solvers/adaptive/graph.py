"""Run a torch function once, and keep what it did as a graph of operations on single numbers.

Each symbol is an ordinary number from a range that no constant has. So torch itself does all the
indexing, stacking and broadcasting, and only arithmetic has to be caught and written down.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pyro_gpode.errors import UsageError
from pyro_gpode.solvers.adaptive.rules import Op, rules

FIRST_SYMBOL, MOST_NODES = 2.0**126, 2**17
"""Symbols lie evenly between the first and its double, where float32 holds them exactly too."""

_STRUCTURAL = {
    *("select", "slice", "unbind", "split", "split_with_sizes", "stack", "cat", "index", "roll"),
    *(
        "view",
        "_unsafe_view",
        "squeeze",
        "unsqueeze",
        "expand",
        "permute",
        "transpose",
        "t",
        "flip",
    ),
    *("clone", "detach", "alias", "copy_", "index_put_", "index_select", "repeat", "squeeze_"),
    *("zeros_like", "ones_like", "empty_like", "full_like", "new_zeros", "new_ones", "new_full"),
    *("new_empty", "constant_pad_nd", "fill_", "zero_", "diagonal", "unsqueeze_"),
}
"""Torch's operations that move numbers about, or that only look at their shape."""


class UntraceableError(Exception):
    """The function does something that the graph has no operation for."""


class Graph(NamedTuple):
    """Nodes come in this order: the leaves that vary, the other leaves, constants, the nodes that
    follow from those two alone, and then the nodes that vary."""

    nodes: np.ndarray
    """`(node, 3)`: the operation and its two operands."""
    constants: np.ndarray
    """A first value for each node."""
    outputs: np.ndarray
    first_fixed: int
    first_varying: int


def traced(function: Callable[[Tensor, Tensor], Tensor], varying: int, fixed: int) -> Graph:
    """The function takes two vectors: numbers that vary along a solve, and those that do not."""
    recorder = _Recorder(varying, fixed)
    leaves = recorder.symbols(np.arange(varying + fixed))
    try:
        with torch.no_grad(), recorder:
            result = function(leaves[:varying], leaves[varying:])
    except (IndexError, UsageError):  # the function runs on numbers, so the symbols are the cause
        raise UntraceableError("it indexes by values that vary") from None
    return recorder.graph(recorder.nodes_of(result).ravel())


class _Recorder(TorchDispatchMode):
    def __init__(self, varying: int, fixed: int) -> None:
        super().__init__()
        self.leaves = varying + fixed
        self.nodes = [(Op.LEAF, 0, 0)] * self.leaves
        self.varies = [True] * varying + [False] * fixed
        self.values: dict[int, float] = {}
        self.known: dict[Any, int] = {}
        self.rules = rules(self.apply, self.constant)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which spares importing torch's compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if any(tensor.requires_grad for tensor in tensors):
            raise UntraceableError("it uses a tensor that is learned")
        if "generator" in str(func._schema) or name.startswith("rand"):
            raise UntraceableError("it draws random numbers")
        if name in _STRUCTURAL or not any(self._holds_symbols(tensor) for tensor in tensors):
            return func(*args, **kwargs)
        if name == "_to_copy":
            if not (kwargs.get("dtype") or args[0].dtype).is_floating_point:
                raise UntraceableError("it rounds to whole numbers")
            return args[0].clone()
        rule = self.rules.get(name.removesuffix("_"))
        if rule is None or kwargs.get("rounding_mode"):
            raise UntraceableError(f"it uses torch's {name}")
        if name in ("sum", "mean", "prod"):
            nodes = rule(self.nodes_of(args[0]), *args[1:])
        else:
            options = {key: self.nodes_of(kwargs[key]) for key in kwargs.keys() & {"alpha"}}
            nodes = rule(*(None if arg is None else self.nodes_of(arg) for arg in args), **options)
        return args[0].copy_(self.symbols(nodes)) if name.endswith("_") else self.symbols(nodes)

    def symbols(self, nodes: np.ndarray) -> Tensor:
        return torch.tensor(FIRST_SYMBOL * (1 + np.asarray(nodes, float) / MOST_NODES))

    def nodes_of(self, value: Any) -> np.ndarray:
        def node(number: float) -> int:
            if FIRST_SYMBOL <= number < 2 * FIRST_SYMBOL:
                return round((number / FIRST_SYMBOL - 1) * MOST_NODES)
            return self.constant(number)

        numbers = value.tolist() if isinstance(value, Tensor) else value
        return np.vectorize(node, otypes=[int])(np.array(numbers, float))

    def constant(self, number: float) -> int:
        if ("constant", number) not in self.known:
            self.values[len(self.nodes)] = number
        return self._node(("constant", number), (Op.LEAF, 0, 0), False)

    def apply(self, op: Op, first: Any, second: Any = None) -> np.ndarray:
        """To arrays of nodes, which broadcast."""

        def one(a: int, b: int) -> int:
            left, right = self.values.get(a), self.values.get(b)
            if (op in (Op.ADD, Op.SUB) and right == 0) or (
                op in (Op.MUL, Op.DIV, Op.POW) and right == 1
            ):
                return a
            if (op == Op.ADD and left == 0) or (op == Op.MUL and left == 1):
                return b
            if op == Op.MUL and 0 in (left, right):
                return self.constant(0.0)
            if op == Op.POW and right in (2, 3):
                return int(self.apply(Op.MUL, a, self.apply(Op.POW, a, self.constant(right - 1))))
            return self._node((op, a, b), (op, a, b), self.varies[a] or self.varies[b])

        return np.vectorize(one, otypes=[int])(first, first if second is None else second)

    def graph(self, outputs: np.ndarray) -> Graph:
        """Without the nodes that no output needs."""
        is_needed = np.arange(len(self.nodes)) < self.leaves
        is_needed[outputs] = True
        for node in reversed(range(self.leaves, len(self.nodes))):
            is_needed[list(self.nodes[node][1:])] |= is_needed[node]
        table = np.array(self.nodes, np.int64)
        kinds = np.where(table[:, 0] == Op.LEAF, 0, 1 + np.array(self.varies))
        order = np.flatnonzero(is_needed)[np.argsort(kinds[is_needed], kind="stable")]
        place = np.zeros(len(table), np.int64)
        place[order] = np.arange(len(order))
        table[:, 1:] = place[table[:, 1:]]
        constants = np.array([self.values.get(node, 0.0) for node in order])
        first_fixed, first_varying = map(int, np.searchsorted(kinds[order], [1, 2]))
        return Graph(table[order], constants, place[outputs], first_fixed, first_varying)

    def _node(self, key: Any, node: tuple[Op, int, int], varies: bool) -> int:
        if key not in self.known:
            if len(self.nodes) == MOST_NODES:
                raise UntraceableError("it is too large")
            self.known[key] = len(self.nodes)
            self.nodes.append(node)
            self.varies.append(varies)
        return self.known[key]

    @staticmethod
    def _holds_symbols(tensor: Tensor) -> bool:
        return tensor.is_floating_point() and bool(
            ((tensor >= FIRST_SYMBOL) & (tensor < 2 * FIRST_SYMBOL)).any()
        )
