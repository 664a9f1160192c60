"""APGD's update for one example (Croce and Hein 2020, arXiv:2003.01690), as `init` and `step`."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxtrust.attacks._threats import Point, Region, Threat

Tree = TypeVar("Tree")

_MOMENTUM = 0.25
_LEAST_SHARE_OF_RISES = 0.75


class Iterate(NamedTuple):
    """A point with its loss and gradient."""

    x: Point
    loss: Float[Array, ""]
    gradient: Point


class Window(NamedTuple):
    """The steps since the step size was last reviewed."""

    length: Int[Array, ""]
    end: Int[Array, ""]
    rises: Int[Array, ""]
    best_loss_before: Float[Array, ""]
    halved_before: Bool[Array, ""]


class State(NamedTuple):
    """`x` is the next point to evaluate, and `steps_taken` counts those that led to it."""

    x: Point
    previous: Point
    previous_loss: Float[Array, ""]
    best: Iterate
    step_size: Float[Array, " *axes"]
    steps_taken: Int[Array, ""]
    window: Window


def init(start: Point, region: Region, num_steps: Int[Array, ""]) -> State:
    """Gives the state before the first evaluation."""
    zero, lowest = jnp.zeros_like(num_steps), jnp.full((), -jnp.inf, region.radius.dtype)
    length = _share(num_steps, 22)
    window = Window(length, length, zero, lowest, jnp.array(True))
    best = Iterate(start, lowest, jnp.zeros_like(start))
    return State(start, start, -lowest, best, 2 * region.radius, zero, window)


def step(
    state: State, here: Iterate, region: Region, num_steps: Int[Array, ""], threat: Threat
) -> State:
    """Moves on from `here`, the evaluation of `state.x`."""
    best = choose(here.loss > state.best.loss, here, state.best)
    window = state.window._replace(rises=state.window.rises + (here.loss > state.previous_loss))
    due = state.steps_taken == window.end
    halve = due & _is_stuck(window, best)
    window = choose(due, _next_window(window, best, halve, num_steps), window)
    step_size = jnp.where(halve, state.step_size / 2, state.step_size)

    x, _, gradient = choose(halve, best, here)
    ahead = threat.project(x + step_size * threat.direction(gradient), region)
    momentum = jnp.where(state.steps_taken > 0, _MOMENTUM, 0).astype(x.dtype)
    moved = x + (1 - momentum) * (ahead - x) + momentum * (x - state.previous)
    return State(
        threat.project(moved, region), x, here.loss, best, step_size, state.steps_taken + 1, window
    )


def choose(condition: Bool[Array, ""], if_true: Tree, if_false: Tree) -> Tree:
    """Gives one of two pytrees of the same structure."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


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
