"""Some examples under attack: the allowed set of each, and the best that any run has found."""

import abc
import dataclasses
import threading
import time
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxtrust.attacks._driving import Tickets, drive
from jaxtrust.attacks._lanes import Finding, Job, Lane, Rule, State, new_lanes
from jaxtrust.attacks._losses import ANY_CLASS, Goal
from jaxtrust.attacks._norms import NORMS, Region
from jaxtrust.attacks._subject import Subject
from jaxtrust.attacks._views import View
from jaxtrust.core import Ball

Points = Float[np.ndarray, " rows *shape"]
Mask = Bool[np.ndarray, " rows"]

_NEVER = np.iinfo(np.int64).max


class Starts(NamedTuple):
    """What a method sets its runs up from, on the host. Arrays have a row for each run.

    Attributes:
        given: The points that the caller wants them to start at, if any.
        rng_fn: Gives each run's own random generator.
        widen_fn: Gives the regions at a multiple of their radius.
    """

    region: Any
    norm: str
    given: Points | None
    rng_fn: Callable[[], list[np.random.Generator]]
    widen_fn: Callable[[float], Any]

    def random(self) -> Points:
        """Gives a random point for each run, which projects on its ball's surface."""
        centres, lower, upper, radii = self.region
        if (
            self.norm == "l1"
        ):  # the projection keeps the largest changes, and none that the box bars
            noise = np.stack([rng.standard_normal(centres.shape[1:], "f") for rng in self.rng_fn()])
            return centres + (upper - lower) * noise
        noise = np.stack([NORMS[self.norm].draw(rng, centres.shape[1:]) for rng in self.rng_fn()])
        return centres + noise * per_row(radii, centres)

    def leaning(self, share: float) -> Points:
        """As `random`, but `share` of the values near an end of their range go far from it."""
        centres, lower, upper, radii = self.region
        lean = (upper - centres) - (centres - lower)
        dice = np.stack([rng.spawn(1)[0].random(centres.shape[1:], "f") for rng in self.rng_fn()])
        leans = (dice < share) & (np.abs(lean) > per_row(radii, centres) / 2)
        return np.where(leans, np.where(lean > 0, upper, lower), self.random())

    def chosen(self, *, at_random: bool) -> Any:
        """Gives the caller's points if there are any, else random ones or the centres."""
        if self.given is not None:
            return self.given
        return self.random() if at_random else self.region.centre

    def each(self, value: Any, dtype: Any = None) -> Any:
        """Gives `value` once for each run."""
        return np.full(len(self.region.centre), value, dtype or self.region.centre.dtype)


@dataclasses.dataclass(frozen=True)
class Method(abc.ABC):
    """An attack's settings. They become data, so that one compiled `rule` serves them all."""

    rule: ClassVar[Rule]
    num_steps: int

    @abc.abstractmethod
    def init(self, starts: Starts) -> State:
        """Gives the rule's state for each run, as NumPy arrays."""


class Report(NamedTuple):
    """For each run, its `Finding.peak` and `Finding.promise`."""

    peaks: Float[np.ndarray, " runs"]
    promises: Float[np.ndarray, " runs"]


class Board:
    """Attacks try to change the model's own label of each example.

    What they find depends on `seed` and on the examples' `numbers`, but not on lanes or workers.

    Attributes:
        others: All examples, some of which may show where another class lies.
        rivals: For each example, the other classes from the likeliest down.
        points: For each example, where another class came furthest, with `leads` over the label.
        closed: Whether that is a misclassification beyond doubt.
        masked: Whether the gradients looked useless there, so that other attacks were run.
        felt: For each example, the values that have had a gradient.
    """

    def __init__(
        self,
        subject: Subject,
        view: View,
        ball: Ball,
        radii: Float[np.ndarray, " rows"],
        *,
        numbers: Int[np.ndarray, " rows"],
        others: Points,
        seed: int,
        deadline: float,
    ) -> None:
        self.subject, self.view, self.ball, self.radii = subject, view, ball, radii
        self.numbers, self.seed, self.deadline = numbers, seed, deadline
        self.others, self.region = others, self.widened(1)
        # A stable sort puts the model's own label first, as `argmax` does.
        ranked = np.argsort(-subject.scores, axis=1, kind="stable")
        self.labels, self.rivals = ranked[:, 0], ranked[:, 1:]
        self.points, self.leads = self.region.centre.copy(), np.full(len(radii), -np.inf)
        self.closed, self.masked, self.followed = np.zeros((3, len(radii)), bool)
        self.had_gradient, self.had_nan = np.zeros((2, len(radii)), bool)
        self.felt = np.zeros(self.points.shape, bool)
        self.has_room = (self.region.lower < self.region.upper).reshape(len(radii), -1).any(axis=1)
        self.num_gradients = self.num_queries = self.num_stages = 0

    @property
    def open(self) -> Mask:
        """Whether each example is still worth attacking."""
        return self.has_room & ~self.closed

    @property
    def blind(self) -> Mask:
        """Whether the gradients followed on an open example were zero throughout, or NaN."""
        return self.open & self.followed & (self.had_nan | ~self.had_gradient)

    def is_late(self) -> bool:
        """Whether the deadline has passed."""
        return time.monotonic() > self.deadline

    def widened(self, multiple: float) -> Any:
        """Gives each example's `Region` at a multiple of its radius."""
        data = self.subject.data
        lower, upper, radius = self.ball.inner(data.x, data.unrounded)
        for eps in set((multiple * self.radii).tolist()) - {self.ball.eps}:
            rows = multiple * self.radii == eps
            some = data.take(rows)
            inner = self.ball.with_eps(eps).inner(some.x, some.unrounded)
            lower[rows], upper[rows], radius[rows] = inner
        region: Any = (self.ball.centres(data.x), lower, upper, radius)
        return Region(*region)

    def run(
        self,
        method: Method,
        rows: Int[np.ndarray, " runs"],
        targets: Any = ANY_CLASS,
        *,
        losses: Any = 0,
        starts: Points | None = None,
    ) -> Report:
        """Makes a run on each of `rows` in turn, skipping examples once they are closed.

        `starts` holds a point for each example of the board.
        """
        self.num_stages += 1
        goal = np.stack(np.broadcast_arrays(self.labels[rows], losses, targets)).astype(np.int32)
        queue = _Queue(self, method, rows, goal, starts)
        if self.open[rows].any():
            drive(self.view, queue, self.is_late)
        self.closed |= queue.closers < _NEVER
        # How far a run gets before an earlier one closes its example is a matter of timing.
        needed = ~queue.is_moot(np.arange(len(rows)))
        spent = int(queue.num_evaluations[needed].sum()) * self.view.num_draws
        self.num_gradients += spent * method.rule.uses_gradient
        self.num_queries += spent * (not method.rule.uses_gradient)
        return queue.findings

    def offer(self, rows: Int[np.ndarray, " count"], points: Points, leads: np.ndarray) -> None:
        """Keeps those of some points, found without a run, that beat the best so far."""
        better = (leads > self.leads[rows]) & self.open[rows]
        self.points[rows[better]], self.leads[rows[better]] = points[better], leads[better]
        self.closed[rows[better & (leads > 0)]] = True


