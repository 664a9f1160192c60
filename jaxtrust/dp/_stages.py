"""Screen, resample and confirm: a wide search, and then a test that the search cannot bias."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxtrust.core import warn
from jaxtrust.dp._bounds import epsilon_lower_bound
from jaxtrust.dp._grid import Grid, fit_grid
from jaxtrust.dp._neighbours import Neighbours
from jaxtrust.dp._programs import hidden_randomness
from jaxtrust.dp._ranking import Candidate, rank
from jaxtrust.dp._sampling import Sampler, Stream, stream
from jaxtrust.dp._scores import learn_weights
from jaxtrust.dp._witness import Witness, count_event

_LARGEST_PILOT = 2**15
_PILOT_VALUES = 2**17
_KEPT_BY_EXCESS = 16
_KEPT_BY_RATIO = 4


class Finding(NamedTuple):
    """A confirmed bound, its evidence, the draws that it took, and notes for the result."""

    epsilon_lower_bound: float
    witness: Witness
    num_samples: int
    notes: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Search:
    """One audit's settings. Half of the draws screen, a quarter resample, and a quarter confirm."""

    sampler: Sampler
    neighbours: Neighbours
    epsilon: float
    delta: float
    alpha: float
    num_samples: int
    seed: int

    def run(self) -> Finding:
        """Goes through the stages."""
        datasets, pairs = self.neighbours
        each = self.num_samples // 2 // len(datasets)
        width = self.sampler.programs[0].num_outputs
        pilot_size = min(each // 4, _LARGEST_PILOT, _PILOT_VALUES // width)
        grid, notes = self._pilot(pilot_size)

        everything = self._streams("screen", range(len(datasets)))
        histograms = self.sampler.tally(everything, each - pilot_size, grid.histograms)
        screened = rank(grid, histograms, pairs, epsilon=self.epsilon, delta=self.delta)

        kept = screened.by_excess[:_KEPT_BY_EXCESS] + screened.by_ratio[:_KEPT_BY_RATIO]
        pairs = sorted({(max(candidate.pair), min(candidate.pair)) for candidate in kept})
        places = sorted({place for pair in pairs for place in pair})
        more = self.num_samples // 4 // len(places)
        histograms[places] += self.sampler.tally(
            self._streams("resample", places), more, grid.histograms
        )
        refitted = rank(grid, histograms, pairs, epsilon=self.epsilon, delta=self.delta)

        found = self._confirm(refitted.by_ratio[0], refitted.by_excess[0])
        used = found.num_samples + int(histograms[:, 0].sum()) + pilot_size * len(datasets)
        return found._replace(num_samples=used, notes=notes + found.notes)

    def _streams(self, stage: str, places: Sequence[int]) -> list[Stream]:
        datasets = self.neighbours.datasets
        return [stream(datasets[at], seed=self.seed, stage=stage, index=at) for at in places]

    def _pilot(self, size: int) -> tuple[Grid, tuple[str, ...]]:
        sources = self._streams("pilot", range(len(self.neighbours.datasets)))
        pilots = self.sampler.collect(sources, size)
        (again,) = self.sampler.collect(sources[-1:], size)
        if not np.allclose(again, pilots[-1], atol=0, rtol=1e-3, equal_nan=True):
            raise hidden_randomness()
        dtypes = {dtype for program in self.sampler.programs.values() for dtype in program.dtypes}
        narrow = all(dtype.itemsize < 4 or dtype == jnp.float32 for dtype in dtypes)
        weights = learn_weights(pilots, self.neighbours.pairs)
        return fit_grid(pilots, weights, np.float32 if narrow else np.float64), _doubts(pilots)

    def _confirm(self, *candidates: Candidate) -> Finding:
        finalists = list({(each.pair, each.event): each for each in candidates})
        size, alpha = self.num_samples // 8 // len(finalists), self.alpha / len(finalists)
        findings = []
        for (one, other), event in finalists:
            pair = self.neighbours.datasets[one], self.neighbours.datasets[other]
            counts = count_event(self.sampler, pair, event, size, seed=self.seed)
            bound = epsilon_lower_bound(*counts, size, delta=self.delta, alpha=alpha)
            findings.append(
                (bound, Witness(pair, str(event), counts, size, alpha, self.seed, event))
            )
        bound, witness = max(findings, key=lambda finding: finding[0])
        return Finding(bound, witness, 2 * size * len(finalists), self._reach(size, alpha))

    def _reach(self, size: int, alpha: float) -> tuple[str, ...]:
        most = epsilon_lower_bound(size, 0, size, delta=self.delta, alpha=alpha)
        if most > self.epsilon:
            return ()
        message = (
            f"These draws can show an epsilon of {most:.3g} at most, so no mechanism could have "
            f"failed a claim of {self.epsilon:g}. Raise `num_samples`, or test the mechanism at a "
            "smaller epsilon."
        )
        return (warn(message),)


def _doubts(pilots: list[np.ndarray]) -> tuple[str, ...]:
    def repeats(rows: np.ndarray, row: np.ndarray) -> bool:
        return np.array_equal(rows, np.broadcast_to(row, rows.shape), equal_nan=True)

    if not all(repeats(pilot, pilot[0]) for pilot in pilots):
        return ()
    if all(repeats(pilot, pilots[0][0]) for pilot in pilots):
        message = (
            "The mechanism gave one and the same output for every key and data set in the pilot, "
            "so this audit may have tested nothing. Check that it uses `key` and `records`, and "
            "that 0 to 4 records within `bounds` are enough for it to answer."
        )
        return (warn(message),)
    return (
        "The mechanism seems to ignore its key: on each data set, every pilot draw gave the same "
        "output. Draw its noise from `key`.",
    )
