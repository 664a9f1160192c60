"""Tracks on the device: where a table's rows call for cuts, and its counts between them."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxtrust.dp._tables import INFINITY, NUM_CONSTANT_ROWS, Table, ordinal
from jaxtrust.dp._tracks import SPIKE, Track

_LAST = np.iinfo(np.int64).max
_BINS_A_BLOCK = 256
# A GPU adds to one address at a time, and most draws of a discrete output fall in one bin. So
# neighbouring draws add to separate copies of the histogram, as many as its cache holds.
_MOST_COPIES = 1024
_FEWEST_COPIES = 32
_COUNTERS_IN_CACHE = 2**22


class Bins(NamedTuple):
    """The histograms of a table's rows, end to end. Constant rows have none.

    Attributes:
        limits: The least ordinal above each bin. Each row's last bin has no limit.
        first: Each row's first bin.
        last: Its last.
    """

    limits: np.ndarray
    first: np.ndarray
    last: np.ndarray


def bins_for(
    tracks: Sequence[Sequence[Track]], rows: Sequence[Sequence[int]], num_rows: int
) -> tuple[list[Bins], int]:
    """Gives bins of one shape for each table's tracks, and the depth of a search in them."""
    by_row = []
    for own_tracks, own_rows in zip(tracks, rows, strict=True):
        limits = [np.array([_LAST])] * num_rows
        for track, row in zip(own_tracks, own_rows, strict=True):
            limits[row] = np.append(ordinal(track.edges) + track.after, _LAST)
        by_row.append(limits[NUM_CONSTANT_ROWS:])
    sizes = np.array([[len(each) for each in limits] for limits in by_row], np.int32)
    ends = sizes.cumsum(axis=1, dtype=np.int32)
    num_bins = -(-int(ends.max()) // _BINS_A_BLOCK) * _BINS_A_BLOCK
    bins = [
        Bins(np.pad(np.concatenate(limits), (0, num_bins - end[-1])), end - size, end - 1)
        for limits, size, end in zip(by_row, sizes, ends, strict=True)
    ]
    return bins, int(sizes.max() - 1).bit_length()


def counts_below(bins: Bins, totals: Int[np.ndarray, " bins"], row: int) -> np.ndarray:
    """Gives a row's counts as its track keeps them."""
    at = row - NUM_CONSTANT_ROWS
    return totals[bins.first[at] : bins.last[at] + 1].cumsum(dtype=np.int64)


def empty_histogram(num_bins: int) -> Int[Array, "bins copies"]:
    """Gives counters whose sum over the last axis is the histogram."""
    fitting = 1 << (_COUNTERS_IN_CACHE // num_bins).bit_length() >> 1
    return jnp.zeros((num_bins, min(_MOST_COPIES, max(_FEWEST_COPIES, fitting))), jnp.int32)


def add_to_histogram(
    counters: Int[Array, "bins copies"],
    table: Table,
    counted: Bool[Array, " draws"],
    bins: Bins,
    depth: int,
) -> Int[Array, "bins copies"]:
    """Finds each value's bin by an unrolled binary search, and counts it there."""
    values = ordinal(table[NUM_CONSTANT_ROWS:])
    found = jnp.broadcast_to(bins.first[:, None], values.shape)
    for level in reversed(range(depth)):
        probe = jnp.minimum(found + np.int32(2**level - 1), bins.last[:, None])
        passed = jnp.asarray(bins.limits).at[probe].get(mode="promise_in_bounds") <= values
        found = jnp.where(passed, probe + np.int32(1), found)
    num_copies = np.int32(counters.shape[1])
    copy = jnp.arange(len(counted), dtype=jnp.int32) % num_copies
    ones = jnp.broadcast_to(counted[None].astype(jnp.int32), found.shape)
    flat = counters.ravel().at[found * num_copies + copy[None]]
    return flat.add(ones, mode="promise_in_bounds").reshape(counters.shape)


def find_landmarks(
    column: Float[Array, " draws"], levels: Float[Array, " levels"], fewest: int, most: int
) -> tuple[Float[Array, " most"], Float[Array, " marks"], Float[Array, ""]]:
    """Gives the fields of a column's `Landmarks`, with NaN for those that it lacks."""
    places = jnp.arange(len(column), dtype=jnp.int32)
    ordinals = jnp.sort(jnp.where(jnp.isfinite(column), ordinal(column), INFINITY + 1))
    values = jnp.copysign(jnp.abs(ordinals).view(jnp.float64), jnp.sign(ordinals))
    size = jnp.sum(ordinals < INFINITY)

    is_first = jnp.append(True, ordinals[1:] != ordinals[:-1])
    starts = jnp.append(jnp.where(is_first, places, len(column))[1:], len(column))
    repeats = jnp.where(
        is_first & (places < size), jax.lax.cummin(starts, reverse=True) - places, 0
    )
    counts, commonest = jax.lax.top_k(repeats, min(most, len(column)))

    marks = values[jnp.append(0, (size * levels).astype(int))]
    if len(column) > 8 * SPIKE:
        widths = values[SPIKE:] - values[:-SPIKE]
        start = jnp.where(widths > 0, widths, jnp.inf).argmin()
        densest = jnp.stack([values[start], values[start + SPIKE]])
        marks = jnp.append(marks, jnp.where(size > 8 * SPIKE, densest, jnp.nan))
    return jnp.where(counts >= fewest, values[commonest], jnp.nan), marks, values[size - 1]
