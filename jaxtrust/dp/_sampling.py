"""Draws from a mechanism, streamed in chunks of one size."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped, UInt32

from jaxtrust.core import Workers, batch_size_for, map_items, on_accelerator
from jaxtrust.dp._neighbours import Records
from jaxtrust.dp._programs import KEY_IMPL, Program, untraceable

Chunk = list[Shaped[Array, "draws _"]]
"""The output's arrays, each flattened and in its own dtype."""

_STAGES = ("pilot", "screen", "resample", "confirm")
_CHUNKS_PER_TASK = 16
_VALUES_PER_CPU_CHUNK = 2**17


class Stream(NamedTuple):
    """The draws of one stage on one data set. Streams that differ in `name` are independent."""

    records: Records
    name: np.uint32


def stream(records: Records, *, seed: int, stage: str, index: int) -> Stream:
    """Gives the `index`-th stream of a stage."""
    offset = int(np.random.SeedSequence(seed).generate_state(1)[0])
    return Stream(
        records, np.uint32((offset + index * len(_STAGES) + _STAGES.index(stage)) % 2**32)
    )


@functools.partial(jax.jit, static_argnames=("program", "size"))
def _draw(
    program: Program, size: int, records: Array, name: UInt32[Array, ""], start: UInt32[Array, ""]
) -> Chunk:
    # Threefry gives independent bits under distinct keys, so a draw's key can simply be its stream
    # and its index. That saves a hash a draw, and results do not depend on the chunk size.
    words = jnp.stack([jnp.full(size, name), start + jnp.arange(size, dtype=jnp.uint32)], axis=1)
    keys = jax.random.wrap_key_data(words, impl=KEY_IMPL)
    outputs = jax.vmap(lambda key: program.mechanism(key, records))(keys)
    return [leaf.reshape(size, leaf.size // size) for leaf in jax.tree.leaves(outputs)]


def to_host(chunk: Chunk, count: int) -> Float[np.ndarray, "count outputs"]:
    """Gives the first `count` draws of a chunk, a row each."""
    return np.concatenate([np.asarray(leaf)[:count].astype(np.float64) for leaf in chunk], axis=1)


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Runs the programs, one for each length of data set, and reports draws to `advance`."""

    programs: dict[int, Program]
    advance: Callable[[float], None]

    @functools.cached_property
    def chunk_size(self) -> int:
        """The number of draws in one compiled call."""
        width = max(program.num_outputs for program in self.programs.values())
        size = batch_size_for(256 * width, cpu=2**15, accelerator=2**20)
        return size if on_accelerator() else min(size, _VALUES_PER_CPU_CHUNK // width)

    def draw(self, source: Stream, start: int) -> Chunk:
        """Gives the chunk that starts with draw number `start`."""
        program = self.programs[len(source.records)]
        try:
            return _draw(program, self.chunk_size, source.records, source.name, np.uint32(start))
        except (TypeError, ValueError, NotImplementedError) as error:
            raise untraceable(error) from error

    def collect(
        self, sources: Sequence[Stream], num_samples: int
    ) -> list[Float[np.ndarray, "samples outputs"]]:
        """Gives the first few draws of each stream."""

        def fetch(source: Stream) -> np.ndarray:
            starts = range(0, num_samples, self.chunk_size)
            parts = [to_host(self.draw(source, at), num_samples - at) for at in starts]
            self.advance(num_samples)
            return np.concatenate(parts)

        # Each length goes first once, so that workers compile different programs side by side.
        firsts = {len(source.records): source for source in sources}.values()
        map_items(lambda source: self.draw(source, 0)[0].shape, firsts)
        return map_items(fetch, sources)

    def tally(
        self, sources: Sequence[Stream], num_samples: int, count_fn: Callable[[Chunk, int], Any]
    ) -> Int[np.ndarray, " sources ..."]:
        """Sums `count_fn(chunk, draws_to_count)` over `num_samples` draws of each stream."""
        workers, lock = Workers(), threading.Lock()
        totals: list[Any] = [0] * len(sources)
        stride = _CHUNKS_PER_TASK * self.chunk_size

        def run(task: tuple[int, int]) -> None:
            place, first = task
            for start in range(first, min(first + stride, num_samples), self.chunk_size):
                if workers.stopping.is_set():
                    return
                count = min(self.chunk_size, num_samples - start)
                counts = np.asarray(count_fn(self.draw(sources[place], start), count), np.int64)
                with lock:
                    totals[place] += counts
                self.advance(count)

        firsts = range(0, num_samples, stride)
        workers.map(run, [(place, first) for first in firsts for place in range(len(sources))])
        return np.stack(totals)
