"""The products of one block with a vector of values in each slot, both ways."""

import numpy as np

from jaxtrust.bounds.sparse._compiling import inlined
from jaxtrust.bounds.sparse._records import BLOCK, Blocks
from jaxtrust.bounds.sparse._vectors import Vector, copies, get, put


@inlined
def scatter(blocks: Blocks, values: np.ndarray, block: int) -> None:
    """Adds the weights on a block's neurons to those on their sources."""
    first, w = block * BLOCK, blocks.weights
    a, b, c, d = _four(values, first)
    e, f, g, h = _four(values, first + 4)
    for signed in range(blocks.starts[block], blocks.starts[block + 1]):
        at = np.uint32(signed)
        total = a * w[at, 0] + b * w[at, 1] + c * w[at, 2] + d * w[at, 3]
        total = total + e * w[at, 4] + f * w[at, 5] + g * w[at, 6] + h * w[at, 7]
        put(values, blocks.sources[at], get(values, blocks.sources[at]) + total)


@inlined
def _four(values: np.ndarray, at: int) -> tuple[Vector, Vector, Vector, Vector]:
    return get(values, at), get(values, at + 1), get(values, at + 2), get(values, at + 3)


@inlined
def sum_up(blocks: Blocks, values: np.ndarray, block: int) -> None:
    """Sets a block's values to the sums of their terms, without the biases."""
    w, first = blocks.weights, block * BLOCK
    a = b = c = d = e = f = g = h = copies(0)
    for signed in range(blocks.starts[block], blocks.starts[block + 1]):
        at = np.uint32(signed)
        x = get(values, blocks.sources[at])
        a, b, c, d = a + x * w[at, 0], b + x * w[at, 1], c + x * w[at, 2], d + x * w[at, 3]
        e, f, g, h = e + x * w[at, 4], f + x * w[at, 5], g + x * w[at, 6], h + x * w[at, 7]
    _put_four(values, first, a, b, c, d)
    _put_four(values, first + 4, e, f, g, h)


@inlined
def _put_four(values: np.ndarray, at: int, a: Vector, b: Vector, c: Vector, d: Vector) -> None:
    put(values, at, a)
    put(values, at + 1, b)
    put(values, at + 2, c)
    put(values, at + 3, d)
