"""Arithmetic, comparisons and activations."""

import functools
import math
from typing import Literal

import numpy as np

from jaxtrust.models import Value
from jaxtrust_converters.onnx._emitter import Emitter, Known, Tensor
from jaxtrust_converters.onnx._rules._arguments import Flag, Rule
from jaxtrust_converters.onnx._tensors import dtype_of


def _direct(name: str) -> Rule:
    return lambda emit, *inputs: emit.op(name, *inputs)


def _swapped(name: str) -> Rule:
    return lambda emit, a, b: emit.op(name, b, a)


def _chained(name: str) -> Rule:
    return lambda emit, *inputs: functools.reduce(functools.partial(emit.op, name), inputs)


def divide(emit: Emitter, a: Tensor, b: Tensor | float) -> Tensor:
    """Divides as ONNX does: integers round towards zero."""
    return emit.op("div" if a.dtype.kind == "f" else "quotient", a, b)


def _mean(emit: Emitter, *inputs: Tensor) -> Tensor:
    return divide(emit, functools.reduce(functools.partial(emit.op, "add"), inputs), len(inputs))


def _pow(emit: Emitter, base: Tensor, exponent: Tensor) -> Tensor:
    is_square = isinstance(exponent, Known) and not exponent.shape and exponent.array == 2
    if is_square and base.dtype.kind == "f":
        # Older exports spell layer norm with this, and only the product has a bound rule.
        return emit.op("mul", base, base)
    inexact = base.dtype.kind != "f" and exponent.dtype.kind == "f"
    dtype = exponent.dtype if inexact else base.dtype
    return emit.cast(emit.op("pow", emit.cast(base, dtype), emit.cast(exponent, dtype)), base.dtype)


def _mod(emit: Emitter, a: Tensor, b: Tensor, *, fmod: Flag = 0) -> Tensor:
    return emit.op("fmod" if fmod else "mod", a, b)


def _cast(emit: Emitter, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "") -> Tensor:
    del saturate, round_mode  # they concern 8-bit floats
    return emit.cast(x, dtype_of(to, "The result of a Cast"))


def _cast_like(
    emit: Emitter, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = ""
) -> Tensor:
    del saturate, round_mode
    return emit.cast(x, like.dtype)


def _clip(
    emit: Emitter, x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None
) -> Tensor:
    if any(isinstance(end, Tensor) and math.prod(end.shape) != 1 for end in (min, max)):
        raise ValueError("`min` and `max` must be single numbers")
    if min is not None:
        low = min.array if isinstance(min, Known) else min
        at_zero = not isinstance(low, Value) and np.ndim(low) == 0 and low == 0
        x = emit.op("relu", x) if at_zero else emit.op("maximum", x, min)
    return x if max is None else emit.op("minimum", x, max)


def _leaky_relu(emit: Emitter, x: Tensor, *, alpha: float = float(np.float32(0.01))) -> Tensor:
    return emit.op("leaky_relu", x, slope=alpha)


def _prelu(emit: Emitter, x: Tensor, slope: Tensor) -> Tensor:
    below = emit.op("mul", emit.op("relu", emit.op("neg", x)), emit.weight(slope))
    return emit.op("sub", emit.op("relu", x), below)


def _thresholded_relu(emit: Emitter, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return emit.op("where", emit.op("less", alpha, x), x, 0)


def _elu(emit: Emitter, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return emit.op("elu", x, alpha=alpha)


def _selu(
    emit: Emitter,
    x: Tensor,
    *,
    alpha: float = 1.6732631921768188,
    gamma: float = 1.0507010221481323,
) -> Tensor:
    return emit.op("mul", _elu(emit, x, alpha=alpha), gamma)


def _celu(emit: Emitter, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    below = emit.op("sub", emit.op("exp", emit.op("div", emit.op("minimum", x, 0), alpha)), 1)
    return emit.op("add", emit.op("relu", x), emit.op("mul", below, alpha))


def _gelu(emit: Emitter, x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return emit.op("gelu", x, approximate=approximate == "tanh")


def _hard_sigmoid(
    emit: Emitter, x: Tensor, *, alpha: float = float(np.float32(0.2)), beta: float = 0.5
) -> Tensor:
    return _clip(emit, emit.op("add", emit.op("mul", x, alpha), beta), 0, 1)


def _swish(emit: Emitter, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return emit.op("mul", x, emit.op("sigmoid", x if alpha == 1 else emit.op("mul", x, alpha)))


_SAME_NAME = (
    *("Abs", "Ceil", "Cos", "Equal", "Erf", "Exp", "Floor", "Less", "Log", "Mul", "Neg", "Relu"),
    *("Round", "Sigmoid", "Sign", "Sin", "Softplus", "Sqrt", "Sub", "Tanh", "Where"),
)

RULES: dict[str, Rule] = {
    **{name: _direct(name.lower()) for name in _SAME_NAME},
    "And": _direct("minimum"),
    "Cast": _cast,
    "CastLike": _cast_like,
    "Celu": _celu,
    "Clip": _clip,
    "Div": divide,
    "Elu": _elu,
    "Gelu": _gelu,
    "Greater": _swapped("less"),
    "GreaterOrEqual": _swapped("less_equal"),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda emit, x: emit.op("mul", x, _hard_sigmoid(emit, x, alpha=1 / 6)),
    "LeakyRelu": _leaky_relu,
    "LessOrEqual": _direct("less_equal"),
    "Max": _chained("maximum"),
    "Mean": _mean,
    "Min": _chained("minimum"),
    "Mish": lambda emit, x: emit.op("mul", x, emit.op("tanh", emit.op("softplus", x))),
    "Mod": _mod,
    "Not": lambda emit, x: emit.op("equal", x, False),
    "Or": _direct("maximum"),
    "Pow": _pow,
    "PRelu": _prelu,
    "Reciprocal": lambda emit, x: emit.op("div", 1, x),
    "Selu": _selu,
    "Softsign": lambda emit, x: emit.op("div", x, emit.op("add", emit.op("abs", x), 1)),
    "Sum": _chained("add"),
    "Swish": _swish,
    "ThresholdedRelu": _thresholded_relu,
    "Xor": lambda emit, a, b: emit.op("equal", emit.op("equal", a, b), False),
}
