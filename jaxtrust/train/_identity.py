"""Tells when two optimizers are the same, so that they can share a compilation.

An optax optimizer is a nest of closures, and two that were built alike never compare equal. We
compare their code and what it closes over. That is safe for optax's own functions only: a user's
function may read a global that has changed, so it equals nothing but itself, and even then its
traced code must be compared.
"""

import dataclasses
import types
from collections.abc import Hashable, Iterator
from typing import Any

_DEEPEST = 40
_PLAIN = (bool, int, float, str, types.NoneType)


@dataclasses.dataclass(frozen=True, eq=False)
class _Itself:
    """Equal only for the very same object, which it keeps alive and need not be able to hash."""

    value: Any

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and self.value is other.value


def identity(value: Any, depth: int = 0) -> Hashable:
    """Gives a key that is equal only for values that trace to the same computation."""
    if type(value) in _PLAIN:
        return repr(value)
    if depth < _DEEPEST and isinstance(value, tuple | list):
        return type(value), *(identity(part, depth + 1) for part in value)
    if depth < _DEEPEST and _is_from_optax(value):
        return _Itself(value.__code__), identity(_inputs(value), depth + 1)
    return _Itself(value)


def is_all_optax(value: Any, depth: int = 0) -> bool:
    """Whether `identity` sees all that `value` computes: no code or object of the user's."""
    if type(value) in _PLAIN:
        return True
    if depth >= _DEEPEST:
        return False
    if isinstance(value, tuple | list):
        return all(is_all_optax(part, depth + 1) for part in value)
    return _is_from_optax(value) and is_all_optax(_inputs(value), depth + 1)


def describe(optimizer: Any) -> str:
    """Words an optimizer by the optax steps in it and their numbers, for a result's settings.

    >>> import optax
    >>> describe(optax.sgd(0.1, momentum=0.9))
    'trace(decay=0.9, nesterov=False), scale(step_size=-0.1)'
    """
    return ", ".join(_steps(optimizer, 0)) or name_of(optimizer.update)


def name_of(fn: Any) -> str:
    """Gives the name of a function, or of the class of another callable."""
    return getattr(fn, "__qualname__", type(fn).__qualname__)


def _steps(value: Any, depth: int) -> Iterator[str]:
    if depth >= _DEEPEST:
        return
    if isinstance(value, tuple | list):
        for part in value:
            yield from _steps(part, depth + 1)
    elif _is_from_optax(value) and value.__name__ != "init_fn":
        captured = _captured(value)
        plain = [f"{key}={item}" for key, item in captured.items() if type(item) in _PLAIN[:-1]]
        if plain:
            yield f"{value.__qualname__.partition('.')[0]}({', '.join(plain)})"
        yield from _steps(list(captured.values()), depth + 1)
    elif isinstance(value, types.FunctionType) and not _is_from_optax(value):
        yield name_of(value)


def _is_from_optax(value: Any) -> bool:
    is_function = isinstance(value, types.FunctionType)
    return is_function and value.__globals__.get("__name__", "").startswith("optax.")


def _inputs(fn: types.FunctionType) -> tuple[Any, ...]:
    return fn.__defaults__, list((fn.__kwdefaults__ or {}).items()), *_captured(fn).items()


def _captured(fn: types.FunctionType) -> dict[str, Any]:
    captured = {}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        try:
            captured[name] = cell.cell_contents
        except ValueError:  # a variable of a branch that was not taken
            continue
    return captured
