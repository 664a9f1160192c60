"""Carries out a plan of attack on a data set, a bounded number of examples at a time."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxtrust.attacks._board import Board, Mask, Points
from jaxtrust.attacks._subject import Subject
from jaxtrust.attacks._views import View
from jaxtrust.core import Ball, on_accelerator, progress, shrinks_batches, warn

Plan = Callable[[Board], Any]
"""Makes runs on a board."""

_VALUES_A_BOARD = 2**21
_FEWEST_ROWS = 16
_MOST_ROWS = 2048


class Outcome(NamedTuple):
    """`points` holds a confirmed counterexample where `broken`, and the example itself elsewhere.

    Attributes:
        blind: Marks unbroken examples where every gradient was zero, or some value was NaN.
        masked: Marks examples where gradients failed or looked useless, so that others were tried.
        finished: False if the deadline cut the search short.
    """

    points: Points
    predictions: Int[np.ndarray, " rows"]
    broken: Mask
    blind: Mask
    masked: Mask
    num_gradients: int
    num_queries: int
    finished: bool

    def warn_if_masked(self, matters: Mask | bool = True) -> tuple[str, ...]:
        """Keeps a failed gradient from passing as robustness, on the rows where it `matters`."""
        return warn_of_masking(self.blind & matters, self.masked & matters, self.broken)


def warn_of_masking(blind: Mask, masked: Mask, broken: Mask) -> tuple[str, ...]:
    """Warns of gradients that failed, and gives the warnings as notes."""
    notes = []
    if blind.any():
        notes.append(
            f"On {blind.sum()} unbroken example(s) the gradient was zero throughout, or NaN, so "
            "gradient attacks could not search there and may overstate robustness."
        )
    if (masked & ~blind).any():
        notes.append(
            f"The gradients look masked on {masked.sum()} example(s) that they did not break. "
            f"Attacks without gradients broke {(masked & broken).sum()} of those; they are weaker, "
            "so the result may overstate robustness."
        )
    return tuple(map(warn, notes))


@shrinks_batches
def search(
    subject: Subject,
    ball: Ball,
    plan: Plan,
    *,
    among: Mask,
    seed: int,
    deadline: float = math.inf,
    num_draws: int = 1,
) -> Outcome:
    """Looks in `ball` for inputs that change the model's own label of the examples in `among`.

    `deadline`, on the monotonic clock, ends the search early.
    """
    view = View(subject.model, subject.gives_probabilities, num_draws)
    arrays = (subject.data.x.copy(), subject.predictions, *np.zeros((3, len(among)), bool))
    num_gradients, num_queries, finished = 0, 0, True
    for rows in in_groups(subject, among):
        radii = np.full(len(rows), ball.eps)
        options: Any = {"numbers": rows, "seed": seed, "deadline": deadline}
        board = Board(subject.take(rows), view, ball, radii, others=subject.data.x, **options)
        plan(board)
        for whole, part in zip(arrays, (*confirm(board), board.blind, board.masked), strict=True):
            whole[rows] = part
        num_gradients += board.num_gradients
        num_queries += board.num_queries
        finished = not board.is_late()
    points, predictions, broken, blind, masked = arrays
    counts = num_gradients, num_queries, finished
    return Outcome(points, predictions, broken, blind & ~broken, masked, *counts)


def in_groups(subject: Subject, among: Mask) -> Iterator[Int[np.ndarray, " count"]]:
    """Yields the rows in `among`, as many at a time as make a board, and shows the progress."""
    rows, values = np.flatnonzero(among), subject.data.x[:1].size or 1
    size = int(np.clip(_VALUES_A_BOARD // values, _FEWEST_ROWS, _MOST_ROWS))
    size *= 8 if on_accelerator() else 1
    with progress("Attacking", len(rows)) as advance:
        for at in range(0, len(rows), size):
            yield rows[at : at + size]
            advance(min(size, len(rows) - at))


def confirm(board: Board) -> tuple[Points, Int[np.ndarray, " rows"], Mask]:
    """Checks each witness by a fresh forward pass and an exact measure of its distance.

    Returns:
        The witnesses or else the examples, the model's labels of those, and which are witnesses.
    """
    x, predictions = board.subject.data.x, board.labels.copy()
    # A randomised model may fail on a point where it is right on average.
    is_candidate = board.leads > (-np.inf if board.view.num_draws > 1 else 0)
    broken, points = np.zeros(len(x), bool), x.copy()
    for eps in np.unique(board.radii[is_candidate]).tolist():
        rows = np.flatnonzero(is_candidate & (board.radii == eps))
        broken[rows] = board.ball.with_eps(eps).contains(x[rows], board.points[rows])
    if (rows := np.flatnonzero(broken)).size:
        points[rows] = np.where(np.isnan(x[rows]), np.nan, board.points[rows])
        scores = board.subject.model.host_scores(points[rows])
        broken[rows] = (scores.argmax(axis=1) != predictions[rows]) & ~np.isnan(scores).any(axis=1)
        predictions[broken] = scores[broken[rows]].argmax(axis=1)
    points[~broken] = x[~broken]
    return points, predictions, broken
