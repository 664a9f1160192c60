"""Finds for each example the smallest of several radii at which it can be broken."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxtrust.attacks import _plans
from jaxtrust.attacks._adaptive import SCHEDULES, adapt
from jaxtrust.attacks._board import Board, Points, per_row
from jaxtrust.attacks._search import Plan, confirm, in_groups, warn_of_masking
from jaxtrust.attacks._shell import NUM_DRAWS, Setting
from jaxtrust.attacks._subject import Subject
from jaxtrust.attacks._views import View
from jaxtrust.core import Clip, check_choice, shrinks_batches
from jaxtrust.models import check_attackable, check_changeable, has_gradients

_PROBE_STEPS = 5
_SINGLE_STEPS_DOWN = 2
_PLANS: dict[str, Plan] = {
    "adaptive": adapt,
    "pgd": functools.partial(_plans.pgd, num_steps=10, size=1 / 8),
    "apgd": functools.partial(_plans.apgd, losses=("ce",), narrows=False),
}


class Curve(NamedTuple):
    """How many of the radii each example survived: none if it is wrong as given.

    `points` holds a confirmed counterexample within the next radius, or else the example.
    """

    num_survived: Int[np.ndarray, " rows"]
    points: Points
    num_gradients: int
    notes: tuple[str, ...]


@shrinks_batches
def search_curve(
    subject: Subject,
    norm: str,
    strengths: Sequence[float],
    *,
    clip: Clip = "auto",
    method: str = "adaptive",
    seed: int,
) -> Curve:
    """Searches the ascending radii `strengths`. A counterexample counts at all larger ones too.

    `"adaptive"` bisects with short probes, and runs `evaluate` just below what those broke.
    `"pgd"` (10 steps of an eighth) and `"apgd"` (one run on the cross-entropy) bisect with
    themselves. `notes` leaves out the subject's own.
    """
    method, radii = check_choice("method", method, _PLANS), np.asarray(strengths, np.float64)
    is_adaptive = method == "adaptive"
    (check_changeable if is_adaptive else check_attackable)(subject.model)
    setting = Setting.of(subject, subject.any_ball(norm, radii[-1], clip, None), seed)
    notes = setting.notes(averages=is_adaptive)[len(subject.notes) :]
    ladder = _Ladder(setting, radii, NUM_DRAWS if is_adaptive and setting.is_random else 1)
    for rows in in_groups(subject, subject.correct):
        if is_adaptive and has_gradients(subject.model):
            ladder.bisect(rows, None)
        ladder.bisect(rows, _PLANS[method], _SINGLE_STEPS_DOWN if is_adaptive else 0)
    notes += warn_of_masking(ladder.blind, ladder.masked, ladder.unmasked)
    return Curve(ladder.first_broken, ladder.points, ladder.num_gradients, notes)


class _Ladder:
    """For each example, the position of the smallest radius with a counterexample so far."""

    def __init__(self, setting: Setting, radii: np.ndarray, num_draws: int) -> None:
        subject, self._setting, self._radii = setting.subject, setting, radii
        self._view = View(subject.model, subject.gives_probabilities, num_draws)
        self.first_broken = np.where(subject.correct, len(radii), 0)
        self.points, self.num_gradients = subject.data.x.copy(), 0
        self.blind, self.masked, self.unmasked = np.zeros((3, len(subject.data)), bool)

    def bisect(self, rows: np.ndarray, plan: Plan | None, num_single_steps: int = 0) -> None:
        """Searches below each example's counterexample with `plan`, or with probes alone."""
        num_passed = np.zeros(len(self.points), int)
        for number in range(2 * len(self._radii)):
            rows = rows[num_passed[rows] < self.first_broken[rows]]
            if not len(rows):
                return
            below = self.first_broken[rows] - 1
            places = below if number < num_single_steps else (num_passed[rows] + below) // 2
            broken = self._try(rows, places, plan, probes=plan in (None, adapt))
            self.first_broken[rows[broken]] = places[broken]
            num_passed[rows[~broken]] = places[~broken] + 1

    def _try(self, rows: np.ndarray, places: np.ndarray, plan: Plan | None, *, probes: bool) -> Any:
        subject, ball = self._setting.subject, self._setting.ball
        options: Any = {"numbers": rows, "seed": self._setting.seed, "deadline": math.inf}
        some, radii = subject.take(rows), self._radii[places]
        board = Board(some, self._view, ball, radii, others=subject.data.x, **options)
        if probes and has_gradients(subject.model):
            self._probe(board, rows)
        if plan:
            plan(board)
        points, _, broken = confirm(board)
        self.points[rows[broken]] = points[broken]
        self.num_gradients += board.num_gradients
        if plan:
            self.blind[rows] |= board.blind
            self.masked[rows] |= board.masked
            self.unmasked[rows] |= board.masked & broken
        return broken

    def _probe(self, board: Board, rows: np.ndarray) -> None:
        """Takes a few steps from each example's last counterexample, scaled to its new radius."""
        centres, last = (
            board.region.centre,
            self._radii[self.first_broken[rows].clip(max=len(self._radii) - 1)],
        )
        scales = (board.radii / np.where(last > 0, last, 1)).astype(centres.dtype)
        offsets = board.ball.centres(self.points[rows]) - centres
        starts = centres + per_row(scales, centres) * offsets
        method = SCHEDULES[board.ball.norm].look_fn(_PROBE_STEPS)
        board.run(method, np.flatnonzero(board.open), starts=starts)
