"""What every command prints, and how its errors become an exit status. It needs no JAX."""

import contextlib
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator

from jaxtrust.cli._interrupts import on_interrupt
from jaxtrust.core import (
    InputError,
    JaxtrustWarning,
    discard_unfinished_writes,
    ignore_compile_cache_errors,
    stop_progress,
)

RAN, GATE_FAILED, BAD_INPUT, FAULT = range(4)


def outcome_of(job_fn: Callable[[], int]) -> int:
    """Gives the exit status of a job, or that of its error."""
    on_interrupt(discard_unfinished_writes, stop_progress)
    try:
        return job_fn()
    except InputError as error:
        tell(f"Error: {' '.join(str(error).splitlines())}")
        return BAD_INPUT
    except MemoryError:
        tell("Error: out of memory. Use fewer rows with --limit, or a machine with more.")
        return BAD_INPUT
    except Exception:
        tell(f"{traceback.format_exc()}This is a fault in jaxtrust. Please report it.")
        return FAULT


@contextlib.contextmanager
def warnings_told() -> Iterator[None]:
    """Prints each warning as one line, and sends what other code prints to stderr as well."""
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.simplefilter("always", JaxtrustWarning)
        ignore_compile_cache_errors()
        warnings.showwarning = lambda message, *_, **__: tell(f"Warning: {message}")
        yield


def show(text: str) -> None:
    """Prints a result, whatever the encoding of stdout and even if nobody reads it."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def tell(text: str) -> None:
    """Prints to stderr."""
    print(text, file=sys.stderr, flush=True)
