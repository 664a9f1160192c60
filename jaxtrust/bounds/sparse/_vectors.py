"""A numba type for `LANES` float32 numbers that one instruction works on, and its arithmetic.

LLVM's own vectoriser does not keep a block's sums in registers. A number stands for a vector of
copies, and a comparison gives a mask for `where`.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import llvmlite.binding
import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 32 if llvmlite.binding.get_host_cpu_features().get("avx512f") else 16
"""So that eight vectors fit the registers of AVX-512, and not many more than those of others."""

Vector = Any

_FLOATS, _INTEGERS = (ir.VectorType(each, LANES) for each in (ir.FloatType(), ir.IntType(32)))
_DOUBLES, _BITS = (ir.VectorType(each, LANES) for each in (ir.DoubleType(), ir.IntType(1)))


class _Lanes(types.Type):
    def __init__(self, name: str) -> None:
        super().__init__(f"jaxtrust.{name}{LANES}")
        self.is_mask = name == "mask"


@register_model(_Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Lanes) -> None:
        super().__init__(manager, kind, _BITS if kind.is_mask else _FLOATS)


_VECTOR, _MASK = _Lanes("vector"), _Lanes("mask")


def _define(fn: Any, count: int, result: Any, build_fn: Callable[..., Any]) -> None:
    """Gives `fn` a meaning on `count` arguments: vectors and masks, or numbers beside one."""

    def type_of(*kinds: Any) -> Any:
        return result if any(isinstance(kind, _Lanes) for kind in kinds) else None

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        return build_fn(builder, *(_as_lanes(context, builder, *pair) for pair in pairs))

    # numba reads the number of arguments off the signature.
    typers = (lambda a: type_of(a), lambda a, b: type_of(a, b), lambda a, b, c: type_of(a, b, c))
    type_callable(fn)(lambda _: typers[count - 1])
    lower_builtin(fn, _Lanes, *[types.Any] * (count - 1))(lower)
    if count == 2:
        lower_builtin(fn, types.Number, _Lanes)(lower)


def _instruction(result: Any = _VECTOR) -> Callable[[Callable[..., Any]], Any]:
    """Makes a function for compiled code, whose callers leave out the builder."""

    def decorate(build_fn: Callable[..., Any]) -> Any:
        _define(build_fn, build_fn.__code__.co_argcount - 1, result, build_fn)
        return build_fn

    return decorate


def _as_lanes(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if isinstance(kind, _Lanes):
        return value
    number, zero = context.cast(builder, value, kind, types.float32), ir.IntType(32)(0)
    first = builder.insert_element(_FLOATS(ir.Undefined), number, zero)
    return builder.shuffle_vector(first, first, _INTEGERS(None))


def _call(name: str, builder: Any, value: Any) -> Any:
    kind = ir.FunctionType(_FLOATS, [_FLOATS])
    fn = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32")
    return builder.call(fn, [value])


def _arithmetic(name: str, builder: Any, a: Any, b: Any) -> Any:
    return getattr(builder, name)(a, b, flags=("contract",))


def _comparison(sign: str, builder: Any, a: Any, b: Any) -> Any:
    return builder.fcmp_ordered(sign, a, b)


def _extreme(sign: str, builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(sign, a, b), a, b)


for _word, _name in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _prefix in ("", "i"):
        _fn = getattr(operator, _prefix + _word)
        _define(_fn, 2, _VECTOR, functools.partial(_arithmetic, _name))
_define(operator.lt, 2, _MASK, functools.partial(_comparison, "<"))
_define(operator.gt, 2, _MASK, functools.partial(_comparison, ">"))
_define(operator.and_, 2, _MASK, lambda builder, a, b: builder.and_(a, b))
_define(operator.neg, 1, _VECTOR, lambda builder, a: builder.fneg(a))
_define(abs, 1, _VECTOR, functools.partial(_call, "fabs"))


@_instruction()
def where(builder: Any, mask: Any, a: Any, b: Any) -> Any:
    """Gives `a` in the lanes of `mask`, and `b` in the others."""
    return builder.select(mask, a, b)


@_instruction()
def minimum(builder: Any, a: Any, b: Any) -> Any:
    """Gives the smaller of each pair, or `b` if one is NaN."""
    return _extreme("<", builder, a, b)


@_instruction()
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """Gives the larger of each pair, or `b` if one is NaN."""
    return _extreme(">", builder, a, b)


@_instruction()
def sqrt(builder: Any, a: Any) -> Any:
    """Gives the square roots."""
    return _call("sqrt", builder, a)


@_instruction()
def floor(builder: Any, a: Any) -> Any:
    """Rounds down to whole numbers."""
    return _call("floor", builder, a)


@_instruction()
def power_of_two(builder: Any, exponent: Any) -> Any:
    """Gives `2 ** exponent`, for whole exponents from -126 to 127."""
    biased = builder.add(builder.fptosi(exponent, _INTEGERS), _INTEGERS([127] * LANES))
    return builder.bitcast(builder.shl(biased, _INTEGERS([23] * LANES)), _FLOATS)


@_instruction()
def exponent_of(builder: Any, a: Any) -> Any:
    """Gives `floor(log2(a))`, for positive numbers that are not denormal."""
    biased = builder.lshr(builder.bitcast(a, _INTEGERS), _INTEGERS([23] * LANES))
    return builder.sitofp(builder.sub(biased, _INTEGERS([127] * LANES)), _FLOATS)


@_instruction(types.boolean)
def in_any_lane(builder: Any, mask: Any) -> Any:
    """Whether the mask has a lane."""
    word = ir.IntType(LANES)
    return builder.icmp_unsigned("!=", builder.bitcast(mask, word), word(0))


def _row(context: Any, builder: Any, signature: Any, arguments: Any, kind: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    index = context.cast(builder, arguments[1], signature.args[1], types.intp)
    start = builder.gep(data, [builder.mul(index, index.type(LANES))])
    return builder.bitcast(start, kind.as_pointer())


def _intrinsic(fn: Callable[..., Any]) -> Any:
    return numba.extending.intrinsic(fn)


@_intrinsic
def copies(_: Any, number: Any) -> Any:
    """Gives a number in every lane."""
    return _VECTOR(number), lambda context, builder, _, given: _as_lanes(
        context, builder, given[0], number
    )


@_intrinsic
def get(_: Any, rows: Any, index: Any) -> Any:
    """Gives a row of a float32 array of `LANES` columns."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_row(context, builder, signature, arguments, _FLOATS), align=4)

    return _VECTOR(rows, types.intp), build


@_intrinsic
def put(_: Any, rows: Any, index: Any, vector: Any) -> Any:
    """Sets such a row."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _row(context, builder, signature, arguments, _FLOATS), align=4)

    return types.void(rows, types.intp, _VECTOR), build


@_intrinsic
def accumulate(_: Any, rows: Any, index: Any, vector: Any) -> Any:
    """Adds to a row of a float64 array of `LANES` columns."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        place = _row(context, builder, signature, arguments, _DOUBLES)
        total = builder.fadd(builder.load(place, align=8), builder.fpext(arguments[2], _DOUBLES))
        builder.store(total, place, align=8)

    return types.void(rows, types.intp, _VECTOR), build
