"""Finds a threshold by bisection, where a sort would be many times slower on a CPU."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Point = Float[Array, " *shape"]
Scalar = Float[Array, ""]

# Thresholds are searched by their logarithm, down to 2**-40 of the largest.
_OCTAVES = 40
_HALVINGS = 16


def bracket(is_past_fn: Callable[[Scalar], Array], largest: Scalar) -> tuple[Scalar, Scalar]:
    """Gives two close thresholds in [0, `largest`], between which `is_past_fn` turns true."""

    def halve(done: Array, low: Scalar) -> Scalar:
        middle = low + _OCTAVES * 0.5 ** (done + 1).astype(low.dtype)
        return jnp.where(is_past_fn(largest * jnp.exp2(middle)), low, middle)

    low = jax.lax.fori_loop(0, _HALVINGS, halve, jnp.full_like(largest, -_OCTAVES))
    high = largest * jnp.exp2(low + _OCTAVES * 0.5**_HALVINGS)
    return jnp.where(low > -_OCTAVES, largest * jnp.exp2(low), 0), high


def reach_total(
    move_fn: Callable[[Scalar], Point], weights: Point | float, total: Scalar, largest: Scalar
) -> Point:
    """Gives the move whose weighted sum is `total`, or the nearest one to that.

    `move_fn` maps a threshold in [0, `largest`] to a move, and must not grow with it.
    """

    def sum_fn(threshold: Scalar) -> Scalar:
        return (weights * move_fn(threshold)).sum()

    low, high = bracket(lambda threshold: sum_fn(threshold) <= total, largest)
    most, least = sum_fn(low), sum_fn(high)
    share = jnp.clip((total - least) / jnp.where(most > least, most - least, 1), 0, 1)
    return move_fn(high) + share * (move_fn(low) - move_fn(high))


def spend_on_steepest(slopes: Point, room: Point, budget: Scalar) -> Point:
    """Gives the move of L1 length `budget` that climbs most: the steepest values, to their room."""
    largest = 1.001 * slopes.max()
    return reach_total(lambda cut: jnp.where(slopes > cut, room, 0), 1.0, budget, largest)
