"""Feeds the lanes from a queue of runs, so that no gradient is spent on a point already broken."""

import dataclasses
import math
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxtrust.attacks import _lanes
from jaxtrust.attacks._losses import LOSSES, Goal
from jaxtrust.attacks._subject import Subject
from jaxtrust.attacks._threats import Region
from jaxtrust.core import Ball, Workers, on_accelerator, precision_scope, progress, warn
from jaxtrust.models import Network

_NONE = np.iinfo(np.int64).max


@dataclasses.dataclass(frozen=True)
class Effort:
    """Which runs to make on each example. The defaults are AutoAttack's APGD-CE and APGD-T."""

    losses: tuple[str, ...] = ("ce", "targeted")
    num_steps: int = 100
    num_restarts: int = 1
    num_targets: int = 9

    def runs(self, num_classes: int) -> list[tuple[int, int]]:
        """Lists each run's loss, and the rank of its target among the other classes."""
        ranks = range(min(self.num_targets, num_classes - 1))
        return self.num_restarts * [
            (list(LOSSES).index(loss), rank)
            for loss in self.losses
            for rank in (ranks if loss == "targeted" else [0])
        ]


QUICK = Effort(losses=("ce",), num_steps=9)
"""Ten gradients: less than the bounds of one layer cost, and enough for most that can be broken."""


class Outcome(NamedTuple):
    """`points` holds a confirmed counterexample where `broken`, and the example itself elsewhere.

    `blind` marks unbroken examples where every gradient was zero, or some value was NaN.
    `finished` is false if the deadline cut the search short.
    """

    points: Float[np.ndarray, " rows *shape"]
    predictions: Int[np.ndarray, " rows"]
    broken: Bool[np.ndarray, " rows"]
    blind: Bool[np.ndarray, " rows"]
    num_gradients: int
    finished: bool

    def warn_if_blind(self) -> tuple[str, ...]:
        """Keeps a failed gradient from passing as robustness."""
        if not self.blind.any():
            return ()
        message = (
            f"On {self.blind.sum()} unbroken example(s) the gradient was zero throughout, or NaN, "
            "so the attack could not search there and may overstate robustness."
        )
        return (warn(message),)


def search(
    subject: Subject,
    ball: Ball,
    effort: Effort,
    *,
    among: Bool[np.ndarray, " rows"],
    seed: int,
    deadline: float = math.inf,
) -> Outcome:
    """Looks in `ball` for inputs that change the model's own label of the examples in `among`.

    The outcome does not depend on the number of lanes or workers. `deadline`, on the monotonic
    clock, ends the search early.
    """
    queue = _Queue(subject, ball, effort, np.flatnonzero(among), seed)
    workers = Workers()

    def should_stop() -> bool:
        return workers.stopping.is_set() or time.monotonic() > deadline

    with precision_scope(subject.model.dtype), progress("Attacking", queue.size) as advance:
        if queue.size:
            workers.run(lambda: _drive(queue, should_stop, advance), at_most=queue.size)
    return queue.outcome(finished=not (queue.size and should_stop()))


