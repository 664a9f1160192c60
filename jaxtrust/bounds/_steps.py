"""The compiled steps of a batch of regions: one for each layer, with neuron indices as data."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxtrust.bounds._propagation import Facts, Propagator, Region
from jaxtrust.bounds._relaxations import Box
from jaxtrust.bounds._rounding import Rounding
from jaxtrust.models import Network


class Stage(NamedTuple):
    """The nodes to evaluate before the ranges that a nonlinear node reads can be tightened.

    Attributes:
        positions: The last stage's nonlinear node, and the affine ones after it.
        nonlinear: The node that comes next; None for the stage that ends at the logits.
        tightened: Those of its inputs that a backward pass can bound better than intervals.
    """

    positions: tuple[int, ...]
    nonlinear: int | None
    tightened: tuple[int, ...]


@functools.partial(jax.jit, static_argnames=("stage", "rounding"))
def forward(
    model: Network, facts: Facts, *, stage: Stage, rounding: Rounding
) -> tuple[Facts, dict[int, Bool[Array, " batch *shape"]]]:
    """Gives the facts of a stage's nodes, and the entries worth tightening after it."""
    propagator = Propagator(model.graph, model.weights, rounding)

    def one(known: Facts) -> tuple[Facts, dict[int, Array]]:
        known = dict(known)
        for position in stage.positions:
            known[position] = propagator.forward(position, known)
        loose = {} if stage.nonlinear is None else propagator.loose_entries(stage.nonlinear, known)
        return {i: known[i] for i in stage.positions}, {i: loose[i] for i in stage.tightened}

    return jax.vmap(one)(facts)


@functools.partial(jax.jit, static_argnames=("position", "rounding"))
def bound_entries(
    model: Network,
    facts: Facts,
    regions: Region,
    examples: Int[Array, " tiles"],
    entries: Int[Array, "tiles width"],
    *,
    position: int,
    rounding: Rounding,
) -> Box:
    """Gives the range of some entries of one node. Each tile belongs to one example."""
    propagator = Propagator(model.graph, model.weights, rounding)
    node = model.graph.nodes[position]

    def one(example: Array, chosen: Array) -> Box:
        known, region = jax.tree.map(lambda leaf: leaf[example], (facts, regions))
        picks = jax.nn.one_hot(chosen, node.size, dtype=rounding.dtype).reshape(-1, *node.shape)
        rows = jnp.concatenate([picks, -picks])
        lower, negated = jnp.split(
            propagator.backward(position, rows, known, region, symbolic=True), 2
        )
        return Box(lower, -negated)

    return jax.vmap(one)(examples, entries)


@functools.partial(jax.jit, static_argnames=("symbolic", "rounding"))
def bound_rows(
    model: Network,
    facts: Facts,
    regions: Region,
    rows: Float[Array, "batch rows outputs"],
    *,
    symbolic: bool,
    rounding: Rounding,
) -> Float[Array, "batch rows"]:
    """Gives a lower bound of each `row @ logits`, at least as good as that of intervals."""
    propagator = Propagator(model.graph, model.weights, rounding)
    last = model.graph.logits

    def one(known: Facts, region: Region, flat: Array) -> Array:
        shaped = flat.reshape(len(flat), *model.graph.nodes[last].shape)
        bound_fn = functools.partial(propagator.backward, last, shaped, known, region)
        by_intervals = bound_fn(symbolic=False)
        return jnp.maximum(by_intervals, bound_fn(symbolic=True)) if symbolic else by_intervals

    return jax.vmap(one)(facts, regions, rows)
