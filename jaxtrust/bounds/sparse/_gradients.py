"""The network itself and its gradient, an input in each lane, for attacks."""

import numpy as np

from jaxtrust.bounds.sparse import _records as field
from jaxtrust.bounds.sparse._compiling import entry
from jaxtrust.bounds.sparse._lanes import clear, mark, marked_slots, read_inputs
from jaxtrust.bounds.sparse._lines import sigmoid
from jaxtrust.bounds.sparse._products import scatter, sum_up
from jaxtrust.bounds.sparse._records import BLOCK, NUM_FIELDS, SIGMOID, Blocks, Work
from jaxtrust.bounds.sparse._vectors import copies, get, maximum, put, where


@entry
def differentiate(
    blocks: Blocks, slots: np.ndarray, x: np.ndarray, outputs: np.ndarray, work: Work
) -> None:
    """Runs up to a vector of inputs of the box, each to the linear neuron in its slot.

    `x` gets the gradients at the inputs that matter. `outputs` gets the values, and first holds
    the slope that each gradient takes through a ReLU that is off.
    """
    values, fields, first = work.values, work.fields, blocks.box.shape[1] // BLOCK
    end = mark(blocks, work.marks, slots)
    clear(work, first)
    for lane in range(len(slots)):
        work.lanes[0, lane] = outputs[lane]
    for slot in range(x.shape[1]):
        for lane in range(len(slots)):
            values[slot, lane] = x[lane, slot]
    for block in range(first, end):
        if work.marks[block]:
            sum_up(blocks, values, block)
        for slot in marked_slots(work, block):
            z, leak = get(values, slot) + blocks.biases[slot], blocks.gains[slot]
            if blocks.loose[slot] < 0:
                put(values, slot, z * leak)
                continue
            if leak == SIGMOID:
                value = sigmoid(z)
                slope = value * (1 - value)
            else:
                value = maximum(z, leak * z)
                slope = where(z > 0, 1, get(work.lanes, 0) if leak == 0 else copies(leak))
            put(values, slot, value)
            put(fields, blocks.loose[slot] * NUM_FIELDS + field.SLOPE, slope)
    for lane in range(len(slots)):
        outputs[lane] = values[slots[lane], lane]
    clear(work, end)
    for lane in range(len(slots)):
        values[slots[lane], lane] = 1
    for block in range(end - 1, first - 1, -1):
        for slot in marked_slots(work, block):
            at = blocks.loose[slot] * NUM_FIELDS + field.SLOPE
            slope = copies(blocks.gains[slot]) if blocks.loose[slot] < 0 else get(fields, at)
            put(values, slot, get(values, slot) * slope)
        if work.marks[block]:
            scatter(blocks, values, block)
    read_inputs(work, x)
