"""Enclosures of the smooth curves in transformers: GELU and erf, and layer norm's root."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxtrust.bounds._relaxations import APPROXIMATED, Box, Enclosure, Plane

_NUM_CELLS = 32
_STRAIGHT_FROM = 9.0
"""Beyond this, on either side, GELU and erf are within 1e-17 of a straight line."""


def sampled(fn: Callable[..., Array], *, curvature: float) -> Callable[..., Enclosure]:
    """Encloses a curve with straight tails, whose second derivative is at most `curvature` in size.

    Between two points `h` apart, it strays from their chord by at most `curvature * h**2 / 8`.
    """

    def enclose(box: Box, **settings: Any) -> Enclosure:
        start, stop = (jnp.clip(end, -_STRAIGHT_FROM, _STRAIGHT_FROM) for end in box)
        steps = jnp.arange(_NUM_CELLS + 1, dtype=start.dtype).reshape(-1, *(1,) * (start.ndim - 1))
        cell = (stop - start) / _NUM_CELLS
        points = jnp.concatenate([box.lower, jnp.clip(start + steps * cell, *box), box.upper])
        values, width = fn(points, **settings), box.upper - box.lower
        slope = jnp.clip((values[-1:] - values[:1]) / jnp.where(width > 0, width, 1), -2, 2)
        stray = curvature * cell[0] ** 2 / 8
        range_, gaps = (
            Box(each.min(0), each.max(0)).widened(stray)
            for each in (values, values - slope * points)
        )
        return Enclosure(range_, Plane(slope, gaps.lower), Plane(slope, gaps.upper))

    return enclose


def gelu_error(box: Box, range_: Box, unit: float) -> Array:
    """Bounds the error of a runtime, and ours: the input multiplies that of its erf or tanh."""
    return 2 * APPROXIMATED * unit * (1 + box.magnitude[0])


def root(box: Box) -> Enclosure:
    """Encloses the square root between its chord and the parallel tangent."""
    low, high = (jnp.sqrt(jnp.maximum(end[0], 0)) for end in box)
    slope = 1 / jnp.maximum(low + high, 1e-15)
    least = jnp.minimum(low - slope * box.lower[0], high - slope * box.upper[0])
    return Enclosure(Box(low, high), Plane(slope[None], least), Plane(slope[None], 0.25 / slope))


def root_error(box: Box, range_: Box, unit: float) -> Array:
    """Bounds a runtime's error, which may flush a denormal. Below 0 the root is NaN."""
    return jnp.where(box.lower[0] >= 0, APPROXIMATED * unit * range_.upper + 1e-18, jnp.inf)
