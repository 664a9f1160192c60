"""Reads a kernel's report: what is proved, what is left of each box, and where to split it.

The scores are DeepSplit's (Henriksen and Lomuscio, IJCAI 2021). A neuron's direct score is the part
of the bound that its enclosure loses. It also earns a share of the scores of later neurons whose
ranges it widens, and so does each input. The best of neurons and inputs is split.
"""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxtrust.bounds import Box, Goal, Rounding, top_indices
from jaxtrust.verify._reports import Report

NUM_PICKS = 4

FEW_INPUTS = 8
_INPUT_WEIGHTS = {True: 4.0, False: 0.5}
"""By whether few inputs are free. Halving one of many gains little for twice the work."""


def clipped(report: Report, rounding: Rounding) -> Box:
    """Gives the ranges without the inputs on which some linear lower bound is above 0."""
    copies: Any = (np.array(each) for each in (*report.ranges, report.input_rows))
    lower, upper, rows = copies
    box: Any = Box(lower[:, None, : rows.shape[2]], upper[:, None, : rows.shape[2]])
    error, room = rounding.of_bounds(0), np.maximum(-report.over_box, 0)[:, :, None]
    reach = room / np.abs(rows) * (1 + error) + error * box.magnitude + rounding.floor
    raised = np.fmax.reduce(np.where(rows < 0, box.upper - reach, -np.inf), axis=1)
    lowered = np.fmin.reduce(np.where(rows > 0, box.lower + reach, np.inf), axis=1)
    box.lower[:, 0], box.upper[:, 0] = (
        np.fmax(box.lower[:, 0], raised),
        np.fmin(box.upper[:, 0], lowered),
    )
    return Box(lower, upper)


def is_closed(report: Report, goals: Goal, ties: np.ndarray) -> Bool[np.ndarray, " batch"]:
    """Says of each domain whether it is proved to hold no counterexample. NaN proves nothing."""
    closed = (report.bounds > 0).any(axis=1) | (report.ranges.lower > report.ranges.upper).any(
        axis=1
    )
    if np.isfinite(ties).any():
        # A logit's range is exact at a ReLU's zero, which can refute a strict comparison.
        ends = np.where(goals.rows > 0, *(end[:, None] for end in report.logits))
        is_bounded = np.isfinite(report.bounds).all(axis=1)
        closed |= is_bounded & ((goals.rows * ends).sum(axis=2) >= ties).any(axis=1)
    return np.asarray(closed)


def promising_points(report: Report, ball: Any) -> Float[np.ndarray, "2 batch inputs"]:
    """Gives the middle of each box, and the point at which its bound is lowest."""
    rows = report.input_rows[:, -1]
    box: Any = Box(*(end[:, : rows.shape[1]] for end in report.ranges))
    if ball is None:
        return np.stack([box.middle, np.where(rows > 0, *box)])
    centre, radius = ball[0].reshape(1, 1, -1), 0.9999 * ball[1]
    steepest = -radius * rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-30)
    offsets = np.stack([box.middle - centre[0], steepest])
    lengths = np.linalg.norm(offsets, axis=2, keepdims=True) + 1e-30
    return centre + offsets * np.minimum(1, radius / lengths)


def choose_splits(
    report: Report, rounding: Rounding
) -> tuple[Int[np.ndarray, "batch picks"], Float[np.ndarray, "batch picks"], np.ndarray]:
    """Gives the best entries to split, or -1; each one's cut, NaN for an input's middle; and
    whether no neuron is loose. Then, or without a finite bound, the picks are inputs."""
    ranges: Any = report.ranges
    rows, size = report.input_rows[:, -1], ranges.lower.shape[1]
    is_inside = (ranges.lower < report.cuts) & (report.cuts < ranges.upper)
    cuts = np.where(is_inside, report.cuts, ranges.middle)
    is_bounded = np.isfinite(report.bounds[:, -1:])
    is_open = (ranges.lower < cuts) & (cuts < ranges.upper) & is_bounded & (report.scores > 0)
    is_tight = is_bounded & ~is_open.any(axis=1, keepdims=True)
    box: Any = Box(*(end[:, : rows.shape[1]] for end in ranges))
    spreads = np.where(is_bounded, np.abs(rows) + 1e-20, 1) * box.radius
    weight = _INPUT_WEIGHTS[bool((report.input_scores > 0).sum(axis=1).max() <= FEW_INPUTS)]
    inputs = np.where(is_tight | ~is_bounded, spreads, weight * report.input_scores)
    # The model cannot tell apart the halves of a range of a few roundings.
    is_wide = box.radius > 2 * rounding.model_unit * box.magnitude + 4 * rounding.floor
    inputs = np.where(is_wide & (inputs > 0), inputs, 0)
    # An input may be halved again, for half the gain.
    scores = np.hstack([np.where(is_open, report.scores, 0), inputs, inputs / 2, inputs / 4])
    each, picks = np.arange(len(scores))[:, None], top_indices(scores, NUM_PICKS)
    picks = picks[each, np.argsort(-scores[each, picks], axis=1)]
    places = np.where(picks < size, picks, (picks - size) % rows.shape[1])
    chosen = np.where(scores[each, picks] > 0, places, -1)
    return chosen, np.where(picks < size, cuts[each, places], np.nan), is_tight[:, 0]
