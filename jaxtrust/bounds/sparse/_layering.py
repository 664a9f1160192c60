"""Turns sums into layers, and puts a property's rows on top of a network's."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxtrust.bounds.sparse._records import Layer
from jaxtrust.bounds.sparse._sums import Sum, compressed, stacked

_MOST_GAIN = 1e7
"""Between two layers. Beyond it, an overflow or a flushed denormal on the way could matter."""


class UnsuitedError(Exception):
    """The network has no such form, or none of a useful size."""


class Layering:
    """The layers so far, on `count` earlier values, with at most `most_terms` in all."""

    def __init__(self, count: int = 0, most_terms: float = math.inf) -> None:
        self.layers: list[Layer] = []
        self._count, self._terms_left = count, most_terms

    def new_values(self, shape: tuple[int, ...]) -> Sum:
        """Numbers some more values."""
        size = math.prod(shape)
        sources = np.arange(self._count, self._count + size, dtype=np.int32).reshape(*shape, 1)
        self._count += size
        return Sum(sources, np.ones(sources.shape), np.zeros(shape), np.zeros(shape))

    def emit(self, value: Any, leak: float) -> Sum:
        """Makes a layer of a node's entries, and gives its outputs."""
        if not isinstance(value, Sum) or not value.gain < _MOST_GAIN:
            raise UnsuitedError
        self._terms_left -= value.weights.size
        if self._terms_left < 0:
            raise UnsuitedError
        self.layers.append(_layer(value, leak))
        return self.new_values(value.biases.shape)

    def largest(self, rivals: list[Sum]) -> Sum:
        """Gives the maximum of sums of one shape, by a tree of `max(a, b) = b + relu(a - b)`."""
        while len(rivals) > 1:
            half = len(rivals) // 2
            a, b = stacked(rivals[:half]), stacked(rivals[half : 2 * half])
            winners = b.plus(self.emit(a.plus(b.scaled(-1)), 0.0))
            rivals = [*map(winners.at, np.moveaxis(winners.places, -1, 0)), *rivals[2 * half :]]
        return rivals[0]


def with_goals(
    layers: Sequence[Layer],
    num_inputs: int,
    rows: Float[np.ndarray, "goals rows outputs"],
    limits: Float[np.ndarray, "goals rows"],
) -> list[Layer]:
    """Adds layers. The last holds the largest of `rows @ logits - limits` for each goal."""
    first = num_inputs + sum(len(layer.biases) for layer in layers[:-1])
    layering = Layering(first + rows.shape[2])
    is_single = (rows == rows[:, :1]).all() and (limits == limits[:, :1]).all()
    pairs = ((rows[:, at], limits[:, at]) for at in range(1 if is_single else rows.shape[1]))
    rivals = [compressed(first, row, -limit) for row, limit in pairs]
    with np.errstate(all="ignore"):
        layering.emit(layering.largest(rivals), 1.0)
    return [*layers, *layering.layers]


def _layer(value: Sum, leak: float) -> Layer:
    weights = value.weights.astype(np.float32).reshape(value.biases.size, -1)
    is_used = weights != 0
    return Layer(
        np.concatenate([[0], np.cumsum(is_used.sum(axis=1))]).astype(np.int32),
        value.sources.reshape(weights.shape)[is_used].astype(np.int32),
        weights[is_used],
        np.array(value.biases, np.float64).ravel(),
        np.array(value.bases, np.float64).ravel(),
        float(np.float32(leak)),
        value.roundings,
        value.least_terms,
        float(value.gain),
    )
