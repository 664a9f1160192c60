"""Steers the compiled steps through the layers of a batch of regions, within a time limit."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxtrust.bounds import _steps
from jaxtrust.bounds._backward import Region
from jaxtrust.bounds._facts import Fact, Facts
from jaxtrust.bounds._relaxations import Box
from jaxtrust.bounds._rounding import Rounding
from jaxtrust.bounds._rules import check_supported
from jaxtrust.bounds._sketch import Sketch
from jaxtrust.bounds._sketch_ascent import Ascent
from jaxtrust.bounds._stages import splittable, stages, tunable
from jaxtrust.bounds._zonotopes import sketch_of, suits_zonotopes
from jaxtrust.core import batch_size_for, on_accelerator, pad_rows, precision_scope, round_towards
from jaxtrust.models import Graph, Network

METHODS = ("interval", "ssip", "crown")

_CACHED_ENTRIES = 2**18
_USUAL_LOOSE_SHARE = 0.15
_FEWEST_SKETCH_STEPS = 10
"""They cost next to nothing beside the sketch itself."""


class Bounder:
    """Lower bounds on linear functions of a network's logits. Threads may share one.

    Attributes:
        batch_size: The most regions that one call takes.
        dtype: Of all arithmetic. By default the model's; a wider one leaves a smaller margin.
    """

    def __init__(self, model: Network, *, method: str = "crown", dtype: str | None = None) -> None:
        check_supported(model.graph)
        self._model, self._method = model, method
        self.dtype = dtype or model.dtype.name
        self._rounding = Rounding(self.dtype, model.dtype.name)
        self._has_sketches = method == "crown" and suits_zonotopes(model.graph)
        self._is_compiled = False
        sizes = [
            node.size
            for node, computed in zip(model.graph.nodes, model.graph.computed, strict=True)
            if computed
        ]
        row_bytes = np.dtype(self.dtype).itemsize * sum(sizes)
        self.batch_size = batch_size_for(32 * row_bytes, cpu=4, accelerator=64)
        self._width = batch_size_for(2 * row_bytes, cpu=16, accelerator=32)
        in_cache = max(1, _CACHED_ENTRIES // (2 * self._width * max(sizes)))
        self._num_tiles = batch_size_for(
            2 * self._width * row_bytes, cpu=min(in_cache, 8), accelerator=64
        )

    def __call__(
        self,
        regions: Region,
        rows: Float[np.ndarray, "batch rows outputs"],
        *,
        timeout: float | Float[np.ndarray, " batch"] = math.inf,
        should_stop: Callable[[], bool] = lambda: False,
        num_steps: int = 0,
    ) -> tuple[Float[np.ndarray, "batch rows"], Float[np.ndarray, " batch"]]:
        """Bounds each `row @ logits` from below, over the region of its example.

        Args:
            regions: NumPy arrays with a leading axis of at most `batch_size`.
            rows: The linear functions.
            timeout: The seconds that each example may take, compilation apart. Past them, or once
                `should_stop()`, its remaining layers get intervals only, which is still sound. A
                network with attention has one pass for all layers, and gets -inf if that stops.
            should_stop: Polled between compiled steps.
            num_steps: Of gradient ascent on each row's slopes.

        Returns:
            The bounds, -inf where arithmetic failed; and the seconds that each example has left.
        """
        seconds_left = np.full(len(rows), timeout, float)
        if self._has_sketches and regions.radius is None:
            bounds = np.full(rows.shape[:2], -np.inf)
            for at, sketch in self._sketches(regions.box, seconds_left, should_stop):
                bounds[at] = _bound_over(sketch, rows[at], max(num_steps, _FEWEST_SKETCH_STEPS))
            return bounds, seconds_left
        with precision_scope(self.dtype):
            facts, regions = self._facts(regions, seconds_left, should_stop)
            bounds = self._finish(facts, regions, self._padded(rows), num_steps)
        return bounds[: len(rows)], seconds_left

    def ranges(self, regions: Region, *, should_stop: Callable[[], bool]) -> Box:
        """Gives the range of every `splittable` entry, as a row for each region."""
        count = len(regions.box.lower)
        if self._has_sketches and regions.radius is None:
            return self._sketched_ranges(regions.box, should_stop)
        with precision_scope(self.dtype):
            facts, _ = self._facts(regions, np.full(count, math.inf), should_stop)
        boxes = [facts[position].box for position in splittable(self._model.graph).positions]
        ends: Any = (
            np.concatenate([np.asarray(each)[:count].reshape(count, -1) for each in end], axis=1)
            for end in zip(*boxes, strict=True)
        )
        return Box(*ends)

    def _sketches(
        self, box: Box, seconds_left: Float[np.ndarray, " batch"], should_stop: Callable[[], bool]
    ) -> Iterator[tuple[int, Sketch]]:
        """Gives each example that has a sketch, with that. It uses up `seconds_left`."""
        for at in np.flatnonzero(seconds_left > 0).tolist():
            started, was_compiled = time.monotonic(), self._is_compiled
            sketch = sketch_of(self._model, Box(box.lower[at], box.upper[at]), should_stop)
            seconds_left[at] -= was_compiled * (time.monotonic() - started)
            self._is_compiled = True
            if sketch is not None:
                yield at, sketch

    def _sketched_ranges(self, box: Box, should_stop: Callable[[], bool]) -> Box:
        count, floor = len(box.lower), self._rounding.floor
        ends = np.full((2, count, splittable(self._model.graph).size), [[[-np.inf]], [[np.inf]]])
        for at, sketch in self._sketches(box, np.full(count, math.inf), should_stop):
            ends[:, at] = sketch.ranges
        ends[:, :, : box.lower[0].size] = np.reshape(box, (2, count, -1))
        outward: Any = (
            round_towards(end + way * floor, np.dtype(self.dtype), way * np.inf)
            for end, way in zip(ends, (-1, 1), strict=True)
        )
        return Box(*outward)

    def _facts(
        self,
        regions: Region,
        seconds_left: Float[np.ndarray, " batch"],
        should_stop: Callable[[], bool],
    ) -> tuple[Facts, Region]:
        """Gives all facts and the regions, both padded. It uses up `seconds_left`."""
        regions = jax.tree.map(self._padded, regions)
        # XLA reads a denormal as zero, and the model's runtime may not.
        box = Box(
            regions.box.lower - self._rounding.floor, regions.box.upper + self._rounding.floor
        )
        regions = jax.device_put(regions._replace(box=box))
        if self._method == "ssip":
            return _steps.forward_symbolic(self._model, regions, rounding=self._rounding), regions
        facts = {0: Fact(regions.box)}
        for stage in stages(self._model.graph, is_box=regions.radius is None):
            new, loose = _steps.forward(self._model, facts, stage=stage, rounding=self._rounding)
            facts |= new
            for position in stage.tightened if self._method == "crown" else ():
                marks = np.asarray(loose[position])[: len(seconds_left)]
                box = self._tighten(position, marks, facts, regions, seconds_left, should_stop)
                facts[position] = facts[position]._replace(box=box)
        return facts, regions

    def _padded(self, array: np.ndarray) -> np.ndarray:
        return pad_rows(array, self.batch_size).astype(self.dtype, casting="safe", copy=False)

    def _tighten(
        self,
        position: int,
        marks: Bool[np.ndarray, " batch *shape"],
        facts: Facts,
        regions: Region,
        seconds_left: Float[np.ndarray, " batch"],
        should_stop: Callable[[], bool],
    ) -> Box:
        """Gives a node's box, cut down by a backward pass from each marked entry."""
        box = facts[position].box
        lower, upper = (np.array(end).reshape(self.batch_size, -1) for end in box)
        examples, entries = _tiles(marks.reshape(len(marks), -1), self._width)
        options = {"position": position, "rounding": self._rounding}
        step = None
        while (todo := seconds_left[examples] > 0).any() and not should_stop():
            examples, entries = examples[todo], entries[todo]
            now = [
                pad_rows(each[: self._num_tiles], self._num_tiles) for each in (examples, entries)
            ]
            arguments = (self._model, facts, regions, *now)
            step = step or _steps.bound_entries.lower(*arguments, **options).compile()
            started = time.monotonic()
            found = jax.device_get(_steps.bound_entries(*arguments, **options))
            np.subtract.at(seconds_left, now[0], (time.monotonic() - started) / self._num_tiles)
            places = (now[0][:, None], now[1])
            lower[places] = np.fmax(lower[places], found.lower)
            upper[places] = np.fmin(upper[places], found.upper)
            examples, entries = examples[self._num_tiles :], entries[self._num_tiles :]
        return Box(*(jax.device_put(end.reshape(box.lower.shape)) for end in (lower, upper)))

    def _finish(
        self, facts: Facts, regions: Region, rows: np.ndarray, num_steps: int
    ) -> np.ndarray:
        total = rows.shape[1]
        width = min(total, 2 * self._width if on_accelerator() else self._width)
        options = {"symbolic": self._method != "interval", "rounding": self._rounding}
        is_tuned = num_steps and tunable(self._model.graph).size
        bound_fn = _steps.compiled_bound_rows(is_tuned)
        parts, count = [], np.int32(num_steps + 1) if is_tuned else None
        for start in range(0, total, width):
            chunk = rows[:, np.minimum(np.arange(start, start + width), total - 1)]
            parts.append(bound_fn(self._model, facts, regions, chunk, count, **options))
        return np.concatenate(parts, axis=1)[:, :total]


