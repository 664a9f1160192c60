"""PGD that gives its last point for every example, broken or not, as training on them needs."""

import dataclasses
import math
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxtrust.attacks._ascent import Ascent
from jaxtrust.attacks._board import Board, Points
from jaxtrust.attacks._search import in_groups, warn_of_masking
from jaxtrust.attacks._shell import Setting
from jaxtrust.attacks._views import View


@dataclasses.dataclass(frozen=True)
class _ToTheEnd(Ascent):
    rule = Ascent.rule._replace(keeps_last=True)


def perturb(
    setting: Setting,
    labels: Int[np.ndarray, " rows"],
    *,
    num_steps: int,
    size: float,
    num_random_starts: int,
) -> Points:
    """Climbs the cross-entropy of `labels` in steps of `size` radii, or descends it if negative.

    Of several runs, the one that ends furthest from the label is kept.
    """
    subject, ball = setting.subject, setting.ball
    method = _ToTheEnd.plain(num_steps, size, random_start=num_random_starts > 0)
    view, x = View(subject.model, subject.gives_probabilities), subject.data.x
    points, blind = x.copy(), np.zeros(len(x), bool)
    for rows in in_groups(subject, ~blind):
        options: Any = {"numbers": rows, "others": x, "seed": setting.seed, "deadline": math.inf}
        board = Board(subject.take(rows), view, ball, np.full(len(rows), ball.eps), **options)
        board.labels = labels[rows]
        board.run(method, np.tile(np.arange(len(rows)), max(1, num_random_starts)))
        points[rows], blind[rows] = board.points, board.blind & (board.leads <= 0)
    warn_of_masking(blind, blind, ~blind)
    return np.where(np.isnan(x), np.nan, points)
