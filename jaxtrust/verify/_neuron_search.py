"""The search for networks of many inputs, which splits neurons, on the host's cores.

It takes turns at two things. It tightens the ranges of all neurons over the whole box, with four
times the effort of the turn before; and it branches on the property, from the box again.
"""

import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxtrust.bounds import Goal
from jaxtrust.bounds.sparse import (
    LANES,
    Ascent,
    Layer,
    SparseBounds,
    TightenFn,
    by_ascent,
    by_branching,
    compile_kernels,
    unroll,
    with_goals,
)
from jaxtrust.core import Workers, num_cores
from jaxtrust.verify._attack import descend, draw_starts
from jaxtrust.verify._neuron_tree import NeuronTree
from jaxtrust.verify._outcomes import Remainder
from jaxtrust.verify._problem import Problem
from jaxtrust.verify._settings import Settings

_ROOT_STEPS = 10
_FIRST_LEAVES, _GROWTH = 8, 4
_ATTACK_SHARE = 0.08
_FIRST_ROUNDS = 2
_FIRST_VISITS = 0.2
_GOOD_GAIN = 0.5
_NEAR = 1e-4
_TRIAL_SHARE, _SAFETY_FACTOR = 0.05, 4


def search_neurons(
    problem: Problem, settings: Settings, deadline: float, should_stop: Callable[[], bool]
) -> tuple[Remainder, float]:
    """Searches box after box.

    Returns:
        What is left, and the deadline for that: later by any compiling that is excused, or past if
        the search gave up.
    """
    left = Remainder(np.full(len(problem.boxes), -np.inf), None, 0, 0)
    if (layers := unroll(problem.model)) is None:
        return left, deadline
    started, boxes = time.monotonic(), np.unique(problem.boxes)
    compile_kernels()
    deadline += 0 if settings.counts_compiling else time.monotonic() - started
    # With several boxes, a short visit to each keeps a hard one from hiding a counterexample.
    for share in (_FIRST_VISITS / len(boxes), 1) if len(boxes) > 1 else (1,):
        seconds = share * (deadline - time.monotonic())
        for box in boxes:
            cases = np.flatnonzero((problem.boxes == box) & (left.bounds <= 0))
            if len(cases) and left.witness is None and time.monotonic() < deadline:
                until = min(deadline, time.monotonic() + seconds)
                search = _NeuronSearch(problem, layers, cases, settings, until, should_stop)
                found = search.run()
                deadline = -math.inf if search.gave_up else deadline
                left.bounds[cases] = np.maximum(left.bounds[cases], found.bounds)
                effort = (
                    left.num_branches + found.num_branches,
                    max(left.max_depth, found.max_depth),
                )
                left = Remainder(left.bounds, found.witness, *effort)
    return left, deadline


