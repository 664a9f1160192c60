"""Gradient ascent in an L1 ball that starts too wide and shrinks to its true radius.

A sparse change leaves most gradients at zero on a model that ignores faint pixels. A wide ball
lights many of them, and shrinking it keeps those that matter.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxtrust.attacks._board import Method, Starts
from jaxtrust.attacks._lanes import Iterate, Job, Rule
from jaxtrust.attacks._losses import gap
from jaxtrust.attacks._norms import Norm, room_towards
from jaxtrust.attacks._solving import Point, Scalar

_SHARE_SHRINKING = 0.7


class State(NamedTuple):
    """`x` is the next point before its projection. The rest is as in `Narrowing`."""

    x: Point
    steps_taken: Int[Array, ""]
    width: Scalar
    size: Scalar


def _phase(state: State, job: Job) -> Scalar:
    return (state.steps_taken / job.num_steps).astype(state.x.dtype)


def _place(state: State, job: Job, norm: Norm) -> Point:
    multiple = state.width ** jnp.maximum(1 - _phase(state, job) / _SHARE_SHRINKING, 0)
    return norm.project(state.x, job.region._replace(radius=multiple * job.region.radius))


def _step(state: State, here: Iterate, _: Array, job: Job, norm: Norm) -> State:
    (x, _, gradient), region = here, job.region
    gradient = jnp.where(room_towards(gradient, x, region) > 0, gradient, 0)
    size = state.size * (1 + jnp.cos(np.pi * _phase(state, job))) / 2
    moved = x + size * (region.upper - region.lower) * norm.direction(gradient)
    return state._replace(x=moved, steps_taken=state.steps_taken + 1)


@dataclasses.dataclass(frozen=True)
class Narrowing(Method):
    """The first ball is `width` radii wide, and the first step `size` times the box."""

    rule = Rule(gap, _place, _step, strays=True)

    width: float = 1.0
    size: float = 2.0
    random_start: bool = False

    def init(self, starts: Starts) -> State:
        x = starts.chosen(at_random=self.random_start)
        return State(x, starts.each(0, np.int32), starts.each(self.width), starts.each(self.size))
