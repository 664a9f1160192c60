"""All of one region's facts in a single trace, for the many small regions of a search."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxtrust.bounds._backward import Bound, Region, bound_entries
from jaxtrust.bounds._context import Context
from jaxtrust.bounds._facts import Fact, Facts, derive, looseness
from jaxtrust.bounds._lines import Lines, input_lines, linear_part
from jaxtrust.bounds._relaxations import Box
from jaxtrust.bounds._stages import splittable, stages


class Tightening(NamedTuple):
    """The entries of one node that got a backward pass, and that pass."""

    entries: Int[Array, " width"]
    found: Bound


class Sweep(NamedTuple):
    """The facts, and what went into them.

    Attributes:
        facts: Of every node.
        lines: Of each splittable node, if forward bounds were asked for.
        inputs: The index of the input behind each term of those lines.
        tightenings: By node.
    """

    facts: Facts
    lines: dict[int, Lines]
    inputs: Int[Array, " terms"] | None
    tightenings: dict[int, Tightening]


def sweep(
    context: Context,
    region: Region,
    known: dict[int, Box],
    *,
    num_lines: int = 0,
    width: int = 0,
) -> Sweep:
    """Works out each node's range by intervals, and cuts it down by whatever else is given.

    Args:
        context: The network.
        region: Its inputs.
        known: Ranges that some nodes are known or assumed to keep to.
        num_lines: For how many of the widest inputs forward bounds keep a term.
        width: How many of each layer's loosest entries get a backward pass.
    """
    facts, passed_on, lines, tightenings = {0: Fact(region.box)}, {}, {}, {}
    inputs, wanted = None, {*splittable(context.graph).positions, context.graph.logits}
    if num_lines:
        lines[0], inputs = input_lines(context, region.box, num_lines)
        passed_on[0] = lines[0]
    for stage in stages(context.graph, is_box=region.radius is None):
        for position in stage.positions:
            fact = derive(context, position, facts)
            box = fact.box.within(known[position]) if position in known else fact.box
            if num_lines:
                part = linear_part(context, position, fact, passed_on)
                whole = part.shifted(fact.offset)
                passed_on[position] = part if context.hands_over(position) else whole
                if position in wanted:
                    lines[position], box = whole, box.within(whole.box(context))
            facts[position] = fact._replace(box=box)
        for position in stage.tightened if width else ():
            assert stage.nonlinear is not None
            loose = looseness(context, stage.nonlinear, facts)[position]
            tightenings[position] = _tighten(context, position, loose, facts, region, width)
    return Sweep(facts, lines, inputs, tightenings)


def _tighten(
    context: Context,
    position: int,
    loose: Float[Array, " *shape"],
    facts: Facts,
    region: Region,
    width: int,
) -> Tightening:
    """Cuts down the node's box in `facts`."""
    box, flat = facts[position].box, loose.ravel().astype(jnp.float32)
    entries = jnp.arange(flat.size) if flat.size <= width else jax.lax.top_k(flat, width)[1]
    ranges, found = bound_entries(context, position, entries, facts, region)
    if flat.size > width:
        is_chosen = entries[:, None] == jnp.arange(flat.size)[None]
        ranges = Box(
            jnp.where(is_chosen, ranges.lower[:, None], -jnp.inf).max(0),
            jnp.where(is_chosen, ranges.upper[:, None], jnp.inf).min(0),
        )
    ranges = Box(*(end.reshape(loose.shape) for end in ranges))
    facts[position] = facts[position]._replace(box=box.within(ranges))
    return Tightening(entries, found)
