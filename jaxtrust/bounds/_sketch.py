"""A network over one box, with everything but its unstable ReLUs folded into one linear system.

Its bounds are Lagrangian: each ReLU's input gets a multiplier, and any multipliers give a sound
bound. `Sketch.bound` works that out in float64; how they were found does not matter.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxtrust.bounds._relaxations import Box
from jaxtrust.bounds._rounding import Rounding

Sides = Int[np.ndarray, "batch hinges"]
"""1 for a ReLU that is assumed on, -1 for one that is assumed off, and otherwise 0."""


class Linear(NamedTuple):
    """Values within `rest` of `rows @ symbols + centre`. `size` bounds the sum of all parts."""

    rows: Float[np.ndarray, "count symbols"]
    centre: Float[np.ndarray, " count"]
    rest: Float[np.ndarray, " count"]
    size: Float[np.ndarray, " count"]

    def take(self, entries: Any) -> "Linear":
        """Gives some of the values."""
        return Linear(*(part[entries] for part in self))


class Hinges(NamedTuple):
    """Unstable ReLUs. Each is `slopes * z + heights * (1 + its symbol) / 2` of its input `z`.

    Attributes:
        inputs: Each `z`, which reads only the symbols of earlier layers.
        places: Of their symbols.
        lower: Of `z`.
        upper: Of `z`.
        slopes: From 0 to 1.
        heights: Above 0.
    """

    inputs: Linear
    places: Int[np.ndarray, " hinges"]
    lower: Float[np.ndarray, " hinges"]
    upper: Float[np.ndarray, " hinges"]
    slopes: Float[np.ndarray, " hinges"]
    heights: Float[np.ndarray, " hinges"]


class Sketch(NamedTuple):
    """The logits and the inputs of unstable ReLUs, as linear functions of symbols in [-1, 1].

    Attributes:
        logits: Flat. The first symbols stand for the network's inputs.
        box: Holds the logits.
        hinges: Of all layers.
        layers: Each layer's part of those.
        ranges: Of the `splittable` entries.
        rounding: Float64, and the model's dtype.
    """

    logits: Linear
    box: Box
    hinges: Hinges
    layers: tuple[slice, ...]
    ranges: Box
    rounding: Rounding

    @classmethod
    def of(
        cls, logits: Linear, box: Box, layers: Sequence[Hinges], ranges: Box, rounding: Rounding
    ) -> "Sketch":
        """Joins the layers, whose rows may end before later symbols."""
        count = logits.rows.shape[1]
        inputs = [logits.take(slice(0))] + [
            each._replace(rows=np.pad(each.rows, ((0, 0), (0, count - each.rows.shape[1]))))
            for each in (layer.inputs for layer in layers)
        ]
        rest = [(np.zeros(0, int), *np.zeros((4, 0))), *(layer[1:] for layer in layers)]
        joined = Linear(*map(np.concatenate, zip(*inputs, strict=True)))
        hinges = Hinges(joined, *map(np.concatenate, zip(*rest, strict=True)))
        ends = np.cumsum([len(each.centre) for each in inputs]).tolist()
        return cls(logits, box, hinges, tuple(map(slice, ends, ends[1:])), ranges, rounding)

    def functions(self, rows: Float[np.ndarray, "count outputs"], limits: Any = 0.0) -> Linear:
        """Gives `rows @ logits - limits`."""
        logits, size = self.logits, abs(rows) @ self.logits.size + abs(limits)
        rest = abs(rows) @ logits.rest + self.rounding.of_bounds(2 * rows.shape[1]) * size
        return Linear(rows @ logits.rows, rows @ logits.centre - limits, rest, size + rest)

    def least_over_box(self, rows: Float[np.ndarray, "count outputs"]) -> Any:
        """Bounds `rows @ logits` from below by the logits' ranges alone, or gives -inf."""
        error = self.rounding.of_bounds(rows.shape[1]) * self.box.magnitude + self.rounding.floor
        bounds = (rows * np.where(rows > 0, *self.box.widened(error))).sum(1)
        return np.where(np.isfinite(bounds), bounds, -np.inf)

    def bound(
        self, goals: Linear, multipliers: Float[np.ndarray, "batch hinges"], sides: Sides
    ) -> Float[np.ndarray, " batch"]:
        """Bounds each goal from below, or gives -inf, where the ReLUs keep to their `sides`."""
        inputs, places, lower, upper, slopes, heights = self.hinges
        multipliers = multipliers.astype(np.float64)
        rows = multipliers @ inputs.rows
        rows += goals.rows
        own, rows[:, places] = rows[:, places], 0
        # A ReLU's share is linear on each side of its kink, and so least there or at an end.
        ends = (np.where(sides > 0, 0, lower), -slopes), (np.where(sides < 0, 0, upper), 1 - slopes)
        off, on = (own * (2 * tilt * z / heights) - multipliers * z for z, tilt in ends)
        shares = np.minimum(np.minimum(off, on), 0) - own
        bounds = goals.centre + multipliers @ inputs.centre - np.abs(rows, out=rows).sum(1)
        bounds += shares.sum(1) - goals.rest - abs(multipliers) @ inputs.rest
        size = goals.size + abs(multipliers) @ inputs.size
        bounds -= 4 * self.rounding.of_bounds(sum(inputs.rows.shape)) * size + self.rounding.floor
        return np.where(np.isfinite(bounds), bounds, -np.inf)
