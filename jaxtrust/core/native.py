"""How numba compiles the CPU kernels. It is slow to import, so `core` itself leaves it out."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numba

_OPTIONS: Any = {"_nrt": False, "no_cfunc_wrapper": True, "error_model": "numpy"}
_CALLEE: Any = _OPTIONS | {"no_cpython_wrapper": True}


def kernel(fn: Callable[..., Any]) -> Any:
    """Compiles a function that only other compiled functions call. None of them may allocate."""
    return numba.njit(fn, **_CALLEE)


def inlined(fn: Callable[..., Any]) -> Any:
    """Does as `kernel`, for a function that must cost no call."""
    return numba.njit(fn, forceinline=True, **_CALLEE)


def entry_maker(sources: Iterable[Path], variant: str = "") -> Callable[[Callable[..., Any]], Any]:
    """Gives a decorator that compiles a function for threads to call, and keeps it on disk.

    numba checks only the function's own file for changes. So the cached name stands for all the
    `sources` that its callees may be in, and for the `variant`: what else their code depends on.
    """
    stamp = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]

    def entry(fn: Callable[..., Any]) -> Any:
        fn.__qualname__ += f"_{stamp}{variant}"
        try:
            return numba.njit(fn, cache=True, nogil=True, **_OPTIONS)
        except RuntimeError:  # there is no place to keep it
            return numba.njit(fn, nogil=True, **_OPTIONS)

    return entry
