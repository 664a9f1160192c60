"""The compiled steps of the search for a network of any shape."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxtrust.bounds import (
    Bound,
    Box,
    Context,
    Region,
    Sweep,
    bound_goal,
    nonlinear_nodes,
    onto_sources,
    slack_at,
    splittable,
    sweep,
    tune,
)
from jaxtrust.models import OPS, Network, Node
from jaxtrust.verify._plan import Plan
from jaxtrust.verify._reports import (
    Ball,
    Domain,
    Report,
    direct_weights,
    first_mix,
    indirect_weights,
)

Scores = dict[int, Array]


def bound_graph(model: Network, domains: Domain, ball: Ball, *, plan: Plan) -> Report:
    """Bounds each domain of a batch."""
    return jax.vmap(functools.partial(_report, Context(model, plan.rounding), plan, ball))(domains)


def linear_bounds(
    model: Network,
    domain: Domain,
    mixes: Float[Array, "count rows"],
    pulls: Float[Array, "count splittable"],
    *,
    plan: Plan,
) -> tuple[Float[Array, " count"], Float[Array, " count"], Float[Array, "count inputs"]]:
    """Gives what `bound_goal` does for one domain: the bound, the constant and the inputs' rows."""
    context = Context(model, plan.rounding)
    swept, region = _sweep(context, domain.ranges, None)
    sides = domain.sides.astype(mixes.dtype)
    found = bound_goal(context, swept.facts, region, domain.goal, mixes, pulls, sides)
    return found.lower, found.constant, found.rows[0].reshape(len(mixes), -1)


def run_graph(model: Network, x: Float[Array, "batch inputs"], leaks: Array) -> tuple[Array, Any]:
    """Gives the logits, and the function that takes rows on them back to the inputs.

    On the way back, a ReLU that is off passes on its example's share of `leaks`.
    """

    def one(example: Array, leak: Array) -> Array:
        def evaluate(_: int, node: Node, inputs: list[Array]) -> Array:
            op = OPS[node.op]
            value = (op.for_gradients or op.evaluate)(*inputs, **node.attrs)
            cut_off = inputs[0] - value if node.op == "relu" else None
            return (
                value
                if cut_off is None
                else value + leak * (cut_off - jax.lax.stop_gradient(cut_off))
            )

        return model._run(example.reshape(model.input_shape), model.graph.logits, evaluate).ravel()

    logits, pull_back = jax.vjp(lambda x: jax.vmap(one)(x, leaks), x)
    return logits, lambda rows: pull_back(rows)[0]


def _report(context: Context, plan: Plan, ball: Ball, domain: Domain) -> Report:
    layout, dtype, goal = splittable(context.graph), plan.rounding.dtype, domain.goal
    swept, region = _sweep(context, domain.ranges, ball, num_lines=plan.num_lines, width=plan.width)
    facts = swept.facts
    singly = bound_goal(context, facts, region, goal, jnp.eye(len(goal.limits), dtype=dtype))
    tuning = domain.tuning._replace(mix=first_mix(domain.tuning.mix, singly.lower))
    if plan.num_steps:
        sides = domain.sides.astype(dtype)
        tuning, found = tune(
            context, facts, region, goal, tuning, sides=sides, num_steps=plan.num_steps
        )
    else:
        found = jax.tree.map(lambda leaf: leaf[singly.lower.argmax()][None], singly)
    passes = ((each.lower, each.over_box, each.rows[0]) for each in (singly, found))
    bounds, over_box, rows = map(jnp.concatenate, zip(*passes, strict=True))
    ranges = [layout.join({at: facts[at].box[n] for at in layout.positions}, dtype) for n in (0, 1)]
    logits = jax.tree.map(jnp.ravel, facts[context.graph.logits].box)
    scores = _score(context, swept, found)
    return Report(
        bounds, over_box, rows.reshape(len(rows), -1), Box(*ranges), logits, tuning, *scores
    )


def _sweep(context: Context, ranges: Box, ball: Ball, **options: int) -> tuple[Sweep, Region]:
    lower, upper = map(splittable(context.graph).split, ranges)
    known = {position: Box(lower[position], upper[position]) for position in lower}
    region = Region(known.pop(0), *ball or ())
    return sweep(context, region, known, **options), region


def _score(context: Context, swept: Sweep, found: Bound) -> tuple[Array, Array, Array]:
    scores: Scores = {}
    weighted_cuts: Scores = {}
    indirect: Scores = {}
    layout, dtype = splittable(context.graph), context.rounding.dtype
    for position in reversed(nonlinear_nodes(context.graph)):
        gaps, cuts, shares = slack_at(context, position, swept.facts)
        weights = direct_weights(found.rows[position][0]) + indirect.get(position, 0)
        blame = shares * (gaps * weights)[None]
        places = onto_sources(context, position, jnp.where(blame > 0, blame * cuts, 0))
        for source, part in onto_sources(context, position, blame).items():
            scores[source] = scores.get(source, 0) + part
            weighted_cuts[source] = weighted_cuts.get(source, 0) + places[source]
            if source in swept.tightenings and not swept.lines:
                _pass_back(swept, source, part, indirect)
    totals, by_input = layout.join(scores, dtype), jnp.zeros(context.graph.nodes[0].size, dtype)
    if swept.inputs is not None:
        terms = [
            swept.lines[at].middle.reshape(len(swept.inputs) + 1, -1) for at in layout.positions
        ]
        spreads = jnp.abs(jnp.concatenate(terms, axis=1)[:-1])
        shares = jnp.nan_to_num(totals / (spreads.sum(0) + 1e-30), posinf=0)
        by_input = by_input.at[swept.inputs].set((spreads * shares[None]).sum(1))
    return totals, layout.join(weighted_cuts, dtype) / totals, by_input


def _pass_back(swept: Sweep, source: int, scores: Array, indirect: Scores) -> None:
    """Adds to `indirect` what a unit of gap at each earlier neuron costs those of `source`."""
    entries, found = swept.tightenings[source]
    box = Box(*(end.ravel()[entries] for end in swept.facts[source].box))
    weights = indirect_weights(scores.ravel()[entries], box)
    for position, rows in found.rows.items():
        if swept.facts[position].slopes is not None:
            cost = jnp.tensordot(weights, jnp.maximum(-rows, 0), 1)
            indirect[position] = indirect.get(position, 0) + cost
