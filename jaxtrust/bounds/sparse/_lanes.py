"""Moves queries into the lanes of a thread's memory, and their answers out."""

import numpy as np

from jaxtrust.bounds.sparse import _records as field
from jaxtrust.bounds.sparse._compiling import inlined, kernel
from jaxtrust.bounds.sparse._lines import hinge_loss, prepare_sigmoid, sigmoid_loss
from jaxtrust.bounds.sparse._records import BLOCK, NUM_FIELDS, SIGMOID, Blocks, States, Work
from jaxtrust.bounds.sparse._vectors import copies, get, in_any_lane, maximum, put, where

SEEDED = 2


@kernel
def mark(blocks: Blocks, marks: np.ndarray, slots: np.ndarray) -> int:
    """Marks the blocks that these slots depend on, and gives their end."""
    end = 0
    for slot in slots:
        end = max(end, slot // BLOCK + 1)
    for block in range(len(marks)):
        marks[block] = 0
    for slot in slots:
        marks[slot // BLOCK] = SEEDED
    for block in range(end - 1, -1, -1):
        if marks[block]:
            for at in range(blocks.starts[block], blocks.starts[block + 1]):
                source = np.uint32(blocks.sources[np.uint32(at)]) // np.uint32(BLOCK)
                marks[source] = max(marks[source], 1)
    return end


@inlined
def marked_slots(work: Work, block: int) -> range:
    """Gives the slots of a block, or none if it has no mark."""
    return range(block * BLOCK, block * BLOCK + BLOCK * (work.marks[block] > 0))


@inlined
def clear(work: Work, end: int) -> None:
    """Sets the values of the marked blocks to zero."""
    for block in range(end):
        for slot in marked_slots(work, block):
            put(work.values, slot, copies(0))


@kernel
def load(blocks: Blocks, states: States, work: Work, end: int, ascends: bool) -> None:
    """Gives each lane its state. Spare lanes get the first one."""
    fields, zero = work.fields, copies(0)
    stop = field.WEIGHT if ascends else field.SHARE + field.MEAN
    for block in range(end):
        for slot in marked_slots(work, block):
            if blocks.loose[slot] < 0:
                continue
            place = np.uint32(blocks.loose[slot])
            at = np.int64(place * NUM_FIELDS)
            for row in range(field.NUM_STATES):
                put(fields, at + row, copies(states[0, row, place]))
                for lane in range(1, len(states)):
                    fields[np.uint32(at + row), np.uint32(lane)] = states[lane, row, place]
            for row in range(field.SHARE + field.MOVE, stop):
                put(fields, at + row, zero)
            work.is_split[place] = in_any_lane(abs(get(fields, at + field.SIDE)) > 0)
            if blocks.gains[slot] == SIGMOID:
                prepare_sigmoid(fields, at)


@kernel
def store(blocks: Blocks, states: States, picks: np.ndarray, work: Work, end: int) -> None:
    """Writes back what was tuned, and picks the neuron that each lane should split."""
    fields, most, best = work.fields, copies(0), copies(-1)
    for block in range(end):
        for slot in marked_slots(work, block):
            if blocks.loose[slot] < 0:
                continue
            place, leak = np.uint32(blocks.loose[slot]), blocks.gains[slot]
            at = np.int64(place * NUM_FIELDS)
            for row in range(field.SHARE, field.SHARE + 1 + work.is_split[place]):
                for lane in range(len(states)):
                    states[lane, row, place] = fields[np.uint32(at + row), np.uint32(lane)]
            loss = sigmoid_loss(fields, at) if leak == SIGMOID else hinge_loss(fields, at, leak)
            most, best = maximum(loss, most), where(loss > most, place, best)
    put(work.lanes, 1, best)
    for lane in range(len(picks)):
        picks[lane] = work.lanes[1, lane]


@kernel
def read_inputs(work: Work, table: np.ndarray) -> None:
    """Copies each lane's values at the marked inputs into a row of `table`."""
    for slot in range(table.shape[1]):
        for lane in range(len(table) if work.marks[slot // BLOCK] else 0):
            table[lane, slot] = work.values[slot, lane]
