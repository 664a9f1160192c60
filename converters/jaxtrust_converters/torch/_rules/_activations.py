"""Activations, lowered to ops with bound rules wherever that is exact."""

from typing import Any

from jaxtrust.core import UnsupportedError
from jaxtrust_converters.torch._emitter import Emitter
from jaxtrust_converters.torch._rules._arguments import Rule, axis_of
from jaxtrust_converters.torch._tensors import Tensor

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _times(emit: Emitter, x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else emit.op("mul", x, factor)


def _hardtanh(emit: Emitter, x: Tensor, min_val: float = 0, max_val: float = 6) -> Tensor:
    x = emit.op("relu", x) if min_val == 0 else emit.op("maximum", x, min_val)
    return emit.op("minimum", x, max_val)


def _hardsigmoid(emit: Emitter, x: Tensor) -> Tensor:
    return emit.op("div", _hardtanh(emit, emit.op("add", x, 3)), 6)


def _leaky_relu(emit: Emitter, x: Tensor, negative_slope: float) -> Tensor:
    return emit.op("leaky_relu", x, slope=float(negative_slope))


def _rrelu(
    emit: Emitter, x: Tensor, lower: float, upper: float, training: bool, generator: Any
) -> Tensor:
    if training:
        raise UnsupportedError("in train mode")
    return _leaky_relu(emit, x, (lower + upper) / 2)


def _prelu(emit: Emitter, x: Tensor, weight: Tensor) -> Tensor:
    if weight.shape not in ((), (1,)):
        weight = emit.reshape(weight, weight.shape + (1,) * (len(x.shape) - 2))
    below = emit.op("mul", emit.op("relu", emit.op("neg", x)), weight)
    return emit.op("sub", emit.op("relu", x), below)


def _elu(
    emit: Emitter, x: Tensor, alpha: float, scale: float = 1, input_scale: float = 1
) -> Tensor:
    if input_scale == 1:
        return _times(emit, emit.op("elu", x, alpha=float(alpha)), scale)
    inner = emit.op("mul", emit.op("minimum", x, 0), input_scale)
    below = emit.op("mul", emit.op("sub", emit.op("exp", inner), 1), alpha)
    return _times(emit, emit.op("add", emit.op("relu", x), below), scale)


def _softplus(emit: Emitter, x: Tensor, beta: float, threshold: float) -> Tensor:
    scaled = _times(emit, x, beta)
    smooth = _times(emit, emit.op("softplus", scaled), 1 / beta if beta else float("inf"))
    return emit.op("where", emit.op("less", threshold, scaled), x, smooth)


def _glu(emit: Emitter, x: Tensor, dim: int) -> Tensor:
    axis = axis_of(dim, x)
    half = x.shape[axis] // 2
    gate = emit.op("sigmoid", emit.slice(x, axis, half, 2 * half))
    return emit.op("mul", emit.slice(x, axis, 0, half), gate)


def _softshrink(emit: Emitter, x: Tensor, lambd: float) -> Tensor:
    above, below = (emit.op("relu", emit.op("sub", y, lambd)) for y in (x, emit.op("neg", x)))
    return emit.op("sub", above, below)


def _hardshrink(emit: Emitter, x: Tensor, lambd: float) -> Tensor:
    return emit.op("where", emit.op("less_equal", emit.op("abs", x), lambd), 0, x)


def _threshold(emit: Emitter, x: Tensor, threshold: float, value: float) -> Tensor:
    if threshold == value:
        return emit.op("maximum", x, value)
    return emit.op("where", emit.op("less_equal", x, threshold), value, x)


RULES: dict[str, Rule] = {
    "celu": lambda emit, x, alpha: _elu(emit, x, alpha, input_scale=1 / alpha),
    "elu": _elu,
    "gelu": lambda emit, x, approximate: emit.op("gelu", x, approximate=approximate == "tanh"),
    "glu": _glu,
    "hardshrink": _hardshrink,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda emit, x: emit.op("mul", x, _hardsigmoid(emit, x)),
    "hardtanh": _hardtanh,
    "leaky_relu": _leaky_relu,
    "log_sigmoid": lambda emit, x: emit.op("neg", emit.op("softplus", emit.op("neg", x))),
    "mish": lambda emit, x: emit.op("mul", x, emit.op("tanh", emit.op("softplus", x))),
    "prelu": _prelu,
    "relu": lambda emit, x: emit.op("relu", x),
    "relu6": _hardtanh,
    "rrelu": _rrelu,
    "selu": lambda emit, x: _elu(emit, x, _SELU_ALPHA, _SELU_SCALE),
    "silu": lambda emit, x: emit.op("mul", x, emit.op("sigmoid", x)),
    "softplus": _softplus,
    "softshrink": _softshrink,
    "threshold": _threshold,
}
