import math

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from jaxtrust.dp._bounds import epsilon_lower_bound
from jaxtrust.dp._events import Event
from jaxtrust.dp._grid import fit_grid
from jaxtrust.dp._neighbours import add_or_remove
from jaxtrust.dp._programs import trace
from jaxtrust.dp._ranking import _event, _ranges
from jaxtrust.dp._sampling import Sampler, stream

FLOAT32 = np.dtype(np.float32)


@pytest.mark.parametrize(
    ("count", "other", "total", "delta", "expected"),
    [
        (5000, 1500, 10**4, 0, 1.137512),
        (5000, 1500, 10**4, 0.1, 0.909332),
        (100, 0, 10**4, 0, 3.094679),
        (10**6, 0, 10**6, 0, 12.510186),
        (100, 0, 10**4, 0.1, 0),
        (0, 0, 10**4, 0, 0),
    ],
)
def test_reference_bounds(count, other, total, delta, expected):
    bound = epsilon_lower_bound(count, other, total, delta=delta, alpha=0.05)
    assert bound == pytest.approx(expected, abs=1e-6)


def test_the_bound_keeps_its_error_rate_by_exact_enumeration():
    counts = np.arange(41)
    bounds = np.array(
        [[epsilon_lower_bound(k, j, 40, delta=0, alpha=0.2) for j in counts] for k in counts]
    )
    for p, q in [(0.5, 0.5), (0.5, 0.2), (0.9, 0.3), (0.2, 0.1)]:
        chances = np.outer(stats.binom.pmf(counts, 40, p), stats.binom.pmf(counts, 40, q))
        assert 0 < chances[bounds > math.log(p / q)].sum() <= 0.2


VALUES = st.floats(width=32, allow_subnormal=False) | st.sampled_from([0.0, -0.0, 1.0, math.nan])


@given(arrays(np.float32, (64, 1), elements=VALUES), arrays(np.float32, (64, 1), elements=VALUES))
def test_histograms_agree_with_each_event_counted_directly(pilot, draws):
    draws = np.concatenate([pilot, draws])
    grid = fit_grid([pilot.astype(float)], np.zeros((0, 1)), np.float32)
    running = np.cumsum(grid.histograms([draws], 100)[0])
    ranges = _ranges(grid.cuts[0][0])
    for index, count in enumerate(ranges.counts(running)):
        assert _event(grid, 0, ranges, index).holds(draws[:100].astype(float)).sum() == count


@pytest.mark.parametrize(
    ("event", "words"),
    [
        (Event((1,), 2, math.inf, (True, True), False), "the output is at least 2"),
        (Event((1,), 0, 0.5, (False, False), False), "the output is above 0 and below 0.5"),
        (Event((1,), -5, 5, (True, False), True), "the output is below -5, at least 5 or NaN"),
        (Event((1,), -math.inf, math.inf, (True, True), True), "the output is NaN"),
        (Event((0, 1), math.inf, math.inf, (True, True), False), "output[1] is exactly inf"),
        (Event((1, -0.5), 3, 3, (True, True), True), "output[0] - 0.5 * output[1] is not 3"),
    ],
)
def test_events_in_words(event, words):
    assert str(event) == words


@given(st.floats(-1e6, 1e6), st.floats(1, 1e6), st.booleans())
def test_neighbours_stay_in_bounds_and_differ_by_one_record(low, width, nan_records):
    datasets, pairs = add_or_remove((low, low + width), FLOAT32, nan_records=nan_records)
    records = np.concatenate(datasets).astype(float)
    assert np.isnan(records).any() == nan_records
    assert low <= np.nanmin(records) < np.nanmax(records) <= low + width
    assert {len(each) for each in datasets} == {0, 1, 2, 3, 4}
    for one, other in pairs:
        shorter = (np.delete(datasets[one], at) for at in range(len(datasets[one])))
        assert any(np.array_equal(each, datasets[other], equal_nan=True) for each in shorter)


def test_streams_are_uniform_and_independent(kernel_form):
    """Each of the checks fails for about one seed in 1,000."""
    records = np.zeros(0, np.float32)
    sampler = Sampler({0: trace(lambda key, _: jax.random.uniform(key), records)}, lambda _: None)
    names = [(0, "screen", 0), (0, "screen", 1), (0, "confirm", 0), (1, "screen", 0)]
    sources = [stream(records, seed=seed, stage=stage, index=at) for seed, stage, at in names]
    draws = np.hstack(sampler.collect(sources, 100_000))
    assert stats.kstest(draws.ravel(), "uniform").pvalue > 0.001
    lagged = np.c_[draws, np.roll(draws[:, 0], 1), np.roll(draws[:, 0], 2**15)]
    assert np.abs(np.corrcoef(lagged.T) - np.eye(6)).max() < 4 / math.sqrt(len(draws))
