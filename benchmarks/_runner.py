"""Runs the cases of every `bench_*.py` module, and writes each result as it ends.

Each side runs in a process of its own, on the same device and without a compile cache, so that its
first call includes compilation and its peak memory is its own.
"""

import argparse
import importlib
import json
import math
import os
import pkgutil
import platform
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks._case import DATA, Case, SelfTimed

QUICK = (
    "evaluate, sized for the device, cifar10_pgd_cnn",
    "autoattack, sized for the device, cifar10_pgd_cnn",
    "train 1024 shadows",
    "dp: draws a second",
    "evaluate, sized for the device, cifar10_pgd_resnet4b",
    "shadows, recipe ResNet-20",
    "Input gradients, ResNet-18 at 64 px, in a loop",
    "membership on recipe L",
    "CROWN bounds, mnist_pgd_cnn",
    "forests: MNIST, 25 trees, against veritas",
    "Verify ACAS Xu, one easy instance",
)
"""A case or two of each engine, those that gain most from an accelerator first."""

_QUICK_SECONDS = 460
_QUICK_SECONDS_PER_SIDE = 100
_MOST_WARM_RUNS = 3
_ENOUGH_SECONDS = 3.0


class Timing(NamedTuple):
    """One side of one case. One that did not run has only the reason, as its `answer`."""

    answer: str
    first: float | None = None
    warm: float | None = None
    peak_bytes: int | None = None


def main(arguments: list[str]) -> None:
    """Runs the command line of `python -m benchmarks`."""
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("words", nargs="*", help="run the cases whose names hold any of these")
    parser.add_argument("--quick", action="store_true", help="every engine, in under 8 minutes")
    parser.add_argument("--out", type=Path, default="build/benchmarks.jsonl", help="added to")
    parser.add_argument("--side", choices=("ours", "theirs"), help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if not DATA.is_dir():
        sys.exit(f"The reference data is not at {DATA}. Set JAXTRUST_DATA to its folder.")
    os.environ.update(JAXTRUST_PROGRESS="0", JAX_ENABLE_COMPILATION_CACHE="false")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if options.side:
        print(f"\n{json.dumps(_measure(*options.words, options.side))}")
    else:
        words = options.words or (QUICK if options.quick else [""])
        _compare(select(words), options.out, is_quick=options.quick)


def select(words: list[str] | tuple[str, ...]) -> list[Case]:
    """Gives the cases whose names hold any of `words`, in the order of those."""
    cases = _cases()
    names = (name for word in words for name in cases if word.lower() in name.lower())
    chosen = [cases[name] for name in dict.fromkeys(names)]
    if not chosen:
        sys.exit(f"No case matches {' '.join(words)}. The cases are: {'; '.join(cases)}.")
    return chosen


def _compare(cases: list[Case], out: Path, *, is_quick: bool) -> None:
    deadline = time.monotonic() + (_QUICK_SECONDS if is_quick else math.inf)
    hardware = _hardware()
    print(f"{hardware}. Ratios above 1 favour jaxtrust.", flush=True)
    out.parent.mkdir(parents=True, exist_ok=True)

    def run(case: Case, side: str) -> Timing:
        seconds = min(_QUICK_SECONDS_PER_SIDE, deadline - time.monotonic()) if is_quick else None
        return _in_new_process(case.name, side, seconds)

    peers: dict[str, Timing] = {}  # one that serves several cases runs once
    for case in cases:
        print(case.name, flush=True)
        ours = run(case, "ours")
        print(_line("jaxtrust", ours), flush=True)
        theirs = peers[repr(case.theirs)] = peers.get(repr(case.theirs)) or run(case, "theirs")
        print(_line(case.peer, theirs), flush=True)
        if ours.first and ours.warm and theirs.first and theirs.warm:
            ratios = theirs.first / ours.first, theirs.warm / ours.warm
            print("  ratio: {:.2f} first, {:.2f} warm".format(*ratios), flush=True)
        record = {"case": case.name, "hardware": hardware, "peer": case.peer}
        with out.open("a") as file:
            print(
                json.dumps(record | {"ours": ours._asdict(), "theirs": theirs._asdict()}), file=file
            )


def _cases() -> dict[str, Case]:
    names = (module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]))
    modules = (importlib.import_module(f"benchmarks.{n}") for n in names if n.startswith("bench_"))
    return {case.name: case for module in modules for case in module.cases()}


def _in_new_process(name: str, side: str, seconds: float | None) -> Timing:
    if seconds is not None and seconds <= 0:
        return Timing("not run: no time was left")
    command = [sys.executable, "-m", "benchmarks", "--side", side, name]
    try:
        ended = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        return Timing(f"stopped after {seconds:.0f} s")
    if ended.returncode:
        last_line = ended.stderr.strip().rpartition("\n")[2]
        if not last_line.startswith(("ModuleNotFoundError", "FileNotFoundError")):
            print(ended.stderr, file=sys.stderr)
        return Timing(f"not run: {last_line}")
    return Timing(*json.loads(ended.stdout.splitlines()[-1]))


def _measure(name: str, side: str) -> Timing:
    job = getattr(_cases()[name], side)()
    seconds: list[float] = []
    while len(seconds) <= _MOST_WARM_RUNS and sum(seconds[1:]) < _ENOUGH_SECONDS:
        start = time.perf_counter()
        answer = job()
        if isinstance(answer, SelfTimed):
            seconds = [answer.seconds, answer.warm_seconds or answer.seconds]
            answer = answer.answer
            break
        seconds.append(time.perf_counter() - start)
    whose = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    peak = max(resource.getrusage(who).ru_maxrss for who in whose)
    unit = 1 if sys.platform == "darwin" else 1024
    return Timing(answer, seconds[0], min(seconds[1:]), peak * unit)


def _line(side: str, timing: Timing) -> str:
    if timing.peak_bytes is None:
        return f"  {side}: {timing.answer}"
    costs = (
        f"{timing.first:.2f} s first, {timing.warm:.3f} s warm, {timing.peak_bytes / 2**20:.0f} MiB"
    )
    return f"  {side}: {costs}; {timing.answer}"


def _hardware() -> str:
    import jax

    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    names = [line.partition(":")[2].strip() for line in info.splitlines() if "model name" in line]
    return (
        f"{jax.local_device_count()} x {jax.local_devices()[0].device_kind}, "
        f"{os.cpu_count()} cores of {names[0] if names else platform.machine()}, "
        f"JAX {jax.__version__}"
    )
