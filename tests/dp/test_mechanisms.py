"""The reference mechanisms against closed forms. Each check fails for one seed in 1,000."""

import math

import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxtrust as jt
from jaxtrust.dp import mechanisms

RECORDS = np.array([0.1, 0.9, 7, np.nan], np.float32)


def draws(mechanism):
    keys = jax.random.split(jax.random.key(0), 20_000)
    return np.asarray(jax.jit(jax.vmap(mechanism, (0, None)))(keys, RECORDS))


@pytest.mark.parametrize(
    ("mechanism", "distribution"),
    [
        (mechanisms.bounded_sum(2, (-3, 1)), stats.laplace(2, 1.5)),
        (mechanisms.gaussian(8, 0.1), stats.norm(2, 0.32146)),
    ],
)
def test_continuous_noise(mechanism, distribution):
    outputs = draws(mechanism)
    assert outputs.dtype == np.float64
    assert len(np.unique(outputs)) == len(outputs)
    assert stats.kstest(outputs, distribution.cdf).pvalue > 0.001
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("mechanism", "outcome", "chance"),
    [
        (mechanisms.count(1), 3, 1 - math.exp(-0.5)),
        (mechanisms.exponential(1), 1, special.softmax([1, 0, 2])[2]),
        (mechanisms.randomised_response(math.log(3)), True, 0.75),
    ],
)
def test_discrete_outcomes(mechanism, outcome, chance):
    assert stats.binomtest(int((draws(mechanism) == outcome).sum()), 20_000, chance).pvalue > 0.001


def test_the_mean_tends_to_that_of_the_clamped_records():
    np.testing.assert_allclose(draws(mechanisms.mean(1e5)), 2 / 3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", mechanisms.__all__)
def test_each_keeps_its_claim_and_not_half_of_it(name):
    claim = {"epsilon": 1.0, "delta": 0.05} if name == "gaussian" else {"epsilon": 1.0}
    options = {"max_records": 2, "nan_records": True, "num_samples": 1_000_000}
    result = jt.dp.assert_private(getattr(mechanisms, name)(**claim), **claim, **options)
    assert result.epsilon_lower_bound > 0.5


@pytest.mark.parametrize(
    "build_fn",
    [
        lambda: mechanisms.count(0),
        lambda: mechanisms.mean(1, (1, 0)),
        lambda: mechanisms.gaussian(1, 1),
        lambda: mechanisms.exponential(1, []),
    ],
)
def test_bad_parameters_are_refused(build_fn):
    with pytest.raises(jt.InputError):
        build_fn()
