"""Gradient search for counterexamples, from many starts at once, in NumPy or under `jit`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from jaxtrust.bounds import Box, Goal, namespace, repeat

Points = Float[Array, "starts inputs"]
RunFn = Callable[[Any, Points, Array], tuple[Array, Callable[[Array], Points]]]

_NUM_STEPS = 24
_FIRST_STEP, _LAST_STEP = 0.3, 0.003
_LEAK = 0.2
# Unsafe sets tend to lie on a box's faces, where clipping puts a share of the starts.
_OVERSHOOT = 1.5


def draw_starts(
    focus: Float[np.ndarray, "starts 2 inputs"], rng: np.random.Generator
) -> np.ndarray:
    """Gives a random point of each box."""
    lower, upper = focus.swapaxes(0, 1)
    shares = np.clip(0.5 + _OVERSHOOT * (rng.random(lower.shape, np.float32) - 0.5), 0, 1)
    return lower + shares * (upper - lower)


def descend(
    run_fn: RunFn, model: Any, starts: Points, widths: Points, allowed: Box, goals: Goal
) -> tuple[Points, Float[Array, " starts"]]:
    """Lowers the largest of each goal's functions, by steps on the scale of `widths`.

    Every other run starts with a gradient that leaks through ReLUs that are off.

    Returns:
        Each run's best input, and that function there.
    """
    xp = namespace(starts)
    leaks = _LEAK * (xp.arange(len(starts)) % 2).astype(starts.dtype)

    def step(count: Any, state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, velocity, best, least = state
        done = count / (_NUM_STEPS - 1)
        logits, pull_back = run_fn(model, x, leaks * (done < 0.5) * (1 - 2 * done))
        values = goal_values(goals, logits)
        worst = xp.take_along_axis(goals.rows, values.argmax(1)[:, None, None], axis=1)[:, 0]
        slope, value = pull_back(worst), values.max(1)
        best, least = xp.where((value < least)[:, None], x, best), xp.minimum(value, least)
        velocity = (velocity + (slope > 0) - (slope < 0).astype(x.dtype)) / 2
        x = x - _FIRST_STEP * (_LAST_STEP / _FIRST_STEP) ** done * widths * velocity
        return xp.minimum(xp.maximum(x, allowed.lower), allowed.upper), velocity, best, least

    x = xp.clip(starts, *allowed)
    return repeat(x, _NUM_STEPS, step, (x, 0 * x, x, xp.full_like(leaks, np.inf)))[2:]


def goal_values(goals: Goal, logits: Float[Any, "batch outputs"]) -> Float[Any, "batch rows"]:
    """Gives each goal's functions, with infinity for NaN."""
    xp = namespace(logits)
    values = (goals.rows * logits[:, None]).sum(2) - goals.limits
    return xp.where(xp.isnan(values), np.inf, values)
