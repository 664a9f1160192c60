"""Enclosures of products and quotients of two computed values."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxtrust.bounds._relaxations import Box, Enclosure, Operands, Plane
from jaxtrust.models import Node


def matrix_operands(node: Node, a: Array, b: Array, *, fill: float) -> Operands:
    """The operands of an entry of `a @ b` are its row of `a`, then its column of `b`."""
    a, b = (a[None] if a.ndim == 1 else a), (b[:, None] if b.ndim == 1 else b)
    rank = max(a.ndim, b.ndim)
    a, b = (x.reshape((1,) * (rank - x.ndim) + x.shape) for x in (a, b))
    pair = jnp.broadcast_arrays(
        jnp.moveaxis(a, -1, 0)[..., None], jnp.moveaxis(b, -2, 0)[..., None, :]
    )
    return jnp.concatenate(pair).reshape(-1, *node.shape)


def product(box: Box) -> Enclosure:
    """Encloses the sum of the first half of the operands times the second, as McCormick did."""
    (low_a, low_b), (high_a, high_b) = jnp.split(box.lower, 2), jnp.split(box.upper, 2)

    def tangent(a: Operands, b: Operands) -> Plane:
        return Plane(jnp.concatenate([b, a]), -(a * b).sum(0))

    corners = jnp.stack([a * b for a in (low_a, high_a) for b in (low_b, high_b)])
    first = tangent(low_a, low_b), tangent(low_a, high_b)
    second = tangent(high_a, high_b), tangent(high_a, low_b)
    range_ = Box(corners.min(0).sum(0), corners.max(0).sum(0))
    return Enclosure(range_, *first, (first, second, jnp.full_like(range_.lower, 0.5)))


def square(box: Box) -> Enclosure:
    """Encloses a value times itself, between its chord and the parallel tangent."""
    lower, upper, middle = box.lower[0], box.upper[0], box.middle[0]
    range_ = Box(jnp.square(jnp.clip(0, lower, upper)), jnp.square(box.magnitude[0]))
    below, above = (Plane(box.middle, end) for end in (-middle * middle, -lower * upper))
    return Enclosure(range_, below, above)


def quotient(box: Box) -> Enclosure:
    """Encloses `a / b` between planes parallel to its tangent at the box's middle."""
    (low_a, low_b), (high_a, high_b), (a, b) = box.lower, box.upper, box.middle
    slopes = jnp.stack([1 / b, -a / b / b])

    def extremes(top: Array) -> list[Array]:
        """The gap to the plane is linear in `a`, and in `b` is extreme at an end or where flat."""
        flat = (
            jnp.sign(b)
            * jnp.sqrt(jnp.abs(top))
            / jnp.sqrt(jnp.maximum(jnp.abs(slopes[1]), jnp.finfo(b.dtype).tiny))
        )
        bottoms = (low_b, high_b, jnp.clip(flat, low_b, high_b))
        return [top / each - slopes[0] * top - slopes[1] * each for each in bottoms]

    gaps = jnp.stack(extremes(low_a) + extremes(high_a))
    corners = jnp.stack([top / each for top in (low_a, high_a) for each in (low_b, high_b)])
    # A divisor that may be zero, or so small that it is flushed, leaves the quotient unbounded.
    beyond = jnp.where((low_b > 1e-18) | (high_b < -1e-18), 0, jnp.inf)
    slopes = jnp.where(beyond[None] == 0, slopes, 0)

    def outermost(values: Array) -> Box:
        values = jnp.where(beyond[None] == 0, values, 0)
        return Box(values.min(0), values.max(0)).widened(beyond)

    below, above = outermost(gaps)
    return Enclosure(outermost(corners), Plane(slopes, below), Plane(slopes, above))
