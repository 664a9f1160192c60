"""Entrywise arithmetic. Activations that JAX spells out are put together again, since bounds
have rules for the whole and a final softmax must be found."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxtrust_converters.jax._emitter import (
    Emitter,
    NoRuleError,
    Stored,
    Tensor,
    as_parameter,
    is_plain,
    scalar_of,
)

Rule = Callable[..., Tensor]


def _same(name: str) -> Rule:
    return lambda emit, *inputs, **_: emit.op(name, *inputs)


def _swapped(name: str) -> Rule:
    return lambda emit, a, b, **_: emit.op(name, b, a)


def _logical(name: str, op: str) -> Rule:
    def rule(emit: Emitter, a: Tensor, b: Tensor, **_: Any) -> Tensor:
        if a.dtype != bool:
            raise NoRuleError(f"`{name}` of integers")
        return emit.op(op, a, b)

    return rule


def _not(emit: Emitter, x: Tensor, **_: Any) -> Tensor:
    if x.dtype != bool:
        raise NoRuleError("`not` of integers")
    return emit.op("equal", x, False)


def _add(emit: Emitter, a: Tensor, b: Tensor, **_: Any) -> Tensor:
    """An array of the user's that is added straight to a layer's output is that layer's bias."""
    for x, other in ((a, b), (b, a)):
        if emit.origin(x).settings.get("num_outputs") == math.prod(other.shape):
            as_parameter(other, "zeros")
    return emit.op("add", a, b)


def _sub(emit: Emitter, a: Tensor, b: Tensor, **_: Any) -> Tensor:
    log = emit.origin(b)
    if log.op == "log" and (found := _normalised(emit, a, log.inputs[0])):
        return emit.op("log_softmax", found[0], axis=found[1])
    return emit.op("sub", a, b)


def _div(emit: Emitter, a: Tensor, b: Tensor, **_: Any) -> Tensor:
    exp = emit.origin(a)
    if exp.op == "exp" and (found := _normalised(emit, exp.inputs[0], b)):
        return emit.op("softmax", found[0], axis=found[1])
    if scalar_of(a) == 1 and (logit := _behind_sigmoid(emit, b)):
        return emit.broadcast(emit.op("sigmoid", logit), np.broadcast_shapes(a.shape, b.shape))
    return emit.op("div" if jnp.issubdtype(a.dtype, jnp.floating) else "quotient", a, b)


def _normalised(emit: Emitter, x: Tensor, total: Tensor) -> tuple[Tensor, int] | None:
    """If `total` is `exp(x)` summed over one axis, gives `x` without its shift, and that axis."""
    summed = emit.origin(total)
    if summed.op != "sum" or len(summed.settings["axes"]) != 1:
        return None
    exp, shifted = emit.origin(summed.inputs[0]), emit.origin(x)
    if exp.op != "exp" or exp.inputs[0] != x:
        return None
    (axis,) = summed.settings["axes"]
    if shifted.op == "sub" and shifted.inputs[0].shape == x.shape:
        largest = emit.origin(shifted.inputs[1])
        if largest.op == "max" and largest.settings["axes"] == (axis,):
            return shifted.inputs[0], axis
    return x, axis


def _behind_sigmoid(emit: Emitter, total: Tensor) -> Tensor | None:
    """Gives `x` if `total` is `1 + exp(-x)`."""
    added = emit.origin(total)
    for one, other in (added.inputs, added.inputs[::-1]) if added.op == "add" else ():
        exp = emit.origin(other)
        if scalar_of(one) == 1 and exp.op == "exp" and other.shape == total.shape:
            negated = emit.origin(exp.inputs[0])
            return negated.inputs[0] if negated.op == "neg" else emit.op("neg", exp.inputs[0])
    return None


def _max(emit: Emitter, a: Tensor, b: Tensor, *, out_shape: tuple[int, ...], **_: Any) -> Tensor:
    for x, other in ((a, b), (b, a)):
        if x.shape == out_shape and scalar_of(other) == -np.inf:
            return x
        if x.shape == out_shape and scalar_of(other) == 0:
            return emit.op("relu", x)
    return emit.op("maximum", a, b)


