"""The most telling events of a pair of data sets, from their histograms.

Nothing here bears on the error rate: whatever is chosen is then tested on fresh draws.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxtrust.dp._bounds import cautious_ratio, excess
from jaxtrust.dp._events import Event
from jaxtrust.dp._grid import Grid

# In standard errors. Intervals far outnumber tails, so the best of them is luckier.
_TAIL_MARGIN = 3.0
_INTERVAL_HANDICAP = 0.5


class Candidate(NamedTuple):
    """An ordered pair, and an event that may be too likely on its first data set."""

    score: float
    pair: tuple[int, int]
    event: Event


class Ranking(NamedTuple):
    """Each pair's best candidate in each direction, best first, by two measures.

    Attributes:
        by_excess: Likeliest to refute the claim.
        by_ratio: Likeliest to give a high bound, whether or not the claim holds.
    """

    by_excess: list[Candidate]
    by_ratio: list[Candidate]


class _Ranges(NamedTuple):
    """Events as bins from `starts` up to `stops`, followed by their complements."""

    starts: Int[np.ndarray, " ranges"]
    stops: Int[np.ndarray, " ranges"]
    handicaps: np.ndarray

    def counts(self, running: Int[np.ndarray, " bins"]) -> Int[np.ndarray, " events"]:
        inside = running[self.stops - 1] - running[self.starts - 1]
        return np.concatenate([inside, running[-1] - inside])


def rank(
    grid: Grid,
    histograms: Int[np.ndarray, "datasets statistics bins"],
    pairs: list[tuple[int, int]],
    *,
    epsilon: float,
    delta: float,
) -> Ranking:
    """Scores every tail, interval and single outcome, and their complements, on every pair."""
    best: tuple[dict[tuple[int, int], Candidate], ...] = ({}, {})
    for statistic in range(len(grid.edges)):
        running = histograms[:, statistic].cumsum(axis=-1)
        for one, other in pairs:
            ranges = _ranges(np.union1d(grid.cuts[one][statistic], grid.cuts[other][statistic]))
            counts = {place: ranges.counts(running[place]) for place in (one, other)}
            margin = _TAIL_MARGIN + ranges.handicaps
            for pair in ((one, other), (other, one)):
                totals = int(running[pair[0], -1]), int(running[pair[1], -1])
                sides = counts[pair[0]], counts[pair[1]], totals
                measures = (
                    excess(*sides, epsilon=epsilon, delta=delta) - ranges.handicaps,
                    cautious_ratio(*sides, delta=delta, margin=margin),
                )
                for found, scores in zip(best, measures, strict=True):
                    top = int(scores.argmax())
                    if pair not in found or scores[top] > found[pair].score:
                        event = _event(grid, statistic, ranges, top)
                        found[pair] = Candidate(float(scores[top]), pair, event)
    return Ranking(*(sorted(found.values(), key=lambda each: -each.score) for found in best))


def _ranges(cuts: Int[np.ndarray, " cuts"]) -> _Ranges:
    starts, stops = (cuts[side] for side in np.triu_indices(len(cuts), 1))
    single = (stops - starts == 1) & (starts % 2 == 1)
    simple = single | (starts == cuts[0]) | (stops == cuts[-1])
    # Ties go to the earliest, so the events that are plainest to word come first.
    order = np.lexsort((starts - stops, ~single))
    handicaps = np.where(simple, 0.0, _INTERVAL_HANDICAP)[order]
    return _Ranges(starts[order], stops[order], np.tile(handicaps, 2))


def _event(grid: Grid, statistic: int, ranges: _Ranges, index: int) -> Event:
    outside, place = divmod(index, len(ranges.starts))
    start, stop = int(ranges.starts[place]), int(ranges.stops[place])
    lower, upper = (float(grid.edges[statistic, (cut - 1) // 2]) for cut in (start, stop))
    width = grid.weights.shape[1]
    weights = (
        np.arange(width) == statistic if statistic < width else grid.weights[statistic - width]
    )
    closed = start % 2 == 1, stop % 2 == 0
    return Event(tuple(weights.astype(float).tolist()), lower, upper, closed, bool(outside))
