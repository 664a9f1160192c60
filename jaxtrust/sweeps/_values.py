"""Gives back what a job returned, from its record."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrust._stored import load_result
from jaxtrust.core import Examples, InputError, decode, decode_number, read_bytes

_ENCODED = (
    {"dtype", "shape", "values"},
    {"dtype", "shape", "base64"},
    {"columns", "index", "cells"},
)


def load_value(path: Path) -> Any:
    """Gives a result as its class, and any other value with its arrays and DataFrames rebuilt."""
    try:
        record = json.loads(read_bytes(path))
        return load_result(path) if "kind" in record else _rebuilt(record["value"])
    except InputError:
        raise
    except (LookupError, TypeError, ValueError):
        raise InputError(f"{path} is damaged. Delete it, and run the sweep again.") from None


def _rebuilt(stored: Any) -> Any:
    if isinstance(stored, list):
        return list(map(_rebuilt, stored))
    if not isinstance(stored, dict):
        return decode_number(stored)
    if set(stored) not in _ENCODED:
        return {key: _rebuilt(each) for key, each in stored.items()}
    if "values" in stored and not str(stored["dtype"]).startswith(("bool", "int", "uint", "float")):
        return np.array(stored["values"]).reshape(stored["shape"])
    return decode(Examples, stored)
