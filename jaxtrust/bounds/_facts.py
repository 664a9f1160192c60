"""What is known of each node over a region, for one example: its range, and planes around it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxtrust.bounds._context import Context
from jaxtrust.bounds._relaxations import Box, Enclosure, Operands, Plane, Relaxed
from jaxtrust.models import Node


class Fact(NamedTuple):
    """What is known of one computed node over the region, rounding included.

    Attributes:
        box: Holds the node's value.
        offset: The value is at least the node's linear part plus `offset.lower`, and at most that
            part plus `offset.upper`. None if it equals that part. The linear part reads the values
            of the node's inputs, but only the linear part of those that hand their offset over.
        slopes: For a nonlinear node, the linear part below and above, on its operands.
    """

    box: Box
    offset: Box | None = None
    slopes: tuple[Operands, Operands] | None = None


Facts = dict[int, Fact]


class Choice(NamedTuple):
    """Two facts of a nonlinear node. Any mix of them holds too; `preferred` is the default one."""

    first: Fact
    second: Fact
    preferred: Float[Array, " *shape"]

    def mixed(self, share: Float[Array, " *shape"]) -> Fact:
        """Gives the fact that has this share, from 0 to 1, of the second."""

        def mix(a: Array, b: Array) -> Array:
            weight = jnp.broadcast_to(share, a.shape)
            return (1 - weight) * a + weight * b

        return Fact(self.first.box, *jax.tree.map(mix, self.first[1:], self.second[1:]))


class Slack(NamedTuple):
    """How loosely a nonlinear node is enclosed.

    Attributes:
        gaps: Between the planes at `cuts`, for each output; 0 where only rounding parts them.
        cuts: Where each operand's range is best split.
        shares: Of each operand in the blame for its output's gap.
    """

    gaps: Float[Array, " *shape"]
    cuts: Operands
    shares: Operands


def derive(context: Context, position: int, facts: Facts) -> Fact:
    """Gives the fact of a node from those of its inputs, by interval arithmetic."""
    node = context.graph.nodes[position]
    if not isinstance(context.rule(node), Relaxed):
        return _affine_fact(context, node, facts)
    enclosure = _enclose(context, node, facts)
    return _relaxed_fact(context, node, facts, enclosure.box, enclosure.below, enclosure.above)


def choice_at(context: Context, position: int, facts: Facts) -> Choice:
    """Gives the ends of the range of planes that a tunable node allows."""
    node = context.graph.nodes[position]
    enclosure = _enclose(context, node, facts)
    assert enclosure.options is not None
    first, second, preferred = enclosure.options
    a, b = (_relaxed_fact(context, node, facts, enclosure.box, *each) for each in (first, second))
    return Choice(a, b, preferred)


def slack_at(context: Context, position: int, facts: Facts) -> Slack:
    """Measures how much a nonlinear node's enclosure gives away."""
    node = context.graph.nodes[position]
    box, enclosure = _operand_box(context, node, facts), _enclose(context, node, facts)
    below, above = enclosure.below, enclosure.above
    cuts = box.middle if enclosure.cuts is None else enclosure.cuts
    gaps = _weighted_sum(above.slopes - below.slopes, cuts) + above.intercept - below.intercept
    is_loose = ~(gaps <= 16 * context.rounding.of_bounds(0) * enclosure.box.magnitude + 1e-30)
    blame = _weighted(jnp.abs(above.slopes) + jnp.abs(below.slopes), box.upper - box.lower)
    shares = (
        jnp.ones_like(cuts) if len(cuts) == 1 else blame / (blame.sum(0, keepdims=True) + 1e-30)
    )
    return Slack(jnp.where(is_loose, gaps, 0), cuts, shares)


def onto_sources(context: Context, position: int, values: Operands) -> dict[int, Array]:
    """Adds up a value for each operand of a nonlinear node at the entries that they stand for."""
    node, totals = context.graph.nodes[position], dict[int, Array]()
    parts = context.transposed(node, context.operands_fn(node))(values)
    for index, part in zip(context.sources(node), parts, strict=True):
        totals[index] = totals[index] + part if index in totals else part
    return totals


def looseness(context: Context, position: int, facts: Facts) -> dict[int, Array]:
    """Gives, for each input of a nonlinear node, the gaps that each entry has a part in."""
    gaps, cuts, _ = slack_at(context, position, facts)
    gaps = jnp.nan_to_num(gaps, nan=0, posinf=0)
    return onto_sources(context, position, jnp.broadcast_to(gaps, cuts.shape))


