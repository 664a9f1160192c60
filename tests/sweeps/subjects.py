"""Functions to sweep. They import little, since every worker process loads them."""

import multiprocessing
import os
import signal
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def note(marks, x):
    """Leaves a line for each time that a job starts."""
    with Path(marks).open("a") as file:
        file.write(f"{x} {os.getpid()}\n")


def starts(marks):
    lines = Path(marks).read_text().splitlines() if Path(marks).exists() else []
    return [tuple(map(int, line.split())) for line in lines]


def square(x, marks, gate=None):
    """The job for 2 waits until the file `gate` exists."""
    note(marks, x)
    while gate and x == 2 and not Path(gate).exists():
        time.sleep(0.02)
    return {"square": x * x}


def misbehave(how):
    if how == "raise":
        raise KeyError("=1+1 <b>")
    if how == "hang":
        time.sleep(600)
    if how == "grow":
        kept = b"x" * 2**29
        time.sleep(600)
        return len(kept)
    if how == "crash":
        os.kill(os.getpid(), signal.SIGABRT)
    return {"fine": 1, "unstorable": object()}[how]


def cores(x):
    time.sleep(0.3)
    return {
        "cores": str(sorted(os.sched_getaffinity(0))),
        "gpu": os.environ["CUDA_VISIBLE_DEVICES"],
    }


def wait_for(condition_fn, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition_fn()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def process_pool():
    return ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))
