"""Bounds on the logits for one box after another."""

import functools
import math
import time
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float

from jaxtrust.bounds._backward import Region
from jaxtrust.bounds.sparse._layering import Layering, with_goals
from jaxtrust.bounds.sparse._records import Ascent, Layer
from jaxtrust.bounds.sparse._region import SparseBounds
from jaxtrust.bounds.sparse._tightening import by_ascent
from jaxtrust.core import round_towards

_FEWEST_STEPS = 8
"""On the last pass, where they cost little and win back what the margins for rounding take."""


class SparseBounder:
    """Does as `Bounder` does with CROWN in float32, for boxes. Ascent also tunes the ranges."""

    batch_size = 1
    dtype = "float32"

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._layers = layers
        compile_kernels()

    def __call__(
        self,
        regions: Region,
        rows: Float[np.ndarray, "batch rows outputs"],
        *,
        timeout: float | Float[np.ndarray, " batch"] = math.inf,
        should_stop: Callable[[], bool] = lambda: False,
        num_steps: int = 0,
    ) -> tuple[Float[np.ndarray, "batch rows"], Float[np.ndarray, " batch"]]:
        """See `Bounder`."""
        found, seconds = np.full(rows.shape[:2], -np.inf), np.full(len(rows), timeout, float)
        for at, box in enumerate(np.stack(regions.box, axis=1).reshape(len(rows), 2, -1)):
            deadline = time.monotonic() + seconds[at]
            with np.errstate(all="ignore"):
                found[at] = self._bound(box, rows[at], deadline, should_stop, num_steps)
            seconds[at] = deadline - time.monotonic()
        return round_towards(found, np.float32, -np.inf), seconds

    def _bound(
        self,
        box: Float[np.ndarray, "2 inputs"],
        rows: Float[np.ndarray, "rows outputs"],
        deadline: float,
        should_stop: Callable[[], bool],
        num_steps: int,
    ) -> Float[np.ndarray, " rows"]:
        def is_over() -> bool:
            return time.monotonic() >= deadline or should_stop()

        layers = with_goals(self._layers, box.shape[1], rows[:, None], np.zeros((len(rows), 1)))
        bounds = SparseBounds(layers, box)
        if not all(bounds.sweep(by_ascent(count, is_over)) for count in sorted({0, num_steps})):
            return np.full(len(rows), -np.inf)
        goals, count = np.arange(*bounds.firsts[-2:]), max(num_steps, _FEWEST_STEPS)
        ascent = Ascent(0 if is_over() else count, ambition=1e30, stops_at_zero=False)
        return np.maximum(bounds.bound(goals, 1, ascent), bounds.lower[goals])


@functools.cache
def compile_kernels() -> None:
    """Has numba load or compile the kernels, so that clocks can start after that."""
    layering = Layering()
    layering.emit(layering.new_values((1,)), 1.0)
    bounds, neurons = SparseBounds(layering.layers, np.zeros((2, 1), np.float32)), np.ones(1, int)
    bounds.sweep(by_ascent(0, lambda: True))
    bounds.bound(neurons, 1, Ascent())
