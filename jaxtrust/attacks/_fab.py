"""The targeted FAB update, which seeks the nearest boundary (Croce and Hein, arXiv:1907.02044)."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxtrust.attacks._board import Method, Starts
from jaxtrust.attacks._lanes import Iterate, Job, Rule
from jaxtrust.attacks._losses import gap
from jaxtrust.attacks._norms import Norm, Region, in_radii, room_towards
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


def _place(state: State, job: Job, norm: Norm) -> Point:
    return jnp.clip(state.x, state.wide.lower, state.wide.upper)


def _step(state: State, here: Iterate, is_wrong: Array, job: Job, norm: Norm) -> State:
    centre, (x, loss, gradient) = job.region.centre, here

    def to_plane(point: Point, height: Scalar) -> Point:
        """Gives in radii the shortest move in the box from `point` to where the height is 0."""
        slopes = -jnp.sign(height) * gradient * job.region.radius
        room = in_radii(room_towards(slopes, point, state.wide), job.region)
        return jnp.sign(slopes) * norm.spend(jnp.abs(slopes), room, jnp.abs(height))

    points = jnp.stack([x, centre])
    moves = jax.vmap(to_plane)(points, jnp.stack([loss, loss + (gradient * (centre - x)).sum()]))
    near, far = jax.vmap(norm.length)(moves)
    pull = jnp.minimum(near / jnp.where(near > 0, near + far, 1), _MOST_PULL_HOME)
    ends = [points[at] + _OVERSHOOT * moves[at] * job.region.radius for at in range(2)]
    # Pulling a misclassified point in is part of the step that found it.
    shrinks = is_wrong & ~state.is_shrunk & (state.steps_taken < job.num_steps)
    x = jnp.where(shrinks, centre + _SHRINK * (x - centre), (1 - pull) * ends[0] + pull * ends[1])
    return State(x, shrinks, state.steps_taken + ~shrinks, state.wide)


@dataclasses.dataclass(frozen=True)
class Fab(Method):
    """Starts at the example. A point counts once it is misclassified inside the ball."""

    rule = Rule(gap, _place, _step, strays=True)

    def init(self, starts: Starts) -> State:
        flags, zeros = starts.each(False, bool), starts.each(0, np.int32)
        return State(starts.region.centre, flags, zeros, starts.widen_fn(_REACH))
