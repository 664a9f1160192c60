"""Feeds the lanes from a queue of runs, so that no gradient is spent on a point already broken."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaxtrust.attacks import _lanes
from jaxtrust.attacks._lanes import Finding, Lane, Rule
from jaxtrust.attacks._views import View
from jaxtrust.core import Workers, on_accelerator, pad_rows, precision_scope
from jaxtrust.models import Network, is_traceable

Tickets = Int[np.ndarray, " runs"]

_MOST_HOSTED_LANES = 128


class Queue(Protocol):
    """Runs that wait for a lane. Workers call it from their threads."""

    rule: Rule
    norm: str
    num_steps: int
    size: int

    def take(self, count: int) -> Tickets:
        """Gives up to `count` runs that are still worth making."""

    def lanes(self, tickets: Tickets) -> Lane:
        """Gives these runs at their starts."""

    def is_moot(self, tickets: Tickets) -> Bool[np.ndarray, " runs"]:
        """Whether an earlier run has clearly broken the same example."""

    def report(self, ticket: int, finding: Finding, num_evaluations: int) -> None:
        """Takes what a run has found."""


def drive(view: View, queue: Queue, is_late_fn: Callable[[], bool]) -> None:
    """Makes all runs of `queue` on all workers, unless time runs out."""
    model = view.model
    hosted = not queue.rule.uses_gradient and not is_traceable(model)
    if hosted:  # each call of the model has its price, and its code runs one call at a time
        wanted = min(_MOST_HOSTED_LANES, 8 * 4 ** int(np.log2(max(queue.size - 1, 2) / 2) / 2))
        size = model.batch_size(cpu=wanted, accelerator=wanted)
    else:
        rows = model.batch_size(cpu=8 * view.num_draws, accelerator=512)
        size = max(1, rows // view.num_draws)

    def work() -> None:
        _work(view, queue, size, hosted, lambda: workers.stopping.is_set() or is_late_fn())

    with precision_scope(model.dtype):
        workers = Workers()
        workers.run(work, at_most=1 if hosted else -(-queue.size // size))


def _work(
    view: View, queue: Queue, size: int, hosted: bool, should_stop: Callable[[], bool]
) -> None:
    """Runs one worker's lanes until the queue is empty."""
    segment = _segment_length(queue.num_steps + 1, queue.rule)
    tickets, spent, busy = np.zeros(size, int), np.zeros(size, int), np.zeros(size, bool)
    lanes: Any = None
    while not should_stop():
        new = queue.take(int((~busy).sum()))
        slots = np.flatnonzero(~busy)[: len(new)]
        tickets[slots], spent[slots], busy[slots] = new, 0, True
        if not busy.any():
            return
        if len(new):
            lanes = _refill(lanes, queue.lanes(new), slots, size)
        if hosted:
            lanes = _advance_on_host(view, lanes, queue, segment, busy)
        else:
            lanes = _advance(view, lanes, queue, segment)
        spent += segment
        over = np.asarray(lanes.state.steps_taken) > queue.num_steps
        over |= np.asarray(lanes.finding.clear) | queue.is_moot(tickets) | should_stop()
        if (ended := np.flatnonzero(busy & over)).size:
            findings = [np.asarray(leaf) for leaf in lanes.finding]
            for at in ended:
                queue.report(tickets[at], Finding(*(leaf[at] for leaf in findings)), spent[at])
            busy[ended] = False


def _advance(view: View, lanes: Lane, queue: Queue, count: int) -> Lane:
    advance_fn = functools.partial(_lanes.compiled_advance(), rule=queue.rule, norm=queue.norm)
    # Only a Network has the convolutions that stay fast inside a CPU loop.
    if isinstance(view.model, Network) or on_accelerator():
        return advance_fn(view, lanes, np.int32(count))
    for _ in range(count):
        lanes = advance_fn(view, lanes, None)
    return lanes


def _advance_on_host(view: View, lanes: Lane, queue: Queue, count: int, busy: np.ndarray) -> Lane:
    options: Any = {"rule": queue.rule, "norm": queue.norm}
    lanes = jax.device_put(lanes)
    scores = np.zeros((len(busy), view.num_draws, view.model.num_classes), view.model.dtype)
    for _ in range(count):
        wanted = busy & ~np.asarray(lanes.finding.clear)
        wanted &= np.asarray(lanes.state.steps_taken) <= queue.num_steps
        if not wanted.any():
            break
        x, scores = _lanes.place(lanes, **options), scores.copy()
        scores[wanted] = view.host_draws(np.asarray(x)[wanted])
        lanes = Lane(lanes.job, *_lanes.update(lanes, x, scores, None, **options))
    return lanes


def _refill(lanes: Lane | None, fresh: Lane, slots: np.ndarray, size: int) -> Lane:
    """Puts the `fresh` lanes in `slots`: in NumPy on a CPU, which saves a compilation."""
    if lanes is None or len(slots) == size:
        return jax.tree.map(lambda leaf: pad_rows(leaf, size), fresh)
    if on_accelerator():
        return _scatter(lanes, *jax.tree.map(lambda leaf: pad_rows(leaf, size), (fresh, slots)))

    def put(old: Any, new: np.ndarray) -> np.ndarray:
        merged = np.array(old)
        merged[slots] = new
        return merged

    return jax.tree.map(put, lanes, fresh)


@jax.jit
def _scatter(lanes: Lane, fresh: Lane, slots: Any) -> Lane:
    return jax.tree.map(lambda old, new: old.at[slots].set(new), lanes, fresh)


def _segment_length(total: int, rule: Rule) -> int:
    """Gives the steps between visits to the host: few, and leaving the least unused at the end."""
    shortest = (13 if on_accelerator() else 5) * (1 if rule.uses_gradient else 5)
    lengths = range(shortest, 2 * shortest)
    return total if total < 2 * shortest else min(lengths, key=lambda length: -total % length)
