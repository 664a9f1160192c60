"""APGD's update in Linf and L2 (Croce and Hein 2020, arXiv:2003.01690)."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxtrust.attacks._board import Method, Starts
from jaxtrust.attacks._lanes import Iterate, Job, Rule, choose
from jaxtrust.attacks._losses import named_loss
from jaxtrust.attacks._norms import Norm
from jaxtrust.attacks._solving import Point, Scalar

_MOMENTUM = 0.25
_LEAST_SHARE_OF_RISES = 0.75


class Window(NamedTuple):
    """The steps since the step size was last reviewed."""

    length: Int[Array, ""]
    end: Int[Array, ""]
    rises: Int[Array, ""]
    best_loss_before: Scalar
    halved_before: Bool[Array, ""]


class State(NamedTuple):
    """`x` is the next point before its projection."""

    x: Point
    previous: Point
    previous_loss: Scalar
    best: Iterate
    step_size: Float[Array, " *axes"]
    steps_taken: Int[Array, ""]
    window: Window


def _place(state: State, job: Job, norm: Norm) -> Point:
    return norm.project(state.x, job.region)


def _step(state: State, here: Iterate, _: Array, job: Job, norm: Norm) -> State:
    best = choose(here.loss > state.best.loss, here, state.best)
    window = state.window._replace(rises=state.window.rises + (here.loss > state.previous_loss))
    due = state.steps_taken == window.end
    halve = due & _is_stuck(window, best)
    window = choose(due, _next_window(window, best, halve, job.num_steps), window)
    step_size = jnp.where(halve, state.step_size / 2, state.step_size)

    x, _, gradient = choose(halve, best, here)
    ahead = norm.project(x + step_size * norm.direction(gradient), job.region)
    momentum = jnp.where(state.steps_taken > 0, _MOMENTUM, 0).astype(x.dtype)
    moved = x + (1 - momentum) * (ahead - x) + momentum * (x - state.previous)
    return State(moved, x, here.loss, best, step_size, state.steps_taken + 1, window)


def _is_stuck(window: Window, best: Iterate) -> Bool[Array, ""]:
    oscillates = window.rises <= _LEAST_SHARE_OF_RISES * window.length
    return oscillates | (~window.halved_before & (best.loss <= window.best_loss_before))


def _next_window(
    window: Window, best: Iterate, halved: Bool[Array, ""], num_steps: Int[Array, ""]
) -> Window:
    length = jnp.maximum(window.length - _share(num_steps, 3), _share(num_steps, 6))
    return Window(length, window.end + length, jnp.zeros_like(length), best.loss, halved)


def _share(num_steps: Int[Array, ""], percent: int) -> Int[Array, ""]:
    return jnp.maximum(num_steps * percent // 100, 1)


@dataclasses.dataclass(frozen=True)
class AutoPGD(Method):
    """Starts at a random point, with a step of two radii that is halved whenever it stalls."""

    rule = Rule(named_loss, _place, _step)

    def init(self, starts: Starts) -> State:
        x: Any = starts.random()
        zero, lowest = starts.each(0, np.int32), starts.each(-np.inf)
        length = starts.each(max(self.num_steps * 22 // 100, 1), np.int32)
        window = Window(length, length, zero, lowest, starts.each(True, bool))
        best = Iterate(x, lowest, 0 * x)
        return State(x, x, -lowest, best, 2 * starts.region.radius, zero, window)
