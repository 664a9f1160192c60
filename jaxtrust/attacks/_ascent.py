"""Projected gradient ascent with a planned step size: FGSM, PGD and the adaptive runs."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxtrust.attacks._board import Method, Starts
from jaxtrust.attacks._lanes import Iterate, Job, Rule
from jaxtrust.attacks._losses import gap
from jaxtrust.attacks._norms import NORMS, Norm, room_towards
from jaxtrust.attacks._solving import Point, Scalar

_SHARE_JOLTED, _TURNS = 0.15, 17
_JOLTS = (0.2, 0.6)  # as shares of a value's room


class State(NamedTuple):
    """`x` is the next point before its projection. The rest is as in `Ascent`.

    Attributes:
        dice: In L2, a uniform number for each value, which decides its jolts.
    """

    x: Point
    previous: Point
    steps_taken: Int[Array, ""]
    first_size: Scalar
    last_size: Scalar
    momentum: Scalar
    skips_walls: Bool[Array, ""]
    num_jolts: Int[Array, ""]
    dice: Point | None


def _is_jolted(state: State) -> Bool[Array, ""]:
    return state.steps_taken < state.num_jolts


def _place(state: State, job: Job, norm: Norm) -> Point:
    x, (centre, lower, upper, _) = norm.project(state.x, job.region), job.region
    if state.dice is None:
        return x
    # Each value turns at a speed of its own, so every step jolts others and needs no key.
    roll = (state.dice * (_TURNS * (1 + state.steps_taken)).astype(x.dtype)) % 1 / _SHARE_JOLTED
    far = jnp.where(upper - centre > centre - lower, upper, lower)
    jolted = centre + (far - centre) * (_JOLTS[0] + (_JOLTS[1] - _JOLTS[0]) * roll)
    is_hit = _is_jolted(state) & (roll < 1) & (jnp.abs(jolted - centre) > jnp.abs(x - centre))
    return jnp.where(is_hit, jolted, x)


def _step(state: State, here: Iterate, _: Array, job: Job, norm: Norm) -> State:
    region = job.region
    x = here.x if state.dice is None else norm.project(state.x, region)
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
        num_jolts: In L2, the first steps, whose gradient is taken with some values thrown far off.
            That shows what a few large changes would do to a model that ignores small ones.
        leaning: In Linf, the share for `Starts.leaning`. A model that ignores all but the largest
            changes to a blank background has no gradient there until they are made.
    """

    rule = Rule(gap, _place, _step, is_trial=_is_jolted)

    first_size: float = 2.0
    last_size: float = 0.0
    momentum: float = 0.25
    random_start: bool = False
    skips_walls: bool = True
    num_jolts: int = 0
    leaning: float = 0.0

    @classmethod
    def plain(cls, num_steps: int, size: float, *, random_start: bool) -> "Ascent":
        """Gives PGD as published (Madry et al., arXiv:1706.06083)."""
        return cls(num_steps, size, size, 0.0, random_start, skips_walls=False)

    def init(self, starts: Starts) -> State:
        if self.leaning:
            x: Any = starts.leaning(self.leaning)
        else:
            x = starts.chosen(at_random=self.random_start)
        numbers = map(starts.each, (self.first_size, self.last_size, self.momentum))
        dice = np.zeros_like(x) if starts.norm == "l2" else None
        if dice is not None and self.num_jolts:
            dice[:] = [rng.random(x.shape[1:], np.float32) for rng in starts.rng_fn()]
        rest = starts.each(self.skips_walls, bool), starts.each(self.num_jolts, np.int32), dice
        return State(x, x, starts.each(0, np.int32), *numbers, *rest)  # type: ignore[call-arg]
