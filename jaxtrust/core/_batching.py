"""Spreads work over the local devices, in batches of one fixed size.

XLA gains little from a second CPU core on small kernels, while one Python thread a core, each
calling the compiled step, scales almost fully. The same threads serve accelerators, one a device.

JAX is imported where it is used, since the search of forests needs `core` and starts without it.
"""

import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Shaped
from numpy.typing import DTypeLike

from jaxtrust.core._checks import check_choice
from jaxtrust.core._shrinking import shrunk
from jaxtrust.core._time_limit import OutOfTime, check_time

Item = TypeVar("Item")
Output = TypeVar("Output")

_CPU_BUDGET = 2**28
_kept_to_cpu = contextvars.ContextVar("kept_to_cpu", default=False)
_blas_lock, _blas_limits = threading.Lock(), list[Any]()


def on_accelerator() -> bool:
    """Whether kernels should take their accelerator form. `JAXTRUST_KERNELS` overrides it."""
    import jax

    form = "cpu" if _kept_to_cpu.get() else os.environ.get("JAXTRUST_KERNELS")
    if form:
        return check_choice("JAXTRUST_KERNELS", form, ("cpu", "accelerator")) == "accelerator"
    return jax.default_backend() != "cpu"


@contextlib.contextmanager
def one_cpu_device() -> Iterator[None]:
    """Keeps all work in this scope on the first CPU device, in the CPU's form of the kernels."""
    import jax

    token = _kept_to_cpu.set(True)
    try:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            yield
    finally:
        _kept_to_cpu.reset(token)


@contextlib.contextmanager
def precision_scope(dtype: DTypeLike) -> Iterator[None]:
    """Turns 64-bit mode on, for this scope and thread only, if `dtype` needs it.

    A TPU has no true float64, so there the scope's work goes to the CPU.
    """
    import jax

    with contextlib.ExitStack() as stack:
        if np.dtype(dtype) == np.float64:
            stack.enter_context(jax.enable_x64(True))
            if jax.default_backend() == "tpu":
                stack.enter_context(one_cpu_device())
        yield


@contextlib.contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Keeps NumPy's small products off threads of their own, which would fight the workers.

    The setting is the whole process's, so it is put back when the last such scope ends.
    """
    with _blas_lock:
        _blas_limits.append(None if _blas_limits else _blas().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _blas_lock:
            if (limit := _blas_limits.pop()) is not None:
                limit.restore_original_limits()


@functools.cache
def _blas() -> Any:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()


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


class Workers:
    """One thread for each local accelerator or CPU core, while the calling thread only waits.

    So Ctrl-C is raised at once, even during a compilation. Workers must poll `stopping` between
    compiled steps; it is set on Ctrl-C, at a `time_limit` and when one of them fails.
    """

    def __init__(self) -> None:
        import jax

        chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
        self.devices: list[Any] = [chosen] if chosen else jax.local_devices()
        if len(self.devices) == 1 and jax.default_backend() == "cpu":
            self.devices = self.devices * num_cores()  # not in place: the list is JAX's own
        self.stopping = threading.Event()

    def run(self, work_fn: Callable[[], None], *, at_most: int | None = None) -> None:
        """Calls `work_fn` once on each worker, under the caller's dtype settings."""
        import jax

        x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

        def work(device: Any) -> None:
            # A default device is part of the compile cache's key: set it only if there is a choice.
            alone = jax.local_device_count() == 1 and device == jax.local_devices()[0]
            with (
                contextlib.nullcontext() if alone else jax.default_device(device),
                jax.enable_x64(x64),
            ):
                work_fn()

        seconds = check_time()
        pool = ThreadPoolExecutor(len(self.devices), thread_name_prefix="jaxtrust")
        try:
            futures = [
                pool.submit(contextvars.copy_context().run, work, device)
                for device in self.devices[:at_most]
            ]
            done, running = wait(futures, seconds, return_when=FIRST_EXCEPTION)
            for future in done:
                future.result()
            if running:
                raise OutOfTime
        except BaseException:
            self.stopping.set()
            raise
        finally:
            pool.shutdown(wait=False)

    def map(self, fn: Callable[[Item], Output], items: Iterable[Item]) -> list[Output]:
        """Gives `fn(item)` for each item, in order."""
        todo = list(enumerate(items))
        queue, lock, outputs = iter(todo), threading.Lock(), {}

        def drain() -> None:
            while not self.stopping.is_set():
                with lock:
                    entry = next(queue, None)
                if entry is None:
                    return
                outputs[entry[0]] = fn(entry[1])

        self.run(drain, at_most=len(todo))
        return [outputs[index] for index in range(len(todo))]


def map_items(fn: Callable[[Item], Output], items: Iterable[Item]) -> list[Output]:
    """Gives `fn(item)` for each item, in order, computed by all workers and fetched to the host."""
    import jax

    return Workers().map(lambda item: jax.device_get(fn(item)), items)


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


def num_cores() -> int:
    """Counts the CPU cores that this process may use."""
    return len(usable_cores())


def usable_cores() -> list[int]:
    """Lists them."""
    has_affinity = hasattr(os, "sched_getaffinity")
    return sorted(os.sched_getaffinity(0)) if has_affinity else list(range(os.cpu_count() or 1))
