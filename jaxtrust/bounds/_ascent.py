"""Gradient ascent on what is free in a backward bound. Every iterate gives a sound one.

The slopes are alpha-CROWN's (arXiv:2011.13824), the multipliers beta-CROWN's (arXiv:2103.06624).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Array, Float

from jaxtrust.bounds._arrays import namespace, repeat

_SLOPE_RATE = 0.5
_MULTIPLIER_RATE = 2.0
_MIX_RATE = 0.2
_DECAY = 0.85
_AMBITION = 3.0
_MOMENTUM, _SMOOTHING = 0.5, 0.9


class Goal(NamedTuple):
    """Linear functions `rows @ logits - limits`. Any mix of them that stays above 0 is a proof."""

    rows: Float[Array, "*batch rows outputs"]
    limits: Float[Array, "*batch rows"]


class Tuning(NamedTuple):
    """The free parameters of a bound.

    Attributes:
        slopes: For each `tunable` entry, its share of the second plane; NaN for the default.
        multipliers: For each `splittable` entry, the weight of the limit that a split put on it.
        mix: The weight of each row of the goal.
    """

    slopes: Float[Array, "*batch tunable"]
    multipliers: Float[Array, "*batch splittable"]
    mix: Float[Array, "*batch rows"]


class Trial(NamedTuple):
    """A bound at one tuning.

    Attributes:
        bound: Its value.
        gradients: Of that.
        scales: Of the rows that each multiplier is added to, and so of its steps.
    """

    bound: Float[Array, " *batch"]
    gradients: Tuning
    scales: Float[Array, "*batch splittable"]


def ascend(
    trial_fn: Callable[[Tuning], Trial], start: Tuning, num_steps: Any, *, aims_at_zero: bool
) -> Tuning:
    """Gives the best of `num_steps` iterates of Adam, from `start` on."""
    xp = namespace(start.mix)
    ends = start.slopes.shape[-1], start.slopes.shape[-1] + start.multipliers.shape[-1]

    def parts(flat: Array) -> Tuning:
        return Tuning(flat[..., : ends[0]], flat[..., ends[0] : ends[1]], flat[..., ends[1] :])

    def step(count: Any, state: tuple[Array, ...]) -> tuple[Array, ...]:
        flat, first, second, best, highest = state
        bound, gradients, scales = trial_fn(parts(flat))
        best, highest = xp.where((bound > highest)[..., None], flat, best), xp.fmax(bound, highest)
        centred = gradients.mix - gradients.mix.mean(-1, keepdims=True)
        slope = xp.concatenate([*gradients[:2], centred], axis=-1)
        slope = xp.where(xp.isfinite(slope), slope, 0)
        first = _MOMENTUM * first + (1 - _MOMENTUM) * slope
        second = _SMOOTHING * second + (1 - _SMOOTHING) * slope * slope
        unbias = (1 - _SMOOTHING ** (count + 1)) ** 0.5 / (1 - _MOMENTUM ** (count + 1))
        moves = parts(_DECAY**count * unbias * first / (xp.sqrt(second) + 1e-18))
        change = xp.concatenate(_moved(parts(flat), moves, scales), axis=-1) - flat
        if aims_at_zero:
            # As in Polyak's rule, a step that promises far more than is needed would overshoot.
            share = _AMBITION * abs(bound) / ((slope * change).sum(-1) + 1e-30)
            change = change * xp.where((share > 0) & (share < 1), share, 1)[..., None]
        return xp.maximum(flat + change, 0), first, second, best, highest

    flat = xp.concatenate(start, axis=-1)
    state = (
        flat,
        xp.zeros_like(flat),
        xp.zeros_like(flat),
        flat,
        xp.full_like(flat[..., 0], -xp.inf),
    )
    return parts(repeat(flat, num_steps, step, state)[3])


def _moved(tuning: Tuning, moves: Tuning, scales: Array) -> Tuning:
    xp = namespace(scales)
    scales = xp.where(scales > 0, xp.minimum(scales, 1e12), 1)
    mix = xp.maximum(tuning.mix + _MIX_RATE * moves.mix, 0)
    total = mix.sum(-1, keepdims=True)
    return Tuning(
        xp.minimum(xp.maximum(tuning.slopes + _SLOPE_RATE * moves.slopes, 0), 1),
        xp.maximum(tuning.multipliers + _MULTIPLIER_RATE * scales * moves.multipliers, 0),
        xp.where(total > 0, mix / (total + 1e-30), tuning.mix),
    )
