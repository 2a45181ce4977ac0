"""The graph's few operations, and torch's arithmetic in terms of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import IntEnum
from functools import partial, reduce
from typing import Any

import numpy as np

Nodes = Any
"""An array of the numbers of nodes."""


class Op(IntEnum):
    LEAF = 0
    ADD = 1
    SUB = 2
    MUL = 3
    DIV = 4
    POW = 5
    MAXIMUM = 6
    MINIMUM = 7
    GT = 8
    GATE = 9
    """The second operand where the first is not 0, and else 0, whatever the second may be."""
    EXP = 10
    LOG = 11
    SQRT = 12
    SIN = 13
    COS = 14
    TANH = 15
    ATAN = 16
    FLOOR = 17


def rules(apply: Callable[..., Nodes], constant: Callable[[float], int]) -> dict[str, Any]:
    """By the name of torch's operation. `apply` adds nodes to the graph. Truth is 1, and else 0."""
    plain = {op.name.lower(): partial(apply, op) for op in Op if op not in (Op.LEAF, Op.GATE)}
    add, sub, mul, div = (plain[name] for name in ("add", "sub", "mul", "div"))
    exp, log, gt, maximum, minimum = (plain[k] for k in ("exp", "log", "gt", "maximum", "minimum"))
    zero, one = constant(0.0), constant(1.0)

    def clamp(x: Nodes, low: Nodes = None, high: Nodes = None) -> Nodes:
        x = x if low is None else maximum(x, low)
        return x if high is None else minimum(x, high)

    def over(combine: Any, x: Nodes, axes: Any = None, keeps: bool = False) -> Nodes:
        for axis in np.atleast_1d(range(x.ndim) if axes in (None, []) else axes):
            x = np.expand_dims(reduce(combine, np.moveaxis(x, axis, 0)), axis)
        return x if keeps else x.squeeze(None if axes in (None, []) else tuple(np.atleast_1d(axes)))

    def mean(x: Nodes, axes: Any = None, keeps: bool = False) -> Nodes:
        total = over(add, x, axes, keeps)
        return div(total, constant(x.size / total.size))

    def product(left: Nodes, right: Nodes) -> Nodes:
        return over(add, mul(left[..., None], right[..., None, :, :]), -2)

    def softplus(x: Nodes, beta: Nodes = one, threshold: Nodes = None) -> Nodes:
        size = maximum(mul(beta, x), sub(zero, mul(beta, x)))
        return add(maximum(x, zero), div(log(add(one, exp(sub(zero, size)))), beta))

    return plain | {
        "add": lambda x, y, alpha=one: add(x, mul(alpha, y)),
        "sub": lambda x, y, alpha=one: sub(x, mul(alpha, y)),
        "rsub": lambda x, y: sub(y, x),
        "addcmul": lambda x, y, z: add(x, mul(y, z)),
        "neg": lambda x: sub(zero, x),
        "abs": lambda x: maximum(x, sub(zero, x)),
        "sign": lambda x: sub(gt(x, zero), gt(zero, x)),
        "reciprocal": lambda x: div(one, x),
        "rsqrt": lambda x: div(one, plain["sqrt"](x)),
        "log1p": lambda x: log(add(one, x)),
        "log10": lambda x: div(log(x), constant(math.log(10))),
        "expm1": lambda x: sub(exp(x), one),
        "tan": lambda x: div(plain["sin"](x), plain["cos"](x)),
        "sigmoid": lambda x: div(add(one, plain["tanh"](div(x, constant(2.0)))), constant(2.0)),
        "ceil": lambda x: sub(zero, plain["floor"](sub(zero, x))),
        "floor_divide": lambda x, y: plain["floor"](div(x, y)),
        "remainder": lambda x, y: sub(x, mul(y, plain["floor"](div(x, y)))),
        "softplus": softplus,
        "relu": lambda x: maximum(x, zero),
        "clamp": clamp,
        "clamp_min": clamp,
        "clamp_max": minimum,
        "lt": lambda x, y: gt(y, x),
        "ge": lambda x, y: sub(one, gt(y, x)),
        "le": lambda x, y: sub(one, gt(x, y)),
        "bitwise_and": minimum,
        "bitwise_or": maximum,
        "bitwise_not": lambda x: sub(one, x),
        "where": lambda c, x, y: add(apply(Op.GATE, c, x), apply(Op.GATE, sub(one, c), y)),
        "sum": partial(over, add),
        "prod": partial(over, mul),
        "mean": mean,
        "mm": product,
        "bmm": product,
        "mv": lambda matrix, vector: over(add, mul(matrix, vector), -1),
        "dot": lambda x, y: over(add, mul(x, y)),
    }
