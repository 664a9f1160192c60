"""Turns a Python function and a grid of its keywords into jobs."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from jaxtrust.core import InputError, encode
from jaxtrust.sweeps._fingerprints import Fingerprinter
from jaxtrust.sweeps._inputs import Hasher
from jaxtrust.sweeps._job import Call, Job, Limits, job_id

Grid = Mapping[str, Any] | Iterable[Mapping[str, Any]]

_MOST_SHOWN = 16


class _Value(NamedTuple):
    shown: Any
    identity: Any
    pickled: bytes
    files: list[Path]


def jobs_of_function(function: Callable[..., Any], grid: Grid, limits: Limits) -> list[Job]:
    """Gives a job for each point of `grid`, after checking that `function` takes them all."""
    hasher, points = Hasher(), _points(grid)
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    for keywords in {tuple(point) for point in points}:
        _check_keywords(function, name, keywords)
    fingerprinter = Fingerprinter(hasher)
    code = _Value(name, *_packed(function, name, fingerprinter), list(fingerprinter.files))
    distinct = {id(value): (key, value) for point in points for key, value in point.items()}
    known = {at: _value(*pair, hasher, fingerprinter) for at, pair in distinct.items()}

    def job(values: dict[str, _Value]) -> Job:
        return Job(
            id=job_id(name, code.identity, {key: each.identity for key, each in values.items()}),
            task=name,
            settings={key: each.shown for key, each in values.items()},
            work=Call(code.pickled, {key: each.pickled for key, each in values.items()}),
            stamps=hasher.stamps(file for each in (code, *values.values()) for file in each.files),
            limits=limits,
        )

    return [job({key: known[id(value)] for key, value in point.items()}) for point in points]


def _points(grid: Grid) -> list[Mapping[str, Any]]:
    if isinstance(grid, Mapping):
        axes = [each if isinstance(each, list | range) else [each] for each in grid.values()]
        points: list[Any] = [dict(zip(grid, row, strict=True)) for row in itertools.product(*axes)]
    else:
        points = list(grid) if isinstance(grid, Iterable) else []
    if not points or not all(isinstance(point, Mapping) for point in points):
        raise InputError(
            '`grid` holds no jobs. Give lists by keyword, as in {"eps": [0.01, 0.03]}, or a list '
            "of each job's keywords."
        )
    return points


def _check_keywords(function: Callable[..., Any], name: str, keywords: tuple[str, ...]) -> None:
    try:
        signature = inspect.signature(function)
    except ValueError:  # a built-in one
        return
    try:
        signature.bind(**dict.fromkeys(keywords))
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "nothing"
        raise InputError(f"`grid` does not suit {name}: {error}. It takes {takes}.") from None


def _value(key: str, value: Any, hasher: Hasher, fingerprinter: Fingerprinter) -> _Value:
    if _is_plain(value):
        shown = encode(value)
        return _Value(shown, [type(value).__name__, shown], cloudpickle.dumps(value), [])
    if isinstance(value, Path):
        files = [value.absolute()] if value.exists() else []
        return _Value(
            str(value), [str(value), hasher.hashes(files)], cloudpickle.dumps(value), files
        )
    identity, pickled = _packed(value, f"`{key}`", fingerprinter)
    shown = f"{getattr(value, '__name__', type(value).__name__)} {identity[:8]}"
    return _Value(shown, identity, pickled, list(fingerprinter.files))


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return len(value) <= _MOST_SHOWN and all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str) or _is_numpy_number(value)


def _is_numpy_number(value: Any) -> bool:
    return isinstance(value, np.generic) and value.dtype.kind in "biuf"


def _packed(value: Any, name: str, fingerprinter: Fingerprinter) -> tuple[str, bytes]:
    try:
        pickled = cloudpickle.dumps(value)
        return fingerprinter(value), pickled
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{name} cannot be sent to another process ({type(error).__name__}: {error}). Build "
            "what cannot be pickled inside the function."
        ) from error
