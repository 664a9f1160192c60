"""What an optimiser needs to know about each norm: where to start, step and stay."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxtrust.attacks._solving import Point, Scalar, reach_total


class Region(NamedTuple):
    """A ball of `radius` around `centre`, cut by a box that lies within `radius` on each axis.

    In Linf, each axis may have a radius of its own.
    """

    centre: Point
    lower: Point
    upper: Point
    radius: Float[Array, " *axes"]


class Norm(NamedTuple):
    """One norm.

    Attributes:
        draw: Gives on the host a random offset of a shape, for a ball of radius 1.
        length: Of an offset.
        dual_length: Of a gradient: the most that a step of length 1 gains from it.
        direction: The step that a gradient calls for, in radii.
        project: Gives a nearby point of a region.
        spend: From the sizes of a plane's normal and the room on each axis, gives the sizes of the
            shortest move that climbs by an amount.
    """

    draw: Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
    length: Callable[[Point], Scalar]
    dual_length: Callable[[Point], Scalar]
    direction: Callable[[Point], Point]
    project: Callable[[Point, Region], Point]
    spend: Callable[[Point, Point, Scalar], Point]


def in_radii(offset: Point, region: Region) -> Point:
    """Gives `offset` as a multiple of the region's radius."""
    return offset / jnp.where(region.radius > 0, region.radius, 1)


def room_towards(signs: Point, x: Point, region: Region) -> Point:
    """Gives how far each value of `x` can move, the way that `signs` point, inside the box."""
    return jnp.maximum(jnp.where(signs > 0, region.upper - x, x - region.lower), 0)


def peak_one(x: Point) -> Point:
    """Scales `x` so that its largest size is 1, unless it is zero."""
    peak = _peak(x)
    return x / jnp.where(peak > 0, peak, 1)


def _peak(x: Point) -> Scalar:
    return jnp.abs(x).max()


def _euclidean(x: Point) -> Scalar:
    return jnp.sqrt(jnp.square(x).sum())


def _total(x: Point) -> Scalar:
    return jnp.abs(x).sum()


def _length_one(x: Point) -> Point:
    scaled = peak_one(x)  # the squares of a tiny gradient would vanish
    return scaled / jnp.maximum(_euclidean(scaled), 1)


def _into_box(x: Point, region: Region) -> Point:
    return jnp.clip(x, region.lower, region.upper)


def _moved(offset: Point, region: Region) -> Point:
    moved = region.centre + offset
    # Beside a large value, rounding alone could carry the point out of the ball.
    overshoots = jnp.abs(moved - region.centre) > jnp.abs(offset)
    last_digit = 0.75 * jnp.finfo(moved.dtype).eps * jnp.abs(moved)  # rounds to one step back
    return _into_box(moved - jnp.where(overshoots, jnp.sign(offset) * last_digit, 0), region)


def _into_l2_ball(x: Point, region: Region) -> Point:
    offset = x - region.centre
    length = _euclidean(offset)
    return _moved(jnp.where(length > region.radius, region.radius / length, 1) * offset, region)


def _into_l1_ball(x: Point, region: Region) -> Point:
    """Projects on ball and box together: all offsets shrink by one threshold (arXiv:2103.01208)."""
    offset = x - region.centre
    sizes, room = jnp.abs(offset), room_towards(offset, region.centre, region)
    kept = reach_total(lambda cut: jnp.clip(sizes - cut, 0, room), 1.0, region.radius, sizes.max())
    return _moved(jnp.sign(offset) * kept, region)


def _spend_in_shares(shares_fn: Callable[[Point], Any]) -> Callable[[Point, Point, Scalar], Point]:
    def spend(slopes: Point, room: Point, climb: Scalar) -> Point:
        shares = jnp.where(slopes > 0, shares_fn(peak_one(slopes)), 0)
        # No move is shorter than the one that ignores the box; a smaller threshold lengthens it.
        rate = (slopes * shares).sum()
        unboxed = shares * climb / jnp.where(rate > 0, rate, 1)
        return reach_total(
            lambda cut: jnp.minimum(unboxed / jnp.maximum(cut, 1e-12), room),
            slopes,
            climb,
            jnp.ones_like(climb),
        )

    return spend


def _spend_on_steepest(slopes: Point, room: Point, climb: Scalar) -> Point:
    largest = 1.001 * slopes.max()
    return reach_total(lambda cut: jnp.where(slopes > cut, room, 0), slopes, climb, largest)


def _draw_linf(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    noise = 2 * rng.random(shape, np.float32) - 1
    return noise / (np.abs(noise).max() or 1)


def _draw_l2(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    noise = rng.standard_normal(shape, np.float32)
    return noise / (np.sqrt(np.square(noise).sum()) or 1)


def _draw_l1(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    noise = rng.standard_normal(shape, np.float32) ** 7  # a few values take most of the length
    return noise / (np.abs(noise).sum() or 1)


NORMS = {
    "linf": Norm(_draw_linf, _peak, _total, jnp.sign, _into_box, _spend_in_shares(jnp.ones_like)),
    "l2": Norm(
        _draw_l2, _euclidean, _euclidean, _length_one, _into_l2_ball, _spend_in_shares(jnp.abs)
    ),
    "l1": Norm(_draw_l1, _total, _peak, peak_one, _into_l1_ball, _spend_on_steepest),
}
