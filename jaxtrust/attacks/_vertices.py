"""Frank-Wolfe steps in an L1 ball, which a narrow range on a steep feature does not slow down."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxtrust.attacks._board import Method, Starts
from jaxtrust.attacks._lanes import Iterate, Job, Rule
from jaxtrust.attacks._losses import gap
from jaxtrust.attacks._norms import Norm, room_towards
from jaxtrust.attacks._solving import Point, reach_total


class State(NamedTuple):
    """`x` is the next point before its projection, which only undoes rounding."""

    x: Point
    steps_taken: Int[Array, ""]


def _place(state: State, job: Job, norm: Norm) -> Point:
    return norm.project(state.x, job.region)


def _step(state: State, here: Iterate, _: Array, job: Job, norm: Norm) -> State:
    (x, _, gradient), region = here, job.region
    slopes, room = jnp.abs(gradient), room_towards(gradient, region.centre, region)
    sizes = reach_total(
        lambda cut: jnp.where(slopes > cut, room, 0), 1.0, region.radius, 1.001 * slopes.max()
    )
    vertex = region.centre + jnp.sign(gradient) * sizes
    share = 2 / (2 + state.steps_taken).astype(x.dtype)
    return State(x + share * (vertex - x), state.steps_taken + 1)


@dataclasses.dataclass(frozen=True)
class Vertices(Method):
    """Moves towards the point that spends the radius on the steepest values, each to its limit.

    On a linear model the first step is the best there is.
    """

    rule = Rule(gap, _place, _step)

    def init(self, starts: Starts) -> State:
        return State(starts.chosen(at_random=False), starts.each(0, np.int32))
