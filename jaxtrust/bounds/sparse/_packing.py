"""Intervals through one layer, and the packing of its neurons into blocks."""

import numpy as np

from jaxtrust.bounds.sparse._compiling import entry
from jaxtrust.bounds.sparse._records import BLOCK, Blocks, Layer


@entry
def sum_terms(layer: Layer, outputs: np.ndarray, sums: np.ndarray) -> None:
    """Adds up each neuron's terms in float64, given the middle and radius of each source.

    The rows of `sums` get: the middle; the radius; the sum of the sizes of the terms' middles; and
    how many terms may be other than zero.
    """
    for neuron in range(len(layer.biases)):
        middle = radius = size = 0.0
        count = 0
        for signed in range(layer.starts[neuron], layer.starts[neuron + 1]):
            at = np.uint32(signed)
            source, weight = np.uint32(layer.sources[at]), np.float64(layer.weights[at])
            term, reach = weight * outputs[source, 0], abs(weight) * outputs[source, 1]
            middle, radius, size = middle + term, radius + reach, size + abs(term)
            count += abs(term) + reach != 0
        sums[0, neuron], sums[1, neuron] = middle, radius
        sums[2, neuron], sums[3, neuron] = size, count


@entry
def pack(
    layer: Layer,
    chosen: np.ndarray,
    slots: np.ndarray,
    blocks: Blocks,
    first: int,
    places: np.ndarray,
    rows: np.ndarray,
) -> None:
    """Writes the entries of the `chosen` neurons, from the block `first` on.

    Args:
        layer: Theirs.
        chosen: In the order of their slots.
        slots: Of all sources; -1 for those that are always zero.
        blocks: To write to.
        first: See above.
        places: Scratch, of -1 for each source.
        rows: Scratch, of float64 zeros for each source and each neuron of a block.
    """
    for start in range(0, len(chosen), BLOCK):
        block = first + start // BLOCK
        offset, count = blocks.starts[block], 0
        for row in range(min(BLOCK, len(chosen) - start)):
            neuron = chosen[start + row]
            for signed in range(layer.starts[neuron], layer.starts[neuron + 1]):
                at = np.uint32(signed)
                source = np.uint32(layer.sources[at])
                if places[source] < 0:
                    blocks.sources[offset + count], places[source] = source, count
                    count += 1
                rows[np.uint32(places[source]), row] += layer.weights[at]
        end = offset
        for place in range(count):
            source = blocks.sources[offset + place]
            slot, places[source] = slots[source], -1
            for row in range(BLOCK):
                blocks.weights[end, row], rows[place, row] = rows[place, row], 0
            if slot >= 0:
                blocks.sources[end] = slot
                blocks.readers[slot] += 1
                end += 1
        blocks.starts[block + 1] = end
