"""Faults found in real libraries, each beside its corrected twin.

A correct mechanism is accused at most once in 1,000 seeds here.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.stats import norm

import jaxtrust as jt
from benchmarks._dp_subjects import SUBJECTS
from jaxtrust.dp._linear import discriminants

OPTIONS = {"epsilon": 1.0, "alpha": 0.001, "num_samples": 1_000_000, "max_records": 2}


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
        {"epsilon": 8, "delta": 0.1, "num_samples": 4_000_000},
    ),
    "mean by a noisy count": (mean(True, True), math.inf, correct_mean, {}),
}


QUICK = {"NaN survives the clamp"}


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
    assert "output['pad']" in result.witness.event
    assert "output['padded']" in result.witness.event


def test_rounding_in_a_repeated_output_is_not_taken_for_a_leak():
    def mechanism(key, records):
        noisy = records.sum() + jax.random.laplace(key)
        return noisy, 3 * noisy + 0.1

    assert 0.9 < jt.dp.audit(mechanism, **OPTIONS).epsilon_lower_bound <= 1


@pytest.mark.slow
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

    assert 1.8 < jt.dp.audit(mechanism, **OPTIONS).epsilon_lower_bound <= 2  # each alone shows 1


def test_the_worst_pair_gets_its_own_weighted_sum():
    # Most pairs move along the first two axes, and the one that moves furthest along the third.
    shifts = np.array([*[(1, 0, 0), (0, 1, 0)] * 8, (0.2, 0, 2)])
    worst = discriminants(["a", "b", "c"], shifts, np.eye(3))[-1]
    assert (worst.names, worst.weights) == (("a", "c"), (0.1, 1))


def dp_sgd_step(clip_fn):
    """One noisy step of least squares on a batch padded to four rows, each made from a record."""

    def mechanism(key, records):
        rows = jnp.stack([3 * records, 4 * records], axis=1)
        rows = jnp.concatenate([rows, jnp.zeros((4 - len(records), 2))])
        gradients = jax.vmap(jax.grad(lambda w, x: (x @ w - 1) ** 2), (None, 0))(jnp.zeros(2), rows)
        return clip_fn(key, {"weights": gradients})

    return mechanism


def aggregate(key, gradients, clip=1.0, multiplier=3.74):
    step = optax.contrib.differentially_private_aggregate(clip, multiplier, key=key)
    return step.update(gradients, step.init(None))[0]


@pytest.mark.slow
def test_dp_sgd_with_and_without_a_clipping_bug():
    def each_coordinate(key, gradients):  # allows a norm of 2 * sqrt(2), with the noise for 1
        return aggregate(key, jax.tree.map(lambda g: g.clip(-2, 2), gradients), 1e3, 3.74e-3)

    options = OPTIONS | {"delta": 1e-5}
    assert jt.dp.audit(dp_sgd_step(each_coordinate), **options).violated
    assert 0.3 < jt.dp.audit(dp_sgd_step(aggregate), **options).epsilon_lower_bound <= 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["NoisyMax3", "OneTimeRAPPOR"])
def test_benchmark_mechanisms_are_bounded_near_their_true_epsilon(name):
    subject = SUBJECTS[name]
    inputs = {"neighbours": subject.neighbours, "num_queries": subject.num_queries}
    result = jt.dp.audit(subject.mechanism, **OPTIONS | {"epsilon": 0.1}, **inputs)
    assert 0.7 * subject.at_most < result.epsilon_lower_bound <= subject.at_most


@pytest.mark.slow
@pytest.mark.parametrize(("epsilon", "overspend"), [(math.log(3), 1.05), (0.1, 1.2)])
def test_a_small_overspend_is_refuted_with_the_classic_tests_draws(epsilon, overspend):
    """Each is missed about once in 20 seeds at most."""
    mechanism = laplace(jnp.sum, 0.5 / (overspend * epsilon))
    options = {"epsilon": epsilon, "bounds": (-0.5, 0.5), "num_samples": 4_000_000}
    assert any(jt.dp.audit(mechanism, **options, seed=seed).violated for seed in range(2))
