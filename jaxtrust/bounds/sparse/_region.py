"""An unrolled network over one box of inputs: the ranges of its neurons, and bounds on them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxtrust.bounds._rounding import Rounding
from jaxtrust.bounds.sparse._gradients import differentiate
from jaxtrust.bounds.sparse._packing import pack, sum_terms
from jaxtrust.bounds.sparse._passes import answer
from jaxtrust.bounds.sparse._records import (
    BLOCK,
    LOWER,
    NUM_FIELDS,
    NUM_STATES,
    SHARE,
    SIGMOID,
    UNIT,
    UPPER,
    Ascent,
    Blocks,
    Layer,
    Queries,
    States,
    Work,
)
from jaxtrust.bounds.sparse._vectors import LANES
from jaxtrust.core import SoundnessError, round_towards

_ROUNDING: Any = Rounding("float32", "float32")
_BIAS_ERROR = 40 * UNIT
"""Of a bias's term in the sum of a block's terms of the bound."""

_SIGMOID_ERROR = 40 * UNIT
_NONE = np.empty((0, 0), np.float32)

Neurons = Int[np.ndarray, " queries"]
Points = Float[np.ndarray, "queries inputs"]
TightenFn = Callable[["SparseBounds", Neurons], None]


class SparseBounds:
    """Threads may share one, apart from `sweep`.

    Neurons are numbered as `Layer` numbers values. One is loose if its activation is not linear
    over its range.

    Attributes:
        lower: The lower end of each input, and of each neuron before its activation.
        upper: The upper end.
        firsts: The first neuron of each layer, and then their number.
        leaks: Of each neuron.
        loose: The loose neurons, in order.
    """

    def __init__(self, layers: Sequence[Layer], box: Float[np.ndarray, "2 inputs"]) -> None:
        self._layers, self._spare = layers, list[Work]()
        sizes = [box.shape[1], *(len(layer.biases) for layer in layers)]
        self.firsts, total = np.cumsum(sizes), sum(sizes)
        self.leaks = np.repeat(np.array([1, *(layer.leak for layer in layers)], np.float32), sizes)
        self.lower, self.upper = (np.full(total, end, np.float32) for end in (-np.inf, np.inf))
        # A runtime may read a denormal as zero, or not.
        self.lower[: sizes[0]] = box[0] - np.float32(_ROUNDING.floor)
        self.upper[: sizes[0]] = box[1] + np.float32(_ROUNDING.floor)
        self.loose = np.zeros(0, np.intp)
        self._slots, self._errors = np.arange(total, dtype=np.int32), np.zeros((2, total))
        self._blocks = _empty_blocks(layers, sizes, self.lower, self.upper)
        self._scratch = np.full(total, -1, np.int32), np.zeros((total, BLOCK))
        self._end, self._own_error = 0, np.inf

    def sweep(self, tighten_fn: TightenFn) -> bool:
        """Works out the ranges anew, within the old ones, and gives whether all are finite.

        Intervals come first. Then `tighten_fn(self, neurons)` may cut down the ranges of the
        neurons of that layer that are still loose, by `bound`.
        """
        outputs, num_inputs = np.empty((len(self.lower), 2)), self.firsts[0]
        self._end, self.loose = -(-num_inputs // BLOCK), self.loose[:0]
        self._blocks.readers[:] = 0
        for depth, layer in enumerate(self._layers):
            before = slice(self.firsts[depth - 1] if depth else 0, self.firsts[depth])
            outputs[before] = self._outputs(before)
            neurons = np.arange(self.firsts[depth], self.firsts[depth + 1])
            if not self._through_intervals(layer, neurons, outputs):
                return False
            # Over the box, the intervals of the first layer are exact.
            if depth and len(wanted := neurons[self.is_bent(neurons)]):
                readers = self._blocks.readers.copy()
                self._pack(depth, wanted, np.zeros(len(wanted), bool))
                tighten_fn(self, wanted)
                self._end, self._blocks.readers[:] = self._end + -len(wanted) // BLOCK, readers
            live = neurons[(self.upper[neurons] > 0) | (layer.leak != 0)]
            self._pack(depth, live, self.is_bent(live))
        return True

    def whole(self, count: int = 1) -> States:
        """Gives copies of the box, untuned."""
        states = np.zeros((count, NUM_STATES, len(self.loose)), np.float32)
        states[:, LOWER], states[:, UPPER] = self.lower[self.loose], self.upper[self.loose]
        states[:, SHARE] = np.nan
        return states

    def bound(self, neurons: Neurons, signs: Any, ascent: Ascent) -> Float[np.ndarray, " queries"]:
        """Bounds each `sign * neuron` from below over the box. None of them may be always zero."""
        return self._answer(neurons, signs, self.whole(), ascent, 0, _NONE).bounds

    def tune(
        self, neurons: Neurons, signs: Any, states: States, ascent: Ascent, corners: Any = _NONE
    ) -> Queries:
        """Does as `bound` over a state for each, and gives all that `Queries` describes."""
        return self._answer(neurons, signs, states, ascent, len(states), corners)

    def run(self, neurons: Neurons, x: Points, leaks: np.ndarray) -> tuple[np.ndarray, Points]:
        """Gives a linear neuron at each of some inputs of the box, roughly, and its gradient.

        On the way back, a loose ReLU that is off passes on its example's share of `leaks`.
        """
        outputs, gradients = np.array(leaks, np.float32), np.array(x, np.float32)
        with self._work() as work:
            for part in (slice(start, start + LANES) for start in range(0, len(x), LANES)):
                arrays = self._slots[neurons[part]], gradients[part], outputs[part]
                differentiate(self._blocks, *arrays, work)
        return outputs, gradients

    def _answer(
        self, neurons: Neurons, signs: Any, states: States, ascent: Ascent, count: int, corners: Any
    ) -> Queries:
        slots, signs = self._slots[neurons], np.full(len(neurons), signs, np.float32)
        # Compiled code checks no index.
        fits = states.shape[1:] == (NUM_STATES, len(self.loose)) and count in (0, len(slots))
        if (slots < 0).any() or not fits or (len(slots) and not len(states)):
            raise SoundnessError("A query does not fit its network. Please report this bug.")
        found = np.empty(len(slots)), np.empty(count, np.int32)
        queries = Queries(slots, signs, states, *found, corners)
        with self._work() as work:
            answer(self._blocks, queries, ascent, work, self._own_error)
        # A flushed product may have cost each term this much.
        found[0][:] -= _ROUNDING.floor * BLOCK * (int(self._blocks.starts[self._end]) + self._end)
        return queries

    def cut(self, neurons: np.ndarray, signs: np.ndarray, bounds: np.ndarray) -> None:
        """Cuts down ranges by lower bounds on `signs * neurons` over the whole box."""
        ends, is_lower = round_towards(bounds, np.float32, -np.inf), signs > 0
        np.maximum.at(self.lower, neurons[is_lower], ends[is_lower])
        np.minimum.at(self.upper, neurons[~is_lower], -ends[~is_lower])

    def is_bent(self, neurons: np.ndarray) -> Bool[np.ndarray, " neurons"]:
        """Says of each neuron whether its activation is not linear over its range."""
        leaks, crosses = self.leaks[neurons], (self.lower[neurons] < 0) & (self.upper[neurons] > 0)
        return (leaks == SIGMOID) | (crosses & (leaks != 1))

    @property
    def bytes_a_thread(self) -> int:
        """The memory that a pass writes to."""
        return 4 * LANES * (BLOCK * self._end + NUM_FIELDS * len(self.loose))

    def _outputs(self, part: slice) -> Float[np.ndarray, "neurons 2"]:
        """Gives the middle and the radius of the outputs of one layer."""
        leak, ends = self.leaks[part.start], np.array([self.lower[part], self.upper[part]], float)
        if leak == SIGMOID:
            ends = (1 + np.tanh(ends / 2)) / 2 + [[-_SIGMOID_ERROR], [_SIGMOID_ERROR]]
        else:
            points = np.stack([*ends, np.clip(0, *ends)])
            values = np.maximum(points, leak * points)
            ends = np.stack([values.min(axis=0), values.max(axis=0)])
        return np.stack([ends[0] + ends[1], ends[1] - ends[0]], axis=1) / 2

    def _through_intervals(self, layer: Layer, neurons: np.ndarray, outputs: np.ndarray) -> bool:
        sums = np.empty((4, len(neurons)))
        sum_terms(layer, outputs, sums)
        middle, radius, size, count = sums
        size, count = size + radius + layer.bases, count + layer.least_terms
        if not np.isfinite(_ROUNDING.guarded(np.append(size, abs(outputs[: neurons[0]])))).all():
            return False
        # Two more roundings stand for the storing of our weights and biases.
        early = (layer.roundings + 2) * UNIT * (1 + 4 * (layer.roundings + 2) * UNIT) * size
        total = abs(middle) + radius + layer.bases + early
        error = early + _ROUNDING.of_model(count, size + early, total)
        error += (np.diff(layer.starts) + layer.least_terms + 1) * layer.gain * _ROUNDING.floor
        self._errors[:, neurons] = error + _BIAS_ERROR * abs(layer.biases), size
        middle, radius = middle + layer.biases, radius + error
        signs = np.repeat([1, -1], len(neurons))
        self.cut(np.tile(neurons, 2), signs, np.concatenate([middle - radius, -middle - radius]))
        return bool(np.isfinite(error).all())

    def _pack(self, depth: int, neurons: np.ndarray, is_loose: np.ndarray) -> None:
        """Gives the next blocks to these neurons of a layer, and no slot to its others."""
        blocks, layer, first = self._blocks, self._layers[depth], self._end
        chosen, self._end = neurons - self.firsts[depth], first - (-len(neurons) // BLOCK)
        pack(layer, chosen, self._slots, blocks, first, *self._scratch)
        slots, spanned = BLOCK * first + np.arange(len(neurons)), slice(BLOCK * first, None)
        self._slots[self.firsts[depth] : self.firsts[depth + 1]] = -1
        self._slots[neurons], blocks.depths[first:], blocks.loose[spanned] = slots, depth, -1
        gains = np.where(is_loose | (self.lower[neurons] < 0), layer.leak, 1)
        tables = blocks.biases, blocks.errors, blocks.sizes, blocks.gains
        columns = layer.biases[chosen], *(1.001 * self._errors[:, neurons]), gains
        for table, column in zip(tables, columns, strict=True):
            table[spanned], table[slots] = 0, column
        blocks.loose[slots[is_loose]] = len(self.loose) + np.arange(is_loose.sum())
        self.loose = np.concatenate([self.loose, neurons[is_loose]])
        # A weight is summed over a block, over its readers and, at the input, over a block again.
        self._own_error = _ROUNDING.of_bounds(int(blocks.readers.max()) + 2 * BLOCK)

    @contextlib.contextmanager
    def _work(self) -> Iterator[Work]:
        """Lends memory that no other thread is using."""
        try:
            work = self._spare.pop()
        except IndexError:
            work = None
        if work is None or len(work.is_split) < len(self.loose):
            room, num_slots = 2 * len(self.loose), len(self._blocks.gains)
            work = Work(
                _rows(num_slots),
                _rows(room * NUM_FIELDS),
                _rows(2 * len(self._layers)),
                np.zeros((2, LANES)),
                np.zeros((2, LANES), np.float32),
                np.zeros(num_slots // BLOCK, np.int8),
                np.zeros(room, np.int8),
            )
        yield work
        self._spare.append(work)


def _empty_blocks(
    layers: Sequence[Layer], sizes: list[int], lower: np.ndarray, upper: np.ndarray
) -> Blocks:
    """Memory is reserved for the worst case, and only what is written is ever touched."""
    num_blocks = sum(-(-size // BLOCK) for size in sizes)
    num_entries, num_slots = sum(len(layer.sources) for layer in layers) + 1, BLOCK * num_blocks
    box = np.stack([lower[: sizes[0]], upper[: sizes[0]]])
    biases, errors, term_sizes, gains = np.zeros((4, num_slots), np.float32)
    return Blocks(
        np.zeros(num_blocks + 1, np.int32),
        np.empty(num_entries, np.int32),
        np.empty((num_entries, BLOCK), np.float32),
        np.zeros(num_slots, np.int32),
        biases,
        errors,
        term_sizes,
        gains,
        np.full(num_slots, -1, np.int32),
        np.zeros(num_blocks, np.int32),
        np.pad(box, ((0, 0), (0, -sizes[0] % BLOCK))),
    )


def _rows(count: int) -> Float[np.ndarray, "count lanes"]:
    """Gives rows that start on a cache line."""
    room = np.empty((count + 1) * LANES, np.float32)
    start = -room.ctypes.data % 64 // room.itemsize
    return room[start : start + count * LANES].reshape(count, LANES)
