"""Counts of one statistic between thresholds that a pilot set.

All data sets are counted on the same cuts, so one histogram serves all of a data set's pairs.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxtrust.dp._draws import Column, Draws
from jaxtrust.dp._events import Event, Statistic

# Float32 noise repeats itself by chance, but in a pilot hardly ever this often.
RECURS = 6
_MOST_RECURRING = 32
_MOST_OUTCOMES = 256
_SPIKE = 16
# Levels have the log odds sinh(u) for |u| below this: dense in the middle, and out to 1e-5.
_REACH = 3.15
_UNORDERED = ("label", "pattern")
_COMPUTED = ("sum", "product", "ratio")
_ROUNDING_ERRORS = 32


@dataclasses.dataclass(frozen=True, eq=False)
class Track:
    """A statistic, its cuts, and the draws counted so far.

    Attributes:
        statistic: The statistic.
        edges: In ascending order, from minus infinity to infinity.
        after: Whether each cut lies just after its edge, not just before. A value that is an
            outcome of its own has both cuts.
        texts: What the codes of labels stand for.
        below: For each data set, the draws below each cut, and lastly all draws, NaN included.
    """

    statistic: Statistic
    edges: Float[np.ndarray, " cuts"]
    after: Bool[np.ndarray, " cuts"]
    texts: dict[float, str]
    below: dict[int, Int[np.ndarray, " cuts+1"]] = dataclasses.field(default_factory=dict)

    @property
    def ordered(self) -> bool:
        """Whether intervals of the statistic mean anything."""
        return self.statistic.kind not in _UNORDERED

    @property
    def outcomes(self) -> Int[np.ndarray, " outcomes"]:
        """The cuts just before the values that are outcomes of their own."""
        own = self.edges[:-1] == self.edges[1:]
        return np.flatnonzero(own if self.ordered else own & np.isfinite(self.edges[1:]))

    def count(self, draws: Draws) -> Int[np.ndarray, " cuts+1"]:
        """Gives what the draws add to `below`."""
        return self.count_sorted(np.sort(self.statistic.of(draws)))

    def count_sorted(self, values: Column) -> Int[np.ndarray, " cuts+1"]:
        """Gives the same for values in ascending order, with NaN last."""
        with np.errstate(over="ignore", under="ignore"):
            limits = np.where(self.after, np.nextafter(self.edges, np.inf), self.edges)
        limits[-1] = np.nan
        return np.append(np.searchsorted(values, limits), len(values))

    def add(self, place: int, counts: Int[np.ndarray, " cuts+1"]) -> None:
        """Adds counts for a data set."""
        self.below[place] = self.below.get(place, 0) + counts

    def event(self, start: int, stop: int, outside: bool = False) -> Event:
        """Gives the event that the statistic is between two cuts, or is not."""
        lower, upper = float(self.edges[start]), float(self.edges[stop])
        closed = not self.after[start], bool(self.after[stop])
        text = self.texts.get(lower, "") if self.statistic.kind == "label" else ""
        return Event(self.statistic, lower, upper, closed, bool(outside), text)


def new_track(statistic: Statistic, before: np.ndarray, after: np.ndarray, texts: dict) -> Track:
    """Gives a track with cuts before and after these values, and around the infinities."""
    sides = [np.union1d(side, [-np.inf, np.inf]) + 0.0 for side in (before, after)]
    edges, is_after = np.concatenate(sides), np.repeat([False, True], [*map(len, sides)])
    order = np.lexsort((is_after, edges))
    return Track(statistic, edges[order], is_after[order], texts)


def fit_track(
    statistic: Statistic, pilots: Sequence[Draws], num_cuts: int, *, counted: bool = True
) -> Track:
    """Puts cuts at the quantiles, spikes and recurring values of each pilot, and counts them."""
    columns = [np.sort(statistic.of(pilot)) for pilot in pilots]
    finite = [
        each if np.isfinite(each[[0, -1]]).all() else each[np.isfinite(each)] for each in columns
    ]
    finite = [each for each in finite if len(each)] or [np.zeros(1)]
    if statistic.kind in _UNORDERED:
        before = after = _recurring(finite, 1 + (statistic.kind == "pattern"), _MOST_OUTCOMES)
    else:
        outcomes = _recurring(finite, RECURS, _MOST_RECURRING)
        count = max(4, num_cuts // len(finite))
        marks = (_marks(each, count, (at + 0.5) / len(finite)) for at, each in enumerate(finite))
        before = np.concatenate([outcomes, *marks])
        after = np.concatenate([outcomes, [each[-1] for each in finite]])
    if statistic.kind in _COMPUTED:
        before, after = (
            _coarsened(np.append(before, after), _resolution(statistic, pilots)),
            after[:0],
        )
    codes = before.tolist() if statistic.kind == "label" else []
    texts = {code: each.texts[code] for each in pilots for code in codes if code in each.texts}
    track = new_track(statistic, before, after, texts)
    for place, column in enumerate(columns if counted else ()):
        track.add(place, track.count_sorted(column))
    return track


def commonest(values: Column, fewest: int, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Gives the values of a sorted column that occur `fewest` times or more, and how often."""
    span = max(0, len(values) - fewest + 1)
    repeats = values[:span] == values[fewest - 1 :]
    repeats[1:] &= values[1:span] != values[: max(0, span - 1)]
    starts = np.flatnonzero(repeats)
    counts = np.searchsorted(values, values[starts], "right") - starts
    order = np.argsort(-counts, kind="stable")[:most]
    return values[starts[order]].astype(np.float64), counts[order]


