"""Imports the user's function from `module:function` or `file.py:function`."""

import functools
import importlib
import runpy
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxtrust.core import InputError


def import_function(reference: str) -> Callable[..., Any]:
    """Gives the function, looking for a module in the working folder first, as `python -m` does."""
    where, _, name = reference.rpartition(":")
    if not (where and name):
        raise InputError(
            f"Name a function as module:function or file.py:function, not {reference!r}."
        )
    is_file = where.endswith(".py")
    sys.path.insert(0, str(Path(where).resolve().parent if is_file else Path.cwd()))
    try:
        module = (
            types.SimpleNamespace(**runpy.run_path(where))
            if is_file
            else importlib.import_module(where)
        )
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(
            f"Cannot import {where} ({cause}). Check that it runs from here."
        ) from error
    try:
        return functools.reduce(getattr, name.split("."), module)  # type: ignore[return-value]
    except AttributeError:
        raise InputError(f"{where} has no function {name!r}. Check the spelling.") from None
