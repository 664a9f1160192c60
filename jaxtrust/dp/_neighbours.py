"""The data sets to try, and which of them differ by one record."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxtrust.core import InputError

MOST_RECORDS = 4

# The first point of the three-dimensional Halton sequence whose coordinates ascend.
_INTERIOR = (1 / 8, 4 / 9, 4 / 5)

Records = Float[np.ndarray, " records"]


class Neighbours(NamedTuple):
    """Data sets, shortest first, and the places of those that are neighbours, each pair once."""

    datasets: list[Records]
    pairs: list[tuple[int, int]]


def check_bounds(bounds: Any, dtype: np.dtype) -> tuple[float, float]:
    """Returns `bounds` as floats if records of `dtype` can lie between them."""
    try:
        low, high = (math.nan if isinstance(end, str) else float(end) for end in bounds)
    except (TypeError, ValueError):
        low = high = math.nan
    largest = float(np.finfo(dtype).max)
    if not -largest <= low < high <= largest:
        raise InputError(
            f"`bounds` must be (low, high), finite in {dtype} and with low < high, got {bounds!r}."
        )
    if _inward(low, high, dtype) >= _inward(high, low, dtype):
        raise InputError(
            f"`bounds` {bounds!r} are too close to tell apart in {dtype}. Shift the records, or "
            "turn on JAX's 64-bit mode."
        )
    return low, high


def add_or_remove(bounds: tuple[float, float], dtype: np.dtype, *, nan_records: bool) -> Neighbours:
    """Gives small data sets at and between the bounds, with all that removing records leaves."""
    low, high = _inward(*bounds, dtype), _inward(*bounds[::-1], dtype)
    middle, *interior = (
        float(dtype.type((1 - share) * low + share * high)) for share in (0.5, *_INTERIOR)
    )
    largest = [*itertools.combinations_with_replacement((low, high), MOST_RECORDS)]
    largest += [tuple(interior), (high, middle, low)]
    if low < 0 < high:
        largest.append((0.0,))
    if nan_records:
        # One NaN object throughout, since tuples and dicts compare by identity first.
        largest += [(low, math.nan, high), (math.nan, math.nan)]
    parts = (
        part
        for size in range(MOST_RECORDS + 1)
        for records in largest
        for part in itertools.combinations(records, size)
    )
    places = {records: place for place, records in enumerate(dict.fromkeys(parts))}
    pairs = {
        (place, places[records[:gone] + records[gone + 1 :]])
        for records, place in places.items()
        for gone in range(len(records))
    }
    return Neighbours([np.array(records, dtype) for records in places], sorted(pairs))


def _inward(end: float, other_end: float, dtype: np.dtype) -> float:
    """Rounds a bound to `dtype` without leaving the range, outside which nothing is claimed."""
    rounded = dtype.type(end)
    outside = float(rounded) < end if end < other_end else float(rounded) > end
    towards = dtype.type(math.copysign(math.inf, other_end - end))
    return float(np.nextafter(rounded, towards) if outside else rounded)
