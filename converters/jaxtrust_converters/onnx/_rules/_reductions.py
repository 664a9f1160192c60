"""Reductions over axes, global pools and softmax."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from jaxtrust_converters.onnx._emitter import Emitter, Tensor
from jaxtrust_converters.onnx._rules._arguments import Flag, Integers, Rule, axes_of, axis_of
from jaxtrust_converters.onnx._rules._elementwise import divide

Axes = tuple[int, ...]
Reducer = Callable[[Emitter, Tensor, Axes], Tensor]
"""Reduces over axes, which stay with size 1."""


def _sum(emit: Emitter, x: Tensor, axes: Axes) -> Tensor:
    return emit.op("sum", x, axes=axes)


def _mean(emit: Emitter, x: Tensor, axes: Axes) -> Tensor:
    if x.dtype.kind == "f":
        return emit.op("mean", x, axes=axes)
    return divide(emit, _sum(emit, x, axes), math.prod(x.shape[axis] for axis in axes))


def _max(emit: Emitter, x: Tensor, axes: Axes) -> Tensor:
    if x.dtype == np.bool_:
        return emit.op("less", 0, _sum(emit, emit.cast(x, np.dtype(np.int32)), axes))
    return emit.op("max", x, axes=axes)


def _min(emit: Emitter, x: Tensor, axes: Axes) -> Tensor:
    def mirror(y: Tensor) -> Tensor:
        if y.dtype.kind == "f":
            return emit.op("neg", y)
        if y.dtype == np.bool_:
            return emit.op("equal", y, False)
        return emit.op("sub", np.iinfo(y.dtype).min + np.iinfo(y.dtype).max, y)

    return mirror(_max(emit, mirror(x), axes))


def _l1(emit: Emitter, x: Tensor, axes: Axes) -> Tensor:
    return _sum(emit, emit.op("abs", x), axes)


def _sum_square(emit: Emitter, x: Tensor, axes: Axes) -> Tensor:
    return _sum(emit, emit.op("mul", x, x), axes)


def _l2(emit: Emitter, x: Tensor, axes: Axes) -> Tensor:
    return emit.op("sqrt", _sum_square(emit, x, axes))


def _log_sum_exp(emit: Emitter, x: Tensor, axes: Axes) -> Tensor:
    largest = float(np.finfo(x.dtype).max)  # an infinite shift would give NaN
    shift = emit.op("minimum", emit.op("maximum", _max(emit, x, axes), -largest), largest)
    total = _sum(emit, emit.op("exp", emit.op("sub", x, shift)), axes)
    return emit.op("add", emit.op("log", total), shift)


def _reduction(reduce_fn: Reducer) -> Rule:
    def rule(
        emit: Emitter,
        x: Tensor,
        axes: Integers | None = None,
        *,
        keepdims: Flag = 1,
        noop_with_empty_axes: Flag = 0,
    ) -> Tensor:
        chosen = [] if axes is None else axes_of(axes, len(x.shape))
        if not chosen and not noop_with_empty_axes:
            chosen = list(range(len(x.shape)))
        y = reduce_fn(emit, x, tuple(sorted(chosen)))
        kept = [size for axis, size in enumerate(y.shape) if keepdims or axis not in chosen]
        return emit.reshape(emit.cast(y, x.dtype), kept)

    return rule


def _global_pool(reduce_fn: Reducer) -> Rule:
    def rule(emit: Emitter, x: Tensor) -> Tensor:
        return reduce_fn(emit, x, tuple(range(axis_of(2, len(x.shape)), len(x.shape))))

    return rule


def _lp_normalise(emit: Emitter, x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    norm = (_l1 if p == 1 else _l2)(emit, x, (axis_of(axis, len(x.shape)),))
    return emit.op("div", x, emit.op("where", emit.op("equal", norm, 0), 1, norm))


def _softmax(name: str) -> Rule:
    def rule(emit: Emitter, x: Tensor, *, axis: int | None = None) -> Tensor:
        rank = len(x.shape)
        if emit.opset >= 13:
            return emit.op(name, x, axis=axis_of(-1 if axis is None else axis, rank))
        # Earlier opsets treat all axes from `axis` on as one.
        first = axis_of(1 if axis is None else axis, rank)
        flat = emit.reshape(x, (*x.shape[:first], math.prod(x.shape[first:])))
        return emit.reshape(emit.op(name, flat, axis=first), x.shape)

    return rule


RULES: dict[str, Rule] = {
    "GlobalAveragePool": _global_pool(_mean),
    "GlobalMaxPool": _global_pool(_max),
    "LogSoftmax": _softmax("log_softmax"),
    "LpNormalization": _lp_normalise,
    "ReduceL1": _reduction(_l1),
    "ReduceL2": _reduction(_l2),
    "ReduceLogSum": _reduction(lambda emit, x, axes: emit.op("log", _sum(emit, x, axes))),
    "ReduceLogSumExp": _reduction(_log_sum_exp),
    "ReduceMax": _reduction(_max),
    "ReduceMean": _reduction(_mean),
    "ReduceMin": _reduction(_min),
    "ReduceProd": _reduction(lambda emit, x, axes: emit.op("prod", x, axes=axes)),
    "ReduceSum": _reduction(_sum),
    "ReduceSumSquare": _reduction(_sum_square),
    "Softmax": _softmax("softmax"),
}
