"""Independent streams of draws, and what every way of sampling them shares."""

import abc
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxtrust.core import Workers
from jaxtrust.dp._draws import Draws, join
from jaxtrust.dp._neighbours import Records

_STAGES = ("pilot", "screen", "resample", "refine", "choose", "confirm", "classic")
# A name numbers its draws in 32 bits. Longer streams go on under names that no data set reaches.
_DRAWS_A_NAME = 2**32
_LAP = 2**29


class Stream(NamedTuple):
    """The draws of one stage on one data set. Streams that differ in `name` are independent."""

    records: Records
    name: int


def streams(datasets: Iterable[tuple[int, Records]], *, seed: int, stage: str) -> list[Stream]:
    """Gives a stage's stream for each numbered data set."""
    offset = int(np.random.SeedSequence(seed).generate_state(1)[0]) + _STAGES.index(stage)
    return [Stream(records, (offset + at * len(_STAGES)) % 2**32) for at, records in datasets]


class Sampler(abc.ABC):
    """Runs a mechanism in chunks.

    Attributes:
        chunk_size: The most draws in a chunk.
        width: About how many values an output has.
        notes: How the mechanism is run, where users should know it.
        advance: Is told of the draws made.
    """

    chunk_size: int
    width: int
    notes: tuple[str, ...] = ()
    advance: Callable[[float], None] = staticmethod(lambda amount: None)

    @abc.abstractmethod
    def draw(self, source: Stream, start: int, count: int) -> Draws:
        """Gives `count` draws of a stream, from `start` on, which is a multiple of `chunk_size`."""

    @abc.abstractmethod
    def first_values(
        self, sources: Sequence[Stream], num_samples: int
    ) -> Sequence[Float[np.ndarray, " samples"]]:
        """Gives the first number of each output, or NaN, for data sets of one shape."""

    def each(self, fn: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        """Gives `fn(item)` for each item, on as many threads as can draw at once."""
        return Workers().map(fn, items)

    def collect(self, sources: Sequence[Stream], num_samples: int) -> list[Draws]:
        """Gives the first draws of each stream."""
        parts: list[dict[int, Draws]] = [{} for _ in sources]
        self._visit(sources, num_samples, lambda at, start, draws: parts[at].update({start: draws}))
        return [join([each.pop(start) for start in sorted(each)]) for each in parts]

    def tally(
        self, sources: Sequence[Stream], num_samples: int, count_fn: Callable[[int, Draws], Any]
    ) -> list[Int[np.ndarray, " counts"]]:
        """Sums `count_fn(place of the stream, chunk)` over `num_samples` draws of each stream."""
        lock = threading.Lock()
        totals: list[Any] = [0] * len(sources)

        def add(at: int, _start: int, draws: Draws) -> None:
            counts = count_fn(at, draws)
            with lock:
                totals[at] = totals[at] + counts

        self._visit(sources, num_samples, add)
        return totals

    def _visit(
        self, sources: Sequence[Stream], num_samples: int, fn: Callable[[int, int, Draws], None]
    ) -> None:
        def run(task: tuple[int, int]) -> None:
            start, at = task
            count = min(self.chunk_size, num_samples - start)
            lap, index = divmod(start, _DRAWS_A_NAME)
            source = sources[at]._replace(name=(sources[at].name + lap * _LAP) % 2**32)
            fn(at, start, self.draw(source, index, count))
            self.advance(count)

        stride = 256 * self.chunk_size  # so that the list of tasks stays short
        for first in range(0, num_samples, stride):
            starts = range(first, min(first + stride, num_samples), self.chunk_size)
            self.each(run, [(start, at) for start in starts for at in range(len(sources))])
