"""Projected gradient ascent with a planned step size: FGSM, PGD and the adaptive runs."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxtrust.attacks._board import Method, Starts
from jaxtrust.attacks._lanes import Iterate, Job, Rule
from jaxtrust.attacks._losses import gap
from jaxtrust.attacks._norms import NORMS, Norm, room_towards
from jaxtrust.attacks._solving import Point, Scalar


class State(NamedTuple):
    """`x` is the next point before its projection. The rest is as in `Ascent`."""

    x: Point
    previous: Point
    steps_taken: Int[Array, ""]
    first_size: Scalar
    last_size: Scalar
    momentum: Scalar
    skips_walls: Bool[Array, ""]


def _place(state: State, job: Job, norm: Norm) -> Point:
    return norm.project(state.x, job.region)


def _step(state: State, here: Iterate, _: Array, job: Job, norm: Norm) -> State:
    x, region = here.x, job.region
    phase = (state.steps_taken / job.num_steps).astype(x.dtype)
    size = state.last_size + (state.first_size - state.last_size) * (1 + jnp.cos(np.pi * phase)) / 2
    gradient = here.gradient
    if norm is not NORMS["linf"]:
        is_walled = room_towards(gradient, x, region) == 0
        gradient = jnp.where(state.skips_walls & is_walled, 0, gradient)
    ahead = x + size * region.radius * norm.direction(gradient)
    if norm is not NORMS["l1"]:  # there, a projection costs as much as a small model's gradient
        momentum = jnp.where(state.steps_taken > 0, state.momentum, 0)
        ahead = norm.project(ahead, region)
        ahead = ahead + momentum * (2 * x - ahead - state.previous)
    return state._replace(x=ahead, previous=x, steps_taken=state.steps_taken + 1)


@dataclasses.dataclass(frozen=True)
class Ascent(Method):
    """The defaults are those of the adaptive schedule: APGD's momentum, and no step reviews.

    Attributes:
        first_size: Of the step, in radii. It falls to `last_size` along a cosine.
        skips_walls: Whether a step spends nothing on values that are at the end of their range.
    """

    rule = Rule(gap, _place, _step)

    first_size: float = 2.0
    last_size: float = 0.0
    momentum: float = 0.25
    random_start: bool = False
    skips_walls: bool = True

    @classmethod
    def plain(cls, num_steps: int, size: float, *, random_start: bool) -> "Ascent":
        """Gives PGD as published (Madry et al., arXiv:1706.06083)."""
        return cls(num_steps, size, size, 0.0, random_start, skips_walls=False)

    def init(self, starts: Starts) -> State:
        x = starts.chosen(at_random=self.random_start)
        numbers = map(starts.each, (self.first_size, self.last_size, self.momentum))
        flag = starts.each(self.skips_walls, bool)
        return State(x, x, starts.each(0, np.int32), *numbers, flag)  # type: ignore[arg-type, call-arg]
