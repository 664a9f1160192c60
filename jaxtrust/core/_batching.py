"""Batches of one fixed size, which fits the device's memory."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Shaped

from jaxtrust.core._devices import on_accelerator
from jaxtrust.core._shrinking import shrunk
from jaxtrust.core._workers import Workers

_CPU_BUDGET = 2**28


def batch_size_for(bytes_per_item: int, *, cpu: int, accelerator: int) -> int:
    """Gives this platform's preferred batch size, halved until it fits one worker's memory.

    The estimate can be wrong, so the caller should run under `shrinks_batches`.
    """
    import jax

    memory = jax.local_devices()[0].memory_stats() or {}
    budget = memory.get("bytes_limit", 4 * _CPU_BUDGET) // 4
    size = accelerator if on_accelerator() else cpu
    while size > 1 and size * bytes_per_item > budget:
        size //= 2
    return shrunk(size)


def pad_rows(
    array: Shaped[np.ndarray, " rows *shape"], size: int
) -> Shaped[np.ndarray, " size *shape"]:
    """Fills `array` up to `size` rows with copies of its last one, which is always valid input."""
    return array if len(array) == size else array[np.minimum(np.arange(size), len(array) - 1)]


def map_batches(
    fn: Callable[..., Any],
    arrays: Sequence[Shaped[np.ndarray, " rows ..."]],
    *,
    batch_size: int,
    advance: Callable[[float], None] | None = None,
) -> Any:
    """Applies a compiled `fn` to the rows of `arrays`, always `batch_size` of them at a time.

    >>> import jax
    >>> map_batches(jax.jit(lambda x: 2 * x), [np.arange(5.0)], batch_size=2).tolist()
    [0.0, 2.0, 4.0, 6.0, 8.0]
    """
    import jax

    total = len(arrays[0])

    def run(start: int) -> Any:
        count = min(batch_size, total - start)
        batch = (pad_rows(array[start : start + count], batch_size) for array in arrays)
        outputs = jax.tree.map(lambda leaf: np.asarray(leaf)[:count], fn(*batch))
        if advance:
            advance(count)
        return outputs

    parts = Workers().map(run, range(0, total, batch_size))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