def _affine_fact(context: Context, node: Node, facts: Facts) -> Fact:
    fn, sources = context.affine_map(node), context.sources(node)
    boxes, handed = [facts[index].box for index in sources], _handed_offsets(context, node, facts)
    is_view = fn.rule.moves_only and len(sources) == len(node.inputs)
    if is_view and all(map(context.has_one_reader, sources)):
        moved = [Box(*(fn(*end) for end in zip(*each, strict=True))) for each in (boxes, handed)]
        has_offset = any(context.hands_over(i) and facts[i].offset is not None for i in sources)
        return Fact(moved[0], moved[1] if has_offset else None)
    size = fn.absolute(*(context.rounding.guarded(b.magnitude) for b in boxes), with_offset=True)
    middle = fn(*(box.middle for box in boxes))
    reach = fn.absolute(*(box.radius for box in boxes), with_offset=False)
    # Adding zero is exact, and most inputs of a layer behind a ReLU are zero throughout.
    num_terms = sum((box.magnitude != 0).sum(dtype=size.dtype) for box in boxes)
    margin = context.margin(node, size, jnp.abs(middle) + reach, num_terms)
    spread = margin
    if any(map(context.hands_over, sources)):
        radii = (box.radius + context.own_error(node) * box.magnitude for box in handed)
        spread += fn.absolute(*radii, with_offset=False)
    offset = Box.around(fn(*(box.middle for box in handed)), spread)
    return Fact(Box.around(middle, reach + margin), context.for_summing(offset))


def _relaxed_fact(
    context: Context, node: Node, facts: Facts, box: Box, below: Plane, above: Plane
) -> Fact:
    rule = context.rule(node)
    assert isinstance(rule, Relaxed)
    ends = zip(*_handed_offsets(context, node, facts), strict=True)
    shifts = Box(*(context.operands_fn(node)(*end) for end in ends))
    steepest = jnp.maximum(jnp.abs(below.slopes), jnp.abs(above.slopes))
    operands, unit = _operand_box(context, node, facts), context.rounding.model_unit
    size = _weighted_sum(steepest, operands.magnitude + shifts.magnitude)
    size, fan_in = size + box.magnitude, context.fan_in(node)
    error = rule.error(operands, box, unit) if callable(rule.error) else rule.error * unit
    # An op such as the sigmoid would hide that its input may overflow, and so be NaN.
    is_finite = [jnp.isfinite(facts[i].box.magnitude).all() for i in context.sources(node)]
    error = jnp.where(jnp.stack(is_finite).all(), error, jnp.inf)
    margin = context.margin(node, size, size, fan_in) + error
    least = _weighted_sum(below.slopes, jnp.where(below.slopes > 0, shifts.lower, shifts.upper))
    most = _weighted_sum(above.slopes, jnp.where(above.slopes > 0, shifts.upper, shifts.lower))
    offset = Box(below.intercept + least, above.intercept + most).widened(margin)
    box = box.widened(error if rule.exact else margin)
    return Fact(box, context.for_summing(offset), (below.slopes, above.slopes))


def _handed_offsets(context: Context, node: Node, facts: Facts) -> list[Box]:
    pairs = zip(context.sources(node), context.zeros(node), strict=True)
    offsets = ((facts[i].offset if context.hands_over(i) else None, zero) for i, zero in pairs)
    return [Box(zero, zero) if offset is None else offset for offset, zero in offsets]


def _enclose(context: Context, node: Node, facts: Facts) -> Enclosure:
    rule = context.rule(node)
    assert isinstance(rule, Relaxed)
    return rule.enclose(_operand_box(context, node, facts), **node.attrs)


def _operand_box(context: Context, node: Node, facts: Facts) -> Box:
    ends = zip(*(facts[index].box for index in context.sources(node)), strict=True)
    return Box(*(context.operands_fn(node, fill=-math.inf)(*end) for end in ends))


def _weighted(slopes: Operands, operands: Operands) -> Operands:
    # An operand with no weight may be infinite: a pool's padding, or the open end of a clip.
    return jnp.where(slopes == 0, 0, slopes * operands)


def _weighted_sum(slopes: Operands, operands: Operands) -> Array:
    return _weighted(slopes, operands).sum(0)
