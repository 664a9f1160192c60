"""Faults found in real libraries, each beside its corrected twin.

A correct mechanism is accused at most once in 1,000 seeds here.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

import jaxtrust as jt
from jaxtrust.dp._scores import learn_weights

OPTIONS = {"epsilon": 1.0, "alpha": 0.001, "num_samples": 2_000_000}


def laplace(statistic_fn, scale):
    def mechanism(key, records):
        value = jnp.asarray(statistic_fn(records), jnp.float32)
        return value + scale * jax.random.laplace(key, value.shape)

    return mechanism


def gaussian_count(sigma):
    return lambda key, records: len(records) + sigma * jax.random.normal(key)


def squares(records):
    return (records**2).sum()


def sum_and_count(records):
    return jnp.stack([records.sum(), len(records)])


def mean(noisy_divisor, noisy_scale):
    """DP-Auditorium's means, whose noise depends on the count or on a noisy count."""

    def mechanism(key, records):
        count_noise, noise = jax.random.laplace(key, (2,))
        count = jnp.float32(len(records))
        noisy = count + 2 * count_noise
        budget = 0.5 if noisy_divisor or noisy_scale else 1.0
        scale = jnp.maximum(1e-12, 1 / (budget * (noisy if noisy_scale else count)))
        return records.sum() / (noisy if noisy_divisor else count) + scale * noise

    return mechanism


def correct_mean(key, records):
    count_noise, noise = jax.random.laplace(key, (2,))
    return (records.sum() + 2 * noise) / jnp.maximum(1, len(records) + 2 * count_noise)


# The faulty mechanism, its true epsilon, its twin, and the options that differ.
FAULTS = {
    "one bound ignored": (laplace(squares, 1), 4, laplace(squares, 4), {"bounds": (-1, 2)}),
    "NaN survives the clamp": (
        laplace(lambda records: records.clip(0, 1).sum(), 1),
        math.inf,
        laplace(lambda records: jnp.nansum(records.clip(0, 1)), 1),
        {"nan_records": True},
    ),
    "scale upside down": (laplace(len, 0.5), 2, laplace(len, 2), {"epsilon": 0.5}),
    "budget spent twice": (laplace(sum_and_count, 1), 2, laplace(sum_and_count, 2), {}),
    "noise for proportions": (laplace(len, 0.25), 4, laplace(len, 1), {}),
    "Gaussian formula beyond its range": (
        gaussian_count(0.28094),
        10.1,
        gaussian_count(0.32146),
        {"epsilon": 8, "delta": 0.1, "num_samples": 20_000_000},
    ),
    "mean by a noisy count": (mean(True, True), math.inf, correct_mean, {}),
}


QUICK = {"NaN survives the clamp", "mean by a noisy count"}


@pytest.mark.parametrize(
    "fault",
    [pytest.param(fault, marks=() if fault in QUICK else pytest.mark.slow) for fault in FAULTS],
)
def test_the_fault_is_refuted_and_its_twin_is_not(fault):
    faulty, true_epsilon, twin, options = FAULTS[fault]
    found = jt.dp.audit(faulty, **OPTIONS | options)
    assert found.violated
    assert found.epsilon_lower_bound <= true_epsilon
    assert not jt.dp.audit(twin, **OPTIONS | options).violated


@pytest.mark.slow
@pytest.mark.parametrize("variant", [(False, False), (True, False), (False, True)])
def test_the_other_means_are_refuted(variant):
    assert jt.dp.audit(mean(*variant), **OPTIONS).violated


def test_the_gaussian_fault_has_the_true_epsilon_listed():
    def delta(epsilon, sigma=0.28094):
        tails = (
            norm.cdf(1 / (2 * sigma) - epsilon * sigma),
            norm.cdf(-1 / (2 * sigma) - epsilon * sigma),
        )
        return tails[0] - math.exp(epsilon) * tails[1]

    assert delta(8) == pytest.approx(0.2358, abs=1e-4)
    assert delta(10.1) < 0.1 < delta(10.0)


def test_noise_shared_between_outputs_is_refuted():
    def mechanism(key, records):
        noise = 100 * jax.random.laplace(key)
        return {"padded": records.sum() + noise, "pad": noise}

    result = jt.dp.audit(mechanism, **OPTIONS)
    assert result.epsilon_lower_bound > 8
    assert "output[0]" in result.witness.event
    assert "output[1]" in result.witness.event


def test_rounding_in_a_repeated_output_is_not_taken_for_a_leak():
    def mechanism(key, records):
        noisy = records.sum() + jax.random.laplace(key)
        return noisy, 3 * noisy + 0.1

    assert 0.9 < jt.dp.audit(mechanism, **OPTIONS).epsilon_lower_bound <= 1


def test_a_rare_exact_answer_is_refuted_unless_delta_covers_it():
    def mechanism(key, records):
        noise_key, slip_key = jax.random.split(key)
        slips = jax.random.bernoulli(slip_key, 0.003)
        return records.sum() + jnp.where(slips, 0, jax.random.laplace(noise_key))

    result = jt.dp.audit(mechanism, **OPTIONS)
    assert result.violated
    assert "is exactly" in result.witness.event
    assert not jt.dp.audit(mechanism, **OPTIONS, delta=0.003).violated


def test_padding_does_not_hide_a_budget_spent_twice():
    def mechanism(key, records):
        return laplace(sum_and_count, 1)(key, records), jnp.array([jnp.nan, jnp.inf])

    assert 1.3 < jt.dp.audit(mechanism, **OPTIONS).epsilon_lower_bound <= 2  # each alone shows 1


def test_the_worst_pair_gets_its_own_weighted_sum():
    # Most pairs move along the first two axes, and the one that moves furthest along the third.
    means = [(0, 0, 0), *[(1, 0, 0), (0, 1, 0)] * 8, (0, 0, 2)]
    rng = np.random.default_rng(0)
    pilots = [rng.normal(mean, size=(5000, 3)) for mean in means]
    weights = learn_weights(pilots, [(place, 0) for place in range(1, len(means))])
    np.testing.assert_allclose(weights[-1], [0, 0, 1], atol=0.05)