def crown_multiply_adds(graph: Graph) -> float:
    """Guesses the arithmetic of one example's symbolic bounds, for planning without a clock."""
    steps = stages(graph, is_box=True)
    sizes = np.array([sum(graph.nodes[i].size for i in stage.tightened) for stage in steps])
    depths = np.arange(1, len(steps) + 1) / len(steps)
    return float(2 * _USUAL_LOOSE_SHARE * (sizes @ depths) * graph.multiply_adds)


def _bound_over(
    sketch: Sketch, rows: Float[np.ndarray, "rows outputs"], num_steps: int
) -> Float[np.ndarray, " rows"]:
    """Gives a lower bound of each `row @ logits`, at least as good as that of the logits' box."""
    rows, ascent = rows.astype(np.float64), Ascent(sketch)
    with np.errstate(all="ignore"):
        chunks = (rows[start : start + 64] for start in range(0, len(rows), 64))
        tuned = [ascent.from_start(sketch.functions(each), num_steps).bounds for each in chunks]
        return np.maximum(np.concatenate(tuned), sketch.least_over_box(rows))


def _tiles(marks: Bool[np.ndarray, "batch size"], width: int) -> tuple[np.ndarray, np.ndarray]:
    """Cuts each example's marked entries into tiles of one width: `(examples, entries)`."""
    counts = -(-marks.sum(axis=1) // width)
    padded = [
        np.resize(np.flatnonzero(row), n * width) for row, n in zip(marks, counts, strict=True)
    ]
    examples = np.repeat(np.arange(len(marks), dtype=np.int32), counts)
    return examples, np.concatenate(padded).astype(np.int32).reshape(-1, width)
