"""A DataFrame as strict JSON, and back. Cells that are neither numbers nor text become text."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

    Examples = Any
else:

    class Examples:
        """As a field's type: an array, or a DataFrame where the data was a table."""


def encode_frame(frame: "pd.DataFrame") -> dict[str, Any]:
    """Gives the labels, and each column's cells in order."""
    columns = [frame.iloc[:, at] for at in range(frame.shape[1])]
    return {
        "columns": _encode_cells(frame.columns.to_flat_index()),
        "index": _encode_cells(frame.index.to_flat_index()),
        "cells": [_encode_cells(column) for column in columns],
    }


def decode_frame(data: dict[str, Any]) -> "pd.DataFrame":
    """Builds what `encode_frame` was given."""
    import pandas as pd

    frame = pd.DataFrame(dict(enumerate(map(_decode_cells, data["cells"]))))
    frame.columns, frame.index = (pd.Index(_decode_cells(data[k])) for k in ("columns", "index"))
    return frame


def _encode_cells(cells: Any) -> dict[str, Any]:
    """A missing cell is null. `none` lists those that were None, which can be a category."""
    values = cells.to_numpy(object)
    pairs = zip(values, cells.isna(), strict=True)
    return {
        "values": [None if is_missing else _plain(value) for value, is_missing in pairs],
        "none": [row for row, value in enumerate(values) if value is None],
    }


def _plain(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    is_plain = isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else str(value)


def _decode_cells(data: dict[str, Any]) -> "pd.Series":
    import pandas as pd

    values = [math.nan if value is None else value for value in data["values"]]
    for row in data["none"]:
        values[row] = None
    return pd.Series(values, dtype=object if data["none"] else None)
