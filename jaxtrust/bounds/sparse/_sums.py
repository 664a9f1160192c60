"""A node of a network as sums of earlier values, with what the model rounds on the way."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int


class Sum(NamedTuple):
    """A node as sums of values. Terms run along the last axis, and `Layer` explains the rest."""

    sources: Int[np.ndarray, "*shape terms"]
    weights: Float[np.ndarray, "*shape terms"]
    biases: Float[np.ndarray, " *shape"]
    bases: Float[np.ndarray, " *shape"]
    roundings: int = 0
    least_terms: int = 0
    gain: float = 1.0

    def at(self, places: Int[np.ndarray, " *new"]) -> "Sum":
        """Gives the entries at some flat places, and zeros for -1."""
        terms = (each.reshape(self.biases.size, -1) for each in self[:2])
        tables = *terms, self.biases.ravel(), self.bases.ravel()
        # One place alone would give a number, or a view.
        arrays = [np.asarray(each.take(places, axis=0)) for each in tables]
        for array in arrays[1:]:
            array[places < 0] = 0
        return Sum._make([*arrays, *self[4:]])

    def scaled(self, factor: Any, shift: Any = 0.0, size: Any = 0.0, roundings: int = 0) -> "Sum":
        """Gives `factor * self + shift`, where `size` bounds the terms of that shift."""
        factor = np.broadcast_to(factor, self.biases.shape)
        return self._replace(
            weights=self.weights * factor[..., None],
            biases=self.biases * factor + shift,
            bases=self.bases * abs(factor) + abs(size),
            roundings=self.roundings + roundings,
            gain=self.gain * max(1, abs(factor).max()),
        )

    def plus(self, other: "Sum") -> "Sum":
        """Gives the sum of two of one shape."""
        return Sum(
            np.concatenate([self.sources, other.sources], axis=-1),
            np.concatenate([self.weights, other.weights], axis=-1),
            self.biases + other.biases,
            self.bases + other.bases,
            max(self.roundings, other.roundings) + 1,
            self.least_terms + other.least_terms,
            self.gain + other.gain,
        )

    @property
    def places(self) -> Int[np.ndarray, " *shape"]:
        """The flat place of each entry."""
        return np.arange(self.biases.size).reshape(self.biases.shape)


def product(x: Sum, places: np.ndarray, factors: np.ndarray, bias: Any) -> Sum:
    """Gives `(x[places] * factors).sum(-1) + bias`, for an `x` of one term an entry."""
    seen, factors = x.at(places), factors.astype(np.float64)
    weights = seen.weights[..., 0] * factors
    return Sum(
        np.broadcast_to(seen.sources[..., 0], weights.shape),
        weights,
        np.einsum("...i,...i->...", seen.biases, factors) + bias,
        np.einsum("...i,...i->...", seen.bases, abs(factors)) + abs(bias),
        x.roundings + 2,
        weights.shape[-1] if x.bases.any() else 0,
        x.gain * max(1, abs(factors).max()),
    )


def constant(array: np.ndarray) -> Sum:
    """Gives stored numbers as sums of nothing."""
    values, terms = np.asarray(array, np.float64), (*np.shape(array), 1)
    return Sum(np.zeros(terms, np.int32), np.zeros(terms), values, np.asarray(abs(values)))


def compressed(first: int, rows: Float[np.ndarray, "count values"], shifts: np.ndarray) -> Sum:
    """Gives `rows @ values + shifts` for the values from `first` on, with few terms of zero."""
    counts, (owners, columns) = np.count_nonzero(rows, axis=1), np.nonzero(rows)
    places = owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
    weights = np.zeros((len(rows), counts.max(initial=1)))
    sources = np.zeros(weights.shape, np.int32)
    sources[places], weights[places] = first + columns, rows[owners, columns]
    return Sum(sources, weights, shifts, abs(shifts))


def broadcast(value: Any, shape: tuple[int, ...]) -> Sum:
    """Broadcasts a sum, or stored numbers."""
    value = value if isinstance(value, Sum) else constant(value)
    return value if value.biases.shape == shape else value.at(np.broadcast_to(value.places, shape))


def reshaped(value: Sum, shape: tuple[int, ...]) -> Sum:
    """Gives the same entries in another shape."""
    terms = (each.reshape(*shape, each.shape[-1]) for each in value[:2])
    return Sum._make([*terms, *(each.reshape(shape) for each in value[2:4]), *value[4:]])


def joined(parts: list[Sum]) -> Sum:
    """Gives the entries of all parts in one row."""
    flat = [reshaped(part, (part.biases.size,)) for part in parts]
    width = max(part.sources.shape[1] for part in flat)

    def widened(terms: np.ndarray) -> np.ndarray:
        return np.pad(terms, ((0, 0), (0, width - terms.shape[1])))

    columns: list[Any] = list(zip(*flat, strict=True))
    terms = (np.concatenate(list(map(widened, each))) for each in columns[:2])
    return Sum._make([*terms, *map(np.concatenate, columns[2:4]), *map(max, columns[4:])])


def stacked(parts: list[Sum]) -> Sum:
    """Stacks parts of one shape along a new last axis."""
    size = parts[0].biases.size
    return joined(parts).at(parts[0].places[..., None] + size * np.arange(len(parts)))
