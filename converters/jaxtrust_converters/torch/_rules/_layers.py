"""Normalisations, dropout and embeddings, lowered so that they can be trained again."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtrust.core import UnsupportedError
from jaxtrust_converters.torch._emitter import Emitter
from jaxtrust_converters.torch._rules._arguments import Rule, axis_of
from jaxtrust_converters.torch._rules._reductions import norm, reduce
from jaxtrust_converters.torch._tensors import RowsMixError, Stored, Tensor, Traced


def _batch_norm(
    emit: Emitter,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
    training: bool = True,
) -> Tensor:
    if not (training and _is_constant(running_mean) and _is_constant(running_var)):
        return _rescale(emit, _by_statistics(emit, x, running_mean, running_var, eps), weight, bias)
    # The statistics of a frozen layer start where they are, as they do in fine-tuning.
    inits = ("keep", "keep") if _is_constant(weight) else ("zeros", "ones")
    statistics = [
        emit.store(each, "statistic", init)
        for each, init in zip((running_mean, running_var), inits, strict=True)
        if isinstance(each, Stored)
    ]
    scale = weight or Stored(np.ones(x.shape[1], emit.float))
    shift = bias or Stored(np.zeros(x.shape[1], emit.float))
    last, settings = len(x.shape) - 1, {"epsilon": eps, "momentum": 1 - momentum}
    x = emit.move_axis(x, 1, last)
    y = emit.apply("batch_norm", x, scale, shift, *statistics, along=[last], **settings)
    return emit.move_axis(y, last, 1)


def _is_constant(x: Tensor | None) -> bool:
    return isinstance(x, Stored) and x.init is None


def _per_channel(emit: Emitter, weight: Tensor, x: Tensor) -> Tensor:
    return emit.reshape(weight, weight.shape + (1,) * (len(x.shape) - 2))


def _by_statistics(emit: Emitter, x: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    deviation = emit.op("sqrt", emit.op("add", _per_channel(emit, variance, x), eps))
    return emit.op("div", emit.op("sub", x, _per_channel(emit, mean, x)), deviation)


def _rescale(emit: Emitter, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return _affine(emit, x, *(each and _per_channel(emit, each, x) for each in (weight, bias)))


def _affine(emit: Emitter, x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    x = x if weight is None else emit.op("mul", x, weight)
    return x if bias is None else emit.op("add", x, bias)


def _standardise(emit: Emitter, x: Tensor, first: int, eps: float, centre: bool = True) -> Tensor:
    axes = tuple(range(axis_of(first, x), len(x.shape)))
    if centre:
        x = emit.op("sub", x, reduce(emit, "mean", x, axes))
    variance = reduce(emit, "mean", emit.op("mul", x, x), axes)
    return emit.op("div", x, emit.op("sqrt", emit.op("add", variance, eps)))


def _layer_norm(
    emit: Emitter,
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    return _affine(emit, _standardise(emit, x, -len(normalized_shape), eps), weight, bias)


def _rms_norm(
    emit: Emitter,
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    eps: float | None,
) -> Tensor:
    eps = float(np.finfo(emit.float.name).eps) if eps is None else eps
    return _affine(emit, _standardise(emit, x, -len(normalized_shape), eps, centre=False), weight)


def _group_norm(
    emit: Emitter,
    x: Tensor,
    num_groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    grouped = emit.reshape(x, (x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups))
    return _rescale(emit, emit.reshape(_standardise(emit, grouped, 2, eps), x.shape), weight, bias)


def _instance_norm(
    emit: Emitter,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    if use_input_stats:
        return _rescale(emit, _standardise(emit, x, 2, eps), weight, bias)
    return _rescale(emit, _by_statistics(emit, x, running_mean, running_var, eps), weight, bias)


def _weight_norm(emit: Emitter, v: Tensor, g: Tensor, dim: int) -> Tensor:
    kept = None if dim == -1 else axis_of(dim, v)
    length = norm(emit, v, tuple(axis for axis in range(len(v.shape)) if axis != kept))
    return emit.op("mul", v, emit.op("div", g, length))


def _dropout(emit: Emitter, x: Tensor, p: float, train: bool) -> Tensor:
    return emit.op("dropout", x, rate=float(p)) if train and p else x


def _feature_dropout(emit: Emitter, x: Tensor, p: float, train: bool) -> Tensor:
    axes = tuple(range(2, len(x.shape)))
    return emit.op("dropout", x, rate=float(p), axes=axes) if train and p else x


def _alpha_dropout(emit: Emitter, x: Tensor, p: float, train: bool) -> Tensor:
    if train and p:
        raise UnsupportedError("in train mode")
    return x


def _embedding(
    emit: Emitter, table: Tensor, indices: Tensor, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    if table.rows:
        raise RowsMixError
    value = emit.builder.op("gather", emit.value(table), emit.value(indices), axis=0)
    found = Traced(value, indices.rows)
    if padding_idx < 0 or _is_constant(table) or table.array is None:
        return found
    # The padding's row starts at zero and gets no gradient, so it is a constant of its own.
    row = emit.store(Stored(table.array[padding_idx].copy()), "constant", "zeros")
    places = emit.cast(emit.reshape(indices, (*indices.shape, 1)), np.dtype(np.int32))
    return emit.op("where", emit.op("equal", places, padding_idx), row, found)


def _one_hot(emit: Emitter, x: Tensor, num_classes: int) -> Tensor:
    if num_classes < 0:
        raise UnsupportedError("without `num_classes`")
    return emit.op("equal", emit.reshape(x, (*x.shape, 1)), Stored(np.arange(num_classes)))


def _native_group_norm(
    emit: Emitter, x: Tensor, weight: Tensor, bias: Tensor, group: int, eps: float, **_: Any
) -> Tensor:
    return _group_norm(emit, x, group, weight, bias, eps)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("_native_batch_norm_legit_no_training", "batch_norm"), _batch_norm),
    **dict.fromkeys(("alpha_dropout", "feature_alpha_dropout"), _alpha_dropout),
    **dict.fromkeys(("layer_norm", "native_layer_norm"), _layer_norm),
    "_weight_norm": _weight_norm,
    "dropout": _dropout,
    "embedding": _embedding,
    "feature_dropout": _feature_dropout,
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "native_group_norm": _native_group_norm,
    "one_hot": _one_hot,
    "rms_norm": _rms_norm,
}
