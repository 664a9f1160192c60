"""Chooses the searches from the problem's structure. Each hands on the cases that it leaves."""

import functools
import time
from collections.abc import Callable

import numpy as np

from jaxtrust.bounds import is_tiny, suits_unrolling
from jaxtrust.core import Status, shrinks_batches
from jaxtrust.verify._outcomes import Outcome, Remainder
from jaxtrust.verify._plan import splits_inputs
from jaxtrust.verify._problem import Problem
from jaxtrust.verify._search import search_in_full
from jaxtrust.verify._settings import Settings
from jaxtrust.verify._sketch_search import search_sketches, suits_sketches

_MOST_GOALS = 4096
_OPENING_SECONDS, _OPENING_SHARE = 0.25, 0.1


@shrinks_batches
def decide(
    problem: Problem,
    settings: Settings,
    deadline: float,
    should_stop: Callable[[], bool] = lambda: False,
) -> Outcome:
    """Searches until `deadline`, on the monotonic clock."""
    in_full_fn = functools.partial(search_in_full, settings=settings, should_stop=should_stop)
    if suits_sketches(problem, settings):
        left = search_sketches(problem, deadline, should_stop)
    elif _suits_neurons(problem, settings):
        if is_tiny(problem.model):
            # Most such problems take less time than importing numba does.
            seconds = min(_OPENING_SECONDS, _OPENING_SHARE * (deadline - time.monotonic()))
            outcome = in_full_fn(problem, deadline=time.monotonic() + seconds)
            if outcome.status != Status.UNDECIDED:
                return outcome
        from jaxtrust.verify._neuron_search import search_neurons

        left, deadline = search_neurons(problem, settings, deadline, should_stop)
    else:
        return in_full_fn(problem, deadline=deadline)
    outcome = Outcome(Status.SAFE if left.witness is None else Status.UNSAFE, left.witness)
    if left.witness is None and not (left.bounds > 0).all():
        outcome = Outcome(Status.UNDECIDED, bound=-np.inf)
        if time.monotonic() < deadline and not should_stop():
            outcome = in_full_fn(left.of(problem), deadline=deadline)
    return _after(left, outcome)


def _after(left: Remainder, outcome: Outcome) -> Outcome:
    return outcome._replace(
        branches_explored=left.num_branches + outcome.branches_explored,
        max_depth=max(left.max_depth, outcome.max_depth),
        bound=max(float(left.bounds.min()), outcome.bound),
    )


def _suits_neurons(problem: Problem, settings: Settings) -> bool:
    is_wanted = settings.method == "crown" and settings.precision != 64 and problem.ball is None
    most_cases = np.bincount(problem.boxes).max()
    return bool(
        is_wanted
        and not splits_inputs(problem)
        and most_cases * problem.limits.shape[1] <= _MOST_GOALS
        and not _may_end_in_a_tie(problem)
        and suits_unrolling(problem.model, settings.max_memory // 2)
    )


def _may_end_in_a_tie(problem: Problem) -> bool:
    """Only the general search proves that a ReLU's output is never below 0, which has no room."""
    nodes = problem.model.graph.nodes
    node = nodes[problem.model.graph.logits]
    while node.op in ("reshape", "transpose"):
        node = nodes[node.inputs[0]]
    return bool(np.isfinite(problem.ties).any()) and node.op not in ("add", "conv", "dense")
