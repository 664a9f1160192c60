"""Enclosures of exp, log-softmax and softmax.

A log-softmax is its tangent, less a remainder that all entries of a row share; a softmax is the
exp of that. Wei et al. (arXiv:2303.01713) also bound the softmax by way of the log-sum-exp.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxtrust.bounds._arrays import namespace
from jaxtrust.bounds._relaxations import APPROXIMATED, Box, Enclosure, Operands, Plane
from jaxtrust.models import Node

Scores = Float[Array, " scores *shape"]


class Tangent(NamedTuple):
    """The log-softmax along the first axis, near a centre.

    If the scores move by `d`, it is `logs + d - sum(shares * d)`, plus a value in `remainder` that
    is the same for a whole row, plus at most `error`.
    """

    logs: Scores
    shares: Scores
    remainder: Box
    error: Scores


def log_softmax_of(scores: Scores) -> Scores:
    """Gives the log-softmax along the first axis."""
    xp = namespace(scores)
    shifted = scores - scores.max(0, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(0, keepdims=True))


def tangent_at(logs: Scores, radius: Scores, swing: Scores) -> Tangent:
    """Gives the tangent for moves `d` with `|d| <= radius` and `|d - sum(shares * d)| <= swing`."""
    xp = namespace(logs)
    error = _log_error(abs(logs) + swing, len(logs))
    # The rounded shares are not quite the true tangent's.
    drift = 2 * (xp.exp(logs + error) * error * radius).sum(0, keepdims=True)
    # With u for the swing, the remainder is -log(sum(shares * (exp(u) - u))).
    highest = logs + error + swing
    peak = highest.max(0, keepdims=True)
    terms = xp.exp(highest - peak) * (1 - swing * xp.exp(-swing))
    most = peak + xp.log(terms.sum(0, keepdims=True))
    remainder = Box(-most - _log_error(most, len(logs)) - drift, drift)
    return Tangent(logs, xp.exp(logs), remainder, error)


def log_range(box: Box) -> Box:
    """Gives the range of the log-softmax along the first axis, which corners of the box reach."""
    xp, count = namespace(box.lower), len(box.lower)
    is_own = xp.eye(count, dtype=bool).reshape(count, count, *(1,) * (box.lower.ndim - 1))

    def at_corner(own: Scores, others: Scores) -> Scores:
        leads = xp.where(is_own, 0, others[:, None] - own[None])
        peak = leads.max(0)
        return -peak - xp.log(xp.exp(leads - peak[None]).sum(0))

    lower, upper = at_corner(box.lower, box.upper), at_corner(box.upper, box.lower)
    return Box(lower - _log_error(-lower, count), upper + _log_error(-upper, count))


def exp_band(box: Box) -> tuple[Array, Box]:
    """Gives the slope of the chord of exp, and the range of `exp(z) - slope * z`."""
    xp = namespace(box.lower)
    low, high = xp.exp(box.lower), xp.exp(box.upper)
    chord = (high - low) / xp.where(box.upper > box.lower, box.upper - box.lower, 1)
    slope = xp.minimum(xp.maximum(chord, low), high)
    # No z takes it below the point where the derivative equals the slope.
    least = slope * (1 - xp.log(xp.where(slope > 0, slope, 1)))
    most = xp.maximum(low - slope * box.lower, high - slope * box.upper)
    error = APPROXIMATED * _unit(low) * (high + slope * box.magnitude)
    return slope, Box(least, most).widened(error)


def exponential(box: Box) -> Enclosure:
    """Encloses exp between its chord and the parallel tangent."""
    slope, gaps = exp_band(box)
    range_ = Box(jnp.exp(box.lower[0]), jnp.exp(box.upper[0]))
    return Enclosure(range_, Plane(slope, gaps.lower[0]), Plane(slope, gaps.upper[0]))


def row_operands(node: Node, x: Array, *, fill: float) -> Operands:
    """The operands of an entry of a softmax are all the scores of its row."""
    axis = node.attrs["axis"]
    rows = jnp.expand_dims(jnp.moveaxis(x, axis, 0), axis + 1)
    return jnp.broadcast_to(rows, (len(rows), *node.shape))


def log_softmax(box: Box, *, axis: int) -> Enclosure:
    """Encloses a log-softmax between two planes parallel to its tangent at the box's middle."""
    scores = _scores(box, axis)
    range_, slopes, gaps = _log_band(scores)
    return _enclosure(range_, slopes, gaps, scores.middle, axis)


