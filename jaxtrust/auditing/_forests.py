"""The bracket of a forest, which the exact search closes at each radius that time allows."""

import time

import numpy as np

from jaxtrust.attacks import Subject
from jaxtrust.auditing._bracket import Bracket, exhibits
from jaxtrust.auditing._plan import MAIN, MULTIPLES, OUTWARDS
from jaxtrust.certification import decide_forest
from jaxtrust.core import Ball
from jaxtrust.models import Forest

_SHARE_FOR_MAIN = 0.5
_ROWS_A_TURN = 4
"""Few rows are hard, so each may take the time of this many."""
_LEFT_OPEN = (
    "Some examples are undecided, because time ran out or because the source's own rounding "
    "decides their label. Raising --budget helps with the first."
)


def forest_bracket(
    subject: Subject, forest: Forest, ball: Ball, rows: np.ndarray, *, seconds: float
) -> tuple[Bracket, list[str]]:
    """Gives the bracket of the examples, which are the test data's `rows`, and notes on it."""
    data, end = subject.data, time.monotonic() + seconds
    correct = subject.correct & (forest.top_classes(data.x).sum(axis=1) == 1)
    proved, broken = np.zeros((2, len(MULTIPLES), len(data)), bool)
    points, fooled = data.x.copy(), np.zeros(len(data), bool)
    for at in (MAIN, *OUTWARDS, 0):
        todo = np.flatnonzero(correct & ~proved[at] & ~broken[at])
        share = max(end - time.monotonic(), 0) * _SHARE_FOR_MAIN
        timeout = share * _ROWS_A_TURN / max(len(todo), _ROWS_A_TURN)
        wider = ball.with_eps(float(ball.eps * MULTIPLES[at]))
        verdicts = decide_forest(forest, data.x[todo], wider, timeout=timeout)
        proved[: at + 1, todo] |= verdicts.stable[None]
        broken[at:, todo] |= verdicts.unstable[None]
        if at == MAIN:
            points[todo], fooled[todo] = verdicts.points, verdicts.unstable
    points[~fooled] = data.x[~fooled]
    # Of a set of tied labels, the one that is news.
    others = forest.top_classes(points) & (np.arange(forest.num_classes)[None] != data.y[:, None])
    bracket = Bracket(
        ball=ball,
        radii=ball.eps * MULTIPLES,
        rows=rows,
        correct=correct,
        proved=proved,
        unbroken=~broken & correct[None],
        exhibits=exhibits(subject, points, others.argmax(axis=1), fooled, rows),
        feature_names=data.schema.names if data.schema else data.feature_names,
    )
    return bracket, [_LEFT_OPEN] if (bracket.proved != bracket.unbroken).any() else []
