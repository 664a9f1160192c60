"""From LightGBM's objects and files to a `Forest`."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrust.core import InputError
from jaxtrust.models import Forest, Request, as_table, check_forest
from jaxtrust_converters.lightgbm._text import read_text


def load(path: Path, content: bytes, request: Request) -> Forest:
    """Reads a file from `save_model`."""
    return read_text(content.decode("utf-8-sig", "replace"), str(path))


def convert(source: Any, request: Request) -> Forest:
    """Converts a `Booster` or an estimator, up to its best iteration as `predict` does."""
    is_estimator = hasattr(source, "__sklearn_is_fitted__")
    if is_estimator and not source.__sklearn_is_fitted__():
        raise InputError(f"The {type(source).__name__} has not been fitted. Call `fit` first.")
    booster = source.booster_ if is_estimator else source
    forest = read_text(booster.model_to_string(), "The LightGBM model")
    is_classifier, schema = hasattr(source, "predict_proba"), forest.schema
    if is_classifier:
        forest = dataclasses.replace(forest, classes=tuple(source.classes_.tolist()))
    assert schema is not None

    def ask(x: np.ndarray) -> tuple[Any, Any]:
        rows = as_table(x, schema, categorical=True) if booster.pandas_categorical else x
        if is_classifier:
            return source.predict_proba(rows), source.predict(rows)
        return source.predict(rows), None

    return check_forest(forest, ask, source="LightGBM")
