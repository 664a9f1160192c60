"""Steps for `SparseBounds.sweep`, and the split that they share with the search.

A range that is too wide loosens every line behind it, and on a deep network the loss compounds. So
it pays to give each end of each loose neuron a small branch and bound of its own. That stands in
for the mixed-integer programs of other verifiers, and trusts no solver.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxtrust.bounds.sparse._records import (
    LOWER,
    NUM_STATES,
    PULL,
    SIDE,
    SIGMOID,
    UPPER,
    Ascent,
    States,
)
from jaxtrust.bounds.sparse._region import Neurons, SparseBounds, TightenFn
from jaxtrust.bounds.sparse._vectors import LANES

_FIRST, _NEXT = Ascent(12), Ascent(6)
_CHUNK = 8 * LANES
_SHARE_SPLIT = 0.3
"""Of a tree's leaves, the lowest, in one round."""

MapFn = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
_BoundFn = Callable[[Neurons, np.ndarray], Float[np.ndarray, " queries"]]


def by_ascent(num_steps: int, should_stop: Callable[[], bool], map_fn: MapFn = map) -> TightenFn:
    """Gives each end a backward pass with slopes of its own."""

    def tighten_fn(bounds: SparseBounds, neurons: Neurons) -> None:
        bound_fn = functools.partial(bounds.bound, ascent=Ascent(num_steps))
        size = 2 * LANES if num_steps else _CHUNK
        _both_ends(bounds, neurons, bound_fn, size, should_stop, map_fn)

    return tighten_fn


def by_branching(
    num_leaves: int, memory: int, should_stop: Callable[[], bool], map_fn: MapFn = map
) -> TightenFn:
    """Gives each end a tree of up to `num_leaves` leaves, in `memory` bytes for each thread."""

    def tighten_fn(bounds: SparseBounds, neurons: Neurons) -> None:
        room = memory // (4 * NUM_STATES * max(1, len(bounds.loose)))
        count = max(1, min(num_leaves, room // 2))
        size = max(1, min(2 * LANES, room // (2 * count), -(-len(neurons) // 2)))
        bound_fn = functools.partial(_least_leaves, bounds, count, should_stop)
        _both_ends(bounds, neurons, bound_fn, size, should_stop, map_fn)

    return tighten_fn


def halve(bounds: SparseBounds, twins: States, picks: Int[np.ndarray, " pairs"]) -> None:
    """Makes each pair of equal states the two halves of their parent, at any pick but -1."""
    rows, picks = 2 * np.flatnonzero(picks >= 0), picks[picks >= 0]
    lower, upper = twins[rows, LOWER, picks], twins[rows, UPPER, picks]
    cuts = np.zeros_like(lower)
    if (is_smooth := bounds.leaks[bounds.loose[picks]] == SIGMOID).any():
        # The split that halves the output: the input's middle may lie where the curve is flat.
        middle = np.clip((np.tanh(lower / 2) + np.tanh(upper / 2)) / 2, -0.99999, 0.99999)
        edge = (upper - lower) / 10
        cuts = is_smooth * np.clip(2 * np.arctanh(middle), lower + edge, upper - edge)
    for half, end, side in ((rows, UPPER, 1), (rows + 1, LOWER, -1)):
        twins[half, end, picks] = np.clip(cuts, lower, upper)
        twins[half, SIDE, picks], twins[half, PULL, picks] = side, 0


def _both_ends(
    bounds: SparseBounds,
    neurons: Neurons,
    bound_fn: _BoundFn,
    size: int,
    should_stop: Callable[[], bool],
    map_fn: MapFn,
) -> None:
    """The end that is nearer to 0 goes first. If it crosses, the other one matters little."""

    def bound(part: tuple[Neurons, np.ndarray]) -> np.ndarray:
        return np.full(len(part[0]), -np.inf) if should_stop() else bound_fn(*part)

    signs = np.where(bounds.upper[neurons] > -bounds.lower[neurons], 1, -1)
    for _ in range(2):
        starts = range(0, len(neurons), size)
        parts = [(neurons[at : at + size], signs[at : at + size]) for at in starts]
        bounds.cut(neurons, signs, np.concatenate([[], *map_fn(bound, parts)]))
        is_bent = bounds.is_bent(neurons)
        neurons, signs = neurons[is_bent], -signs[is_bent]


def _least_leaves(
    bounds: SparseBounds,
    num_leaves: int,
    should_stop: Callable[[], bool],
    neurons: Neurons,
    signs: np.ndarray,
) -> Float[np.ndarray, " queries"]:
    """Grows a tree for each query, lowest leaves first, and gives the bound of its lowest."""
    roots, shape = bounds.whole(len(neurons)), (len(neurons), num_leaves)
    states = np.empty((*shape, *roots.shape[1:]), np.float32)
    lows, picks, count = np.full(shape, np.inf), np.full(shape, -1), 1
    found = bounds.tune(neurons, signs, roots, _FIRST)
    states[:, 0], lows[:, 0], picks[:, 0] = roots, found.bounds, found.picks
    while count < num_leaves and len(bounds.loose) and not should_stop():
        width = min(num_leaves - count, math.ceil(_SHARE_SPLIT * count), _CHUNK // len(neurons))
        lowest = np.argpartition(lows[:, :count], width - 1, axis=1)[:, :width]
        trees, turns = np.nonzero(np.take_along_axis(lows, lowest, axis=1) <= 0)
        if not len(trees):
            break
        leaves = lowest[trees, turns]
        parents = np.repeat(trees, 2), np.repeat(leaves, 2)
        twins, is_whole = states[parents], picks[trees, leaves] < 0
        halve(bounds, twins, picks[trees, leaves])
        found = bounds.tune(neurons[parents[0]], signs[parents[0]], twins, _NEXT)
        children = parents[0], np.stack([leaves, count + turns], axis=1).ravel()
        lows[children] = np.maximum(found.bounds, lows[parents])
        # A leaf with nothing to split was only tuned further, and needs no twin.
        lows[children[0][1::2][is_whole], children[1][1::2][is_whole]] = np.inf
        states[children], picks[children] = twins, found.picks
        count += width
    return lows.min(axis=1)
