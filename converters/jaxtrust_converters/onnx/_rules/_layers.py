"""Dense layers, normalisations and dropout, lowered so that they can be trained again."""

import math
from typing import Literal

import numpy as np

from jaxtrust.core import UnsupportedError
from jaxtrust.models import Value
from jaxtrust_converters.onnx._emitter import Emitter, Known, Tensor
from jaxtrust_converters.onnx._rules._arguments import Flag, Rule, axis_of, known

IN_TRAINING_MODE = "in training mode: export the model in evaluation mode"

_EPSILON = float(np.float32(1e-5))


def _matmul(emit: Emitter, a: Tensor, b: Tensor) -> Tensor:
    if isinstance(a, Value) and isinstance(b, Known) and len(b.shape) == 2:
        return _dense(emit, a, b, axis=len(a.shape) - 1)
    if isinstance(a, Known) and isinstance(b, Value) and len(a.shape) == 2:
        return _dense(emit, b, emit.transpose(a, (1, 0)), axis=max(len(b.shape) - 2, 0))
    if isinstance(a, Known) and isinstance(b, Known):
        return emit.op("matmul", *(emit.weight(x) if x.learned else x for x in (a, b)))
    return emit.op("matmul", emit.weight(a), emit.weight(b))


def _dense(
    emit: Emitter, x: Value, kernel: Tensor, bias: Tensor | None = None, *, axis: int
) -> Tensor:
    stored = emit.layer_weight(kernel, kernel)
    biases = [] if bias is None else [emit.layer_weight(bias, kernel)]
    y = emit.move_axis(emit.op("dense", emit.move_axis(x, axis, -1), stored, *biases), -1, axis)
    if bias is None and isinstance(y, Value):
        emit.unbiased[y] = x, stored, axis
    return y


def _add(emit: Emitter, a: Tensor, b: Tensor) -> Tensor:
    for product, bias in ((a, b), (b, a)):
        if isinstance(product, Value) and product in emit.unbiased and isinstance(bias, Known):
            x, kernel, axis = emit.unbiased[product]
            shape = [size if place == axis else 1 for place, size in enumerate(product.shape)]
            if [1] * (len(shape) - len(bias.shape)) + list(bias.shape) == shape:
                return _dense(emit, x, kernel, emit.reshape(bias, [shape[axis]]), axis=axis)
    return emit.op("add", a, b)


