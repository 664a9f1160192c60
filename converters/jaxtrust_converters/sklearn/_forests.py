"""A tree model of any library, alone or behind a pipeline, as a `Forest` on the user's table."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from jaxtrust.core import UnsupportedError
from jaxtrust.core.data import Schema
from jaxtrust.core.trees import assemble, below, disassemble
from jaxtrust.models import Forest, check_forest, convert, is_instance
from jaxtrust_converters.sklearn import _encoders
from jaxtrust_converters.sklearn._check import as_source_table
from jaxtrust_converters.sklearn._emitter import Emitter
from jaxtrust_converters.sklearn._features import ITSELF, Feature
from jaxtrust_converters.sklearn._pullback import ordinary_row, pull_back
from jaxtrust_converters.sklearn._transformers import transform
from jaxtrust_converters.sklearn._trees import is_tree_model, read_trees

_BOOSTERS = (("xgboost", "XGBModel"), ("lightgbm", "LGBMModel"), ("catboost", "CatBoost"))


def is_forest(model: Any) -> bool:
    """Whether a last step is made of trees."""
    return is_tree_model(model) or any(is_instance(model, *each) for each in _BOOSTERS)


def convert_forest(
    source: Any, steps: Sequence[Any], model: Any, names: Sequence[str], named: bool
) -> Forest:
    """Gives `source`, which is `steps` and then `model`, once that has matched it."""
    inner = read_trees(model) if is_tree_model(model) else convert(model)
    assert inner.schema is not None
    emit = Emitter(names)
    features = _features(emit, steps, model)
    _record(emit, features, inner.schema)
    schema = Schema(tuple(use.column() for use in emit.columns), named)

    def transform_fn(x: np.ndarray) -> Any:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            table = as_source_table(x, schema, emit.columns)
            for step in steps:
                table = step.transform(table)
            table = model._preprocess_X(table, reset=False) if _encodes(model) else table
        return table.tocsr() if sparse.issparse(table) else np.asarray(table, np.float64)

    def ask(x: np.ndarray) -> tuple[Any, Any]:
        table = as_source_table(x, schema, emit.columns)
        return source.predict_proba(table.copy()), source.predict(table.copy())

    trees = inner.trees
    if steps or _encodes(model):
        schema = _without_refused_gaps(schema, ask)
        nodes = disassemble(trees)
        is_sparse = sparse.issparse(transform_fn(ordinary_row(schema)))
        if is_sparse and is_instance(model, "xgboost", "XGBModel"):  # it reads absent as missing
            nodes = nodes.with_missing(below(0.0), 0.0)
        nodes = pull_back(nodes, features, schema, transform_fn)
        trees = assemble(nodes, num_features=len(names), base=trees.base, rule=trees.rule)
    scaled = not all(each.is_unscaled for each in features)
    forest = dataclasses.replace(inner, trees=trees, schema=schema, scaled=scaled)
    forest.check_has_labels()
    return check_forest(forest, ask, source="scikit-learn")


def _encodes(model: Any) -> bool:
    """Whether this is histogram boosting with categories, which it encodes and puts first."""
    return getattr(model, "_preprocessor", None) is not None


def _features(emit: Emitter, steps: Sequence[Any], model: Any) -> list[Feature]:
    features = emit.inputs()
    for step in steps:
        features = transform(emit, step, features)
    if any(each.source is not None or each.slope < 0 for each in features):
        raise UnsupportedError(
            "Trees are verified behind steps that keep the columns apart and in order. "
            "A step here mixes, clips or negates them, as PCA does. Apply it to the data yourself, "
            "and convert the rest."
        )
    if not _encodes(model):
        return features
    pairs = list(zip(features, model.is_categorical_, strict=True))
    encoder = model._preprocessor.named_transformers_["encoder"]
    encoded = _encoders.ordinal(emit, encoder, [each for each, is_coded in pairs if is_coded])
    return encoded + [each for each, is_coded in pairs if not is_coded]


def _record(emit: Emitter, features: Sequence[Feature], inner: Schema) -> None:
    """Notes what the last step asks of each of the user's columns."""
    for feature, column in zip(features, inner.columns, strict=True):
        use = emit.columns[feature.index]
        use.used = True
        if not column.takes_missing:
            emit.record(feature)
        if feature.default is ITSELF and feature.is_unscaled:
            use.markers |= dict.fromkeys(column.markers)
            if column.categories is not None:
                use.categories = dict.fromkeys(column.categories) | (use.categories or {})
        if column.coded:
            raise UnsupportedError(
                "The last step encodes text itself. Convert it alone, or put an OrdinalEncoder or "
                "a OneHotEncoder before it."
            )


def _without_refused_gaps(schema: Schema, ask_fn: Callable[[np.ndarray], Any]) -> Schema:
    """Asks the source which cells may be missing: selectors refuse them, as do sparse trees."""

    def takes(gaps: Any) -> bool:
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                ask_fn(np.where(gaps, np.nan, ordinary_row(schema)))
        except (TypeError, ValueError):
            return False
        return True

    wanted = np.array([column.takes_missing for column in schema.columns])
    if takes(wanted):
        return schema
    columns = (
        dataclasses.replace(column, takes_missing=column.takes_missing and takes(gap))
        for column, gap in zip(schema.columns, np.eye(len(wanted), dtype=bool), strict=True)
    )
    return Schema(tuple(columns), schema.named)
