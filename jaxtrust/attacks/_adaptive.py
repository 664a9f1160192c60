"""The adaptive schedule, which spends gradients only where an example is close to breaking."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxtrust.attacks import _masking
from jaxtrust.attacks._ascent import Ascent
from jaxtrust.attacks._board import Board, Mask, Method
from jaxtrust.attacks._narrowing import Narrowing
from jaxtrust.attacks._plans import NUM_TARGETS
from jaxtrust.attacks._vertices import Vertices
from jaxtrust.models import has_gradients


class Round(NamedTuple):
    """Restarts on an example's `num_targets` nearest targets that have less than `share` left."""

    num_targets: int
    share: float
    num_steps: int
    num_restarts: int = 1


class Schedule(NamedTuple):
    """The runs for one norm.

    Attributes:
        look_fn: Gives a run of some steps from the example itself, or from a given point.
        restarts_fn: Gives the kinds of run that restart from random points.
        opening: Runs towards any class, before those that have a target.
        jolted_fn: Gives the kinds of run that replace the restarts where a short one does better.
    """

    look_fn: Callable[[int], Method]
    restarts_fn: Callable[[int], Sequence[Method]]
    rounds: Sequence[Round]
    opening: Sequence[Method] = ()
    jolted_fn: Callable[[int], Sequence[Method]] | None = None


def _narrowing(num_steps: int) -> list[Method]:
    return [Narrowing(num_steps, 3, 1, True), Narrowing(num_steps, 20, 2, True)]


def _jolted(num_steps: int) -> list[Method]:
    num_steps = min(num_steps + 9, 49)
    return [Ascent(num_steps, 3, num_jolts=2 * num_steps // 3)]


_DENSE = Schedule(
    Ascent,
    lambda num_steps: [Ascent(num_steps, random_start=True)],
    [Round(3, 0.5, 20), Round(2, 0.2, 100), Round(2, 0.07, 100, 3)],
)
_LEANING = Schedule(
    Ascent,
    lambda num_steps: [Ascent(num_steps, 1, leaning=0.9)],
    [Round(3, 0.5, 20), Round(2, 0.2, 69), Round(2, 0.07, 69, 3)],
)
_SPARSE = Schedule(
    Narrowing,
    _narrowing,
    [Round(3, np.inf, 19), Round(3, 0.5, 19, 2), Round(2, 0.2, 49, 2), Round(2, 0.1, 99, 2)],
    _narrowing(19),
)
SCHEDULES = {"linf": _LEANING, "l2": _DENSE._replace(jolted_fn=_jolted), "l1": _SPARSE}

_FIRST_STEPS, _OTHER_STEPS, _VERTEX_STEPS = 5, 4, 9
# With few inputs gradients are cheap, and a look from the example itself misses more.
_FEW_INPUTS = 100
_WIDE_ROUND = Round(NUM_TARGETS, np.inf, 9, 3)
_JOLTED_LOOK = Round(1, np.inf, 5)
_SHARE_GAINED_BY_JOLTS = 0.05


def adapt(board: Board) -> None:
    """Follows the gradients, and then does without them wherever they look masked."""
    if not has_gradients(board.view.model):
        _masking.search_without_gradients(board, board.open)
        return
    schedule = SCHEDULES[board.ball.norm]
    if schedule is _LEANING and board.points[0].size <= _FEW_INPUTS:
        schedule = _DENSE  # leaning restarts would be too much alike
    race = _Race(board, schedule)
    race.first_look()
    rugged = race.find_rugged()
    if rugged.any():
        race.restart(schedule.rounds, rugged, schedule.jolted_fn)
    race.restart(schedule.rounds, ~rugged)
    suspects = _masking.suspects(board, race.gains, race.promises)
    race.restart([_WIDE_ROUND, *schedule.rounds[1:]], suspects)
    board.masked |= suspects & board.open
    _masking.search_without_gradients(board, board.masked)


def _is_uneven(board: Board) -> Mask:
    """Marks the examples whose values differ in how far they may move."""
    widths = (board.region.upper - board.region.lower).reshape(len(board.points), -1)
    return ((widths > 0) & (widths < 0.9 * widths.max(axis=1, keepdims=True))).any(axis=1)


class _Race:
    """How near each example has come to each of its likeliest other classes.

    Attributes:
        promises: What each example's first gradient foretold for its likeliest.
    """

    def __init__(self, board: Board, schedule: Schedule) -> None:
        self._board, self._schedule, self._targets = board, schedule, board.rivals[:, :NUM_TARGETS]
        scores = board.view.scaled(board.subject.scores).astype(np.float64)
        self._gaps = np.take_along_axis(scores, self._targets, 1) - scores.max(1, keepdims=True)
        self._peaks, self.promises = self._gaps.copy(), np.zeros(len(scores))

    @property
    def gains(self) -> Float[np.ndarray, "rows targets"]:
        """How far the runs have raised each target above where it began."""
        return self._peaks - self._gaps

    def first_look(self) -> None:
        """Takes a few steps from each example towards every target."""
        board, look_fn = self._board, self._schedule.look_fn
        for method in self._schedule.opening:
            board.run(method, np.flatnonzero(board.open))
        ranks, rows = np.indices(self._targets.shape)[1], np.flatnonzero(board.open)
        self.promises[rows] = self._climb(look_fn(_FIRST_STEPS), ranks == 0, ranks)
        self._climb(look_fn(_OTHER_STEPS), ranks > 0, ranks)
        if board.ball.norm == "l1" and (uneven := _is_uneven(board)).any():
            self._climb(Vertices(_VERTEX_STEPS), uneven[:, None] & (ranks >= 0), ranks)
        if board.rivals.shape[1] > NUM_TARGETS:  # a class that starts far behind may still win
            board.run(look_fn(20), np.flatnonzero(board.open))
        self.restart([_WIDE_ROUND], board.points[0].size <= _FEW_INPUTS)

    def find_rugged(self) -> Mask:
        """Marks the examples that a jolted run brings clearly nearer to breaking."""
        before = self._left().min(axis=1)
        if self._schedule.jolted_fn:
            self.restart([_JOLTED_LOOK], True, self._schedule.jolted_fn)
        return before - self._left().min(axis=1) > _SHARE_GAINED_BY_JOLTS

    def restart(
        self,
        rounds: Sequence[Round],
        among: Mask | bool = True,
        methods_fn: Callable[[int], Sequence[Method]] | None = None,
    ) -> None:
        """Runs from random points, ranking targets by the share of their first gap that is left."""
        for each in rounds:
            left = self._left()
            places = np.argsort(np.argsort(left, axis=1, kind="stable"), axis=1)
            wanted = (places < each.num_targets) & (left < each.share) & np.reshape(among, (-1, 1))
            for method in (methods_fn or self._schedule.restarts_fn)(each.num_steps):
                self._climb(method, wanted, places, each.num_restarts)

    def _left(self) -> Float[np.ndarray, "rows targets"]:
        return self._peaks / np.where(self._gaps < 0, self._gaps, -np.inf)

    def _climb(
        self,
        method: Method,
        wanted: Bool[np.ndarray, "rows targets"],
        places: np.ndarray,
        repeats: int = 1,
    ) -> Float[np.ndarray, " runs"]:
        rows, ranks = np.nonzero(wanted & self._board.open[:, None])
        order = np.argsort(places[rows, ranks], kind="stable")
        rows, ranks = np.tile(rows[order], repeats), np.tile(ranks[order], repeats)
        report = self._board.run(method, rows, self._targets[rows, ranks])
        np.fmax.at(self._peaks, (rows, ranks), report.peaks)
        return report.promises
