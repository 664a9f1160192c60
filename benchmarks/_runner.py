"""Runs the cases of every `bench_*.py` module: `python -m benchmarks [WORD ...]`.

Each side runs in a process of its own, on the same cores and without a compile cache, so that its
first call includes compilation and its peak memory is its own.
"""

import importlib
import multiprocessing
import os
import pkgutil
import platform
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.table import Table

from benchmarks._case import DATA, Case, SelfTimed

_MOST_WARM_RUNS = 3
_ENOUGH_SECONDS = 10.0
_COLUMNS = ("Case", "Side", "First call", "Warm", "Compiling", "Peak memory", "Answer")


class Timing(NamedTuple):
    """One side of one case."""

    first: float
    warm: float
    peak_bytes: int
    answer: str


def main(words: list[str]) -> None:
    """Prints a table of the cases whose names hold any of `words`, or of all."""
    if not DATA.is_dir():
        sys.exit(f"The reference data is not at {DATA}. Set JAXTRUST_DATA to its folder.")
    os.environ.update(JAXTRUST_PROGRESS="0", JAX_ENABLE_COMPILATION_CACHE="false")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    table = Table(*_COLUMNS, caption=_hardware())
    peers: dict[str, Timing] = {}  # one that serves several cases runs once
    for name, case in _cases().items():
        if words and not any(word.lower() in name.lower() for word in words):
            continue
        print(f"Running {name}", file=sys.stderr, flush=True)
        ours = _in_new_process(name, "ours")
        table.add_row(name, "jaxtrust", *_cells(ours, compiles=True))
        try:
            key = repr(case.theirs)
            theirs = peers[key] = peers.get(key) or _in_new_process(name, "theirs")
        except ModuleNotFoundError as error:
            table.add_row("", case.peer, *[""] * 4, f"not run: {error}", end_section=True)
            continue
        table.add_row("", case.peer, *_cells(theirs, compiles=False))
        print(f"  {ours.first:.2f} s against {theirs.first:.2f} s", file=sys.stderr, flush=True)
        ratios = [f"{peer / own:.2f}x" for peer, own in zip(theirs[:3], ours[:3], strict=True)]
        table.add_row("", "peer / jaxtrust", *ratios[:2], "", ratios[2], end_section=True)
    if not table.rows:
        sys.exit(f"No case matches {' '.join(words)}. The cases are: {'; '.join(_cases())}.")
    Console(width=170, markup=False).print(table)


def _cases() -> dict[str, Case]:
    names = (module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]))
    modules = (importlib.import_module(f"benchmarks.{n}") for n in names if n.startswith("bench_"))
    return {case.name: case for module in modules for case in module.cases()}


def _in_new_process(name: str, side: str) -> Timing:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, name, side).result()


def _measure(name: str, side: str) -> Timing:
    job = getattr(_cases()[name], side)()
    seconds: list[float] = []
    while len(seconds) <= _MOST_WARM_RUNS and sum(seconds[1:]) < _ENOUGH_SECONDS:
        start = time.perf_counter()
        answer = job()
        if isinstance(answer, SelfTimed):
            answer, seconds = answer.answer, [answer.seconds] * 2
            break
        seconds.append(time.perf_counter() - start)
    whose = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    peak = max(resource.getrusage(who).ru_maxrss for who in whose)
    return Timing(
        seconds[0], min(seconds[1:]), peak * (1 if sys.platform == "darwin" else 1024), answer
    )


def _cells(timing: Timing, *, compiles: bool) -> list[str]:
    compiling = f"{max(0, timing.first - timing.warm):.2f} s" if compiles else ""
    times = [f"{timing.first:.2f} s", f"{timing.warm:.3f} s", compiling]
    return [*times, f"{timing.peak_bytes / 2**20:.0f} MiB", timing.answer]


def _hardware() -> str:
    import jax

    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    names = [line.partition(":")[2].strip() for line in info.splitlines() if "model name" in line]
    return (
        f"Device: {jax.local_device_count()} x {jax.local_devices()[0].device_kind}; "
        f"{os.cpu_count()} cores of {names[0] if names else platform.machine()}; "
        f"JAX {jax.__version__}. Ratios above 1 favour jaxtrust."
    )
