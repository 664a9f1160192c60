import itertools
import json
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import jaxtrust as jt
from jaxtrust.core import on_accelerator
from jaxtrust.dp import _sampling, _stages
from jaxtrust.dp._neighbours import add_or_remove
from jaxtrust.dp._programs import trace
from jaxtrust.dp._sampling import Sampler

FEW = 100_000


def noisy_sum(key, records):
    """Its true epsilon is exactly 1 for records in [0, 1]."""
    return records.sum() + jax.random.laplace(key)


@pytest.fixture(scope="module")
def refuted():
    return jt.dp.audit(noisy_sum, epsilon=0.9, num_samples=2_000_000)


def test_the_witness_matches_the_laplace_distribution(refuted):
    witness, rule = refuted.witness, refuted.witness.rule
    assert 0.9 < refuted.epsilon_lower_bound <= 1
    assert 1_990_000 < refuted.num_samples <= 2_000_000
    for records, count in zip(witness.pair, witness.counts, strict=True):
        inside = np.diff(stats.laplace.cdf([rule.lower, rule.upper], records.sum()))[0]
        chance = 1 - inside if rule.outside else inside
        assert stats.binomtest(count, witness.num_samples, chance).pvalue > 0.001


def test_a_saved_witness_replays(refuted, tmp_path):
    loaded = jt.load_result(refuted.save(tmp_path / "dp.json"))
    assert loaded.to_dict() == refuted.to_dict()
    assert json.loads((tmp_path / "dp.json").read_text())["violated"] is True
    assert loaded.witness.replay(noisy_sum) == refuted.witness.counts
    fresh = loaded.witness.replay(noisy_sum, seed=1)
    assert fresh != refuted.witness.counts
    assert fresh[0] > math.exp(0.9) * fresh[1]
    with pytest.raises(jt.InputError, match="shape"):
        loaded.witness.replay(lambda key, records: jnp.zeros(2))


def test_words_and_plot(refuted):
    passed = jt.dp.audit(noisy_sum, epsilon=2, num_samples=FEW)
    assert refuted.summary().startswith("Violation found")
    assert f"{refuted.witness.event} in {refuted.witness.counts[0]:,} of" in refuted.summary()
    assert "not a proof" in passed.summary()
    assert 0.8 < passed.epsilon_lower_bound <= 1
    for result in (refuted, passed):
        assert "private" not in result.summary().lower()
        heights = [bar.get_height() for bar in result.plot(Figure().add_subplot()).patches]
        assert heights == [count / result.witness.num_samples for count in result.witness.counts]


@pytest.mark.slow
def test_false_alarms_on_a_tight_claim_stay_within_alpha():
    """Even at a true rate of 0.2, more than 15 of 40 has a chance of 0.003."""
    neighbours = add_or_remove((0, 1), np.dtype(np.float32), nan_records=False)
    examples = {len(records): records for records in neighbours.datasets}
    sampler = Sampler({n: trace(noisy_sum, each) for n, each in examples.items()}, lambda _: None)
    searches = (_stages.Search(sampler, neighbours, 1, 0, 0.2, 40_000, seed) for seed in range(40))
    bounds = np.array([search.run().epsilon_lower_bound for search in searches])
    assert (bounds > 1).sum() <= 15
    assert np.median(bounds) > 0.8


def test_no_draw_is_used_twice_and_alpha_is_shared(monkeypatch):
    tallied, real = [], Sampler.tally

    def spy(self, sources, *rest):
        tallied.append({source.name for source in sources})
        return real(self, sources, *rest)

    monkeypatch.setattr(Sampler, "tally", spy)
    result = jt.dp.audit(noisy_sum, epsilon=2, num_samples=FEW)
    screen, resample, *confirms = tallied
    assert len(screen | resample | confirms[0]) == len(screen) + len(resample) + 2
    assert result.witness.alpha == 0.05 / len(confirms) == 0.025


def test_one_compilation_a_length_and_none_for_new_settings(traces):
    def mechanism(key, records):
        return records.sum() + 1.25 * jax.random.laplace(key)

    jt.dp.audit(mechanism, epsilon=1, num_samples=FEW)
    assert traces.count("_draw") == 5
    traces.clear()
    jt.dp.audit(mechanism, epsilon=2, delta=0.1, bounds=(-3, 2), num_samples=3 * FEW, seed=5)
    assert not {"_draw", "_histograms"} & set(traces)


def test_a_mechanism_that_was_changed_is_not_tested_as_it_was():
    state = {"weights": jnp.zeros(5000)}

    def mechanism(key, records):
        return jax.random.bernoulli(key, 0.5 + state["weights"][2500] * (len(records) % 2))

    def share_of_ones():
        source = _sampling.stream(np.ones(1, np.float32), seed=0, stage="pilot", index=0)
        sampler = Sampler({1: trace(mechanism, source.records)}, lambda _: None)
        return sampler.collect([source], 10_000)[0].mean()

    assert share_of_ones() == pytest.approx(0.5, abs=0.025)  # five standard errors
    state["weights"] = state["weights"].at[2500].set(0.49)
    assert share_of_ones() == pytest.approx(0.99, abs=0.005)


def test_the_seed_alone_decides_the_result(monkeypatch):
    # An accelerator's chunk is a million draws, nearly all of which would be thrown away here.
    monkeypatch.setattr(
        _sampling, "batch_size_for", lambda *_, **__: 2**12 if on_accelerator() else 2**15
    )

    def run(form, seed):
        monkeypatch.setenv("JAXTRUST_KERNELS", form)
        return jt.dp.audit(noisy_sum, epsilon=1, num_samples=FEW, seed=seed).summary()

    assert run("cpu", 0) == run("accelerator", 0) != run("cpu", 1)


