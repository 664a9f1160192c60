"""Starts work again in smaller batches when a device runs out of memory."""

import dataclasses
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Output = TypeVar("Output")

_SIGNS = ("RESOURCE_EXHAUSTED", "Out of memory")


@dataclasses.dataclass
class _Attempt:
    halvings: int
    can_shrink: bool = False


_attempt: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


def shrunk(size: int) -> int:
    """Gives a batch size, halved once for each time that the work under way has run out."""
    if (attempt := _attempt.get()) is None:
        return size
    size = max(1, size >> attempt.halvings)
    attempt.can_shrink |= size > 1
    return size


def shrinks_batches(fn: Callable[Arguments, Output]) -> Callable[Arguments, Output]:
    """Wraps a function that takes its sizes from `batch_size_for`, and is safe to start again.

    When even batches of one do not fit, it raises `MemoryError`.
    """

    @functools.wraps(fn)
    def wrapped(*arguments: Arguments.args, **options: Arguments.kwargs) -> Output:
        outer = _attempt.get()
        attempt = _Attempt(outer.halvings if outer else 0)
        while True:
            token = _attempt.set(attempt)
            try:
                return fn(*arguments, **options)
            except (RuntimeError, ValueError, MemoryError) as error:
                if not (isinstance(error, MemoryError) or any(s in str(error) for s in _SIGNS)):
                    raise
                if not attempt.can_shrink:
                    raise MemoryError(str(error)) from error
            finally:
                _attempt.reset(token)
            attempt = _Attempt(attempt.halvings + 1)

    return wrapped
