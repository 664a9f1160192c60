"""Runs one task: prints its result, saves it, and turns the outcome into an exit status."""

import dataclasses
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from jaxtrust._stored import result_class
from jaxtrust.cli._console import GATE_FAILED, RAN, outcome_of, show, tell, warnings_told
from jaxtrust.cli._gates import Gate
from jaxtrust.cli._interrupts import release_interrupts
from jaxtrust.core import Result, compile_cache_variables
from jaxtrust.tasks import Task

_ALWAYS_FAIL = ("violated", "num_failed_checks")


def run(task: Task, *, as_json: bool, gates: Sequence[str]) -> int:
    """Gives the exit status."""
    return outcome_of(lambda: _run(task, as_json=as_json, gates=gates))


def _run(task: Task, *, as_json: bool, gates: Sequence[str]) -> int:
    os.environ.update(compile_cache_variables())  # before any engine imports JAX
    with task.superseding():
        release_interrupts()
        checked = [Gate.parse(text, result_class(task.kind).figure_names) for text in gates]
        result = _compute(task)
        _deliver(result, task.outputs(), as_json=as_json)
    figures = result.figures()
    failures = [failure for gate in checked if (failure := gate.failure(figures))]
    for failure in failures:
        tell(f"Gate failed: {failure}.")
    return GATE_FAILED if failures or any(map(figures.get, _ALWAYS_FAIL)) else RAN


def _compute(task: Task) -> Result:
    # What a user's own code prints must not end up in the JSON.
    with warnings_told():
        result = task.run()
    if hasattr(result, "command"):
        command = shlex.join(["jaxtrust", *task.shown_command(sys.argv[1:])])
        return dataclasses.replace(result, command=command)  # type: ignore[call-arg]
    return result


def _deliver(result: Result, outputs: Sequence[Path], *, as_json: bool) -> None:
    """Prints the result even if saving fails, and saves it even if nobody reads stdout."""
    try:
        for path in outputs:
            result.save(path)
    finally:
        show(result.to_json() if as_json else result.summary())
    if as_json:
        for note in result.notes:
            tell(f"Note: {note}")
    for path in outputs:
        (tell if as_json else show)(f"Wrote {path.absolute()}")