def _gemm(
    emit: Emitter,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Tensor:
    if a.dtype.kind != "f" and (alpha, beta) != (1, 1):
        raise UnsupportedError("on integers with `alpha` or `beta`")
    if len(b.shape) != 2 or (len(a.shape) != 2 and emit.opset < 29):
        raise ValueError(f"it takes matrices, got the shapes {a.shape} and {b.shape}")
    a = emit.move_axis(a, -2, -1) if transA and len(a.shape) > 1 else a
    b = emit.transpose(b, (1, 0)) if transB else b
    y = _matmul(emit, a, b)
    y = y if alpha == 1 else emit.op("mul", y, alpha)
    if c is None or beta == 0:
        return y
    if np.broadcast_shapes(c.shape, y.shape) != y.shape:
        raise ValueError(f"C of shape {c.shape} does not fit the product's shape {y.shape}")
    if beta != 1:
        return emit.op("add", y, emit.op("mul", emit.layer_weight(c, b), beta))
    return _add(emit, y, c if alpha == 1 else emit.layer_weight(c, b))


def _batch_norm(
    emit: Emitter,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = _EPSILON,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: int = 0,
) -> Tensor:
    # Before opset 14, asking for the statistics as outputs is what turns training on.
    if training_mode or emit.num_outputs > 1:
        raise UnsupportedError(IN_TRAINING_MODE)
    _check_per_channel(x, scale, bias, mean, variance)
    weights = (
        emit.weight(scale, init="ones"),
        emit.weight(bias, init="zeros"),
        emit.weight(mean, role="statistic", init="zeros"),
        emit.weight(variance, role="statistic", init="ones"),
    )
    x = emit.move_axis(x, 1, -1)
    y = emit.op("batch_norm", x, *weights, epsilon=epsilon, momentum=momentum)
    return emit.move_axis(y, -1, 1)


def _check_per_channel(x: Tensor, *weights: Tensor) -> None:
    if any(weight.shape != x.shape[1:2] for weight in weights):
        raise ValueError(f"its weights must have one entry for each channel of shape {x.shape}")


def _standardise(
    emit: Emitter, x: Tensor, first_axis: int, epsilon: float, *, centre: bool = True
) -> Tensor:
    axes = range(axis_of(first_axis, len(x.shape)), len(x.shape))
    if centre:
        x = emit.op("sub", x, emit.op("mean", x, axes=tuple(axes)))
    variance = emit.op("mean", emit.op("mul", x, x), axes=tuple(axes))
    return emit.op("div", x, emit.op("sqrt", emit.op("add", variance, epsilon)))


def _rescale(
    emit: Emitter, x: Tensor, scale: Tensor, bias: Tensor | None, *, trailing: int = 0
) -> Tensor:
    """Scales and shifts `x`, whose last `trailing` axes the weights leave out."""

    def stored(weight: Tensor, init: str) -> Tensor:
        return emit.reshape(emit.weight(weight, init=init), weight.shape + (1,) * trailing)

    y = emit.op("mul", x, stored(scale, "ones"))
    return y if bias is None else emit.op("add", y, stored(bias, "zeros"))


def _layer_norm(
    emit: Emitter,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = _EPSILON,
    stash_type: Literal[1, 11] = 1,
) -> Tensor:
    return _rescale(emit, _standardise(emit, x, axis, epsilon), scale, bias)


def _rms_norm(
    emit: Emitter,
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = _EPSILON,
    stash_type: Literal[1, 11] = 1,
) -> Tensor:
    return _rescale(emit, _standardise(emit, x, axis, epsilon, centre=False), scale, None)


def _instance_norm(
    emit: Emitter, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = _EPSILON
) -> Tensor:
    _check_per_channel(x, scale, bias)
    y = _standardise(emit, x, 2, epsilon)
    # PyTorch writes GroupNorm, and InstanceNorm without weights, with these as plain constants.
    parts = [part for part in (scale, bias) if isinstance(part, Known)]
    if len(parts) == 2 and np.all(parts[0].array == 1) and not parts[1].array.any():
        return y
    return _rescale(emit, y, scale, bias, trailing=len(x.shape) - 2)


def _group_norm(
    emit: Emitter,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = _EPSILON,
    stash_type: Literal[1, 11] = 1,
) -> Tensor:
    grouped = emit.reshape(x, (x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups))
    y = _standardise(emit, grouped, 2, epsilon)
    if emit.opset < 21:  # one weight a group, where later opsets have one a channel
        return emit.reshape(_rescale(emit, y, scale, bias, trailing=1), x.shape)
    return _rescale(emit, emit.reshape(y, x.shape), scale, bias, trailing=len(x.shape) - 2)


def _dropout(
    emit: Emitter,
    x: Tensor,
    ratio: Tensor | float | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int = 0,
) -> Tensor:
    if training_mode is not None and known(training_mode, "training_mode").any():
        raise UnsupportedError(IN_TRAINING_MODE)
    rate = 0.5 if ratio is None else float(known(ratio, "ratio").item())
    if not 0 <= rate <= 1:
        raise ValueError(f"`ratio` must lie between 0 and 1, got {rate}")
    return emit.op("dropout", x, rate=rate) if rate and isinstance(x, Value) else x


RULES: dict[str, Rule] = {
    "Add": _add,
    "BatchNormalization": _batch_norm,
    "Dropout": _dropout,
    "Gemm": _gemm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "MatMul": _matmul,
    "RMSNormalization": _rms_norm,
}