class _Queue:
    """Every example's first run, then every second run, and so on; and what they have found."""

    def __init__(
        self, subject: Subject, ball: Ball, effort: Effort, rows: np.ndarray, seed: int
    ) -> None:
        self.subject, self.ball, self.effort, self._rows, self._seed = (
            subject,
            ball,
            effort,
            rows,
            seed,
        )
        self._runs = np.array(effort.runs(subject.model.num_classes))
        self.size = len(rows) * len(self._runs)
        # A stable sort puts the model's own label first, as `argmax` does.
        self._rivals = np.argsort(-subject.scores, axis=1, kind="stable")[
            :, : effort.num_targets + 1
        ]
        self._next, self._num_gradients, self._lock = 0, 0, threading.Lock()
        self._points = subject.data.x.copy()
        self._rank = np.full(len(self._points), _NONE)
        self._had_gradient, self._had_nan = np.zeros((2, len(self._points)), bool)

    def take(self, count: int) -> tuple[list[int], int]:
        """Gives up to `count` tickets of runs still worth making, and how many were skipped."""
        tickets: list[int] = []
        with self._lock:
            first = self._next
            while len(tickets) < count and self._next < self.size:
                if not self.is_moot(self._next):
                    tickets.append(self._next)
                self._next += 1
            return tickets, self._next - first - len(tickets)

    def is_moot(self, tickets: Any) -> Any:
        """Whether an earlier run has clearly broken the same example."""
        runs, rows = self._split(tickets)
        return self._rank[rows] < runs

    def jobs(self, tickets: Int[np.ndarray, " lanes"]) -> Any:
        """Gives the `Job` of each ticket."""
        runs, rows = self._split(tickets)
        data = self.subject.data.take(rows)
        losses, ranks = self._runs[runs].T
        goal = np.stack([self._rivals[rows, 0], losses, self._rivals[rows, ranks + 1]])
        stream = np.stack([np.full_like(rows, self._seed), rows, runs], axis=1).astype(np.uint32)
        num_steps: Any = np.full(len(rows), self.effort.num_steps, np.int32)
        region: Any = (self.ball.centres(data.x), *self.ball.inner(data.x, data.unrounded))
        return _lanes.Job(Region(*region), Goal(*goal.astype(np.int32)), num_steps, stream)  # type: ignore[arg-type]

    def report(self, ticket: int, finding: _lanes.Finding, num_gradients: int) -> None:
        """Keeps the witness of the earliest run, a clear one before any that is not."""
        run, row = self._split(ticket)
        rank = run if finding.clear else run + len(self._runs)
        with self._lock:
            self._num_gradients += num_gradients
            self._had_gradient[row] |= finding.had_gradient
            self._had_nan[row] |= finding.had_nan
            if finding.lead > -np.inf and rank < self._rank[row]:
                self._rank[row], self._points[row] = rank, finding.witness

    def outcome(self, *, finished: bool) -> Outcome:
        """Confirms each witness by a fresh forward pass and an exact measure of its distance."""
        x, predictions = self.subject.data.x, self.subject.predictions
        broken, rows = np.zeros(len(x), bool), np.flatnonzero(self._rank < _NONE)
        if len(rows):
            scores = self.subject.model.host_scores(self._points[rows])
            changed = (scores.argmax(axis=1) != predictions[rows]) & ~np.isnan(scores).any(axis=1)
            broken[rows] = changed & self.ball.contains(x[rows], self._points[rows])
            predictions[broken] = scores[broken[rows]].argmax(axis=1)
        self._points[~broken] = x[~broken]
        self._points[np.isnan(x)] = np.nan
        tried = np.isin(np.arange(len(x)), self._rows[: self._next])
        blind = tried & ~broken & (self._had_nan | ~self._had_gradient) & self.ball.has_room(x)
        return Outcome(self._points, predictions, broken, blind, self._num_gradients, finished)

    def _split(self, tickets: Any) -> tuple[Any, Any]:
        runs, places = divmod(tickets, len(self._rows))
        return runs, self._rows[places]


def _drive(
    queue: _Queue, should_stop: Callable[[], bool], advance: Callable[[float], None]
) -> None:
    """Runs one worker's lanes until the queue is empty."""
    model, norm, total = queue.subject.model, queue.ball.norm, queue.effort.num_steps + 1
    size = model.batch_size(cpu=8, accelerator=512)
    # Only a Network has the convolution gradient that stays fast inside a CPU loop.
    looped = isinstance(model, Network) or on_accelerator()
    segment = _segment_length(total) if looped else 1
    tickets, spent, busy = np.zeros(size, int), np.zeros(size, int), np.zeros(size, bool)
    lanes = fresh_lanes = None
    while not should_stop():
        new, num_skipped = queue.take(int((~busy).sum()))
        is_fresh = np.isin(np.arange(size), np.flatnonzero(~busy)[: len(new)])
        tickets[is_fresh], spent[is_fresh], busy[is_fresh] = new, 0, True
        advance(num_skipped)
        if not busy.any():
            return
        if new:
            fresh_lanes = _lanes.start(queue.jobs(tickets), norm)
        lanes = _lanes.advance(
            model, lanes or fresh_lanes, fresh_lanes, is_fresh, segment, norm=norm, looped=looped
        )
        spent += segment
        over = np.asarray(lanes.finding.clear) | (spent >= total) | queue.is_moot(tickets)
        ended = np.flatnonzero(busy & (over | should_stop()))
        if len(ended):
            findings = [np.asarray(leaf) for leaf in lanes.finding]
            for lane in ended:
                finding = _lanes.Finding(*(leaf[lane] for leaf in findings))
                queue.report(tickets[lane], finding, int(spent[lane]))
        busy[ended] = False
        advance(len(ended))


def _segment_length(total: int) -> int:
    """Gives the steps between visits to the host: few, and leaving the least unused at the end."""
    lengths = range(13, 27) if on_accelerator() else range(5, 10)
    return min(total, min(lengths, key=lambda length: -total % length))
