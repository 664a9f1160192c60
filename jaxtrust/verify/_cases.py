"""The normal form of an unsafe set: cases, each a box of inputs and comparisons that all hold."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxtrust.core import InputError, check_size, round_towards
from jaxtrust.verify._formulas import Comparison, Formula, Junction

MOST_CASES = 100_000
MOST_COMPARISONS = 5_000_000

Conjunction = tuple[Comparison, ...]


class End(NamedTuple):
    """One end of an input's range.

    Attributes:
        nearest: The closest float64.
        excess: The sign of what the end, or the first value inside a strict one, has over that.
        exact: Its value.
        strict: Whether the end itself is left out.
    """

    nearest: float
    excess: int
    exact: Fraction
    strict: bool

    @property
    def identity(self) -> tuple[int, int, bool]:
        """Equal for equal ends, and much faster to hash than a fraction."""
        return *self.exact.as_integer_ratio(), self.strict


class InputBox(NamedTuple):
    """A box with exact ends: `(2, inputs)` arrays as in `End`, lower ends first."""

    nearest: Float[np.ndarray, "2 inputs"]
    excess: Int[np.ndarray, "2 inputs"]
    ends: Sequence[Sequence[End]] | None = None

    def outer(self, dtype: Any) -> Float[np.ndarray, "2 inputs"]:
        """Gives the smallest box in `dtype` that holds this one."""
        return self._rounded(dtype, (-1, 1))

    def inner(self, dtype: Any) -> Float[np.ndarray, "2 inputs"]:
        """Gives the largest box in `dtype` inside this one. An input whose range holds no value
        of `dtype` is `pinned`, and gets the rounding of that."""
        box = self._rounded(dtype, (1, -1))
        for index, value in self.pinned(dtype).items():
            box[:, index] = float(value)
        return box

    def pinned(self, dtype: Any) -> dict[int, Fraction]:
        """Gives a value in the range of each input for which `dtype` has none."""
        lower, upper = self._rounded(dtype, (1, -1))
        indices = np.flatnonzero(lower > upper).tolist()
        if self.ends is None:
            return {i: sum(map(Fraction, self.nearest[:, i]), Fraction(0)) / 2 for i in indices}
        return {i: (self.ends[0][i].exact + self.ends[1][i].exact) / 2 for i in indices}

    def _rounded(self, dtype: Any, ways: tuple[int, int]) -> Float[np.ndarray, "2 inputs"]:
        rows = []
        for nearest, excess, way in zip(self.nearest, self.excess, ways, strict=True):
            wide = np.where(excess == way, np.nextafter(nearest, way * np.inf), nearest)
            rows.append(round_towards(wide, dtype, way * np.inf))
        return np.stack(rows)


class Case(NamedTuple):
    """The inputs of a box, by its index, on which all the comparisons hold."""

    box: int
    comparisons: Conjunction


def alternatives(formula: Formula) -> list[Conjunction]:
    """Gives the disjunctive normal form, or refuses one that would be too large."""
    try:
        count, size = _measure(formula)
    except RecursionError:
        raise InputError("The property is nested too deeply. Flatten it.") from None
    if count > MOST_CASES or size > MOST_COMPARISONS:
        raise InputError(
            f"Multiplied out, the property has more than {MOST_CASES:,} alternatives or "
            f"{MOST_COMPARISONS:,} comparisons. Split it into several properties."
        )
    return _expand(formula)


def normal_form(unsafe: Junction, num_inputs: int) -> tuple[list[InputBox], list[Case]]:
    """Sorts a conjunction's comparisons into boxes and the rest. Empty boxes are left out."""
    common = [part for part in unsafe.parts if isinstance(part, Comparison)]
    varying = Junction(True, tuple(part for part in unsafe.parts if isinstance(part, Junction)))
    base: tuple[dict[int, End], dict[int, End]] = ({}, {})
    shared, choices = _sort(common, base), alternatives(varying)
    boxes: list[InputBox] = []
    cases: list[Case] = []
    places: dict[Any, int | None] = {}
    for conjunction in choices:
        own: tuple[dict[int, End], dict[int, End]] = ({}, {})
        rest = _sort(conjunction, own)
        key = tuple(tuple((i, end.identity) for i, end in side.items()) for side in own)
        if key not in places:
            check_size(50 * num_inputs * (len(boxes) + 1), "The property's list of input boxes")
            box = _box(base, own, num_inputs)
            places[key] = None if box is None else len(boxes)
            boxes += [] if box is None else [box]
        if (place := places[key]) is not None:
            check_size(8 * len(shared) * len(cases), "The property's list of comparisons")
            cases += cases_of(place, [(*shared, *rest)])
    return boxes, cases


