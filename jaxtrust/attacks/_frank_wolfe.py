"""Frank-Wolfe steps in an L1 ball, which a narrow range on a steep feature does not slow down."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxtrust.attacks._lp_ball import LpMethod
from jaxtrust.attacks._method import Iterate
from jaxtrust.attacks._norms import Region, room_towards
from jaxtrust.attacks._random import Seed
from jaxtrust.attacks._solving import Point, spend_on_steepest


class State(NamedTuple):
    """`x` is the next point before its projection, which only undoes rounding."""

    x: Point
    steps_taken: Int[Array, ""]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FrankWolfeL1(LpMethod):
    """Moves towards the point that spends the radius on the steepest values, each to its limit.

    On a linear model the first step is the best there is.
    """

    def init(self, region: Region, seed: Seed, start: Point | None) -> State:
        return State(region.centre, jnp.int32(0))

    def step(self, region: Region, state: State, here: Iterate, is_wrong: Array) -> State:
        x, _, gradient = here
        room = room_towards(gradient, region.centre, region)
        sizes = spend_on_steepest(jnp.abs(gradient), room, region.radius)
        vertex = region.centre + jnp.sign(gradient) * sizes
        rate = 2 / (2 + state.steps_taken).astype(x.dtype)
        return State(x + rate * (vertex - x), state.steps_taken + 1)
