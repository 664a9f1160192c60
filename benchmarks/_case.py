"""What a `bench_*.py` module lists in its `cases()`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

DATA = Path(os.environ.get("JAXTRUST_DATA", Path(__file__).resolve().parents[2] / "shared/data"))


class SelfTimed(NamedTuple):
    """The answer of a side with its own clock. It is run once, and may time a warm call too."""

    answer: str
    seconds: float
    warm_seconds: float | None = None


Setup = Callable[[], Callable[[], str | SelfTimed]]
"""Loads what a side needs, untimed, and gives the job to time. The job words its answer."""


class Case(NamedTuple):
    """The same work, done by jaxtrust and by a peer."""

    name: str
    peer: str
    ours: Setup
    theirs: Setup
