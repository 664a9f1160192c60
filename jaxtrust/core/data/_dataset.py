"""Labelled examples that fit a model."""

import dataclasses
from typing import Any, Protocol

import numpy as np
from jaxtyping import Int, Shaped

from jaxtrust.core._errors import InputError
from jaxtrust.core._provenance import digest


class Model(Protocol):
    """What data is fitted to."""

    @property
    def input_shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def num_classes(self) -> int: ...

    @property
    def classes(self) -> tuple[str, ...] | None: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Labelled examples, checked against a model.

    Attributes:
        x: Finite inputs in the model's shape and dtype. They may share memory with the user's.
        y: The index of each example's class.
        classes: The name of each class index, if known.
        feature_names: The name of each value of a flattened example, if known.
        notes: What was adapted or assumed on the way.
        unrounded: The user's float64 values, if `x` is their rounding to a narrower type.
    """

    x: Shaped[np.ndarray, " rows *shape"]
    y: Int[np.ndarray, " rows"]
    classes: tuple[str, ...] | None = None
    feature_names: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()
    unrounded: Shaped[np.ndarray, " rows *shape"] | None = None

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: Any) -> "Dataset":
        """Gives the rows that a slice, indices or a mask pick."""
        if not isinstance(rows, slice):
            rows = np.atleast_1d(rows) if np.size(rows) else slice(0)
        unrounded = None if self.unrounded is None else self.unrounded[rows]
        return dataclasses.replace(self, x=self.x[rows], y=self.y[rows], unrounded=unrounded)

    def digest(self) -> str:
        """Gives the SHA-256 of `x` and `y`."""
        return digest(self.x, self.y)


def check_same_columns(groups: dict[str, Dataset]) -> None:
    """Refuses tables that hold the same columns in different orders: one of them must be wrong."""
    named = [(name, data.feature_names) for name, data in groups.items() if data.feature_names]
    for name, columns in named[1:]:
        first_name, first = named[0]
        if columns != first and sorted(columns) == sorted(first):
            raise InputError(
                f"`{first_name}` and `{name}` hold the same columns in different orders, and the "
                "model reads them by position. Put both in the order used in training."
            )
