"""Backward bounds with ascent on their slopes and multipliers, a query in each lane.

The bound is alpha-beta-CROWN's (arXiv:2103.06624). Its gradient comes from running the lines that
it used, forward from the input at which it is least.

Rounding: whatever weight arrives at a neuron's input, the bound pays that times the neuron's error,
and a share of its size. The share covers the sums that carry the weight back, and those of one
block's terms. Blocks are added up in float64.
"""

import numpy as np

from jaxtrust.bounds.sparse import _records as field
from jaxtrust.bounds.sparse._compiling import entry, inlined, kernel
from jaxtrust.bounds.sparse._lanes import SEEDED, clear, load, mark, read_inputs, store
from jaxtrust.bounds.sparse._lines import hinge_line, sigmoid_line
from jaxtrust.bounds.sparse._products import scatter, sum_up
from jaxtrust.bounds.sparse._records import (
    BLOCK,
    NUM_FIELDS,
    SIGMOID,
    UNIT,
    Ascent,
    Blocks,
    Queries,
    Work,
)
from jaxtrust.bounds.sparse._vectors import (
    LANES,
    Vector,
    accumulate,
    copies,
    get,
    maximum,
    minimum,
    put,
    sqrt,
    where,
)

_SMOOTHING = 0.9
_LINE_ERROR = 48 * UNIT
"""Of a line and its term in a block's sum, over the reach of its range."""

_SIGMOID_ERROR = 128 * UNIT
"""The same for the sigmoid's values: the model's, which may be off by 32 units, and ours."""


@entry
def answer(blocks: Blocks, queries: Queries, ascent: Ascent, work: Work, own_error: float) -> None:
    """Fills in the answers. A vector pays for all that any lane needs, so order helps.

    `own_error` is the share of a neuron's size that our own rounding may come to.
    """
    is_shared = len(queries.picks) == 0
    for first in range(0, len(queries.slots), LANES):
        last = min(first + LANES, len(queries.slots))
        slots, signs = queries.slots[first:last], queries.signs[first:last]
        states = queries.states if is_shared else queries.states[first:last]
        end, pace = mark(blocks, work.marks, slots), copies(0)
        load(blocks, states, work, end, ascent.num_steps > 0)
        for lane in range(LANES):
            work.totals[1, lane] = -np.inf
        for step in range(ascent.num_steps + 1):
            _backward(blocks, work, slots, signs, end, pace, own_error)
            is_done = ascent.stops_at_zero
            for lane in range(len(slots)):
                bound = work.totals[0, lane]
                if work.totals[1, lane] < bound < np.inf:
                    work.totals[1, lane] = bound
                work.lanes[0, lane] = abs(bound)
                queries.bounds[first + lane] = work.totals[1, lane]
                is_done &= work.totals[1, lane] > 0
            if is_done or step == ascent.num_steps:
                break
            promised = _forward(blocks, work, end, ascent, step)
            pace = minimum(ascent.ambition * get(work.lanes, 0) / maximum(promised, 1e-30), 1)
        if not is_shared:
            store(blocks, states, queries.picks[first:last], work, end)
            read_inputs(work, queries.corners[first:last])


@kernel
def _backward(
    blocks: Blocks,
    work: Work,
    slots: np.ndarray,
    signs: np.ndarray,
    end: int,
    pace: Vector,
    own_error: float,
) -> None:
    """Takes `pace` of the moves, and leaves the bounds in `totals` and their inputs in `values`."""
    values, zero, num_inputs = work.values, copies(0), blocks.box.shape[1]
    for lane in range(LANES):
        work.totals[0, lane] = 0
    for row in range(len(work.scales)):
        put(work.scales, row, zero)
    clear(work, end)
    for block in range(end - 1, -1, -1):
        if not work.marks[block]:
            continue
        total, first = zero, block * BLOCK
        if first < num_inputs:
            for slot in range(first, first + BLOCK):
                weight = get(values, slot)
                x = where(weight > 0, blocks.box[0, slot], blocks.box[1, slot])
                total += weight * x
                put(values, slot, x)
        else:
            total = _relax(blocks, work, block, pace)
            for lane in range(len(slots) if work.marks[block] == SEEDED else 0):
                if slots[lane] // BLOCK == block:
                    values[slots[lane], lane] += signs[lane]
            for slot in range(first, first + BLOCK):
                weight = get(values, slot)
                error = blocks.errors[slot] + own_error * blocks.sizes[slot]
                total += weight * blocks.biases[slot] - abs(weight) * error
            scatter(blocks, values, block)
        accumulate(work.totals, 0, total)


