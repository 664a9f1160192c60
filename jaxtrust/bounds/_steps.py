"""The compiled steps of a batch of regions: one for each layer, with neuron indices as data."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxtrust.bounds import _backward
from jaxtrust.bounds._ascent import Goal, Tuning
from jaxtrust.bounds._backward import Region, backward
from jaxtrust.bounds._context import Context
from jaxtrust.bounds._facts import Facts, derive, looseness
from jaxtrust.bounds._relaxations import Box
from jaxtrust.bounds._rounding import Rounding
from jaxtrust.bounds._stages import Stage, splittable, tunable
from jaxtrust.bounds._sweeping import sweep
from jaxtrust.bounds._tuning import tune, tuning_compiler_options
from jaxtrust.models import Network


@functools.partial(jax.jit, static_argnames=("stage", "rounding"))
def forward(
    model: Network, facts: Facts, *, stage: Stage, rounding: Rounding
) -> tuple[Facts, dict[int, Bool[Array, " batch *shape"]]]:
    """Gives the facts of a stage's nodes, and the entries worth tightening after it."""
    context = Context(model, rounding)

    def one(known: Facts) -> tuple[Facts, dict[int, Array]]:
        known = dict(known)
        for position in stage.positions:
            known[position] = derive(context, position, known)
        loose = {} if stage.nonlinear is None else looseness(context, stage.nonlinear, known)
        return {i: known[i] for i in stage.positions}, {i: loose[i] > 0 for i in stage.tightened}

    return jax.vmap(one)(facts)


@functools.partial(jax.jit, static_argnames="rounding")
def forward_symbolic(model: Network, regions: Region, *, rounding: Rounding) -> Facts:
    """Gives all facts by SSIP, with a term for every input. Regions take turns, to save memory."""
    context, count = Context(model, rounding), model.graph.nodes[0].size
    return jax.lax.map(lambda region: sweep(context, region, {}, num_lines=count).facts, regions)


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
    context = Context(model, rounding)

    def one(example: Array, chosen: Array) -> Box:
        known, region = jax.tree.map(lambda leaf: leaf[example], (facts, regions))
        return _backward.bound_entries(context, position, chosen, known, region)[0]

    return jax.vmap(one)(examples, entries)


def _bound_rows(
    model: Network,
    facts: Facts,
    regions: Region,
    rows: Float[Array, "batch rows outputs"],
    num_steps: Int[Array, ""] | None,
    *,
    symbolic: bool,
    rounding: Rounding,
) -> Float[Array, "batch rows"]:
    """Gives a lower bound of each `row @ logits`, at least as good as that of the logits' box.

    With `num_steps`, each row's slopes are tuned.
    """
    context, last = Context(model, rounding), model.graph.logits

    def tuned(known: Facts, region: Region, row: Array) -> Array:
        start = Tuning(
            jnp.full(tunable(model.graph).size, jnp.nan, row.dtype),
            jnp.zeros(splittable(model.graph).size, row.dtype),
            jnp.ones(1, row.dtype),
        )
        goal = Goal(row[None], jnp.zeros(1, row.dtype))
        return tune(context, known, region, goal, start, num_steps=num_steps)[1].lower[0]

    def one(known: Facts, region: Region, flat: Array) -> Array:
        shaped = flat.reshape(len(flat), *model.graph.nodes[last].shape)
        by_box = _backward.least(shaped, context.for_summing(known[last].box))
        bounds = [jnp.where(jnp.isfinite(by_box), by_box, -jnp.inf)]
        for each in (False, True) if symbolic else (False,):
            bounds.append(backward(context, {last: shaped}, known, region, symbolic=each).lower)
        if num_steps is not None:
            bounds.append(jax.vmap(functools.partial(tuned, known, region))(flat))
        return jnp.stack(bounds).max(0)

    return jax.vmap(one)(facts, regions, rows)


@functools.cache
def compiled_bound_rows(is_tuned: bool) -> Any:
    """Gives the step that bounds rows of the output, compiled to tune its slopes or not."""
    options = tuning_compiler_options() if is_tuned else None
    return jax.jit(_bound_rows, static_argnames=("symbolic", "rounding"), compiler_options=options)