class _NeuronSearch:
    """The cases of one box."""

    def __init__(
        self,
        problem: Problem,
        layers: Sequence[Layer],
        cases: Int[np.ndarray, " cases"],
        settings: Settings,
        deadline: float,
        should_stop: Callable[[], bool],
    ) -> None:
        self._problem, self._cases, self._settings = problem, cases, settings
        self._deadline, self._should_stop = deadline, should_stop
        box = problem.outer[problem.boxes[cases[0]]]
        goals: Any = problem.goals(cases, np.float64)
        self._bounds = SparseBounds(with_goals(layers, box.shape[1], *goals), box)
        self._goals = np.arange(*self._bounds.firsts[-2:])
        self._lows, self._open = np.full(len(cases), -np.inf), np.arange(len(cases))
        self._workers = Workers(on_host=True)
        del self._workers.devices[min(settings.workers or num_cores(), num_cores()) :]
        self._num_workers = len(self._workers.devices)
        self._rng, self._attacking = np.random.default_rng(settings.seed), threading.Lock()
        self._num_branches = self._depth = self._num_attacks = 0
        self._started, self._seconds_attacking = time.monotonic(), 0.0
        self._tree: NeuronTree | None = None
        self._witness: Any = None
        self.gave_up = False

    def run(self) -> Remainder:
        """Gives what is left of its cases."""
        # Overflow and NaN are met on purpose, and prove nothing.
        with np.errstate(all="ignore"):
            self._take_turns()
        self._fell_tree()
        return Remainder(self._lows, self._witness, self._num_branches, self._depth)

    def _take_turns(self) -> None:
        self._tighten(by_ascent(0, self._is_over, self._map))
        for _ in range(_FIRST_ROUNDS):
            self._attack()
        seconds, gain = self._tighten(by_ascent(_ROOT_STEPS, self._is_over, self._map))
        num_leaves, span = _FIRST_LEAVES, 0.0
        memory = self._settings.max_memory // (3 * self._num_workers)
        while self._tree and not self._is_over():
            # The less that tightening gained, the more of the time goes to branching.
            share = 0.25 if gain > _GOOD_GAIN else 1.5
            span = max(2 * span, share * seconds)
            left = self._deadline - time.monotonic() - span
            has_next = gain > 0 and _GROWTH * seconds * (1 + min(share, 1)) < left
            if self._settings.gives_up_early and not has_next and self._is_out_of_reach(self._tree):
                self.gave_up = True
                break
            self._branch(self._tree, time.monotonic() + span if has_next else self._deadline)
            if self._tree.is_lost[self._lows[self._open] <= 0].all():
                self._attack()
                break
            seconds, gain = self._tighten(
                by_branching(num_leaves, memory, self._is_over, self._map)
            )
            num_leaves *= _GROWTH

    def _is_out_of_reach(self, tree: NeuronTree) -> bool:
        """Branches for a while. A bound gains about as much each time that the tree doubles."""
        before, left = tree.lows(), self._deadline - time.monotonic()
        self._branch(tree, time.monotonic() + _TRIAL_SHARE * left)
        after, doublings = tree.lows(), math.log2(tree.num_branches / len(before))
        if doublings < 4 or tree.is_lost.any() or self._is_over():
            return False
        to_come = (after - before) / doublings * math.log2(1 / _TRIAL_SHARE)
        return bool((after + _SAFETY_FACTOR * to_come < 0).any())

    def _is_over(self) -> bool:
        is_late = time.monotonic() > self._deadline or self._workers.stopping.is_set()
        has_ended = self._witness is not None or (self._lows > 0).all()
        return bool(is_late or has_ended or self._should_stop())

    def _map(self, fn: Callable[[Any], Any], items: Any) -> list[Any]:
        is_alone = min(len(items), self._num_workers) < 2
        return list(map(fn, items)) if is_alone else self._workers.map(fn, items)

    def _fell_tree(self) -> None:
        if self._tree:
            self._num_branches += self._tree.num_branches
            self._depth, self._tree = max(self._depth, self._tree.max_depth), None

    def _tighten(self, tighten_fn: TightenFn) -> tuple[float, float]:
        """Sweeps, and starts a tree for the open cases.

        Returns:
            The seconds taken; and the share that the loose neurons' ranges lost, or that the
            cases' gaps did if that is more.
        """
        if self._is_over():
            return 0.0, 0.0
        bounds, started, loose = self._bounds, time.monotonic(), self._bounds.loose
        self._open = np.flatnonzero(self._lows <= 0)

        def extent() -> np.ndarray:
            gaps = np.maximum(-bounds.lower[self._goals[self._open]], 0)
            return np.array([(bounds.upper - bounds.lower)[loose].sum(dtype=float), gaps.sum()])

        before, memory = extent(), self._settings.max_memory // 2
        self._fell_tree()
        if not bounds.sweep(tighten_fn) or self._num_workers * bounds.bytes_a_thread > memory:
            return 0.0, 0.0
        self._tree = NeuronTree(bounds, self._goals[self._open], memory, self._num_workers)
        lows = self._tree.lows()
        self._lows[self._open] = np.maximum(self._lows[self._open], lows)
        bounds.cut(self._goals[self._open], np.ones(len(lows)), np.minimum(lows, 0))
        gains = np.nan_to_num(1 - extent() / before)
        return time.monotonic() - started, float(gains.max() if gains[0] > 0 else 0)

    def _branch(self, tree: NeuronTree, until: float) -> None:
        def work() -> None:
            with np.errstate(all="ignore"):
                while tree.step(lambda: time.monotonic() > until or self._is_over()):
                    if self._seconds_attacking < _ATTACK_SHARE * (time.monotonic() - self._started):
                        self._attack()

        self._workers.run(work)
        self._lows[self._open] = np.maximum(self._lows[self._open], tree.lows())

    def _attack(self) -> None:
        """Runs one round, half of it from where the lowest domains' bounds are least."""
        if not self._tree or self._is_over() or not self._attacking.acquire(blocking=False):
            return
        try:
            started, (chosen, states) = time.monotonic(), self._tree.promising()
            count, open_ = LANES * self._settings.attack, np.flatnonzero(self._lows <= 0)
            # Starts come in pairs, of which `descend` gives one a leaky gradient.
            turns = (self._num_attacks * count + np.arange(count)) // 2
            cases = np.concatenate([open_[turns % len(open_)], self._open[chosen]])
            points, values = self._descend(cases, states)
            for row in np.argsort(values)[:2]:
                if values[row] <= _NEAR and self._witness is None:
                    case = int(self._cases[cases[row]])
                    self._witness = self._problem.confirm_fn(case, points[row])
            self._num_attacks += 1
            self._seconds_attacking += time.monotonic() - started
        finally:
            self._attacking.release()

    def _descend(self, cases: np.ndarray, states: np.ndarray) -> tuple[Any, Any]:
        """The last cases start from their states. With the attack off, they also stay there."""
        allowed, goals = self._problem.allowed(self._cases[cases]), self._goals[cases]
        starts: Any = draw_starts(np.stack(allowed, axis=1), self._rng)
        first = len(cases) - len(states)
        self._bounds.tune(goals[first:], 1, states, Ascent(), starts[first:])
        if not self._settings.attack:
            points = np.clip(starts, *allowed)
            return points, self._bounds.run(goals, points, np.zeros(len(points)))[0]

        def run_fn(bounds: SparseBounds, x: Any, leaks: Any) -> tuple[Any, Any]:
            values, gradients = bounds.run(goals, x, leaks)
            return values[:, None], lambda _: gradients

        plain: Any = np.ones((len(cases), 1, 1), np.float32), np.zeros((len(cases), 1), np.float32)
        widths = allowed.upper - allowed.lower
        return descend(run_fn, self._bounds, starts, widths, allowed, Goal(*plain))
