"""Lines below and above the activations, for a vector of ranges at once.

A positive weight needs a line below, and a negative one a line above. The slope is only a choice:
the intercept is worked out from it, so every slope gives a line that holds. `at` is the first of
the neuron's rows in `fields`.
"""

import numpy as np

from jaxtrust.bounds.sparse import _records as field
from jaxtrust.bounds.sparse._compiling import inlined, kernel
from jaxtrust.bounds.sparse._vectors import (
    Vector,
    copies,
    exponent_of,
    floor,
    get,
    maximum,
    minimum,
    power_of_two,
    put,
    sqrt,
    where,
)

_TINY = 1e-30
_FROM_BELOW = 0.1
"""A hinge's gap counts for this much where it is met from below, since tuning wins it back."""

_LOG_2 = float(np.log(2))


@inlined
def hinge_line(fields: np.ndarray, at: int, weight: Vector, share: Vector, leak: float) -> None:
    """Sets the line of the function that is `leak * z` below 0 and `z` above."""
    low = minimum(get(fields, at + field.LOWER), 0)
    high = maximum(get(fields, at + field.UPPER), 0)
    chord = high / maximum(high - low, _TINY)
    is_below = weight > 0
    is_free = is_below & (low < 0) & (high > 0)
    # Of the two tangents, CROWN's choice: the one that leaves the smaller area.
    share = where(share > -1, share, where(chord > 0.5, 1, 0))
    slope = leak + (1 - leak) * where(is_free, share, chord)
    above = maximum((leak - slope) * low, (1 - slope) * high)
    put(fields, at + field.SHARE, share)
    put(fields, at + field.SLOPE, slope)
    put(fields, at + field.INTERCEPT, where(is_below, 0, above))
    put(fields, at + field.LEVER, where(is_free, weight * (1 - leak), 0))


@inlined
def hinge_loss(fields: np.ndarray, at: int, leak: float) -> Vector:
    """Gives what the gap of a hinge costs the bound. One that it ignores still beats none."""
    low = minimum(get(fields, at + field.LOWER), 0)
    high = maximum(get(fields, at + field.UPPER), 0)
    weight = get(fields, at + field.WEIGHT)
    gap = (leak - 1) * low * high / maximum(high - low, _TINY)
    return gap * (maximum(-weight, _FROM_BELOW * weight) + 1e-12)


@kernel
def sigmoid_loss(fields: np.ndarray, at: int) -> Vector:
    """Gives what a sigmoid's line costs the bound, by its widest gap at five points."""
    lower, upper = get(fields, at + field.LOWER), get(fields, at + field.UPPER)
    slope, intercept = get(fields, at + field.SLOPE), get(fields, at + field.INTERCEPT)
    gap = copies(0)
    for quarters in range(5):
        z = lower + (upper - lower) * (quarters / 4)
        gap = maximum(abs(sigmoid(z) - slope * z - intercept), gap)
    return where(gap > 32 * field.UNIT, gap * (abs(get(fields, at + field.WEIGHT)) + 1e-12), 0)


@kernel
def prepare_sigmoid(fields: np.ndarray, at: int) -> None:
    """Sets what a sigmoid's lines need and their ranges alone decide."""
    lower, upper = get(fields, at + field.LOWER), get(fields, at + field.UPPER)
    least, most = sigmoid(lower), sigmoid(upper)
    put(fields, at + field.AT_LOWER, least)
    put(fields, at + field.AT_UPPER, most)
    put(fields, at + field.AT_MIDDLE, sigmoid((lower + upper) / 2))
    put(fields, at + field.MOST_BELOW, _steepest(lower, upper, least, most))
    put(fields, at + field.MOST_ABOVE, _steepest(-upper, -lower, 1 - most, 1 - least))


@kernel
def sigmoid_line(fields: np.ndarray, at: int, weight: Vector, share: Vector) -> None:
    """Sets a sigmoid's line. One above is the mirror image of one below."""
    lower, upper = get(fields, at + field.LOWER), get(fields, at + field.UPPER)
    least, most = get(fields, at + field.AT_LOWER), get(fields, at + field.AT_UPPER)
    is_below = weight > 0
    lower, upper = where(is_below, lower, -upper), where(is_below, upper, -lower)
    least, most = where(is_below, least, 1 - most), where(is_below, most, 1 - least)
    steepest = get(fields, at + field.MOST_BELOW)
    steepest = where(is_below, steepest, get(fields, at + field.MOST_ABOVE))
    flattest = minimum(least * (1 - least), steepest)
    # By default the tangent in the middle, which leaves the smallest area, or the nearest to it.
    span, middle = steepest - flattest, get(fields, at + field.AT_MIDDLE)
    usual = minimum(maximum((middle * (1 - middle) - flattest) / maximum(span, _TINY), 0), 1)
    usual = where(lower + upper > 0, 1, usual)
    share = where(share > -1, share, usual)
    slope = minimum(maximum(flattest + share * span, _TINY), 0.25)
    touch, height = _touching(slope, lower, upper, least, most)
    # `sigmoid(z) - slope * z` is least at an end, or where it is flat on the convex side.
    ends = minimum(least - slope * lower, most - slope * upper)
    intercept = minimum(ends, height - slope * touch)
    put(fields, at + field.SHARE, share)
    put(fields, at + field.SLOPE, slope)
    put(fields, at + field.INTERCEPT, where(is_below, intercept, 1 - intercept))
    put(fields, at + field.LEVER, weight * span)
    put(fields, at + field.TOUCH, where(is_below, touch, -touch))


@kernel
def _steepest(lower: Vector, upper: Vector, least: Vector, most: Vector) -> Vector:
    """Nears the slope of the convex hull's lower edge at the upper end, as Dinkelbach did."""
    slope = (most - least) / maximum(upper - lower, _TINY)
    for _ in range(4):
        slope = minimum(maximum(slope, _TINY), 0.25)
        touch, height = _touching(slope, lower, upper, least, most)
        slope = where(upper - touch > 1e-2, (most - height) / (upper - touch), slope)
    return slope


@inlined
def _touching(
    slope: Vector, lower: Vector, upper: Vector, least: Vector, most: Vector
) -> tuple[Vector, Vector]:
    """Gives the point of the range, and its value, nearest to the negative one of this slope."""
    height = 2 * slope / (1 + sqrt(1 - 4 * slope))
    touch = _log(height / (1 - height))
    height = where(touch < lower, least, where(touch > upper, most, height))
    return minimum(maximum(touch, lower), upper), height


@kernel
def sigmoid(z: Vector) -> Vector:
    """Gives the sigmoid, off by less than 8 units of roundoff at 1."""
    exponent = minimum(maximum(-z, -60), 60) * (1 / _LOG_2)
    whole = floor(exponent + 0.5)
    x = (exponent - whole) * _LOG_2
    tail = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040)))
    return 1 / (1 + power_of_two(whole) * (1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * tail)))))


@inlined
def _log(x: Vector) -> Vector:
    """Gives the logarithm, off by less than 4 units of roundoff at 1 or at the answer."""
    whole = exponent_of(x * 2**0.5)
    near_one = x * power_of_two(-whole)
    ratio = (near_one - 1) / (near_one + 1)
    square = ratio * ratio
    series = 2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7 + square * (2 / 9))))
    return whole * _LOG_2 + ratio * series