class _Queue:
    """The runs of one stage. The earliest to break an example gives its witness."""

    def __init__(
        self, board: Board, method: Method, rows: np.ndarray, goal: np.ndarray, starts: Any
    ) -> None:
        self.rule, self.num_steps, self.norm = method.rule, method.num_steps, board.ball.norm
        self._board, self._method, self._rows, self._goal = board, method, rows, goal
        self._starts, self._open = starts, board.open
        self.size = int(self._open[rows].sum())
        self.closers, self._finders = (
            np.full(len(board.radii), _NEVER),
            np.full(len(board.radii), -1),
        )
        self.findings = Report(np.full(len(rows), -np.inf), np.zeros(len(rows)))
        self.num_evaluations = np.zeros(len(rows), int)
        self._next, self._lock, self._wide = 0, threading.Lock(), dict[float, Region]()
        # Numbering an example's runs apart from the others' keeps its draws independent of them.
        order = np.argsort(rows, kind="stable")
        self._turns = np.empty(len(rows), int)
        self._turns[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])

    def take(self, count: int) -> Tickets:
        tickets: list[int] = []
        with self._lock:
            while len(tickets) < count and self._next < len(self._rows):
                if self._open[self._rows[self._next]] and not self.is_moot(self._next):
                    tickets.append(self._next)
                self._next += 1
        return np.array(tickets, int)

    def is_moot(self, tickets: Any) -> Any:
        return self.closers[self._rows[tickets]] < tickets

    def lanes(self, tickets: Tickets) -> Lane:
        board, rows = self._board, self._rows[tickets]

        def rng_fn() -> list[np.random.Generator]:
            pairs = zip(board.numbers[rows], self._turns[tickets], strict=True)
            return [np.random.default_rng([board.seed, board.num_stages, *pair]) for pair in pairs]

        def widen_fn(multiple: float) -> Region:
            with self._lock:
                if multiple not in self._wide:
                    self._wide[multiple] = board.widened(multiple)
            return Region(*(leaf[rows] for leaf in self._wide[multiple]))

        region = Region(*(leaf[rows] for leaf in board.region))
        given = None if self._starts is None else self._starts[rows]
        starts = Starts(region, self.norm, given, rng_fn, widen_fn)
        job = Job(region, Goal(*self._goal[:, tickets]), starts.each(self.num_steps, np.int32))
        return new_lanes(job, self._method.init(starts))

    def report(self, ticket: int, finding: Finding, num_evaluations: int) -> None:
        board, row = self._board, self._rows[ticket]
        with self._lock:
            self.num_evaluations[ticket] = num_evaluations
            if self.rule.uses_gradient:
                board.followed[row] = True
                board.had_gradient[row] |= finding.had_gradient
                board.had_nan[row] |= finding.had_nan
                board.felt[row] |= finding.felt
            self.findings.peaks[ticket] = finding.peak
            self.findings.promises[ticket] = finding.promise
            if finding.clear:
                wins, self.closers[row] = ticket < self.closers[row], min(ticket, self.closers[row])
            else:
                ahead = (finding.lead, -ticket) > (board.leads[row], -self._finders[row])
                wins = ahead and self.closers[row] == _NEVER
            if wins:
                board.points[row], board.leads[row] = finding.witness, finding.lead
                self._finders[row] = ticket


def per_row(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Gives `values`, one for each row of `like` or for each of its entries, ready to broadcast."""
    return values.reshape(*values.shape, *[1] * (like.ndim - values.ndim))
