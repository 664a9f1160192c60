"""Independent streams of draws, and what every way of sampling them shares."""

import abc
import dataclasses
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxtrust.core import Workers
from jaxtrust.dp._draws import Draws, join
from jaxtrust.dp._events import Event, Statistic
from jaxtrust.dp._neighbours import Records
from jaxtrust.dp._tracks import Track, fit_track, num_cuts_for

_STAGES = ("pilot", "screen", "resample", "refine", "choose", "confirm", "classic")
# A name numbers its draws in 32 bits. Longer streams go on under names that no data set reaches.
_DRAWS_A_NAME = 2**32
_LAP = 2**29

ChooseFn = Callable[[list[Draws]], list[Statistic]]


class Stream(NamedTuple):
    """The draws of one stage on one data set. Streams that differ in `name` are independent."""

    records: Records
    name: int


def streams(datasets: Iterable[tuple[int, Records]], *, seed: int, stage: str) -> list[Stream]:
    """Gives a stage's stream for each numbered data set."""
    offset = int(np.random.SeedSequence(seed).generate_state(1)[0]) + _STAGES.index(stage)
    return [Stream(records, (offset + at * len(_STAGES)) % 2**32) for at, records in datasets]


def locate(source: Stream, start: int) -> tuple[Stream, int]:
    """Gives the name and the 32-bit index under which a stream goes on from `start`."""
    lap, index = divmod(start, _DRAWS_A_NAME)
    return source._replace(name=(source.name + lap * _LAP) % 2**32), index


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
        return Workers(on_host=True).map(fn, items)

    def collect(self, sources: Sequence[Stream], num_samples: int) -> list[Draws]:
        """Gives the first draws of each stream."""
        parts: list[dict[int, Draws]] = [{} for _ in sources]
        self._visit(sources, num_samples, lambda at, start, draws: parts[at].update({start: draws}))
        return [join([each.pop(start) for start in sorted(each)]) for each in parts]

    def fit_tracks(
        self, sources: Sequence[Stream], num_samples: int, num_kept: int, choose_fn: ChooseFn
    ) -> tuple[list[Track], list[Draws]]:
        """Draws a pilot, and gives tracks that have counted it, and each stream's first draws.

        The tracks follow the statistics that `choose_fn` picks from those `num_kept` draws.
        """
        pilots = self.collect(sources, num_samples)
        kept = [pilot.head(num_kept) for pilot in pilots]
        statistics = choose_fn(kept)

        def fit(statistic: Statistic) -> Track:
            uncached = [dataclasses.replace(pilot, known={}) for pilot in pilots]
            return fit_track(statistic, uncached, num_cuts_for(len(statistics)))

        return Workers(on_host=True).map(fit, statistics), kept

    def count_tracks(
        self, sources: Sequence[Stream], num_samples: int, tracks: Sequence[Sequence[Track]]
    ) -> list[list[np.ndarray]]:
        """Gives what `num_samples` draws of each stream add to each of its tracks."""

        def count_fn(at: int, draws: Draws) -> np.ndarray:
            return np.concatenate([track.count(draws) for track in tracks[at]])

        totals = self._sum(sources, num_samples, count_fn)
        ends = (np.cumsum([len(track.edges) + 1 for track in own]) for own in tracks)
        return [np.split(total, end[:-1]) for total, end in zip(totals, ends, strict=True)]

    def count_event(self, sources: Sequence[Stream], num_samples: int, event: Event) -> list[int]:
        """Counts an event in `num_samples` draws of each stream."""
        totals = self._sum(
            sources, num_samples, lambda _, draws: np.count_nonzero(event.holds(draws))
        )
        return [int(total) for total in totals]

    def _sum(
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
            fn(at, start, self.draw(*locate(sources[at], start), count))
            self.advance(count)

        stride = 256 * self.chunk_size  # so that the list of tasks stays short
        for first in range(0, num_samples, stride):
            starts = range(first, min(first + stride, num_samples), self.chunk_size)
            self.each(run, [(start, at) for start in starts for at in range(len(sources))])
