"""Branch and bound. The host keeps the open domains, and workers run compiled steps on them."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxtrust.core import Status, Workers, precision_scope, single_threaded_blas
from jaxtrust.verify import _frontier
from jaxtrust.verify._attack import draw_starts
from jaxtrust.verify._branching import FEW_INPUTS, is_closed, promising_points
from jaxtrust.verify._frontier import Frontier, Records
from jaxtrust.verify._kernels import Kernel
from jaxtrust.verify._leaves import settle
from jaxtrust.verify._outcomes import Outcome
from jaxtrust.verify._plan import choose_dtype
from jaxtrust.verify._problem import Problem
from jaxtrust.verify._settings import Settings
from jaxtrust.verify._solvers import SOLVERS

_ATTACK_SHARE = 0.1
_MOST_IDLE_SPLITS = 2
_MOST_STUCK = 200
_NUM_DRAWS = 32
_NEAR, _WIDEST_TIE = 1e-6, 1e-4


def search_in_full(
    problem: Problem, settings: Settings, deadline: float, should_stop: Callable[[], bool]
) -> Outcome:
    """Searches on the whole graph, and again in float64 if float32 fails."""
    dtype = choose_dtype(problem, settings.precision)
    may_widen = dtype == "float32" and not settings.precision and jax.default_backend() != "tpu"
    most_stuck = 1 if may_widen else _MOST_STUCK
    first = _Search(problem, settings, dtype, deadline, should_stop, most_stuck).run()
    if first.status != Status.UNDERFLOW or not may_widen:
        return first
    again = _Search(problem, settings, "float64", deadline, should_stop, _MOST_STUCK).run()
    return again._replace(
        branches_explored=first.branches_explored + again.branches_explored,
        max_depth=max(first.max_depth, again.max_depth),
    )


class _Search:
    """A domain leaves the search in one of three ways: proved, stuck, or with a witness."""

    def __init__(
        self,
        problem: Problem,
        settings: Settings,
        dtype: str,
        deadline: float,
        should_stop: Callable[[], bool],
        most_stuck: int,
    ) -> None:
        self._problem, self._settings, self._deadline = problem, settings, deadline
        self._workers, self._should_stop = Workers(), should_stop
        self._num_workers = min(settings.workers or np.inf, len(self._workers.devices))
        for_steps = settings.max_memory // (4 * len(self._workers.devices))
        self._kernel = Kernel(problem, settings, dtype, for_steps)
        self._plan = self._kernel.plan
        self._layout = _frontier.record_type(problem, dtype)
        self._frontier = Frontier(self._layout, settings.max_memory // 3)
        self._rng, self._changed = np.random.default_rng(settings.seed), threading.Condition()
        self._opening, self._seeding = threading.Lock(), threading.Lock()
        ranges_fn = functools.partial(self._kernel.root_ranges, should_stop=self._is_over)
        self._root_ranges = functools.lru_cache(maxsize=4)(ranges_fn)
        self._next_case = self._next_attacked = self._num_busy = 0
        self._explored = self._depth = self._num_stuck = 0
        self._most_stuck, self._lost_bound = most_stuck, np.inf
        self._seconds = {"attack": 0.0, "bounds": 0.0}
        self._end_of_opening = time.monotonic() + _ATTACK_SHARE * (deadline - time.monotonic())
        self._witness: Any = None
        self._is_full = self._is_cut_short = False

    def run(self) -> Outcome:
        """Gives the outcome. It gives up once `most_stuck` domains have defeated the arithmetic."""
        with precision_scope(self._plan.rounding.dtype), single_threaded_blas():
            self._workers.run(self._work, at_most=int(self._num_workers))
        is_unseen = self._next_case < len(self._problem.boxes)
        is_open = is_unseen or len(self._frontier) or self._is_full or self._is_cut_short
        status = Status.UNDERFLOW if self._num_stuck else Status.SAFE
        if is_open and self._num_stuck < self._most_stuck:
            status = Status.UNDECIDED
        bound = -np.inf if is_unseen else min(self._lost_bound, self._frontier.lowest_bound())
        return Outcome(
            status if self._witness is None else Status.UNSAFE,
            self._witness,
            self._explored,
            self._depth,
            bound,
            self._is_full,
        )

    def _seconds_left(self) -> float:
        excused = 0 if self._settings.counts_compiling else self._kernel.seconds_compiling
        return self._deadline + excused - time.monotonic()

    def _is_over(self) -> bool:
        is_late = self._seconds_left() < 0 or self._workers.stopping.is_set()
        has_ended = self._witness is not None or self._num_stuck >= self._most_stuck
        return is_late or has_ended or self._is_full or self._should_stop()

    def _open_with_attacks(self) -> None:
        """Attacks each case once, which often saves compiling the bounds at all."""
        while self._settings.attack and self._next_attacked < len(self._problem.boxes):
            if self._is_over() or time.monotonic() > self._end_of_opening:
                break
            self._attack()
        self._seconds["attack"] = 0.0

    def _work(self) -> None:
        # Overflow and NaN are met on purpose, and prove nothing.
        with np.errstate(all="ignore"):
            with self._opening:
                self._open_with_attacks()
            self._branch()

    def _branch(self) -> None:
        while (taken := self._take()) is not None:
            try:
                cases, parents = taken
                size = self._plan.batch_size
                batch = self._seed(cases) if len(cases) else _frontier.split(parents, size)
                self._advance(batch)
            finally:
                with self._changed:
                    self._num_busy -= 1
                    self._changed.notify_all()
            is_due = self._seconds["attack"] < _ATTACK_SHARE * self._seconds["bounds"] - 0.002
            if self._settings.attack and is_due and len(self._frontier) and not self._is_over():
                self._attack()

    def _take(self) -> tuple[np.ndarray, Records] | None:
        """Gives new cases, or else open domains; None once there is nothing more to do."""
        size, total = self._plan.batch_size, len(self._problem.boxes)
        with self._changed:
            while not self._is_over():
                has_room = len(self._frontier) < 64 * size
                count = min(size, total - self._next_case) if has_room else 0
                if count or len(self._frontier):
                    self._num_busy, self._next_case = self._num_busy + 1, self._next_case + count
                    cases = np.arange(self._next_case - count, self._next_case)
                    return cases, self._frontier.pop(0 if count else size // 2)
                if not self._num_busy:
                    break
                self._changed.wait(0.05)
        return None

    def _seed(self, cases: np.ndarray) -> Records:
        with self._seeding:
            ends = np.stack([self._root_ranges(box) for box in self._problem.boxes[cases].tolist()])
        return _frontier.roots(self._layout, cases, ends[:, 0], ends[:, 1])

    def _advance(self, batch: Records) -> None:
        """Bounds a batch, and keeps what stays open."""
        problem, plan, started = self._problem, self._plan, time.monotonic()
        domains = _frontier.as_domains(problem, batch)
        report = self._kernel.bound(domains, self._seconds_left())
        rows = np.flatnonzero(~is_closed(report, domains.goal, problem.ties[batch["case"]]))
        kept = batch[rows]
        if len(rows):
            report = jax.tree.map(lambda leaf: leaf[rows], report)
            kept = _frontier.updated(kept, report, plan.rounding)
            excesses = self._probe(kept["case"], promising_points(report, problem.ball))
            kept["key"] = excesses if plan.num_lines else kept["bound"]
            kept = kept[~(kept["lower"] > kept["upper"]).any(axis=1)]
        kept = self._without_ties(kept)
        most_idle = _MOST_IDLE_SPLITS if 0 < plan.num_lines <= FEW_INPUTS else 0
        is_leaf = (kept["picks"][:, 0] < 0) | (kept["idle"] > most_idle)
        for row in np.flatnonzero(is_leaf):
            self._settle(kept[row : row + 1])
        with self._changed:
            self._seconds["bounds"] += (time.monotonic() - started) * (self._explored > 0)
            self._explored += len(batch)
            self._depth = max(self._depth, int(batch["depth"].max()))
            if not self._frontier.push(kept[~is_leaf]):
                self._is_full = True
                self._lose(kept)

    def _without_ties(self, kept: Records) -> Records:
        """Keeps a region of ties from hiding a clear counterexample elsewhere.

        Domains at a tie are served last. Once one is stuck there can be no proof, so those that
        can hold no more than a tie are given up.
        """
        kept["key"] = np.where(np.abs(kept["key"]) <= _NEAR, np.inf, kept["key"])
        is_hopeless = kept["bound"] > max(2 * self._lost_bound, -_WIDEST_TIE)
        if not (self._num_stuck and is_hopeless.any()):
            return kept
        with self._changed:
            self._lose(kept[is_hopeless])
        return kept[~is_hopeless]

    def _probe(self, cases: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Runs the model on some points for each case, and gives each case's least excess."""
        repeated = np.tile(cases, len(points))
        flat = np.clip(points.reshape(len(repeated), -1), *self._problem.allowed(repeated))
        excesses = self._kernel.excesses(flat, self._problem.goals(repeated, flat.dtype))
        self._try_best(repeated, flat, excesses)
        return excesses.reshape(len(points), -1).min(axis=0)

    def _settle(self, record: Records) -> None:
        seconds = self._seconds_left()
        if not self._is_over():
            solver = SOLVERS[self._settings.solver]
            verdict = settle(self._problem, self._kernel, record, solver, max(seconds, 0.01))
            if verdict.is_closed:
                return
            for point in verdict.points:
                self._try(int(record["case"][0]), point)
        with self._changed:
            self._lose(record)
            if self._is_over():
                self._is_cut_short = True
            else:
                self._num_stuck += 1

    def _lose(self, records: Records) -> None:
        self._lost_bound = min(self._lost_bound, float(records["bound"].min()))

    def _attack(self) -> None:
        """Runs one round: half of it from the best open domains, if there are any."""
        problem, count, started = self._problem, self._plan.num_starts, time.monotonic()
        with self._changed:
            best, (rng,) = self._frontier.best(count // 2), self._rng.spawn(1)
            cases = (self._next_attacked + np.arange(count)) % len(problem.boxes)
            self._next_attacked += count - len(best)
        cases[count - len(best) :] = best["case"]
        focus = problem.inner[problem.boxes[cases]]
        for side, name in enumerate(("lower", "upper")):
            focus[count - len(best) :, side] = best[name][:, : focus.shape[2]]
        # Tiny unsafe sets are hit sooner by many samples than by a few descents.
        draws = _NUM_DRAWS if len(best) and self._plan.num_lines and self._kernel.in_numpy else 1
        starts = draw_starts(np.tile(focus, (draws, 1, 1)), rng)
        if draws > 1:
            excesses = self._kernel.excesses(
                starts, problem.goals(np.tile(cases, draws), np.float64)
            )
            starts = starts[
                excesses.reshape(draws, count).argmin(axis=0) * count + np.arange(count)
            ]
        arguments = starts, focus[:, 1] - focus[:, 0], problem.allowed(cases)
        self._try_best(cases, *self._kernel.attack(*arguments, problem.goals(cases, np.float64)))
        self._seconds["attack"] += time.monotonic() - started

    def _try_best(self, cases: np.ndarray, points: np.ndarray, excesses: np.ndarray) -> None:
        for row in np.argsort(excesses[: len(cases)])[:2]:
            if excesses[row] <= _NEAR:
                self._try(int(cases[row]), points[row])

    def _try(self, case: int, point: np.ndarray) -> None:
        if self._witness is None and (found := self._problem.confirm_fn(case, point)) is not None:
            self._witness = found
