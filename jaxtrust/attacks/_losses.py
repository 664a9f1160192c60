"""What an attack maximises, for one example. The choice is data, so that losses share a batch."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Scores = Float[Array, " classes"]
Scalar = Float[Array, ""]


class Goal(NamedTuple):
    """The label to lose, the position of a loss in `LOSSES`, and the class that it may aim at."""

    label: Int[Array, ""]
    loss: Int[Array, ""]
    target: Int[Array, ""]


def margin(scores: Scores, goal: Goal) -> Scalar:
    """Gives how far the best other class is ahead of the label."""
    return _others(scores, goal).max() - scores[goal.label]


def loss(scores: Scores, goal: Goal) -> Scalar:
    """Gives the loss that `goal` names."""
    return jnp.stack([loss_fn(scores, goal) for loss_fn in LOSSES.values()])[goal.loss]


def _others(scores: Scores, goal: Goal) -> Scores:
    return jnp.where(jnp.arange(len(scores)) == goal.label, -jnp.inf, scores)


def _cross_entropy(scores: Scores, goal: Goal) -> Scalar:
    # The cross-entropy is the softplus of this. So both have one gradient direction and one
    # order, but this form's gradient does not round to zero on a confident model.
    return jax.nn.logsumexp(_others(scores, goal)) - scores[goal.label]


def _dlr(scores: Scores, goal: Goal) -> Scalar:
    if len(scores) < 3:
        return margin(scores, goal)
    top = jax.lax.top_k(scores, 3)[0]
    return margin(scores, goal) / (top[0] - top[2] + 1e-12)


def _targeted_dlr(scores: Scores, goal: Goal) -> Scalar:
    gap = scores[goal.target] - scores[goal.label]
    if len(scores) < 4:
        return gap
    top = jax.lax.top_k(scores, 4)[0]
    return gap / (top[0] - (top[2] + top[3]) / 2 + 1e-12)


LOSSES: dict[str, Callable[[Scores, Goal], Scalar]] = {
    "ce": _cross_entropy,
    "dlr": _dlr,
    "targeted": _targeted_dlr,
}
