"""The open domains, as records of one size, within a memory cap."""

import heapq
import itertools
from typing import Any

import numpy as np

from jaxtrust.bounds import Box, Rounding, Tuning, splittable, tunable
from jaxtrust.verify._branching import NUM_PICKS, choose_splits, clipped
from jaxtrust.verify._problem import Problem
from jaxtrust.verify._reports import Domain, Report

Records = np.ndarray

_MOST_GUESSED = 32
"""Splits after the first rest on stale scores, and only pay while a step is mostly overhead."""

_OVERHEAD = 200
"""The bytes that Python adds to each record."""


def record_type(problem: Problem, dtype: str) -> np.dtype:
    """Gives the layout of a record. `idle` counts splits made since nothing was loose."""
    size = splittable(problem.model.graph).size
    fields: list[Any] = [
        *((name, dtype) for name in ("bound", "key")),
        *((name, dtype, (size,)) for name in ("lower", "upper", "multipliers")),
        ("slopes", dtype, (tunable(problem.model.graph).size,)),
        ("mix", dtype, problem.limits.shape[1:]),
        ("cuts", dtype, (NUM_PICKS,)),
        *((name, np.int32) for name in ("case", "depth", "idle")),
        ("picks", np.int32, (NUM_PICKS,)),
        ("sides", np.int8, (size,)),
    ]
    return np.dtype(fields, align=True)


def roots(layout: np.dtype, cases: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> Records:
    """Gives whole cases, with the leading entries' ranges; the rest are unknown."""
    records = np.zeros(len(cases), layout)
    records["case"], records["slopes"], records["mix"] = cases, np.nan, np.nan
    records["bound"], records["lower"], records["upper"] = -np.inf, -np.inf, np.inf
    records["lower"][:, : lower.shape[1]], records["upper"][:, : upper.shape[1]] = lower, upper
    return records


def as_domains(problem: Problem, records: Records) -> Domain:
    """Gives records as a kernel takes them."""
    names = ("lower", "upper", "sides", *Tuning._fields)
    arrays: Any = [np.ascontiguousarray(records[name]) for name in names]
    goals = problem.goals(records["case"], records["lower"].dtype)
    return Domain(Box(*arrays[:2]), arrays[2], Tuning(*arrays[3:]), goals)


def updated(records: Records, report: Report, rounding: Rounding) -> Records:
    """Gives records with what a report says of them."""
    report = report._replace(ranges=clipped(report, rounding))
    records = records.copy()
    records["picks"], records["cuts"], is_tight = choose_splits(report, rounding)
    for name, values in (report.ranges._asdict() | report.tuning._asdict()).items():
        records[name] = values
    records["bound"] = np.fmax(records["bound"], report.bounds.max(axis=1))
    records["idle"] = np.where(is_tight, records["idle"] + 1, 0)
    return records


def split(parents: Records, room: int) -> Records:
    """Halves each parent at its best pick, and again at the next ones while there is `room`."""
    records = parents
    for turn in range(NUM_PICKS):
        if turn and 2 * len(records) > min(room, _MOST_GUESSED):
            break
        rows, picks = np.arange(len(records)), records["picks"][:, turn]
        lower, upper = records["lower"][rows, picks], records["upper"][rows, picks]
        given = records["cuts"][:, turn]
        cuts = np.where(np.isnan(given), lower / 2 + upper / 2, given)
        is_split = (picks >= 0) & (lower <= cuts) & (cuts <= upper)
        halves = []
        for end, side in (("upper", 1), ("lower", -1)):
            half = records[is_split]
            places = np.arange(len(half)), picks[is_split]
            half[end][places], half["multipliers"][places] = cuts[is_split], 0
            # The inputs' box needs no multiplier: the bound is least over it already.
            half["sides"][places] = np.where(np.isnan(given[is_split]), 0, side)
            half["depth"] += 1
            halves.append(half)
        records = np.concatenate([*halves, records[~is_split]], dtype=records.dtype)
    return records


class Frontier:
    """Serves the lowest keys first. When half full it serves the newest, which keeps it small."""

    def __init__(self, layout: np.dtype, memory: int) -> None:
        self._layout, self._capacity = layout, memory // (layout.itemsize + _OVERHEAD)
        self._heap: list[tuple[float, int, bytes]] = []
        self._stack: list[bytes] = []
        self._order = itertools.count()

    def __len__(self) -> int:
        return len(self._heap) + len(self._stack)

    def push(self, records: Records) -> bool:
        """Keeps the records, or none of them if there is no room."""
        if len(self) + len(records) > self._capacity:
            return False
        content, size = records.tobytes(), self._layout.itemsize
        for place, key in enumerate(records["key"].tolist()):
            record = content[place * size : (place + 1) * size]
            if 2 * len(self._heap) < self._capacity:
                heapq.heappush(self._heap, (key, next(self._order), record))
            else:
                self._stack.append(record)
        return True

    def pop(self, count: int) -> Records:
        """Takes out up to `count` records."""
        taken = [self._stack.pop() for _ in range(min(count, len(self._stack)))]
        taken += (heapq.heappop(self._heap)[2] for _ in range(min(count - len(taken), len(self))))
        return np.frombuffer(b"".join(taken), self._layout)

    def best(self, count: int) -> Records:
        """Gives up to `count` records with low keys, and keeps them."""
        return np.frombuffer(b"".join(entry[2] for entry in self._heap[:count]), self._layout)

    def lowest_bound(self) -> float:
        """Gives the least bound of all records."""
        return float(self.column("bound").min(initial=np.inf))

    def column(self, name: str) -> np.ndarray:
        """Gives one field of all records."""
        kind, offset = self._layout[name], self._layout.fields[name][1]  # type: ignore[index]
        records = itertools.chain(self._stack, (entry[2] for entry in self._heap))
        return np.frombuffer(
            b"".join(each[offset : offset + kind.itemsize] for each in records), kind
        )
