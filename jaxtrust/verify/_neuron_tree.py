"""Branch and bound on the loose neurons of one box, with all other ranges as they are."""

import threading
from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from jaxtrust.bounds.sparse import LANES, Ascent, SparseBounds, States, halve
from jaxtrust.verify._frontier import Frontier, Records

_AT_ROOT, _AT_CHILD, _AT_LEAF = Ascent(30, decay=0.92), Ascent(10), Ascent(300, decay=0.98)
_MOST_BATCH_BYTES = 2**22
_BATCH_COPIES = 6


class NeuronTree:
    """A domain leaves the tree in one of two ways: proved, or by giving its case up.

    Attributes:
        is_lost: For each goal, whether it was given up: a domain of it stayed open with nothing
            left to split, or with no room to keep it.
        num_branches: The domains bounded.
        max_depth: The most splits that led to one.
    """

    def __init__(
        self, bounds: SparseBounds, goals: Int[np.ndarray, " goals"], memory: int, num_workers: int
    ) -> None:
        """Bounds each of the neurons `goals` over the whole box."""
        self._bounds, self._goals, self._changed = bounds, goals, threading.Condition()
        self._layout = np.dtype(
            [
                ("state", np.float32, bounds.whole(0).shape[1:]),
                *((name, np.float64) for name in ("bound", "key")),
                *((name, np.int32) for name in ("goal", "depth", "pick")),
            ],
            align=True,
        )
        room = min(_MOST_BATCH_BYTES, memory // (4 * _BATCH_COPIES * num_workers))
        self._batch_size = LANES * int(np.clip(room // (LANES * self._layout.itemsize), 1, 8))
        self._frontier, self._lost = Frontier(self._layout, 3 * memory // 4), self._records(0)
        self._lost_bounds = np.full(len(goals), np.inf)
        self.num_branches = self.max_depth = self._num_busy = 0
        for start in range(0, len(goals), self._batch_size):
            roots = self._records(min(self._batch_size, len(goals) - start))
            roots["goal"], roots["bound"] = start + np.arange(len(roots)), -np.inf
            self._advance(roots, bounds.whole(len(roots)), _AT_ROOT)

    @property
    def is_lost(self) -> np.ndarray:
        """See the class."""
        return self._lost_bounds < np.inf

    def lows(self) -> Float[np.ndarray, " goals"]:
        """Gives each goal's bound, infinite if it is proved. No thread may be in `step`."""
        lows = self._lost_bounds.copy()
        np.minimum.at(lows, self._frontier.column("goal"), self._frontier.column("bound"))
        return lows

    def step(self, should_stop: Callable[[], bool]) -> bool:
        """Splits and bounds one batch, and gives whether there was one. Threads may share this."""
        with self._changed:
            while not len(self._frontier) and self._num_busy and not should_stop():
                self._changed.wait(0.05)
            if should_stop() or not len(self._frontier):
                return False
            parents = self._frontier.pop(self._batch_size // 2)
            is_hopeless = self.is_lost[parents["goal"]]
            self._lose(parents[is_hopeless])
            self._num_busy += 1
        try:
            children = np.repeat(parents[~is_hopeless], 2)
            states = np.ascontiguousarray(children["state"])
            halve(self._bounds, states, children["pick"][::2])
            children["depth"] += 1
            self._advance(children, states, _AT_CHILD)
        finally:
            with self._changed:
                self._num_busy -= 1
                self._changed.notify_all()
        return True

    def promising(self) -> tuple[Int[np.ndarray, " count"], States]:
        """Gives the goals and the states of up to a vector of the lowest open domains."""
        with self._changed:
            found = [self._lost, self._frontier.best(LANES - len(self._lost))]
            records = np.concatenate(found, dtype=self._layout)
        return records["goal"], np.ascontiguousarray(records["state"])

    def _records(self, count: int) -> Records:
        return np.zeros(count, self._layout)

    def _advance(self, records: Records, states: States, ascent: Ascent) -> None:
        """Bounds domains, and keeps those that stay open."""
        goals = self._goals[records["goal"]]
        found = self._bounds.tune(goals, 1, states, ascent)
        bounds = np.maximum(records["bound"], found.bounds)
        # With nothing left to split, only the multipliers can close a domain.
        if len(rows := np.flatnonzero((bounds <= 0) & (found.picks < 0))):
            again = self._bounds.tune(goals[rows], 1, leaves := states[rows], _AT_LEAF)
            bounds[rows], states[rows] = np.maximum(bounds[rows], again.bounds), leaves
        records["bound"], records["key"], records["state"] = bounds, bounds, states
        records["pick"] = np.where(np.isfinite(found.bounds), found.picks, -1)
        is_open, is_leaf = ~(bounds > 0), records["pick"] < 0
        kept = records[is_open & ~is_leaf]
        with self._changed:
            self.num_branches += len(records)
            self.max_depth = max(self.max_depth, int(records["depth"].max(initial=0)))
            self._lose(
                records[is_open & is_leaf] if self._frontier.push(kept) else records[is_open]
            )

    def _lose(self, records: Records) -> None:
        if len(records):
            np.minimum.at(self._lost_bounds, records["goal"], records["bound"])
            self._lost = np.concatenate([self._lost, records], dtype=self._layout)[: LANES // 2]
