"""Thresholds taken from a pilot, and compiled counts of the draws between them.

Every data set is counted on the same edges, so one histogram serves all of its pairs. Bin `2i + 1`
holds the draws equal to edge `i`, and bin `2i` those just below it. The outer edges are the
infinities, and the last bin holds NaN.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxtrust.core import precision_scope
from jaxtrust.dp._sampling import Chunk

_NUM_EDGES = 2048
_TAIL = (0.0, 0.001, 0.003, 0.01, 0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.4, 0.45)
_LEVELS = np.array([*_TAIL, 0.5, *(1 - level for level in reversed(_TAIL))])
_MOST_RECURRING = 24
# Float32 noise repeats itself by chance, but in a pilot hardly ever this often.
_RECURS = 5


class Grid(NamedTuple):
    """Where to count each statistic: the outputs, followed by their weighted sums.

    Attributes:
        weights: Those of the weighted sums.
        edges: In ascending order, padded with infinity.
        cuts: For each data set and statistic, the bins at which an event may start or end.
    """

    weights: Float[np.ndarray, "scores outputs"]
    edges: Float[np.ndarray, "statistics edges"]
    cuts: list[list[Int[np.ndarray, " cuts"]]]

    def histograms(self, chunk: Chunk, count: int) -> Int[Array, "statistics bins"]:
        """Gives the histograms of the first `count` draws of a chunk."""
        dtype = self.edges.dtype
        with precision_scope(dtype):
            return _histograms(chunk, self.weights.astype(dtype), self.edges, np.int32(count))


def fit_grid(
    pilots: list[Float[np.ndarray, "samples outputs"]],
    weights: Float[np.ndarray, "scores outputs"],
    dtype: type[np.floating],
) -> Grid:
    """Puts edges at the quantiles and recurring values of every data set's pilot."""
    used = weights.any(axis=0)
    with np.errstate(all="ignore"):
        statistics = ((*pilot.T, *(weights[:, used] @ pilot.T[used])) for pilot in pilots)
        marks = [[_marks(column.astype(dtype)) for column in each] for each in statistics]
    edges = np.full((len(marks[0]), _NUM_EDGES), np.inf, dtype)
    for statistic, row in enumerate(edges):
        values = np.unique(np.concatenate([part for each in marks for part in each[statistic]]))
        row[: len(values)] = values
    cuts = [[_cuts(row, *pair) for row, pair in zip(edges, each, strict=True)] for each in marks]
    return Grid(weights, edges, cuts)


def _marks(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives quantiles, and the values that are outcomes of their own."""
    finite = np.sort(column[np.isfinite(column)])
    quantiles = finite[np.rint(_LEVELS * (len(finite) - 1)).astype(int)] if len(finite) else finite
    values, counts = np.unique(finite, return_counts=True)
    values, counts = values[counts >= _RECURS], counts[counts >= _RECURS]
    commonest = values[np.argsort(-counts, kind="stable")[:_MOST_RECURRING]]
    return quantiles, np.concatenate([commonest, [-np.inf, np.inf]])


def _cuts(edges: np.ndarray, quantiles: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    before = 2 * np.searchsorted(edges, np.concatenate([quantiles, outcomes])) + 1
    # The largest value gets both cuts, so that "beyond anything seen" is an event.
    after = 2 * np.searchsorted(edges, np.concatenate([quantiles[-1:], outcomes])) + 2
    return np.union1d(before, after)


@jax.jit
def _histograms(chunk: Chunk, weights: Array, edges: Array, count: Array) -> Array:
    outputs = jnp.concatenate([leaf.astype(edges.dtype) for leaf in chunk], axis=1).T
    used = jnp.where((weights != 0).any(axis=0)[:, None], outputs, 0)  # 0 * NaN would be NaN
    values = jnp.concatenate([outputs, jnp.matmul(weights, used, precision="highest")])
    counted = (jnp.arange(values.shape[1]) < count).astype(jnp.int32)
    return jax.vmap(_histogram, in_axes=(0, 0, None))(values, edges, counted)


def _histogram(
    values: Float[Array, " draws"], edges: Float[Array, " edges"], counted: Int[Array, " draws"]
) -> Int[Array, " bins"]:
    def edge(index: Array) -> Array:
        return edges.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def halve(level: Array, below: Array) -> Array:
        step = jnp.int32(len(edges) // 2) >> level.astype(jnp.int32)
        return below + jnp.where(edge(below + step - 1) < values, step, 0)

    depth = len(edges).bit_length() - 1
    below = jax.lax.fori_loop(0, depth, halve, jnp.zeros(values.shape, jnp.int32))
    bins = jnp.where(jnp.isnan(values), 2 * len(edges), 2 * below + (edge(below) == values))
    return jnp.zeros(2 * len(edges) + 1, jnp.int32).at[bins].add(counted, mode="promise_in_bounds")
