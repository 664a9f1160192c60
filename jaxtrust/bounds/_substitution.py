"""The enclosure of `substitute`: exact, unless a cell's range holds its key and other values."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxtrust.bounds._relaxations import Box, Enclosure, Operands, Plane
from jaxtrust.models import Node
from jaxtrust.models._substitution import KEY_WIDTH, meets_key


def cell_operands(node: Node, x: Array, keys: Array, values: Array, *, fill: float) -> Operands:
    """The operands of an entry are its cell, its key and its value."""
    return jnp.stack([x[np.array(node.attrs["columns"])], keys, values])


def substituted(box: Box, *, num_kept: int, **_: Any) -> Enclosure:
    """Encloses a line, or 0, that jumps to a value at one key."""
    (lower, keys, values), upper = box.lower, box.upper[0]
    may, must = meets_key(lower, upper, keys), meets_key(upper, lower, keys)
    sloped = (np.arange(len(keys)) < num_kept) & ~must
    base = jnp.where(must, values, 0)
    jump = jnp.where(may & ~must, values - jnp.where(sloped, keys, 0), 0)
    slopes = jnp.zeros_like(box.lower).at[0].set(sloped.astype(lower.dtype))
    below = Plane(slopes, base + jnp.minimum(jump, 0) - KEY_WIDTH)
    above = Plane(slopes, base + jnp.maximum(jump, 0) + KEY_WIDTH)
    low, high = (jnp.where(sloped, end, base) for end in (lower, upper))
    low, high = (
        jnp.where(may, jnp.minimum(low, values), low),
        jnp.where(may, jnp.maximum(high, values), high),
    )
    return Enclosure(Box(low, high), below, above)
