"""Tells whether an optimizer wants a gradient for each example, as DP-SGD does.

optax has no mark for that. Given the batch's mean, such an optimizer takes a kernel's rows for
examples, and broadcasting hides the mistake. So we look at what it does with a leading axis.
"""

from collections.abc import Callable
from typing import Any

import jax
import optax
from jax import ShapeDtypeStruct
from jax.extend import core

Shapes = tuple[ShapeDtypeStruct, ...]


def for_each_example(parameters: Shapes, batch_size: int) -> Shapes:
    """Gives the shapes of a batch's separate gradients."""
    return tuple(ShapeDtypeStruct((batch_size, *each.shape), each.dtype) for each in parameters)


def takes_examples(
    update_fn: Callable[..., Any], state: Any, parameters: Shapes, batch_size: int
) -> bool:
    """Says whether the optimizer takes a leading axis off its gradients.

    Raises:
        ValueError: Only a part of it does, so that neither kind of gradient suits it.
    """

    def trace(gradients: Shapes) -> Any:
        # A new function gets past JAX's cache of traces.
        return jax.make_jaxpr(lambda *each: update_fn(*each))(gradients, state, parameters).jaxpr

    try:
        with jax.numpy_rank_promotion("allow"):
            jaxpr = trace(for_each_example(parameters, batch_size))
    except Exception:  # its own code refuses the axis
        jaxpr = None
    reduces = jaxpr is not None and _reduces_any(jaxpr, parameters)
    wanted = [leaf.shape for leaf in jax.tree.leaves((parameters, state))]
    if reduces and [output.aval.shape for output in jaxpr.outvars] == wanted:
        return True
    if reduces or _holds_dp_state(state):
        raise ValueError(
            "only a part of it takes a gradient for each example; put that part first in an "
            "`optax.chain`, for all weights"
        )
    trace(parameters)  # raises what else is wrong with it
    return False


def _reduces_any(jaxpr: Any, parameters: Shapes) -> bool:
    """Whether an update that follows from the gradients has its weight's own shape."""
    reached = set(jaxpr.invars[: len(parameters)])

    def is_reached(atom: Any) -> bool:
        return isinstance(atom, core.Var) and atom in reached

    for equation in jaxpr.eqns:
        if any(map(is_reached, equation.invars)):
            reached.update(equation.outvars)
    pairs = zip(jaxpr.outvars, parameters, strict=False)
    return any(is_reached(update) and update.aval.shape == each.shape for update, each in pairs)


def _holds_dp_state(state: Any) -> bool:
    def is_dp(part: Any) -> bool:
        return isinstance(part, optax.contrib.DifferentiallyPrivateAggregateState)

    return any(map(is_dp, jax.tree.leaves(state, is_leaf=is_dp)))
