"""What the rules build with: ops that follow the batch, and refuse to mix its rows."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtrust.core import UnsupportedError
from jaxtrust.models import GraphBuilder, Init, Value
from jaxtrust_converters.torch._tensors import (
    Rows,
    RowsMixError,
    Shape,
    Stored,
    Tensor,
    Traced,
    has_equal_rows,
    rows_at,
)

Operand = Tensor | float


class Call(NamedTuple):
    """What PyTorch made of the step that is being lowered.

    Attributes:
        shapes: Of its results.
        dtype: The name of the first one's.
        redo_fn: Runs it on another first argument, and with any others changed by name.
    """

    shapes: list[Shape]
    dtype: str
    redo_fn: Callable[..., np.ndarray]

    @property
    def shape(self) -> Shape:
        return self.shapes[0]


class Emitter:
    """Lowers one program. The walk sets `call` before it applies a rule."""

    call: Call

    def __init__(self, builder: GraphBuilder) -> None:
        self.builder = builder
        self.float = np.dtype(np.float64 if builder.input.dtype == np.float64 else np.float32)
        self._stored: dict[tuple[Stored, str], tuple[Value, Shape]] = {}

    @property
    def dtype(self) -> np.dtype:
        """The network's counterpart of the current result's dtype."""
        name = self.call.dtype
        if name not in (self.float.name, "bool", "uint8", "int8", "int16", "int32", "int64"):
            raise UnsupportedError(f"in {name}, where the model computes in {self.float}")
        return np.dtype(np.int32 if name == "int64" else name)

    def op(self, name: str, *inputs: Operand, **settings: Any) -> Traced:
        """Applies an elementwise op. Plain numbers take the dtype of the last tensor."""
        dtype = [each for each in inputs if isinstance(each, Tensor)][-1].dtype
        tensors = self.align([x if isinstance(x, Tensor) else self.cast(x, dtype) for x in inputs])
        value = self.builder.op(name, *map(self.value, tensors), **settings)
        return Traced(value, _shared_rows(tensors))

    def apply(
        self, name: str, x: Tensor, *weights: Tensor, along: Iterable[int], **settings: Any
    ) -> Traced:
        """Applies an op that works `along` some axes of `x`, and keeps the others in place."""
        if (x.rows and x.rows.axis in along) or any(weight.rows for weight in weights):
            raise RowsMixError
        return Traced(self.builder.op(name, *map(self.value, (x, *weights)), **settings), x.rows)

    def align(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Gives tensors that broadcast together one rank, and the batch at one place or none."""
        rank = max(len(x.shape) for x in tensors)
        ranked = [self.with_rank(x, rank) if x.shape else x for x in tensors]
        rows = _shared_rows(ranked)
        if rows is None:
            return ranked
        return [self.per_row(x, rows) if x.shape and x.shape[rows.axis] > 1 else x for x in ranked]

    def per_row(self, x: Tensor, rows: Rows) -> Tensor:
        """Gives a batch of copies, such as an expanded class token, as one row."""
        if x.rows == rows:
            return x
        if x.rows or not has_equal_rows(x, rows):
            raise RowsMixError
        stride = rows.stride(x.shape)
        by_row = self.reshape(x, (math.prod(x.shape) // (rows.total * stride), rows.total, stride))
        first = self.reshape(self.slice(by_row, 1, 0, 1), rows.one_row(x.shape))
        return Traced(self.value(first), rows)

    def with_rank(self, x: Tensor, rank: int) -> Tensor:
        """Gives `x` with leading axes of size 1 added."""
        return self.reshape(x, (1,) * (rank - len(x.shape)) + x.shape)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """Gives `x` in another shape, which has no open size."""
        shape = tuple(shape)
        if shape == x.shape:
            return x
        rows = x.rows and rows_at(shape, x.rows.total, x.rows.stride(x.shape))
        target = rows.one_row(shape) if rows else shape
        return self._move(
            x, rows, lambda a: a.reshape(shape), lambda v: self.builder.reshape(v, target)
        )

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        """Gives `x` with its axes in another order."""
        if isinstance(x, Stored):
            root, before = x.origin
            return Stored(x.array.transpose(order), x.init, (root, tuple(before[a] for a in order)))
        rows = x.rows and x.rows._replace(axis=list(order).index(x.rows.axis))
        return self._move(
            x, rows, lambda a: a.transpose(order), lambda v: self.builder.transpose(v, order)
        )

    def move_axis(self, x: Tensor, source: int, target: int) -> Tensor:
        """Gives `x` with one axis moved and the others in their order."""
        order = list(range(len(x.shape)))
        order.insert(target % len(order), order.pop(source))
        return self.transpose(x, order)

    def broadcast(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """Gives `x` repeated along its axes of size 1."""
        x = self.with_rank(x, len(shape))
        if x.shape == tuple(shape):
            return x
        target = x.rows.one_row(shape) if x.rows else shape
        return self._move(
            x,
            x.rows,
            lambda a: np.broadcast_to(a, shape),
            lambda v: self.builder.op("broadcast", v, shape=target),
        )

    def slice(self, x: Tensor, axis: int, start: int, stop: int, step: int = 1) -> Tensor:
        """Gives part of one axis. Of the batch's axis, only whole batches can be taken."""
        if (start, stop, step) == (0, x.shape[axis], 1):
            return x
        if x.rows and x.rows.axis == axis:
            whole = x.rows.total * x.rows.inner
            if step != 1 or start % whole or stop % whole:
                raise RowsMixError
            start, stop = start // x.rows.total, stop // x.rows.total

        def slice_fn(value: Value) -> Value:
            spans = [(0, size, 1) for size in value.shape]
            spans[axis] = start, stop, step
            starts, limits, strides = zip(*spans, strict=True)
            return self.builder.op("slice", value, starts=starts, limits=limits, strides=strides)

        return self._move(x, x.rows, lambda a: a.take(range(start, stop, step), axis), slice_fn)

    def take(self, x: Tensor, places: np.ndarray, axis: int) -> Tensor:
        """Gives the entries of `x` at a list of `places`, which are not negative, along an axis."""
        if np.array_equal(places, np.arange(x.shape[axis])):
            return x
        return self.apply("gather", x, Stored(places), along=[axis], axis=axis)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        """Joins tensors of one dtype."""
        rows = _shared_rows(parts)
        values = [self.value(self.per_row(x, rows) if rows else x) for x in parts]
        joined = self.builder.op("concat", *values, axis=axis) if len(parts) > 1 else values[0]
        return Traced(joined, rows)

    def cast(self, x: Operand, dtype: np.dtype) -> Tensor:
        """Gives a tensor or a number as `dtype`."""
        if isinstance(x, Tensor) and x.dtype == dtype:
            return x
        if isinstance(x, Traced) or (isinstance(x, Stored) and x.init and dtype.kind != "f"):
            return self.op("cast", x, dtype=dtype.name)
        array, init = (x.array, x.init) if isinstance(x, Stored) else (np.asarray(x), None)
        if array.dtype.kind == dtype.kind == "i":
            _check_fits(array, dtype)
        return Stored(array.astype(dtype), init)

    def value(self, x: Tensor) -> Value:
        """Gives `x` as a node of the graph."""
        if isinstance(x, Traced):
            return x.value
        return self.store(x, "parameter" if x.init else "constant", x.init or "keep").value

    def store(self, x: Stored, role: str, init: Init) -> Traced:
        """Puts `x` in the graph, once however many layers share it, even transposed."""
        root, order = x.origin
        if (root, role) not in self._stored:
            _check_fits(x.array, self.float if x.dtype.kind in "fc" else np.dtype(np.int32))
            self._stored[root, role] = self.builder.weight(x.array, role=role, init=init), order
        stored, stored_order = self._stored[root, role]
        return Traced(self.builder.transpose(stored, [stored_order.index(axis) for axis in order]))

    def _move(
        self,
        x: Tensor,
        rows: Rows | None,
        array_fn: Callable[[np.ndarray], np.ndarray],
        value_fn: Callable[[Value], Value],
    ) -> Tensor:
        """Moves a constant's entries at once, and any other tensor's in the graph."""
        if isinstance(x, Stored) and x.init is None:
            return Stored(array_fn(x.array))
        return Traced(value_fn(self.value(x)), rows, None if x.array is None else array_fn(x.array))


def _shared_rows(tensors: Sequence[Tensor]) -> Rows | None:
    found = {x.rows for x in tensors if x.rows}
    if len(found) > 1:
        raise RowsMixError
    return found.pop() if found else None


def _check_fits(array: np.ndarray, dtype: np.dtype) -> None:
    is_wider = array.dtype.itemsize > dtype.itemsize
    if is_wider and not np.array_equal(array.astype(dtype), array, equal_nan=True):
        raise UnsupportedError(f"with {array.dtype} values that do not fit the model's {dtype}")
