"""Takes the user's model, which may be any function of an array or of a DataFrame."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxtrust import models
from jaxtrust.core import InputError, UnsupportedError
from jaxtrust.core.data import Column, Dataset, Schema, encode_table, example_batch, to_numpy
from jaxtrust.models import Classifier, Hosted

_MOST_PROBED_ROWS = 512
_QUERIES = ("predict_proba", "decision_function")


@dataclasses.dataclass(frozen=True, eq=False)
class _OfFrames(Hosted):
    """A function of a DataFrame, with the columns that were seen in the data."""

    schema: Schema | None = None


def take_model(model: Any, groups: Sequence[Any], *, layers: bool) -> tuple[Classifier, list[str]]:
    """Gives the model, and notes. With `layers`, a bare function is converted if it can be."""
    example_fn = functools.partial(example_batch, groups[0])
    converter = None if isinstance(model, Classifier) else models.converter_for(model)
    if (
        isinstance(model, Classifier)
        or not callable(model)
        or (converter and not converter.fallback)
    ):
        try:
            return models.as_classifier(model, example_fn), []
        except UnsupportedError:
            name = next((each for each in _QUERIES if hasattr(model, each)), None)
            if name is None:
                raise
            note = f"The model could not be converted, so it is only queried through `{name}`."
            return _hosted(getattr(model, name), groups), [note]
    try:
        traced = models.as_classifier(model, example_fn)
    except ValueError:  # JAX cannot trace it, or the records hold text
        return _hosted(model, groups), []
    try:
        return models.as_model(model, example_fn) if layers else traced, []
    except InputError as error:
        reason = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        return traced, [f"The function could not be converted, so it is only queried. {reason}."]


def class_names(model: Classifier, data: Dataset) -> Sequence[Any]:
    """Gives the names of the classes, without the spare one of a function that gives labels."""
    names = data.classes or model.classes or range(model.num_classes)
    has_spare = isinstance(model, Hosted) and model.reading == "labels"
    return names[:-1] if has_spare and data.y.max() < len(names) - 1 else names


def _hosted(fn: Callable[..., Any], groups: Sequence[Any]) -> Classifier:
    """Learns what `fn` gives from many rows of both groups: two could mislead."""
    pairs = [_as_pair(each) for each in groups]
    if None in pairs:
        return models.as_queryable(fn, lambda: example_batch(groups[0]))
    inputs, labels = zip(*filter(None, pairs), strict=True)
    is_alike = len({to_numpy(each).shape[1:] for each in labels}) == 1
    y = np.concatenate([to_numpy(each) for each in labels]) if is_alike else to_numpy(labels[0])
    if all(hasattr(each, "columns") for each in inputs):
        are_numbers = all(each.to_numpy().dtype.kind in "biuf" for each in inputs)
        with contextlib.suppress(*[InputError] * are_numbers):
            return _of_frames(fn, inputs, y)
    arrays = [_spread(to_numpy(each)) for each in inputs]
    is_alike = len({each.shape[1:] for each in arrays}) == 1
    return Hosted.probed(fn, np.concatenate(arrays) if is_alike else arrays[0], y)


def _as_pair(data: Any) -> tuple[Any, Any] | None:
    if isinstance(data, Dataset):
        return data.x, data.y if data.classes is None else np.array(data.classes)
    is_pair = isinstance(data, tuple) and len(data) == 2 and data[1] is not None
    return data if is_pair else None


def _spread(rows: np.ndarray) -> np.ndarray:
    if rows.ndim == 0 or not len(rows):
        raise InputError("A group holds no examples. Give at least two rows.")
    return rows[:: 1 + len(rows) // _MOST_PROBED_ROWS]


def _of_frames(fn: Callable[..., Any], frames: Sequence[Any], y: np.ndarray) -> Classifier:
    import pandas as pd

    whole = pd.concat(frames)
    columns = []
    for name, cells in whole.items():
        is_quantity = cells.dtype.kind in "iuf"
        categories = None if is_quantity else tuple(cells.dropna().unique().tolist())
        columns.append(Column(str(name), categories, takes_missing=True))
    schema = Schema(tuple(columns))

    def decoded(column: Column, numbers: np.ndarray, dtype: Any) -> Any:
        if column.coded:
            codes = np.nan_to_num(numbers, nan=-1).astype(int)
            return pd.Series(pd.Categorical.from_codes(codes, column.categories)).astype(dtype)
        # Whole numbers stay whole, unless an attack has moved them.
        return pd.Series(numbers).astype(dtype if (numbers == numbers.round()).all() else float)

    def of_rows(rows: np.ndarray) -> Any:
        cells = map(decoded, columns, rows.T, whole.dtypes)
        return fn(pd.DataFrame(dict(zip(whole.columns, cells, strict=True))))

    example = _spread(encode_table(whole, schema).astype(np.float64))
    return _OfFrames(**vars(Hosted.probed(of_rows, example, y)), schema=schema)
