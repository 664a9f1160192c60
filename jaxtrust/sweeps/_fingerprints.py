"""Hashes a Python function or value by what it is made of, alike in every process."""

import contextlib
import dis
import functools
import hashlib
import io
import pickle
import sys
import types
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from jaxtrust.core import digest
from jaxtrust.sweeps._inputs import Hasher
from jaxtrust.sweeps._sources import own_sources, search_path

_NOT_BEHAVIOUR = ("__dict__", "__weakref__", "__doc__", "__module__", "_abc_impl")
_NOT_BEHAVIOUR += ("__firstlineno__", "__slotnames__", "__dataclass_fields__")  # type: ignore[assignment]


class Fingerprinter:
    """Code that workers import is known by its source files, and other code by its bytecode.

    Attributes:
        files: The source files that have been met.
    """

    def __init__(self, hasher: Hasher) -> None:
        self.files: dict[Path, None] = {}
        self._hasher, self._entered = hasher, list[int]()
        self._sources_of = functools.cache(functools.partial(own_sources, folders=search_path()))

    def __call__(self, value: Any) -> str:
        buffer = io.BytesIO()
        pickler = cloudpickle.Pickler(buffer, protocol=4)
        pickler.persistent_id = self._stand_in
        pickler.dump(value)
        return hashlib.sha256(buffer.getvalue()).hexdigest()

    def _stand_in(self, value: Any) -> Any:
        """Gives what is pickled for a value whose own pickle is unsteady or says too little."""
        if isinstance(value, str):  # else it matters whether two equal texts are one object
            return value.encode(errors="backslashreplace").hex().encode()
        if id(value) in self._entered:
            return self._entered.index(id(value))
        self._entered.append(id(value))
        try:
            parts = self._parts_of(value)
            return None if parts is None else self(parts).encode()
        finally:
            self._entered.pop()

    def _parts_of(self, value: Any) -> list[Any] | None:
        if isinstance(value, types.ModuleType):
            return [value.__name__, self._module(value.__name__)]
        if isinstance(value, type | types.FunctionType) and _is_importable(value):
            return [value.__module__, value.__qualname__, self._module(value.__module__)]
        if isinstance(value, type):
            members = {k: v for k, v in vars(value).items() if k not in _NOT_BEHAVIOUR}
            return [value.__name__, value.__bases__, members]
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        if isinstance(value, set | frozenset):
            return sorted(map(self, value))
        if hasattr(type(value), "__dlpack__"):
            with contextlib.suppress(Exception):
                array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
                return None if array.dtype.hasobject else [type(value).__name__, digest(array)]
        return None

    def _function(self, function: types.FunctionType) -> list[Any]:
        steps = [step for code in _codes(function.__code__) for step in dis.get_instructions(code)]
        used = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        imported = sorted({step.argval for step in steps if step.opname == "IMPORT_NAME"})
        cells = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                cells.append(cell.cell_contents)
        return [
            function.__code__,
            [function.__defaults__, function.__kwdefaults__, cells],
            {name: function.__globals__[name] for name in sorted(used & set(function.__globals__))},
            [self._module(name) for name in imported],
        ]

    def _module(self, name: str) -> list[str]:
        files = [] if name == "__main__" else self._sources_of(name)
        self.files |= dict.fromkeys(files)
        return self._hasher.hashes(files)


def _is_importable(value: Any) -> bool:
    if value.__module__ == "builtins":
        return isinstance(value, type)
    if value.__module__ in ("__main__", *cloudpickle.list_registry_pickle_by_value()):
        return False
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError):
        return False
    return value.__module__ in sys.modules


def _codes(code: types.CodeType) -> list[types.CodeType]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [code, *(nested for each in inner for nested in _codes(each))]