def _recurring(columns: Sequence[Column], fewest: int, most: int) -> np.ndarray:
    """Takes each data set's commonest value first, then each one's second, and so on."""
    found = [commonest(column, fewest, most)[0] for column in columns]
    ranks = np.concatenate([np.arange(len(each)) for each in found])
    in_turn = np.concatenate(found)[np.argsort(ranks, kind="stable")]
    return np.array(list(dict.fromkeys(in_turn.tolist()))[: 4 * most])


def _marks(values: Column, count: int, phase: float) -> np.ndarray:
    """Gives the least value, quantiles, and the ends of the densest stretch."""
    steps = (2 * (np.arange(count) + phase) / count - 1) * _REACH
    places = [0, *(len(values) / (1 + np.exp(-np.sinh(steps)))).astype(int)]
    if len(values) > 8 * _SPIKE:
        with np.errstate(over="ignore"):
            widths = values[_SPIKE:] - values[:-_SPIKE]
        start = int(np.where(widths > 0, widths, np.inf).argmin())
        places += [start, start + _SPIKE]
    return values[places].astype(np.float64)


def _resolution(statistic: Statistic, pilots: Sequence[Draws]) -> float:
    """Gives a step well above the rounding errors of the outputs that a statistic combines.

    Finer cuts would look at low-order bits, on which even textbook mechanisms fail.
    """

    def typical(columns: Sequence[Column]) -> float:
        values = np.abs(np.concatenate([column[:256] for column in columns]))
        values = values[np.isfinite(values)]
        return float(np.quantile(values, 0.95)) if len(values) else 0.0

    entries = [[pilot.value(name)[:256] for pilot in pilots] for name in statistic.names]
    values = np.concatenate([column for each in entries for column in each])
    with np.errstate(over="ignore"):
        coarse = np.mean(values.astype(np.float32) == values) > 0.5 / len(entries)
    precision = float(np.finfo(np.float32 if coarse else np.float64).eps)
    size = typical([statistic.of(pilot) for pilot in pilots])
    if statistic.kind == "sum":
        size = sum(
            abs(w) * typical(each) for w, each in zip(statistic.weights, entries, strict=True)
        )
    return 10.0 ** math.ceil(
        math.log10(np.clip(_ROUNDING_ERRORS * precision * size, 1e-300, 1e300))
    )


def _coarsened(values: np.ndarray, step: float) -> np.ndarray:
    """Gives the odd multiples of half a step around each value, so round numbers are no cuts."""
    with np.errstate(all="ignore"):
        nearest = np.unique(np.rint(values / step))
        cuts = np.concatenate([nearest - 0.5, nearest + 0.5]) * step
    return np.array([float(f"{cut:.15g}") for cut in cuts])
