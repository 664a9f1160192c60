"""The few things that NumPy and JAX spell differently, for code that runs on either."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def namespace(array: Any) -> Any:
    """Gives `numpy` for an array of NumPy's, and otherwise `jax.numpy`."""
    return np if isinstance(array, np.ndarray | np.generic) else jnp


def repeat(like: Any, count: Any, step_fn: Callable[[Any, Any], Any], state: Any) -> Any:
    """Applies `step_fn(index, state)` `count` times, in a compiled loop if `like` is traced."""
    if namespace(like) is jnp:
        return jax.lax.while_loop(
            lambda pair: pair[0] < count,
            lambda pair: (pair[0] + 1, step_fn(*pair)),
            (jnp.zeros((), like.dtype), state),
        )[1]
    for index in range(count):
        state = step_fn(index, state)
    return state


def top_indices(values: Any, count: int) -> Any:
    """Gives the places of the `count` largest along the last axis, in no particular order."""
    xp, size = namespace(values), values.shape[-1]
    if count >= size:
        return xp.broadcast_to(xp.arange(size), values.shape)
    if xp is np:
        return np.argpartition(values, size - count, axis=-1)[..., size - count :]
    return jax.lax.top_k(values.astype(jnp.float32), count)[1]


def spread(values: Any, places: Any, size: int, fill: float) -> Any:
    """Gives rows of `size` entries, with `values` at their `places` and `fill` elsewhere."""
    xp = namespace(values)
    rows = xp.full((len(values), size), fill, values.dtype)
    if xp is jnp:
        return rows.at[jnp.arange(len(rows))[:, None], places].set(values, unique_indices=True)
    rows[np.arange(len(rows))[:, None], places] = values
    return rows