def softmax(box: Box, *, axis: int) -> Enclosure:
    """Encloses a softmax as the exp of its logarithm."""
    scores = _scores(box, axis)
    logs, slopes, gaps = _log_band(scores)
    steepness, extra = exp_band(logs)
    gaps = Box(steepness * gaps.lower + extra.lower, steepness * gaps.upper + extra.upper)
    return _enclosure(exp_range(logs), steepness[None] * slopes, gaps, scores.middle, axis)


def exp_range(box: Box) -> Box:
    """Gives the range of exp."""
    xp, error = namespace(box.lower), APPROXIMATED * _unit(box.lower)
    return Box(xp.exp(box.lower) * (1 - error), xp.exp(box.upper) * (1 + error))


def exp_error(box: Box, range_: Box, unit: float) -> Array:
    """Bounds a runtime's error, whose reduction of the argument may round too."""
    return 2 * unit * range_.upper * (APPROXIMATED + abs(box.upper[0]))


def log_softmax_error(box: Box, range_: Box, unit: float) -> Array:
    """Bounds the error of a runtime that subtracts the row's maximum first."""
    return _row_error(box, unit) + 4 * unit * range_.magnitude


def softmax_error(box: Box, range_: Box, unit: float) -> Array:
    """Bounds the error of a runtime that subtracts the row's maximum first.

    Rounding a difference `d` changes its exp by a share of `|d|` units, and `|d| exp(-|d|)` is
    under a half. The two units also cover an exp that is clamped or flushed near zero.
    """
    return 2 * _row_error(box, unit) * range_.upper + 2 * unit


def _row_error(box: Box, unit: float) -> Array:
    """Bounds the error in the logarithm of an entry from two exps, the sum and the division.

    The maximum may be rounded where the scores, fused with their last product, are not.
    """
    peak = Box(box.lower.max(0), box.upper.max(0)).magnitude
    error = unit * (2 * APPROXIMATED + 3 * len(box.lower) + 2 * peak)
    return namespace(error).where(error < 0.5, error, np.inf)


def _scores(box: Box, axis: int) -> Box:
    """Gives each row once, along the first axis."""
    return Box(*(jnp.take(end, 0, axis=axis + 1) for end in box))


def _log_band(scores: Box) -> tuple[Box, Operands, Box]:
    """Gives the log-softmax's range, its slopes, and its gaps to them about the box's middle."""
    middle, count = scores.middle, len(scores.lower)
    radius = jnp.maximum(scores.upper - middle, middle - scores.lower)
    logs = log_softmax_of(middle)
    is_own = jnp.eye(count, dtype=logs.dtype).reshape(count, count, *(1,) * (logs.ndim - 1))
    slopes = is_own - jnp.exp(logs)[:, None]
    swing = (jnp.abs(slopes) * radius[:, None]).sum(0)
    # Covers the rounding of that sum, and of each `1 - share`.
    fuzz = _unit(logs) * (2 * count + 8) * (swing + radius)
    tangent = tangent_at(logs, radius, swing + fuzz)
    gaps = Box(*(logs + end for end in tangent.remainder)).widened(tangent.error + fuzz)
    return log_range(scores), slopes, gaps


def _enclosure(range_: Box, slopes: Operands, gaps: Box, middle: Scores, axis: int) -> Enclosure:
    """Keeps the planes where they lie closer together than the ends of the range."""
    is_sloped = gaps.radius < range_.radius
    slopes = jnp.where(is_sloped[None], slopes, 0)
    level = (slopes * middle[:, None]).sum(0)
    ends = (jnp.where(is_sloped, gap - level, end) for gap, end in zip(gaps, range_, strict=True))
    slopes = jnp.moveaxis(slopes, 1, axis + 1)
    below, above = (Plane(slopes, jnp.moveaxis(end, 0, axis)) for end in ends)
    return Enclosure(Box(*(jnp.moveaxis(end, 0, axis) for end in range_)), below, above)


def _log_error(size: Any, count: int) -> Any:
    """Bounds our own error in a log-sum-exp of `count` terms whose result is of this size."""
    return _unit(size) * (APPROXIMATED + 3 * count + 16 * abs(size))


def _unit(array: Any) -> float:
    return float(np.finfo(array.dtype).eps) / 2
