"""Rewrites splits on a pipeline's features as splits on the user's own columns.

The fitted steps themselves are asked what each cell becomes, so their rounding is kept to the bit.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtrust.core.data import NARROW_FLOATS, UNKNOWN, Column, Form, Schema
from jaxtrust.core.trees import Nodes, Split, below, from_order, to_order
from jaxtrust_converters.sklearn._features import ITSELF, Feature

TransformFn = Callable[[np.ndarray], Any]
Cells = Mapping[int, np.ndarray]
"""Some values for each feature, by its position."""

_FARTHEST = 1e93
"""Beyond every cell that a table may hold."""


def pull_back(
    nodes: Nodes, features: Sequence[Feature], schema: Schema, transform_fn: TransformFn, form: Form
) -> Nodes:
    """Gives `nodes`, which read `features`, as nodes on the columns of `schema` in `form`."""
    readers: dict[int, list[int]] = {}
    for node in np.flatnonzero(nodes.lefts >= 0).tolist():
        readers.setdefault(int(nodes.features[node]), []).append(node)
    columns = {at: schema.columns[features[at].index] for at in readers}
    asker = _Asker(features, schema, transform_fn, form)
    answers = asker.values({at: _questions(column) for at, column in columns.items()})
    cuts = {
        at: np.unique(np.concatenate([nodes.split(node).cuts for node in own]))
        for at, own in readers.items()
        if features[at].default is ITSELF and not _is_closed(columns[at])
    }
    scaled = asker.thresholds({at: own for at, own in cuts.items() if not features[at].is_unscaled})
    splits, missing_left = {}, nodes.missing_left.copy()
    for at, own in readers.items():
        special = _special(columns[at])
        for node in own:
            split = nodes.split(node)
            sides = np.where(
                np.isnan(answers[at]), missing_left[node], split.goes_left(answers[at])
            )
            if at in scaled:
                split = split._replace(cuts=scaled[at][np.searchsorted(cuts[at], split.cuts)])
            elif at not in cuts:
                split = Split(np.array([np.inf]), sides[-2])
            splits[node] = _with_special(split, special, sides[:-2], _is_closed(columns[at]))
            missing_left[node] = sides[-1]
    places = np.array([feature.index for feature in features])[nodes.features.clip(0)]
    return dataclasses.replace(nodes, features=places, missing_left=missing_left, splits=splits)


def ordinary_row(schema: Schema) -> np.ndarray:
    """Gives one row that every step takes."""
    return np.array([[_questions(column)[-2] for column in schema.columns]])


def _is_closed(column: Column) -> bool:
    """Whether the column holds nothing but its special cells."""
    return column.coded or (column.categories is not None and not column.takes_unknown)


def _special(column: Column) -> np.ndarray:
    """Gives the cells that steps look up, in order."""
    unknown = [UNKNOWN] * (column.coded and column.takes_unknown)
    return np.unique(np.concatenate([column.numbers(), column.markers, unknown]))


def _questions(column: Column) -> np.ndarray:
    """Gives the special cells, any other one, and a missing one, as far as it takes them."""
    special = _special(column)
    other = special[-1] if _is_closed(column) else 2 * np.abs(special).max(initial=0) + 1
    return np.append(special, [other, np.nan if column.takes_missing else other])


def _with_special(split: Split, special: np.ndarray, sides: np.ndarray, is_closed: bool) -> Split:
    if is_closed:
        return Split.of_cells(special[:-1], sides)
    if not len(special) and len(split.cuts) == 1:
        return split
    cuts = np.unique(np.concatenate([split.cuts, special, below(special)]))
    goes_left = split.goes_left(np.append(cuts, np.inf))
    goes_left[np.searchsorted(cuts, special)] = sides
    return Split.of_cells(cuts, goes_left)


class _Asker:
    def __init__(
        self, features: Sequence[Feature], schema: Schema, transform_fn: TransformFn, form: Form
    ) -> None:
        self._dtypes = {at: name for at, name in enumerate(form.dtypes) if name in NARROW_FLOATS}
        self._features, self._schema, self._transform_fn = features, schema, transform_fn

    def values(self, cells: Cells, *, shared: bool = True) -> Cells:
        """Gives each feature's values for cells of its column; the same ones if `shared`."""
        ends, rows = [0] * len(self._schema.columns), {}
        for at, own in cells.items():
            column = self._features[at].index
            start = 0 if shared else ends[column]
            rows[at], ends[column] = np.arange(start, start + len(own)), start + len(own)
        x = np.repeat(ordinary_row(self._schema), max(1, *ends), axis=0)
        for at, own in cells.items():
            x[rows[at], self._features[at].index] = own
        outputs = self._transform_fn(x)
        return {
            at: np.asarray(outputs[own, np.full(len(own), at)], np.float64).ravel()
            for at, own in rows.items()
        }

    def thresholds(self, cuts: Cells) -> Cells:
        """Gives the largest cell whose feature is at most each cut, by halving the float64 line."""
        lows = {at: to_order(np.full(len(own), -self._farthest(at))) for at, own in cuts.items()}
        highs = {at: -own for at, own in lows.items()}
        while any((lows[at] + 1 < highs[at]).any() for at in cuts):
            middles = {at: (lows[at] & highs[at]) + ((lows[at] ^ highs[at]) >> 1) for at in cuts}
            cells = {at: self._ordinary(at, from_order(own)) for at, own in middles.items()}
            for at, values in self.values(cells, shared=False).items():
                lows[at] = np.where(values <= cuts[at], middles[at], lows[at])
                highs[at] = np.where(values <= cuts[at], highs[at], middles[at])
        return {at: from_order(own) for at, own in lows.items()}

    def _ordinary(self, at: int, cells: np.ndarray) -> np.ndarray:
        special = _special(self._schema.columns[self._features[at].index])
        cells = cells.astype(self._dtype(at))
        beside = np.nextafter(cells, np.array(np.inf, cells.dtype))
        return np.where(np.isin(cells, special.astype(cells.dtype)), beside, cells)

    def _dtype(self, at: int) -> str:
        return self._dtypes.get(self._features[at].index, "float64")

    def _farthest(self, at: int) -> float:
        """Stays within the cell's dtype, where its feature does too: steps refuse an infinity."""
        growth = 4 * max(1.0, self._features[at].slope)
        return min(_FARTHEST, float(np.finfo(self._dtype(at)).max) / growth)
