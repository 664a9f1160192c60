"""Keeps out of the public API the members that other packages need and users do not."""

from collections.abc import Callable
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)

_MARK = "_internal_names"


def internal(*names: str) -> Callable[[Class], Class]:
    """Marks members of a class, and of its subclasses, as free to change in any release.

    `dir()` leaves them out, and so do completion and the snapshot of the public API.

    >>> @internal("imag")
    ... class Reading(float): ...
    >>> {"real", "imag"} & set(dir(Reading()))
    {'real'}
    """

    def mark(cls: Any) -> Any:
        setattr(cls, _MARK, internal_names(cls).union(names))
        cls.__dir__ = lambda self: set(object.__dir__(self)) - internal_names(type(self))
        return cls

    return mark


def internal_names(cls: type) -> frozenset[str]:
    """Gives the members that `internal` has marked."""
    return getattr(cls, _MARK, frozenset())
