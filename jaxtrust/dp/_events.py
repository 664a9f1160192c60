"""Sets of outputs: how they are tested and worded."""

import dataclasses
import math

import numpy as np
from jaxtyping import Bool, Float


@dataclasses.dataclass(frozen=True)
class Event:
    """A weighted sum of the outputs lies in an interval, or `outside` it, as NaN always does.

    Attributes:
        weights: One for each value of the flattened output. Values with weight 0 are ignored.
        lower: The interval's lower end.
        upper: Its upper end.
        closed: Whether each end belongs to the interval.
        outside: Whether the event is the complement.
    """

    weights: tuple[float, ...]
    lower: float
    upper: float
    closed: tuple[bool, bool]
    outside: bool

    def holds(self, outputs: Float[np.ndarray, "draws outputs"]) -> Bool[np.ndarray, " draws"]:
        """Says of each row of flattened outputs whether it is in the event."""
        with np.errstate(all="ignore"):
            terms = (weight * outputs[:, at] for at, weight in enumerate(self.weights) if weight)
            value = sum(terms, start=np.zeros(len(outputs)))
        above = value >= self.lower if self.closed[0] else value > self.lower
        below = value <= self.upper if self.closed[1] else value < self.upper
        return (above & below) != self.outside

    def __str__(self) -> str:
        return f"{self._subject()} is {self._predicate()}"

    def _subject(self) -> str:
        if len(self.weights) == 1:
            return "the output"
        terms = [
            f"output[{at}]" if weight == 1 else f"{weight:g} * output[{at}]"
            for at, weight in enumerate(self.weights)
            if weight
        ]
        return " + ".join(terms).replace("+ -", "- ")

    def _predicate(self) -> str:
        if self.lower == self.upper:
            return f"{'not' if self.outside else 'exactly'} {show_number(self.lower)}"
        words = _OUTSIDE if self.outside else _INSIDE
        ends = zip((self.lower, self.upper), self.closed, (-math.inf, math.inf), words, strict=True)
        limits = [
            f"{word[closed]} {show_number(end)}"
            for end, closed, furthest, word in ends
            if not (closed and end == furthest)
        ]
        if self.outside:
            return ", ".join(limits) + " or NaN" if limits else "NaN"
        return " and ".join(limits) or "not NaN"


# For the lower end and the upper, when it is open and when it is closed.
_INSIDE = (("above", "at least"), ("below", "at most"))
_OUTSIDE = (("at most", "below"), ("at least", "above"))


def show_number(value: float) -> str:
    """Gives the fewest digits that identify `value` in the narrowest float that holds it.

    >>> show_number(float(np.float32(0.1))), show_number(2.0)
    ('0.1', '2')
    """
    with np.errstate(over="ignore"):
        single = np.float32(value)
    return str(single if float(single) == value else float(value)).removesuffix(".0")
