"""Threat models: where an attack starts, which way it steps and what it may reach."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

Point = Float[Array, " *shape"]


class Region(NamedTuple):
    """A ball of `radius` around `centre`, cut by a box that lies within `radius` on each axis.

    In Linf, each axis may have a radius of its own.
    """

    centre: Point
    lower: Point
    upper: Point
    radius: Float[Array, " *axes"]


class Threat(NamedTuple):
    """The three things that an optimiser needs to know about a norm."""

    start: Callable[[PRNGKeyArray, Region], Point]
    direction: Callable[[Point], Point]
    project: Callable[[Point, Region], Point]


def _into_box(x: Point, region: Region) -> Point:
    return jnp.clip(x, region.lower, region.upper)


def _into_l2_ball(x: Point, region: Region) -> Point:
    offset = x - region.centre
    length = jnp.sqrt(jnp.square(offset).sum())
    shrink = jnp.where(length > region.radius, region.radius / length, 1)
    offset = shrink * offset
    moved = region.centre + offset
    # Beside a large value, rounding alone could carry the point out of the ball.
    overshoots = jnp.abs(moved - region.centre) > jnp.abs(offset)
    return _into_box(jnp.where(overshoots, jnp.nextafter(moved, region.centre), moved), region)


def _peak_one(x: Point) -> Point:
    peak = jnp.abs(x).max()
    return x / jnp.where(peak > 0, peak, 1)


def _length_one(x: Point) -> Point:
    scaled = _peak_one(x)  # the squares of a tiny gradient would vanish
    return scaled / jnp.maximum(jnp.sqrt(jnp.square(scaled).sum()), 1)


def _start_linf(key: PRNGKeyArray, region: Region) -> Point:
    noise = jax.random.uniform(key, region.centre.shape, region.centre.dtype, -1, 1)
    return _into_box(region.centre + region.radius * _peak_one(noise), region)


def _start_l2(key: PRNGKeyArray, region: Region) -> Point:
    noise = jax.random.normal(key, region.centre.shape, region.centre.dtype)
    return _into_l2_ball(region.centre + region.radius * _length_one(noise), region)


THREATS = {
    "linf": Threat(_start_linf, jnp.sign, _into_box),
    "l2": Threat(_start_l2, _length_one, _into_l2_ball),
}