@inlined
def _relax(blocks: Blocks, work: Work, block: int, pace: Vector) -> Vector:
    """Carries the weights on a block through its activations, and gives what that adds."""
    values, fields = work.values, work.fields
    total = squares = count = copies(0)
    for slot in range(block * BLOCK, block * BLOCK + BLOCK):
        weight, place, leak = get(values, slot), blocks.loose[slot], blocks.gains[slot]
        if place < 0:
            weight = weight * leak
        else:
            at = place * NUM_FIELDS
            lower, upper = get(fields, at + field.LOWER), get(fields, at + field.UPPER)
            share = get(fields, at + field.SHARE) + pace * get(
                fields, at + field.SHARE + field.MOVE
            )
            # NaN, which asks for the default, comes through.
            share, reach = minimum(1, maximum(0, share)), abs(lower) + abs(upper)
            if leak == SIGMOID:
                sigmoid_line(fields, at, weight, share)
                error = _SIGMOID_ERROR + _LINE_ERROR * reach * get(fields, at + field.SLOPE)
            else:
                hinge_line(fields, at, weight, share, leak)
                error = _LINE_ERROR * reach + 1e-29
            put(fields, at + field.WEIGHT, weight)
            total += weight * get(fields, at + field.INTERCEPT) - abs(weight) * error
            weight = weight * get(fields, at + field.SLOPE)
            if work.is_split[place]:
                side, pull = get(fields, at + field.SIDE), get(fields, at + field.PULL)
                pull = maximum(pull + pace * get(fields, at + field.PULL + field.MOVE), 0)
                put(fields, at + field.PULL, pull)
                total -= pull * side * (where(side > 0, upper, lower) + side * _LINE_ERROR * reach)
                weight += pull * side
        put(values, slot, weight)
        squares += weight * weight
        count += where(abs(weight) > 0, 1, 0)
    row = 2 * blocks.depths[block]
    put(work.scales, row, get(work.scales, row) + squares)
    put(work.scales, row + 1, get(work.scales, row + 1) + count)
    return total


@kernel
def _forward(blocks: Blocks, work: Work, end: int, ascent: Ascent, step: int) -> Vector:
    """Runs the lines, sets the moves, and gives the gain that their gradients promise."""
    values, fields, promised, count = work.values, work.fields, copies(0), step + 1.0
    unbias = (1 - _SMOOTHING**count) ** 0.5 / (1 - ascent.momentum**count)
    rate = unbias * ascent.decay ** (count - 1)
    for block in range(blocks.box.shape[1] // BLOCK, end):
        if not work.marks[block]:
            continue
        sum_up(blocks, values, block)
        for slot in range(block * BLOCK, block * BLOCK + BLOCK):
            z, place = get(values, slot) + blocks.biases[slot], blocks.loose[slot]
            if place < 0:
                put(values, slot, z * blocks.gains[slot])
                continue
            at = place * NUM_FIELDS
            put(values, slot, z * get(fields, at + field.SLOPE) + get(fields, at + field.INTERCEPT))
            arm = z - get(fields, at + field.TOUCH) if blocks.gains[slot] == SIGMOID else z
            gradient = get(fields, at + field.LEVER) * arm
            length, most = copies(rate * ascent.share_rate), copies(1)
            promised += _adam(fields, at + field.SHARE, gradient, length, most, ascent.momentum)
            if work.is_split[place]:
                side, row = get(fields, at + field.SIDE), 2 * blocks.depths[block]
                limit = where(
                    side > 0, get(fields, at + field.UPPER), get(fields, at + field.LOWER)
                )
                usual = get(work.scales, row) / maximum(get(work.scales, row + 1), 1)
                length = rate * ascent.pull_rate * where(usual > 0, sqrt(usual), 1)
                gradient, most = side * (z - limit), copies(np.inf)
                promised += _adam(fields, at + field.PULL, gradient, length, most, ascent.momentum)
    return promised


@inlined
def _adam(
    fields: np.ndarray, at: int, gradient: Vector, length: Vector, most: Vector, momentum: float
) -> Vector:
    """Sets the move of the value in row `at` towards a higher bound."""
    mean = momentum * get(fields, at + field.MEAN) + (1 - momentum) * gradient
    squares = (
        _SMOOTHING * get(fields, at + field.SQUARES)
        + (1 - _SMOOTHING) * gradient * gradient
        + 1e-30
    )
    value = get(fields, at)
    move = minimum(maximum(value + length * mean / sqrt(squares), 0), most) - value
    put(fields, at + field.MOVE, move)
    put(fields, at + field.MEAN, mean)
    put(fields, at + field.SQUARES, squares)
    return gradient * move
