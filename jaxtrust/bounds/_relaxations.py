"""Nonlinear ops, each enclosed between two planes over the range of its operands."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxtrust.models import Node, windows

Operands = Float[Array, " operands *shape"]


class Box(NamedTuple):
    """An interval for each entry."""

    lower: Float[Array, " *shape"]
    upper: Float[Array, " *shape"]

    @property
    def magnitude(self) -> Float[Array, " *shape"]:
        """The largest absolute value of each entry."""
        return jnp.maximum(jnp.abs(self.lower), jnp.abs(self.upper))


class Plane(NamedTuple):
    """For each output entry, `sum(slopes * operands) + intercept`."""

    slopes: Operands
    intercept: Float[Array, " *shape"]


class Enclosure(NamedTuple):
    """The range of an op's output, and a plane below and above it."""

    box: Box
    below: Plane
    above: Plane


def broadcast_operands(node: Node, *inputs: Array, fill: float) -> Operands:
    """The operands of an elementwise op are its inputs."""
    return jnp.stack([jnp.broadcast_to(array, node.shape) for array in inputs])


def window_operands(node: Node, x: Array, *, fill: float) -> Operands:
    """The operands of a pool are the entries of its window; `fill` stands where it is padded."""
    return jnp.stack(windows(x, **node.attrs, fill=fill))


def reduced_operands(node: Node, x: Array, *, fill: float) -> Operands:
    """The operands of a reduction are the entries along its axes."""
    axes = node.attrs["axes"]
    return jnp.moveaxis(x, axes, range(len(axes))).reshape(-1, *node.shape)


class Relaxed(NamedTuple):
    """How to bound a nonlinear op.

    Attributes:
        enclose: `(box of the operands, **settings) -> Enclosure`.
        operands: Lays out, linearly, the entries that each output entry depends on.
        error: How far a runtime's version of the op may be off, in units of rounding at 1.
        exact: Whether the op only picks a value or its sign, and so never rounds.
    """

    enclose: Callable[..., Enclosure]
    operands: Callable[..., Operands] = broadcast_operands
    error: float = 0.0
    exact: bool = False


def hinge(box: Box, *, slope: float) -> Enclosure:
    """Encloses the function that is `slope * z` below 0 and `z` above."""
    lower, upper = box.lower[0], box.upper[0]
    at_lower, at_upper = (jnp.where(end > 0, end, slope * end) for end in (lower, upper))
    at_kink = jnp.clip(0, lower, upper)
    values = jnp.stack([at_lower, at_upper, jnp.where(at_kink == 0, 0, at_lower)])
    # Of the two tangents, CROWN's choice: the one that leaves the smaller area.
    tangent = jnp.where(upper > -lower, jnp.ones_like(lower), slope)
    crosses = (lower < 0) & (upper > 0)
    chord = jnp.where(crosses, (at_upper - at_lower) / (upper - lower), tangent)
    planes = (
        Plane(tangent[None], jnp.zeros_like(lower)),
        Plane(chord[None], jnp.where(crosses, at_lower - chord * lower, 0)),
    )
    return Enclosure(Box(values.min(0), values.max(0)), *(planes if slope <= 1 else planes[::-1]))


def s_shaped(
    fn: Callable[[Array], Array], *, steepest: float, width: float
) -> Callable[..., Enclosure]:
    """Encloses a function whose derivative is `steepest / cosh(z / width) ** 2`."""

    def enclose(box: Box) -> Enclosure:
        lower, upper = box.lower[0], box.upper[0]
        chord = (fn(upper) - fn(lower)) / jnp.where(upper > lower, upper - lower, 1)
        slope = jnp.clip(chord, 0, steepest)
        # `fn(z) - slope * z` is extreme at an end, or where the derivative equals the slope.
        touch = width * jnp.arccosh(jnp.maximum(jnp.sqrt(steepest / slope), 1))
        points = jnp.stack([lower, upper, *(jnp.clip(z, lower, upper) for z in (-touch, touch))])
        gaps = fn(points) - slope[None] * points
        below, above = Plane(slope[None], gaps.min(0)), Plane(slope[None], gaps.max(0))
        return Enclosure(Box(fn(lower), fn(upper)), below, above)

    return enclose


def largest(box: Box, **_: Any) -> Enclosure:
    """Encloses the maximum of the operands."""
    floor, ceiling = box.lower.max(0), box.upper.max(0)
    below = Plane(_one_hot(box.lower + box.upper), jnp.zeros_like(floor))
    # Above: the chord of `max(z, the most that the others reach)`, z being the highest operand.
    highest = _one_hot(box.upper)
    lower = jnp.where(highest > 0, box.lower, -jnp.inf).max(0)
    start = jnp.maximum(lower, jnp.where(highest > 0, -jnp.inf, box.upper).max(0))
    slope = jnp.where(start == lower, 1, (ceiling - start) / (ceiling - lower))
    return Enclosure(
        Box(floor, ceiling), below, Plane(highest * slope[None], start - slope * lower)
    )


def smallest(box: Box) -> Enclosure:
    """Encloses the minimum of the operands, as `-max(-z)`."""
    range_, below, above = largest(Box(-box.upper, -box.lower))
    flipped = (Plane(plane.slopes, -plane.intercept) for plane in (above, below))
    return Enclosure(Box(-range_.upper, -range_.lower), *flipped)


def _one_hot(scores: Operands) -> Operands:
    places = jnp.arange(len(scores)).reshape(-1, *(1,) * (scores.ndim - 1))
    return (places == scores.argmax(0)[None]).astype(scores.dtype)
