"""The tensors that rules see. They have the shapes of a batch, while the graph holds one row."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxtrust.core import UnsupportedError
from jaxtrust.models import Init, Value

Shape = tuple[int, ...]


class RowsMixError(UnsupportedError):
    """An op does not treat the rows of a batch apart and alike."""


class Rows(NamedTuple):
    """Where the batch lies in a tensor: `axis` unfolds into `(outer, total, inner)`."""

    axis: int
    total: int
    inner: int = 1

    def stride(self, shape: Shape) -> int:
        """Gives how far apart two rows lie in the flattened tensor."""
        return self.inner * math.prod(shape[self.axis + 1 :])

    def one_row(self, shape: Sequence[int]) -> Shape:
        """Gives the shape that a tensor has for a batch of one."""
        return tuple(n // self.total if axis == self.axis else n for axis, n in enumerate(shape))


@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """A weight or a constant. It joins the graph in the layout in which it is first used.

    Attributes:
        array: The value.
        init: How a parameter is drawn afresh. None for a constant.
        transposes: The tensor and the order of axes that gave this one, if that is all it is.
    """

    array: np.ndarray
    init: Init | None = None
    transposes: "tuple[Stored, Shape] | None" = None
    rows = None

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def origin(self) -> "tuple[Stored, Shape]":
        return self.transposes or (self, tuple(range(self.array.ndim)))


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """A node of the graph.

    Attributes:
        value: The node, which holds one row.
        rows: Where the batch is. None if the tensor has none, or the batch has a single row.
        array: Its entries, if they come from weights alone and are known.
    """

    value: Value
    rows: Rows | None = None
    array: np.ndarray | None = None

    @property
    def shape(self) -> Shape:
        shape = list(self.value.shape)
        if self.rows:
            shape[self.rows.axis] *= self.rows.total
        return tuple(shape)

    @property
    def dtype(self) -> np.dtype:
        return self.value.dtype


Tensor = Stored | Traced


def rows_at(shape: Shape, total: int, stride: int) -> Rows:
    """Finds the batch in a tensor whose rows lie `stride` apart when it is flattened."""
    for axis, size in enumerate(shape):
        inner, rest = divmod(stride, math.prod(shape[axis + 1 :]))
        if not rest and size % (total * inner) == 0:
            return Rows(axis, total, inner)
    raise RowsMixError


def has_equal_rows(x: Tensor, rows: Rows) -> bool:
    """Whether a tensor that does not depend on the input is the same for every row."""
    is_parameter = isinstance(x, Stored) and x.init is not None
    if x.array is None or is_parameter or x.shape[rows.axis] % (rows.total * rows.inner):
        return False
    by_row = x.array.reshape(-1, rows.total, rows.stride(x.shape))
    if isinstance(x, Stored) or x.dtype.kind != "f":
        return bool((by_row == by_row[:, :1]).all())
    # A layer may round equal rows differently, by their places in the batch.
    slack = 16 * np.finfo(x.dtype).eps * np.abs(by_row).max(initial=0, where=np.isfinite(by_row))
    return np.allclose(by_row, by_row[:, :1], rtol=0, atol=slack)
