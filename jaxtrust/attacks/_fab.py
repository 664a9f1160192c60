"""The targeted FAB update, which seeks the nearest boundary (Croce and Hein, arXiv:1907.02044)."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxtrust.attacks._lp_ball import LpMethod
from jaxtrust.attacks._method import Iterate, Proposal
from jaxtrust.attacks._norms import Region, in_radii, room_towards
from jaxtrust.attacks._random import Seed
from jaxtrust.attacks._solving import Point, Scalar

_OVERSHOOT = 1.05
_MOST_PULL_HOME = 0.1
_SHRINK = 0.9
# The search leaves the ball, but needs a finite box also where inputs have no range.
_REACH = 100


class State(NamedTuple):
    """`x` is the next point, and `is_shrunk` says that it was pulled in from a wrong one."""

    x: Point
    is_shrunk: Bool[Array, ""]
    steps_taken: Int[Array, ""]
    wide: Region


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FAB(LpMethod):
    """Starts at the example. A point counts once it is misclassified inside the ball.

    Attributes:
        limits: The range of valid inputs.
    """

    tests_gradients = False

    limits: tuple[Point, Point]

    def init(self, region: Region, seed: Seed, start: Point | None) -> State:
        wide = region.widened(_REACH, self.limits)
        return State(region.centre, jnp.array(False), jnp.int32(0), wide)

    def propose(self, region: Region, state: State) -> Proposal:
        x = jnp.clip(state.x, state.wide.lower, state.wide.upper)
        return Proposal(x, region.contains(x))

    def step(self, region: Region, state: State, here: Iterate, is_wrong: Array) -> State:
        x, loss, gradient = here
        centre = region.centre

        def to_plane(point: Point, height: Scalar) -> Point:
            """Gives in radii the shortest move in the box from `point` to a height of 0."""
            slopes = -jnp.sign(height) * gradient * region.radius
            room = in_radii(room_towards(slopes, point, state.wide), region)
            return jnp.sign(slopes) * region.norm.spend(jnp.abs(slopes), room, jnp.abs(height))

        points = jnp.stack([x, centre])
        heights = jnp.stack([loss, loss + (gradient * (centre - x)).sum()])
        moves = jax.vmap(to_plane)(points, heights)
        near, far = jax.vmap(region.norm.length)(moves)
        pull = jnp.minimum(near / jnp.where(near > 0, near + far, 1), _MOST_PULL_HOME)
        ends = [points[at] + _OVERSHOOT * moves[at] * region.radius for at in range(2)]
        # Pulling a misclassified point in is part of the step that found it.
        shrinks = is_wrong & ~state.is_shrunk & (state.steps_taken < self.num_steps)
        pulled_in = centre + _SHRINK * (x - centre)
        x = jnp.where(shrinks, pulled_in, (1 - pull) * ends[0] + pull * ends[1])
        return State(x, shrinks, state.steps_taken + ~shrinks, state.wide)
