"""Reductions over axes, and softmax."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxtrust.core import UnsupportedError
from jaxtrust_converters.torch._emitter import Emitter
from jaxtrust_converters.torch._rules._arguments import Rule, Sizes, axes_of, axis_of
from jaxtrust_converters.torch._rules._elementwise import binary
from jaxtrust_converters.torch._tensors import Shape, Tensor

Reducer = Callable[..., Tensor]
"""Takes the emitter, a tensor, axes and any options of its own. The axes stay, with size 1."""


def reduce(emit: Emitter, name: str, x: Tensor, axes: Shape) -> Tensor:
    """Applies `sum`, `mean` or `max` over axes, which stay with size 1."""
    return emit.apply(name, x, along=axes, axes=axes)


def _reduction(reduce_fn: Reducer) -> Rule:
    def rule(
        emit: Emitter,
        x: Tensor,
        dim: Sizes | None = None,
        keepdim: bool = False,
        dtype: Any = None,
        **options: Any,
    ) -> Tensor:
        y = reduce_fn(emit, emit.cast(x, emit.dtype), axes_of(dim, x), **options)
        return emit.reshape(y, emit.call.shape)

    return rule


def _plain(name: str) -> Reducer:
    return lambda emit, x, axes: reduce(emit, name, x, axes)


def _max(emit: Emitter, x: Tensor, axes: Shape) -> Tensor:
    return reduce(emit, "max", emit.cast(x, np.dtype(np.int32)) if x.dtype == bool else x, axes)


def _min(emit: Emitter, x: Tensor, axes: Shape) -> Tensor:
    signed = x if x.dtype.kind == "f" else emit.cast(x, np.dtype(np.int32))
    return emit.op("neg", reduce(emit, "max", emit.op("neg", signed), axes))


def _extreme(reduce_fn: Reducer, pairwise: str) -> Rule:
    def rule(emit: Emitter, x: Tensor, other: Tensor | None = None, **options: Any) -> Any:
        if other is None:
            return _reduction(reduce_fn)(emit, x, **options)
        return binary(pairwise)(emit, x, other)

    return rule


def _variance(
    emit: Emitter, x: Tensor, axes: Shape, correction: float | None = None, unbiased: bool = True
) -> Tensor:
    centred = emit.op("sub", x, reduce(emit, "mean", x, axes))
    count = math.prod(x.shape[axis] for axis in axes)
    freedom = max(count - (unbiased if correction is None else correction), 0)
    return emit.op("div", reduce(emit, "sum", emit.op("mul", centred, centred), axes), freedom)


def _deviation(emit: Emitter, x: Tensor, axes: Shape, **options: Any) -> Tensor:
    return _root(emit, _variance(emit, x, axes, **options))


def _root(emit: Emitter, x: Tensor) -> Tensor:
    """A square root whose gradient at 0 is 0, as that of PyTorch's norms is, and not NaN."""
    is_zero = emit.op("equal", x, 0)
    return emit.op("where", is_zero, 0, emit.op("sqrt", emit.op("where", is_zero, 1, x)))


def norm(
    emit: Emitter, x: Tensor, axes: Shape, ord: float | None = None, p: float | None = None
) -> Tensor:
    """The vector norm, whose order some ops call `ord` and others `p`."""
    order = next((each for each in (ord, p) if each is not None), 2)
    if order == 2:
        return _root(emit, reduce(emit, "sum", emit.op("mul", x, x), axes))
    if order not in (1, math.inf):
        raise UnsupportedError("of an order other than 1, 2 or infinity")
    return reduce(emit, "sum" if order == 1 else "max", emit.op("abs", x), axes)


def _linalg_norm(emit: Emitter, x: Tensor, axes: Shape, ord: float | None) -> Tensor:
    if ord is not None and len(axes) > 1:
        raise UnsupportedError("of matrices")
    return norm(emit, x, axes, ord)


def _logsumexp(emit: Emitter, x: Tensor, axes: Shape) -> Tensor:
    largest = float(np.finfo(x.dtype).max)  # an infinite shift would give NaN
    shift = emit.op("minimum", emit.op("maximum", reduce(emit, "max", x, axes), -largest), largest)
    total = reduce(emit, "sum", emit.op("exp", emit.op("sub", x, shift)), axes)
    return emit.op("add", emit.op("log", total), shift)


def _softmax(name: str) -> Rule:
    def rule(
        emit: Emitter, x: Tensor, dim: int, dtype: Any = None, half_to_float: bool = False
    ) -> Tensor:
        axis = axis_of(dim, x)
        return emit.apply(name, emit.cast(x, emit.dtype), along=[axis], axis=axis)

    return rule


RULES: dict[str, Rule] = {
    **{
        f"{mark}{name}": _softmax(name) for mark in ("", "_") for name in ("softmax", "log_softmax")
    },
    **dict.fromkeys(("all", "amin"), _reduction(_min)),
    **dict.fromkeys(("amax", "any"), _reduction(_max)),
    **dict.fromkeys(("linalg_vector_norm", "norm"), _reduction(norm)),
    "linalg_norm": _reduction(_linalg_norm),
    "logsumexp": _reduction(_logsumexp),
    "max": _extreme(_max, "maximum"),
    "mean": _reduction(_plain("mean")),
    "min": _extreme(_min, "minimum"),
    "std": _reduction(_deviation),
    "sum": _reduction(_plain("sum")),
    "var": _reduction(_variance),
}
