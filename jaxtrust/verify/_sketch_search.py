"""Branch and bound on the ReLUs of a network with attention, whose other ops are relaxed once.

A domain here costs a few products with one small matrix, where the general search would go through
the whole graph. It cannot tighten attention itself, so it hands on the cases that need that.
"""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxtrust.bounds import Ascended, Ascent, Box, Linear, sketch_of, suits_zonotopes
from jaxtrust.core import single_threaded_blas
from jaxtrust.verify._outcomes import Remainder
from jaxtrust.verify._problem import Problem
from jaxtrust.verify._settings import Settings

_SHARE = 0.75
_BATCH = 32
_ROOT_STEPS, _NUM_STEPS = 30, 5


class _Domains(NamedTuple):
    bounds: Float[np.ndarray, " count"]
    sides: Int[np.ndarray, "count hinges"]
    settings: Float[np.ndarray, "count hinges"]
    picks: Int[np.ndarray, " count"]

    def take(self, rows: Any) -> "_Domains":
        return _Domains(*(part[rows] for part in self))

    def joined(self, other: "_Domains") -> "_Domains":
        return _Domains(*map(np.concatenate, zip(self, other, strict=True)))

    def halved(self) -> "_Domains":
        count, both = len(self.picks), self.joined(self)
        places = np.arange(2 * count), both.picks
        both.sides[places], both.settings[places] = np.repeat([1, -1], count), 0
        return both


def suits_sketches(problem: Problem, settings: Settings) -> bool:
    """Whether this search should come before the general one."""
    is_wanted = settings.method == "crown" and problem.ball is None
    return is_wanted and suits_zonotopes(problem.model.graph, settings.max_memory // 2)


def search_sketches(
    problem: Problem, deadline: float, should_stop: Callable[[], bool]
) -> Remainder:
    """Bounds every case, and branches on those that are open for a share of the time left."""
    with single_threaded_blas(), np.errstate(all="ignore"):
        return _SketchSearch(problem, deadline, should_stop).run()


class _SketchSearch:
    def __init__(self, problem: Problem, deadline: float, should_stop: Callable[[], bool]) -> None:
        self._problem, self._deadline, self._should_stop = problem, deadline, should_stop
        self._end_of_share = time.monotonic() + _SHARE * (deadline - time.monotonic())
        self._bounds = np.full(len(problem.boxes), -np.inf)
        self._witness: Any = None
        self._num_branches = self._depth = 0

    def run(self) -> Remainder:
        """Gives what is left."""
        problem = self._problem
        for box in np.unique(problem.boxes):
            if self._has_had_share():
                break
            ends: Any = problem.outer[box].reshape(2, *problem.model.input_shape)
            sketch = sketch_of(problem.model, Box(*ends), self._is_over)
            if sketch is None:
                continue
            ascent, cases = Ascent(sketch), np.flatnonzero(problem.boxes == box)
            roots = [self._root(ascent, case) for case in cases.tolist() if not self._is_over()]
            for branch_fn in filter(None, roots):
                branch_fn()
        return Remainder(self._bounds, self._witness, self._num_branches, self._depth)

    def _is_over(self) -> bool:
        return self._witness is not None or time.monotonic() > self._deadline or self._should_stop()

    def _has_had_share(self) -> bool:
        return time.monotonic() > self._end_of_share or self._is_over()

    def _root(self, ascent: Ascent, case: int) -> Callable[[], None] | None:
        """Bounds a whole case. Gives the search on its best row, if that is needed and may work."""
        table = np.column_stack([self._problem.rows[case], self._problem.limits[case]])
        table = np.unique(table, axis=0)
        goals = ascent.sketch.functions(table[:, :-1], table[:, -1])
        found = ascent.from_start(goals, _ROOT_STEPS)
        best = [found.bounds.argmax()]
        found, goal = Ascended(*(part[best] for part in found)), goals.take(best)
        self._bounds[case], self._num_branches = found.bounds[0], self._num_branches + 1
        if found.bounds[0] > 0:
            return None
        self._try(case, ascent.symbols(found.points[0]))
        if not found.settings.size or not np.isfinite(found.bounds[0]):
            return None
        return functools.partial(self._branch, ascent, case, goal, found)

    def _branch(self, ascent: Ascent, case: int, goal: Linear, root: Ascended) -> None:
        """Goes depth first, which keeps the stack short, while a proof is still possible."""
        sides = np.zeros(root.settings.shape, np.int8)
        stack = _Domains(root.bounds, sides, root.settings, root.losses.argmax(1))
        ascent, is_hopeless = ascent.focused(goal, root), False
        while len(stack.bounds) and not is_hopeless and not self._has_had_share():
            stack, batch = stack.take(slice(-_BATCH)), stack.take(slice(-_BATCH, None)).halved()
            found = ascent(goal, batch.sides, batch.settings, _NUM_STEPS)
            bounds = np.maximum(found.bounds, batch.bounds)
            order = np.argsort(-bounds)
            order = order[bounds[order] <= 0]
            children = _Domains(bounds, batch.sides, found.settings, found.losses.argmax(1))
            stack, depths = stack.joined(children.take(order)), (batch.sides != 0).sum(1)
            self._num_branches += len(bounds)
            self._depth = max(self._depth, int(depths.max()))
            values = ascent.values(goal, found.points)
            if values.min() <= 0:
                self._try(case, ascent.symbols(found.points[values.argmin()]))
            is_hopeless = values.min() <= 0 or (depths[order] == batch.sides.shape[1]).any()
        self._bounds[case] = stack.bounds.min(initial=np.inf)

    def _try(self, case: int, symbols: Float[np.ndarray, " symbols"]) -> None:
        """Replays the corner of the box that some symbols point to."""
        lower, upper = self._problem.inner[self._problem.boxes[case]]
        if self._witness is None:
            self._witness = self._problem.confirm_fn(
                case, np.where(symbols[: len(lower)] > 0, upper, lower)
            )
