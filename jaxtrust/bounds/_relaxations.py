"""Nonlinear ops, each enclosed between two planes over the range of its operands."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxtrust.bounds._arrays import namespace
from jaxtrust.models import Node, windows

Operands = Float[Array, " operands *shape"]

APPROXIMATED = 32.0
"""The units of rounding allowed to a function such as exp. XLA's float32 tanh is off by up to 4.4
ulp; the rest is for the runtime that serves the model."""


class Box(NamedTuple):
    """An interval for each entry."""

    lower: Float[Array, " *shape"]
    upper: Float[Array, " *shape"]

    @property
    def magnitude(self) -> Float[Array, " *shape"]:
        """The largest absolute value of each entry."""
        return namespace(self.lower).maximum(abs(self.lower), abs(self.upper))

    @property
    def middle(self) -> Float[Array, " *shape"]:
        """The middle of each interval."""
        return self.lower / 2 + self.upper / 2

    @property
    def radius(self) -> Float[Array, " *shape"]:
        """Half the width of each interval."""
        return self.upper / 2 - self.lower / 2

    @classmethod
    def around(cls, middle: Array, radius: Array) -> "Box":
        """Gives the intervals `middle ± radius`."""
        return cls(middle - radius, middle + radius)

    def widened(self, margin: Array) -> "Box":
        """Gives the intervals with `margin` more on each side."""
        return Box(self.lower - margin, self.upper + margin)

    def within(self, other: "Box") -> "Box":
        """Gives the intersection. An end that is NaN says nothing, unless both are."""
        xp = namespace(self.lower)
        return Box(xp.fmax(self.lower, other.lower), xp.fmin(self.upper, other.upper))


class Plane(NamedTuple):
    """For each output entry, `sum(slopes * operands) + intercept`."""

    slopes: Operands
    intercept: Float[Array, " *shape"]


class Enclosure(NamedTuple):
    """The range of an op's output, and a plane below and above it.

    Attributes:
        options: If the op is tunable: two pairs of planes below and above, of which any mix holds
            too, and the share of the second to start from.
        cuts: Where the operands' ranges are best split, if not in the middle.
    """

    box: Box
    below: Plane
    above: Plane
    options: tuple[tuple[Plane, Plane], tuple[Plane, Plane], Array] | None = None
    cuts: Operands | None = None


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
        error: How far a runtime's version of the op may be off, in units of rounding at 1; or
            `(box of the operands, range, unit roundoff) -> error`.
        exact: Whether the op only picks a value or its sign, and so never rounds.
        tunable: Whether its enclosures have `options`.
    """

    enclose: Callable[..., Enclosure]
    operands: Callable[..., Operands] = broadcast_operands
    error: float | Callable[[Box, Box, float], Array] = 0.0
    exact: bool = False
    tunable: bool = False


def hinge(box: Box, *, slope: float) -> Enclosure:
    """Encloses the function that is `slope * z` below 0 and `z` above."""
    lower, upper, xp = box.lower[0], box.upper[0], namespace(box.lower)
    zero, below, above = xp.zeros_like(lower), xp.minimum(lower, 0), xp.maximum(upper, 0)
    ends = [xp.where(end > 0, end, slope * end) if slope else xp.maximum(end, 0) for end in box]
    crosses, is_high = (lower < 0) & (upper > 0), (upper > -lower).astype(lower.dtype)
    range_ = Box(ends[0][0], ends[1][0])
    if slope < 0:
        range_ = Box(xp.where(crosses, 0, xp.minimum(*range_)), xp.maximum(*range_))
    # Of the two tangents, CROWN's choice: the one that leaves the smaller area.
    tangent = xp.where(is_high > 0, is_high, slope)
    chord = xp.where(crosses, (above - slope * below) / (above - below), tangent)
    across = Plane(chord[None], xp.where(crosses, (slope - chord) * lower, 0))

    def planes(steepness: Array) -> tuple[Plane, Plane]:
        touching = Plane(steepness[None], zero)
        return (touching, across) if slope <= 1 else (across, touching)

    first, second = (planes(xp.where(crosses, end, tangent)) for end in (slope, 1))
    cuts = xp.minimum(xp.maximum(lower, 0), upper)[None]
    return Enclosure(range_, *planes(tangent), (first, second, is_high), cuts)


def s_shaped(*, middle: float, height: float, width: float) -> Callable[..., Enclosure]:
    """Encloses `middle + height * tanh(z / width)`."""
    steepest = height / width

    def enclose(box: Box) -> Enclosure:
        lower, upper, xp = box.lower[0], box.upper[0], namespace(box.lower)

        def fn(z: Array) -> Array:
            return middle + height * xp.tanh(z / width)

        range_ = Box(fn(lower), fn(upper))
        chord = (range_.upper - range_.lower) / xp.where(upper > lower, upper - lower, 1)
        slope = xp.clip(chord, 0, steepest)
        # `fn(z) - slope * z` is extreme at an end, or where the derivative equals the slope.
        touch = width * xp.arccosh(xp.maximum(xp.sqrt(steepest / slope), 1))
        points = xp.stack([lower, upper, *(xp.clip(z, lower, upper) for z in (-touch, touch))])
        gaps = fn(points) - slope[None] * points
        below, above = Plane(slope[None], gaps.min(0)), Plane(slope[None], gaps.max(0))
        # The split that halves the output: the input's middle may lie where the curve is flat.
        cut = width * xp.arctanh(xp.clip((range_.middle - middle) / height, -1, 1))
        cut = xp.where((lower < cut) & (cut < upper), cut, box.middle[0])
        return Enclosure(range_, below, above, cuts=cut[None])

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
    above = Plane(highest * slope[None], start - slope * lower)
    # An operand that stays under the floor is out of the race, as when a clip's limit is the floor.
    is_inside = (box.lower < floor[None]) & (floor[None] < box.upper)
    cuts = jnp.where(is_inside, floor[None], box.middle)
    return Enclosure(Box(floor, ceiling), below, above, cuts=cuts)


def smallest(box: Box) -> Enclosure:
    """Encloses the minimum of the operands, as `-max(-z)`."""
    range_, below, above, _, cuts = largest(Box(-box.upper, -box.lower))
    above, below = (Plane(plane.slopes, -plane.intercept) for plane in (below, above))
    return Enclosure(Box(-range_.upper, -range_.lower), below, above, cuts=-jnp.asarray(cuts))


def _one_hot(scores: Operands) -> Operands:
    places = jnp.arange(len(scores)).reshape(-1, *(1,) * (scores.ndim - 1))
    return (places == scores.argmax(0)[None]).astype(scores.dtype)
