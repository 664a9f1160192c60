"""Linear bounds carried backward to the input: CROWN (arXiv:1811.00866), also known as RSIP."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxtrust.bounds._context import Context
from jaxtrust.bounds._facts import Fact, Facts
from jaxtrust.bounds._relaxations import Box
from jaxtrust.models import Node

Rows = Float[Array, " rows *shape"]


class Region(NamedTuple):
    """The inputs to cover: a box, cut by an L2 ball if `centre` and `radius` are given."""

    box: Box
    centre: Float[Array, " *shape"] | None = None
    radius: Float[Array, ""] | None = None


class Bound(NamedTuple):
    """The outcome of one backward pass, with a leading axis of rows.

    Attributes:
        lower: A lower bound over the region, or -inf.
        constant: With the rows that reached the input, a linear lower bound.
        over_box: The least of that linear bound over the region's box, or -inf.
        rows: As they arrived at each node.
    """

    lower: Float[Array, " rows"]
    constant: Float[Array, " rows"]
    over_box: Float[Array, " rows"]
    rows: dict[int, Rows]


def backward(
    context: Context,
    starts: Mapping[int, Rows],
    facts: Facts,
    region: Region,
    *,
    constant: Float[Array, " rows"] | float = 0.0,
    symbolic: bool = True,
) -> Bound:
    """Bounds `constant` plus the sum of `row * node`, over the nodes that `starts` gives rows for.

    Rows are carried back to the input, or, unless `symbolic`, to the last nonlinear nodes.
    """
    first = next(iter(starts.values()))
    total = jnp.zeros(len(first), first.dtype) + constant
    carried, arrived = dict[int, Rows](), dict[int, Rows]()
    for position in reversed(context.positions):
        parts = [each[position] for each in (carried, starts) if position in each]
        if not parts:
            continue
        node, fact = context.graph.nodes[position], facts[position]
        rows = arrived[position] = sum(parts[1:], parts[0])
        if fact.slopes is not None and not symbolic:
            total += least(rows, context.for_summing(fact.box))
        elif position:
            owing = starts.get(position) if context.hands_over(position) else rows
            total += 0 if owing is None or fact.offset is None else least(owing, fact.offset)
            pairs = zip(context.sources(node), _carry(context, node, fact, rows), strict=True)
            for source, part in pairs:
                carried[source] = carried[source] + part if source in carried else part
    total -= context.rounding.floor * (context.graph.multiply_adds + 1)
    lower = over_box = total
    if 0 in arrived:
        lower = over_box = total + least(arrived[0], context.for_summing(region.box))
        if region.centre is not None:
            lower = jnp.maximum(lower, total + _least_over_ball(context, arrived[0], region))
    lower, over_box = (jnp.where(jnp.isfinite(each), each, -jnp.inf) for each in (lower, over_box))
    return Bound(lower, total, over_box, arrived)


def bound_entries(
    context: Context, position: int, entries: Int[Array, " width"], facts: Facts, region: Region
) -> tuple[Box, Bound]:
    """Gives the range of some entries of one node, and the pass: lower rows, then upper."""
    node = context.graph.nodes[position]
    picks = jax.nn.one_hot(entries, node.size, dtype=context.rounding.dtype)
    rows = jnp.concatenate([picks, -picks]).reshape(-1, *node.shape)
    found = backward(context, {position: rows}, facts, region)
    lower, negated = jnp.split(found.lower, 2)
    return Box(lower, -negated), found


def least(rows: Rows, box: Box) -> Float[Array, " rows"]:
    """Gives the least of each `sum(row * value)` over a box, apart from rounding."""
    terms = rows * jnp.where(rows > 0, box.lower[None], box.upper[None])
    return terms.reshape(len(rows), -1).sum(1)


def _carry(context: Context, node: Node, fact: Fact, rows: Rows) -> Sequence[Rows]:
    """Turns rows on a node into rows on its computed inputs."""
    if fact.slopes is None:
        return jax.vmap(context.transposed(node, context.affine_map(node)))(rows)
    (below, above), rows = fact.slopes, rows[:, None]
    weighted = rows * jnp.where(rows > 0, below[None], above[None])
    return jax.vmap(context.transposed(node, context.operands_fn(node)))(weighted)


def _least_over_ball(context: Context, rows: Rows, region: Region) -> Float[Array, " rows"]:
    assert region.centre is not None
    assert region.radius is not None
    # Scaled, so that no square overflows, or vanishes where that would matter.
    flat, floor = rows.reshape(len(rows), -1), context.rounding.floor
    peak = jax.lax.stop_gradient(jnp.abs(flat).max(1, keepdims=True, initial=floor))
    lengths = peak[:, 0] * jnp.sqrt(jnp.square(flat / peak).sum(1) + floor)
    reach = lengths * region.radius * (1 + context.summing_error(flat.shape[1]))
    return least(rows, context.for_summing(Box(region.centre, region.centre))) - reach