def _select(emit: Emitter, which: Tensor, *cases: Tensor, **params: Any) -> Tensor:
    if which.dtype != bool:
        raise NoRuleError("`select_n` by an integer")
    if (fixed := scalar_of(which)) is not None:
        return cases[int(fixed)]
    (no, yes), test = cases, emit.origin(which)
    # A choice can drop a NaN, where an extreme passes it on.
    if test.op in ("less", "less_equal") and not emit.may_be_nan(which):
        small, large = test.inputs
        if _alike(yes, large) and _alike(no, small):
            return _max(emit, yes, no, **params)
        if _alike(yes, small) and _alike(no, large):
            return emit.op("minimum", yes, no)
        # A clip written as two choices: the inner one has raised `x` to a floor under the limit.
        inner, limit = emit.origin(no), scalar_of(yes)
        if inner.op == "maximum" and limit is not None and _alike(yes, small):
            floor = scalar_of(inner.inputs[0])
            if inner.inputs[1] == large and floor is not None and floor <= limit:
                return emit.op("minimum", yes, no)
    if test.op in ("less", "less_equal") and yes.dtype.kind == "f":
        small, large = test.inputs
        for zero, x, above, below in ((small, large, yes, no), (large, small, no, yes)):
            if scalar_of(zero) == 0 and above == x and (slope := _factor(emit, below, x)):
                return emit.op("leaky_relu", x, slope=slope)
    return emit.op("where", which, yes, no)


def _alike(a: Tensor, b: Tensor) -> bool:
    return a == b or (scalar_of(a) is not None and scalar_of(a) == scalar_of(b))


def _factor(emit: Emitter, product: Tensor, x: Tensor) -> float | None:
    made = emit.origin(product)
    if made.op != "mul" or x not in made.inputs:
        return None
    return scalar_of(made.inputs[1 - made.inputs.index(x)])


def _convert(emit: Emitter, x: Tensor, *, new_dtype: Any, **_: Any) -> Tensor:
    dtype = np.dtype(new_dtype)
    if dtype.kind == "c":
        raise NoRuleError("complex numbers")
    if isinstance(x, Stored) and is_plain(x) and dtype != x.dtype:
        return Stored(x.array.astype(dtype), x.is_users)
    return emit.cast(x, dtype)


def _integer_pow(emit: Emitter, x: Tensor, *, y: int, **_: Any) -> Tensor:
    if y in (2, 3):
        return emit.op("mul", x, x if y == 2 else emit.op("mul", x, x))
    return emit.op("pow", x, y)


def _round(emit: Emitter, x: Tensor, *, rounding_method: Any, **_: Any) -> Tensor:
    if rounding_method.name != "TO_NEAREST_EVEN":
        raise NoRuleError("`round` away from zero")
    return emit.op("round", x)


RULES: dict[str, Rule] = {
    **{
        name: _same(name)
        for name in (
            *("abs", "ceil", "cos", "erf", "exp", "floor", "log", "mul", "neg", "pow", "sign"),
            *("sin", "sqrt", "tanh"),
        )
    },
    "add": _add,
    "add_any": _same("add"),
    "and": _logical("and", "minimum"),
    "clamp": lambda emit, low, x, high, **_: emit.op("minimum", emit.op("maximum", x, low), high),
    "convert_element_type": _convert,
    "div": _div,
    "eq": _same("equal"),
    "erfc": lambda emit, x, **_: emit.op("sub", 1, emit.op("erf", x)),
    "exp2": lambda emit, x, **_: emit.op("pow", 2, x),
    "expm1": lambda emit, x, **_: emit.op("sub", emit.op("exp", x), 1),
    "ge": _swapped("less_equal"),
    "gt": _swapped("less"),
    "integer_pow": _integer_pow,
    "is_finite": lambda emit, x, **_: emit.op("less", emit.op("abs", x), np.inf),
    "le": _same("less_equal"),
    "log1p": lambda emit, x, **_: emit.op("log", emit.op("add", x, 1)),
    "logistic": _same("sigmoid"),
    "lt": _same("less"),
    "max": _max,
    "min": _same("minimum"),
    "ne": lambda emit, a, b, **_: _not(emit, emit.op("equal", a, b)),
    "not": _not,
    "or": _logical("or", "maximum"),
    "round": _round,
    "rsqrt": lambda emit, x, **_: emit.op("div", 1, emit.op("sqrt", x)),
    "select_n": _select,
    "square": lambda emit, x, **_: emit.op("mul", x, x),
    "sub": _sub,
}
