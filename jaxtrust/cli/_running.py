"""Runs one task: prints its result, saves it, and turns the outcome into an exit status."""

import contextlib
import dataclasses
import json
import os
import shlex
import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path

import jax

from jaxtrust._stored import result_class
from jaxtrust.cli._interrupts import on_interrupt
from jaxtrust.core import (
    InputError,
    JaxtrustWarning,
    Result,
    check_writable,
    discard_unfinished_writes,
    stop_progress,
)
from jaxtrust.tasks import Gate, Task

_RAN, _GATE_FAILED, _BAD_INPUT, _FAULT = range(4)


def run(task: Task, *, as_json: bool, gates: Sequence[str]) -> int:
    """Gives the exit status."""
    on_interrupt(discard_unfinished_writes, stop_progress)
    try:
        checked = [Gate.parse(text, result_class(task.kind).figure_names) for text in gates]
        for path in task.outputs():
            check_writable(path, task.inputs())
        result = _compute(task)
        _deliver(result, task.outputs(), as_json=as_json)
    except InputError as error:
        _tell(f"Error: {' '.join(str(error).splitlines())}")
        return _BAD_INPUT
    except MemoryError:
        _tell("Error: out of memory. Use fewer rows with --limit, or a machine with more.")
        return _BAD_INPUT
    except Exception:
        _tell(f"{traceback.format_exc()}This is a fault in jaxtrust. Please report it.")
        return _FAULT
    figures = result.figures()
    failures = [failure for gate in checked if (failure := gate.failure(figures))]
    for failure in failures:
        _tell(f"Gate failed: {failure}.")
    return _GATE_FAILED if failures or figures.get("violated") else _RAN


def _compute(task: Task) -> Result:
    _use_compile_cache()
    # What a user's own code prints must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.simplefilter("always", JaxtrustWarning)
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
        warnings.showwarning = lambda message, *_, **__: _tell(f"Warning: {message}")
        result = task.run()
    if hasattr(result, "command"):
        return dataclasses.replace(result, command=shlex.join(["jaxtrust", *sys.argv[1:]]))  # type: ignore[call-arg]
    return result


def _deliver(result: Result, outputs: Sequence[Path], *, as_json: bool) -> None:
    """Prints the result even if saving fails, and saves it even if nobody reads stdout."""
    try:
        for path in outputs:
            result.save(path)
    finally:
        _show(json.dumps(result.to_dict(), allow_nan=False) if as_json else result.summary())
    if as_json:
        for note in result.notes:
            _tell(f"Note: {note}")
    for path in outputs:
        (_tell if as_json else _show)(f"Wrote {path.absolute()}")


def _use_compile_cache() -> None:
    """Keeps compiled code between runs, unless the user has set up JAX's cache themselves."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    with contextlib.suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxtrust"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _tell(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
