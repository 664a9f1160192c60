"""APGD's update in L1 (Croce and Hein 2021, arXiv:2103.01208)."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxtrust.attacks._board import Method, Starts
from jaxtrust.attacks._lanes import Iterate, Job, Rule, choose
from jaxtrust.attacks._losses import named_loss
from jaxtrust.attacks._norms import Norm, Region
from jaxtrust.attacks._solving import Point, Scalar, bracket

_WIDEST = 3
_FIRST_SHARE_MOVED = 0.2
_REVIEWS_A_PHASE = 25


class State(NamedTuple):
    """`x` is the next point before its projection.

    Attributes:
        step_size: In radii of the present phase.
        num_moved: How many values a step moves.
        num_changed: How many values of the best point differed at the last review.
        phase_length: The steps at three radii, and then at two.
        wide: The region at three radii.
    """

    x: Point
    best: Iterate
    step_size: Scalar
    num_moved: Scalar
    num_changed: Scalar
    steps_taken: Int[Array, ""]
    phase_length: Int[Array, ""]
    wide: Region


def _multiple(state: State, steps: Int[Array, ""]) -> Int[Array, ""]:
    return _WIDEST - (steps >= state.phase_length) * 1 - (steps >= 2 * state.phase_length) * 1


def _place(state: State, job: Job, norm: Norm) -> Point:
    multiple = _multiple(state, state.steps_taken)
    wide = state.wide._replace(radius=multiple.astype(state.x.dtype) * job.region.radius)
    return norm.project(state.x, choose(multiple > 1, wide, job.region))


def _step(state: State, here: Iterate, _: Array, job: Job, norm: Norm) -> State:
    steps, dtype = state.steps_taken, here.x.dtype
    multiple = _multiple(state, steps)
    best = choose(here.loss > state.best.loss, here, state.best)
    num_changed = (best.x != job.region.centre).sum().astype(dtype)
    in_phase = steps - (_WIDEST - multiple) * state.phase_length
    length = jnp.where(multiple > 1, state.phase_length, job.num_steps - 2 * state.phase_length)
    due = (in_phase % jnp.maximum(length // _REVIEWS_A_PHASE, 1) == 0) & (steps + multiple > 1)
    got_sparser = due & ((num_changed < 0.95 * state.num_changed) | (in_phase == 0))
    step_size = jnp.where(due, jnp.maximum(state.step_size / 1.5, 0.1), state.step_size)
    state = state._replace(
        step_size=jnp.where(got_sparser, 1, step_size),
        num_moved=jnp.where(due, num_changed / 1.5, state.num_moved),
        num_changed=jnp.where(due, num_changed, state.num_changed),
        steps_taken=steps + 1,
    )
    x, _, gradient = choose(got_sparser, best, here)
    signs = _steepest_signs(gradient, jnp.maximum(state.num_moved, 1))
    stride = state.step_size * multiple.astype(dtype) * job.region.radius
    moved = x + stride * signs / jnp.maximum(jnp.abs(signs).sum(), 1)
    # The next phase starts afresh from the best point, which its projection will pull in.
    ends = _multiple(state, steps + 1) < multiple
    best = best._replace(loss=jnp.where(ends, -jnp.inf, best.loss))
    return state._replace(x=jnp.where(ends, best.x, moved), best=best)


def _steepest_signs(gradient: Point, count: Scalar) -> Point:
    sizes = jnp.abs(gradient)
    cut, _ = bracket(lambda cut: (sizes >= cut).sum() < count, sizes.max())
    return jnp.where(sizes >= cut, jnp.sign(gradient), 0)


@dataclasses.dataclass(frozen=True)
class SparsePGD(Method):
    """Moves only the values with the largest gradients, about as many as the best point changes.

    Attributes:
        narrows: Whether 30% of the steps are at three radii and 30% at two, as in AutoAttack.
    """

    rule = Rule(named_loss, _place, _step, strays=True)

    narrows: bool = True

    def init(self, starts: Starts) -> State:
        phase_length = self.narrows * self.num_steps * 3 // 10
        x: Any = starts.random()
        return State(
            x,
            Iterate(x, starts.each(-np.inf), 0 * x),
            starts.each(1),
            starts.each(_FIRST_SHARE_MOVED * x[0].size),
            starts.each(x[0].size),
            starts.each(0, np.int32),
            starts.each(phase_length, np.int32),
            starts.widen_fn(_WIDEST),
        )
