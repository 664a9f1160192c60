"""Compiling sooner: ahead of time on idle cores, and with XLA's cheaper passes."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Hashable
from typing import Any


def compile_ahead(jitted: Any, *arguments: Any, **keywords: Any) -> None:
    """Starts to compile a call in another thread, which the call itself then finds done.

    Arrays may be given by their shapes. A failure is left for the call to raise.
    """
    import jax

    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
    leaves, structure = jax.tree.flatten((arguments, keywords))
    shapes = ((leaf.shape, leaf.dtype) if hasattr(leaf, "dtype") else leaf for leaf in leaves)
    if not _is_first((jitted, structure, device, x64, *shapes)).acquire(blocking=False):
        return
    lowered = jitted.lower(*arguments, **keywords)

    def work() -> None:
        with contextlib.suppress(Exception), jax.default_device(device), jax.enable_x64(x64):
            lowered.compile()

    threading.Thread(target=contextvars.copy_context().run, args=[work]).start()


def cpu_compiler_options(**wanted: Any) -> dict[str, Any] | None:
    """Gives those of the `wanted` options that the installed XLA has, or None off a CPU."""
    import jax

    if jax.default_backend() != "cpu":
        return None
    return {name: value for name, value in wanted.items() if _exists(name, value)}


@functools.lru_cache(256)
def _is_first(signature: Hashable) -> threading.Lock:
    """Gives a lock that only the first call with this signature will get."""
    return threading.Lock()


@functools.cache
def _exists(name: str, value: Any) -> bool:
    import jax

    try:
        jax.jit(lambda: None).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
