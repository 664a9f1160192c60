"""Stands in for methods of Keras's classes for a while, so that the user's objects stay as is."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

Handler = Callable[..., Any]
"""`(the original method, self, *its arguments) -> its result`."""

_LOCK = threading.RLock()


@contextlib.contextmanager
def intercepted(handlers: Mapping[tuple[Any, str], Handler]) -> Iterator[None]:
    """Sends this thread's calls of each `(class or module, name)` to its handler."""
    with _LOCK, contextlib.ExitStack() as stack:
        stand_ins = {place: _stand_in(getattr(*place), fn) for place, fn in handlers.items()}
        for (owner, name), stand_in in stand_ins.items():
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        yield


def _stand_in(original: Callable[..., Any], handler: Handler) -> Callable[..., Any]:
    thread = threading.get_ident()

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return handler(original, *args, **kwargs)
        return original(*args, **kwargs)

    return method
