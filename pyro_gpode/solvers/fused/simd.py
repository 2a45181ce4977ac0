"""Many numbers at a time, and raw pointers, for Numba.

Our loops are too short for the automatic vectorizer, which guards each with overlap checks and a
scalar remainder. LLVM lowers these explicit vectors to whatever instructions the CPU has.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from numpy.polynomial import Chebyshev, Polynomial

from pyro_gpode.solvers.fused.runtime import inner

LANES = 32
"""Two AVX-512 registers of float32, which halves the cost of the short loops around them."""
_FLAGS = ("contract",)


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, LANES))


def _intrinsic(typer: Callable[..., Any]) -> Any:
    return intrinsic(typer)


@_intrinsic
def address(_: Any, array: Any, offset: Any) -> Any:
    """A pointer into a contiguous array, which the caller must keep alive."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])

    return types.CPointer(array.dtype)(array, types.intp), emit


@_intrinsic
def shift(_: Any, pointer: Any, offset: Any) -> Any:
    """The pointer `offset` numbers further on."""
    return pointer(pointer, types.intp), lambda c, builder, s, args: builder.gep(args[0], [args[1]])


def _slot(context: Any, builder: Any, pointer: Any, args: Any) -> Any:
    vector = context.get_value_type(Vector(pointer.dtype))
    place = builder.gep(args[0], [builder.mul(args[1], args[1].type(LANES))])
    return builder.bitcast(place, vector.as_pointer())


@_intrinsic
def load(_: Any, pointer: Any, index: Any) -> Any:
    """The `index`-th vector at a pointer."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = context.get_value_type(signature.return_type)
        return builder.load(_slot(context, builder, pointer, args), align=4, typ=kind)

    return Vector(pointer.dtype)(pointer, types.intp), emit


@_intrinsic
def store(_: Any, pointer: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _slot(context, builder, pointer, args), align=4)

    return types.void(pointer, types.intp, value), emit


@_intrinsic
def accumulate(_: Any, pointer: Any, index: Any, value: Any) -> Any:
    """Add to the `index`-th vector at a pointer."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        slot = _slot(context, builder, pointer, args)
        old = builder.load(slot, align=4, typ=args[2].type)
        builder.store(builder.fadd(old, args[2], flags=_FLAGS), slot, align=4)

    return types.void(pointer, types.intp, value), emit


@_intrinsic
def zeros(_: Any, pointer: Any) -> Any:
    """A zero vector of the pointer's precision."""
    kind = Vector(pointer.dtype)
    return kind(pointer), lambda context, b, s, a: _constant(context.get_value_type(kind), 0.0)


@_intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, width = args[0], LANES
        while width > 1:
            width //= 2
            low, high = (_shuffle(builder, value, range(s, s + width)) for s in (0, width))
            value = builder.fadd(low, high)
        return builder.extract_element(value, ir.IntType(32)(0))

    return vector.dtype(vector), emit


def _shuffle(builder: Any, value: Any, lanes: Any) -> Any:
    mask = ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), list(lanes))
    return builder.shuffle_vector(value, value, mask)


def _constant(kind: Any, value: float) -> Any:
    return ir.Constant(kind, [kind.element(value)] * LANES)


def _define(function: Any, instruction: str) -> None:
    """Give vectors an arithmetic operator. A scalar operand takes the vector's precision."""

    @_intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        kind = left if isinstance(left, Vector) else right

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            operands = []
            for value, given in zip(args, signature.args, strict=True):
                if not isinstance(given, Vector):
                    scalar = context.cast(builder, value, given, kind.dtype)
                    empty = ir.Constant(context.get_value_type(kind), ir.Undefined)
                    value = builder.insert_element(empty, scalar, ir.IntType(32)(0))
                    value = _shuffle(builder, value, [0] * LANES)
                operands.append(value)
            return getattr(builder, instruction)(*operands, flags=_FLAGS)

        return kind(left, right), emit

    @overload(function)
    def _(left: Any, right: Any) -> Any:
        if isinstance(left, Vector) or isinstance(right, Vector):

            def compute(left: Any, right: Any) -> Any:
                return apply(left, right)

            return compute
        return None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")


def _polynomial(builder: Any, x: Any, function: Any, domain: list[float], bits: int) -> Any:
    """Evaluate the Chebyshev interpolant of `function`, to about the precision of `x`."""
    fit = Chebyshev.interpolate(function, 6 if bits == 32 else 11, domain).convert(kind=Polynomial)
    value = _constant(x.type, float(fit.coef[-1]))
    for coefficient in fit.coef[-2::-1]:
        product = builder.fmul(value, x, flags=_FLAGS)
        value = builder.fadd(product, _constant(x.type, float(coefficient)), flags=_FLAGS)
    return value


def _call(builder: Any, function: str, x: Any, bits: int) -> Any:
    name, kind = f"llvm.{function}.v{LANES}f{bits}", ir.FunctionType(x.type, [x.type])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [x])


def _split(builder: Any, x: Any, factor: float, bits: int) -> tuple[Any, Any]:
    """`factor * x` as a whole number and a remainder in [-1/2, 1/2]."""
    scaled = builder.fmul(x, _constant(x.type, factor))
    whole = _call(builder, "rint", scaled, bits)
    return whole, builder.fsub(scaled, whole)


@_intrinsic
def bell(_: Any, vector: Any) -> Any:
    """`exp(-x / 2)` for `x >= 0`. It levels off at 2e-22, well clear of subnormal numbers."""
    bits = vector.dtype.bitwidth

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cap = _constant(args[0].type, 100.0)
        x = builder.select(builder.fcmp_ordered("<", args[0], cap), args[0], cap)
        whole, rest = _split(builder, x, -0.5 / math.log(2), bits)
        integers = ir.VectorType(ir.IntType(bits), LANES)
        bias, mantissa = (127, 23) if bits == 32 else (1023, 52)
        exponent = builder.add(builder.fptosi(whole, integers), _constant(integers, bias))
        power = builder.bitcast(builder.shl(exponent, _constant(integers, mantissa)), x.type)
        return builder.fmul(power, _polynomial(builder, rest, np.exp2, [-0.5, 0.5], bits))

    return vector(vector), emit


@_intrinsic
def root(_: Any, vector: Any) -> Any:
    """The square root."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "sqrt", args[0], vector.dtype.bitwidth)

    return vector(vector), emit


def _wave(odd: bool) -> Any:
    def of_square(square: np.ndarray) -> np.ndarray:
        turns = np.sqrt(square)
        return 2 * np.pi * np.sinc(2 * turns) if odd else np.cos(2 * np.pi * turns)

    @_intrinsic
    def wave(_: Any, vector: Any) -> Any:
        bits = vector.dtype.bitwidth

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            turns = _split(builder, args[0], 0.5 / math.pi, bits)[1]
            even = _polynomial(builder, builder.fmul(turns, turns), of_square, [0, 0.25], bits)
            return builder.fmul(even, turns, flags=_FLAGS) if odd else even

        return vector(vector), emit

    return wave


sin, cos = _wave(odd=True), _wave(odd=False)


@inner
def aligned(count: int) -> int:
    """Rounded up to whole vectors."""
    return (count + LANES - 1) // LANES * LANES