def test_large_integers_are_told_apart_without_changing_the_users_dtypes():
    seen = set()

    def mechanism(key, records):
        seen.add((records.dtype.name, jax.config.jax_enable_x64))
        return jnp.int32(2**30 + len(records))

    result = jt.dp.audit(mechanism, epsilon=1, num_samples=FEW)
    assert result.violated
    assert "ignore its key" in result.summary()
    assert seen == {("float32", False)}


def test_records_are_doubles_in_64_bit_mode():
    with jax.enable_x64(True):
        result = jt.dp.audit(
            lambda key, records: 1 + 1e-12 * records.sum(), epsilon=1, num_samples=FEW
        )
    assert result.violated
    assert result.witness.pair[0].dtype == np.float64


def test_infinity_is_an_outcome():
    def mechanism(key, records):
        return jnp.where(jax.random.bernoulli(key, 0.1 + 0.4 * (len(records) > 2)), jnp.inf, 0)

    result = jt.dp.audit(mechanism, epsilon=1, num_samples=FEW)
    assert result.witness.event == "the output is exactly inf"
    assert 1 < result.epsilon_lower_bound <= math.log(5)


@pytest.mark.parametrize(
    ("mechanism", "words"),
    [
        (lambda key, records: records + 1, "shape (1,)"),
        (lambda key, records: {f"of {len(records)}": 0.0}, "'of 1'"),
        (lambda key, records: records.max(), "raises an exception for the records []"),
    ],
)
def test_a_telling_shape_or_exception_is_a_violation(mechanism, words, tmp_path):
    result = jt.load_result(jt.dp.audit(mechanism, epsilon=100).save(tmp_path / "dp.json"))
    assert result.figures() == {"violated": True, "epsilon_lower_bound": math.inf}
    assert words in result.summary()
    assert result.witness.replay(mechanism) == (1, 0)
    assert result.witness.replay(noisy_sum) == (0, 0)
    assert len(result.plot(Figure().add_subplot()).patches) == 2


RNG = np.random.default_rng(0)


def through_a_callback(key, records):
    shape = jax.ShapeDtypeStruct((), np.float32)
    return jax.pure_callback(lambda: np.float32(RNG.laplace()), shape, vmap_method="sequential")


@pytest.mark.parametrize(
    ("mechanism", "message"),
    [
        (lambda key, records: 1.0 if records.sum() > 0 else 0.0, "cannot be traced"),
        (lambda key, records: np.asarray(records).sum(), "cannot be traced"),
        (lambda key, records: records[records > 0].sum(), "cannot be traced"),
        (lambda key, records: "yes", "cannot be traced"),
        (lambda key, records: records.sum() + RNG.laplace(), "same key"),
        (through_a_callback, "same key"),
        (lambda records: records.sum(), r"mechanism\(key, records\)"),
        (lambda key, records: None, "real numbers"),
        (lambda key, records: key, "real numbers"),
        (lambda key, records: 1j * records.sum(), "real numbers"),
        (lambda key, records: jnp.zeros(1000), "1 to 256"),
        (3, "must be a function"),
    ],
)
def test_what_cannot_be_sampled_is_explained(mechanism, message):
    with pytest.raises(jt.InputError, match=message):
        jt.dp.audit(mechanism, epsilon=1, num_samples=FEW)


def test_an_audit_that_could_not_have_failed_warns():
    with pytest.warns(jt.JaxtrustWarning, match="tested nothing"):
        jt.dp.audit(lambda key, records: jnp.nan, epsilon=1, num_samples=FEW)
    with pytest.warns(jt.JaxtrustWarning, match="no mechanism could have failed"):
        assert jt.dp.audit(noisy_sum, epsilon=1000, num_samples=FEW).notes


@pytest.mark.parametrize(
    "option",
    [
        {"epsilon": -1},
        {"epsilon": math.nan},
        {"delta": 1},
        {"alpha": 0},
        {"bounds": (1, 0)},
        {"bounds": (0, math.inf)},
        {"bounds": (1, 1 + 1e-9)},
        {"bounds": 1},
        {"num_samples": 0},
        {"num_samples": 10**12},
        {"seed": -1},
    ],
)
def test_bad_options_are_named(option):
    with pytest.raises(jt.InputError, match=next(iter(option))):
        jt.dp.audit(noisy_sum, **{"epsilon": 1, **option})


@pytest.mark.parametrize("source", ["numpy", "python", "own"])
def test_a_biased_coin_from_elsewhere_is_refused_and_not_accused(source):
    # Randomised response that flips too seldom for two traces of each length to differ.
    flips = itertools.cycle([False] * 20 + [True])
    flip_fn = {
        "numpy": lambda: np.random.random() < 1e-9,  # noqa: NPY002
        "python": lambda: random.random() < 1e-9,
        "own": lambda: next(flips),
    }[source]
    with pytest.raises(jt.InputError, match="same key"):
        jt.dp.audit(lambda key, records: (len(records) > 0) ^ flip_fn(), epsilon=3, num_samples=FEW)


def test_the_users_own_container_is_not_taken_for_a_changing_shape():
    @jax.tree_util.register_pytree_node_class
    class Release:
        def __init__(self, value):
            self.value = value + 0.0

        def tree_flatten(self):
            return (self.value,), None

        @classmethod
        def tree_unflatten(cls, _, leaves):
            release = object.__new__(cls)
            (release.value,) = leaves
            kept.append(release)  # so that no two share an address
            return release

    kept = []
    result = jt.dp.audit(lambda *args: Release(noisy_sum(*args)), epsilon=2, num_samples=FEW)
    assert 0.8 < result.epsilon_lower_bound <= 1