def cases_of(box: int, conjunctions: Iterable[Conjunction]) -> list[Case]:
    """Gives the cases, without those that a comparison of two numbers rules out."""
    return [
        Case(box, tuple(each for each in conjunction if each.terms))
        for conjunction in conjunctions
        if all(each.terms or each.holds(Fraction(0)) for each in conjunction)
    ]


def _measure(formula: Formula) -> tuple[int, int]:
    """Counts the alternatives, and the comparisons in all of them; past the limits, no further."""
    if not isinstance(formula, Junction):
        return 1, 1
    count, size = (1, 0) if formula.is_and else (0, 0)
    for more, longer in map(_measure, formula.parts):
        if formula.is_and:
            count, size = count * more, size * more + longer * count
        else:
            count, size = count + more, size + longer
        count, size = min(count, MOST_CASES + 1), min(size, MOST_COMPARISONS + 1)
    return count, size


def _expand(formula: Formula) -> list[Conjunction]:
    if not isinstance(formula, Junction):
        assert isinstance(formula, Comparison)
        return [(formula,)]
    parts = [_expand(part) for part in formula.parts]
    if not formula.is_and:
        return list(itertools.chain.from_iterable(parts))
    return [tuple(itertools.chain.from_iterable(each)) for each in itertools.product(*parts)]


def _sort(comparisons: Iterable[Comparison], ends: Sequence[dict[int, End]]) -> Conjunction:
    """Cuts `ends` down by the comparisons that limit a single input, and gives the others."""
    rest = []
    for each in comparisons:
        if len(each.terms) != 1 or each.terms[0][0] >= 0:
            rest.append(each)
            continue
        ((variable, factor),), limit = each.terms, each.limit
        ratios = limit.as_integer_ratio(), factor.as_integer_ratio()
        side = int(ratios[1][0] > 0)
        _narrow(ends[side], ~variable, _end(*ratios, each.strict), side)
    return tuple(rest)


@functools.lru_cache(maxsize=2**14)
def _end(limit: tuple[int, int], factor: tuple[int, int], strict: bool) -> End:
    exact = Fraction(limit[0] * factor[1], limit[1] * factor[0])
    if abs(exact) > 1e300:
        raise InputError("An input's bound is beyond 1e300. Give each input a finite range.")
    nearest = float(exact)
    excess = (exact > nearest) - (exact < nearest)
    return End(nearest, excess or strict * -int(math.copysign(1, factor[0])), exact, strict)


def _narrow(ends: dict[int, End], index: int, new: End, side: int) -> None:
    old = ends.setdefault(index, new)
    if old is not new:
        is_inside = new.exact < old.exact if side else new.exact > old.exact
        if is_inside or (new.exact == old.exact and new.strict):
            ends[index] = new


def _box(
    base: Sequence[dict[int, End]], own: Sequence[dict[int, End]], num_inputs: int
) -> InputBox | None:
    sides = [dict(each) for each in base]
    for side, (merged, more) in enumerate(zip(sides, own, strict=True)):
        for index, end in more.items():
            _narrow(merged, index, end, side)
    for index in sides[0].keys() & sides[1].keys():
        low, high = sides[0][index], sides[1][index]
        if low.nearest >= high.nearest and (low.exact, low.strict or high.strict) > (high.exact, 0):
            return None
    for merged, word in zip(sides, ("lower", "upper"), strict=True):
        if len(merged) < num_inputs:
            index = next(i for i in range(num_inputs) if i not in merged)
            raise InputError(f"Input {index} has no {word} bound. Give each input a finite range.")
    ends = [[merged[index] for index in range(num_inputs)] for merged in sides]
    nearest = np.array([[end.nearest for end in side] for side in ends])
    return InputBox(nearest, np.array([[end.excess for end in side] for side in ends]), ends)
