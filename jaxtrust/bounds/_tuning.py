"""Backward bounds on a goal under the limits that splits have set, with tuned slopes."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxtrust.bounds._ascent import Goal, Trial, Tuning, ascend
from jaxtrust.bounds._backward import Bound, Region, backward
from jaxtrust.bounds._context import Context
from jaxtrust.bounds._facts import Facts, choice_at
from jaxtrust.bounds._stages import splittable, tunable
from jaxtrust.core import cpu_compiler_options


def tuning_compiler_options() -> dict[str, Any] | None:
    """For code that calls `tune`: this library's kernels crash in its loop on products."""
    return cpu_compiler_options(xla_cpu_experimental_ynn_fusion_type="")


def bound_goal(
    context: Context,
    facts: Facts,
    region: Region,
    goal: Goal,
    mixes: Float[Array, "count rows"],
    pulls: Float[Array, "count splittable"] | None = None,
    sides: Float[Array, " splittable"] | None = None,
) -> Bound:
    """Bounds mixes of the goal's rows, plus multiples of how far entries are beyond their range.

    `mixes` and `pulls` must not be negative. `sides` is 1 for an entry's upper end, -1 for its
    lower end, and otherwise 0.
    """
    last, dtype = context.graph.logits, context.rounding.dtype
    sizes = (jnp.abs(goal.rows) * facts[last].box.magnitude.reshape(1, -1)).sum(1)
    error = context.summing_error(len(goal.limits)) * (sizes + jnp.abs(goal.limits))
    constant = -(mixes * (goal.limits + error)[None]).sum(1)
    rows = (mixes[:, :, None] * goal.rows[None]).sum(1)
    starts = {last: rows.reshape(len(rows), *context.graph.nodes[last].shape)}
    if pulls is not None and sides is not None:
        layout, signed = splittable(context.graph), pulls * sides[None]
        boxes = {at: facts[at].box for at in layout.positions}
        ends = {
            at: jnp.where(side > 0, boxes[at].upper, boxes[at].lower)
            + side * context.summing_error(layout.size) * boxes[at].magnitude
            for at, side in layout.split(sides).items()
        }
        constant -= (signed * layout.join(ends, dtype)[None]).sum(1)
        for at, part in layout.split(signed).items():
            starts[at] = starts[at] + part if at in starts else part
    return backward(context, starts, facts, region, constant=constant)


def tune(
    context: Context,
    facts: Facts,
    region: Region,
    goal: Goal,
    start: Tuning,
    *,
    sides: Float[Array, " splittable"] | None = None,
    num_steps: Any,
) -> tuple[Tuning, Bound]:
    """Gives the best of `num_steps` iterates, with its pass. `sides` is as for `bound_goal`."""
    layout, dtype = tunable(context.graph), context.rounding.dtype
    choices = {at: choice_at(context, at, facts) for at in layout.positions}
    preferred = layout.join({at: each.preferred for at, each in choices.items()}, dtype)
    start = start._replace(slopes=jnp.where(jnp.isnan(start.slopes), preferred, start.slopes))

    def bound_fn(tuning: Tuning) -> tuple[Array, Bound]:
        tuned = {at: choices[at].mixed(each) for at, each in layout.split(tuning.slopes).items()}
        mixes, pulls = tuning.mix[None], tuning.multipliers[None]
        found = bound_goal(context, facts | tuned, region, goal, mixes, pulls, sides)
        return found.lower[0], found

    def trial_fn(tuning: Tuning) -> Trial:
        gradients, found = jax.grad(bound_fn, has_aux=True)(tuning)
        rows = {at: found.rows[at][0] for at in splittable(context.graph).positions}
        scales = {
            at: jnp.full_like(row, jnp.sqrt(jnp.square(row).mean())) for at, row in rows.items()
        }
        return Trial(found.lower[0], gradients, splittable(context.graph).join(scales, dtype))

    best = ascend(trial_fn, start, num_steps, aims_at_zero=sides is not None)
    return best, bound_fn(best)[1]
