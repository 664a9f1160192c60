"""Signals, scores and the shadows' design, against SciPy, plain loops and published figures."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import jaxtrust as jt
from jaxtrust.privacy import _scores
from jaxtrust.privacy._attack import measure
from jaxtrust.privacy._shadows import Shadows, deal_rows, drop_diverged
from jaxtrust.privacy._signals import Signals, logits_of, read_signals


def signals(log_odds):
    return Signals(np.asarray(log_odds, float), np.asarray(log_odds) > 0)


def random_shadows(num_shadows, size=30):
    rng = np.random.default_rng(0)
    rows = deal_rows(rng, size, 0, num_shadows=num_shadows, train_size=size // 2)
    trained_on = np.stack([np.isin(np.arange(size), line) for line in rows])
    values = rng.normal(3 * trained_on + 1, 2 - trained_on)
    return signals(rng.normal(2, 2, size)), Shadows(signals(values), trained_on)


def test_signals_match_scipy_and_do_not_saturate():
    logits, y = np.random.default_rng(0).normal(size=(50, 4)), np.arange(50) % 4
    p = special.softmax(logits, axis=1)[np.arange(50), y]
    np.testing.assert_allclose(read_signals(logits, y).log_odds, special.logit(p))
    np.testing.assert_allclose(read_signals(logits, y).loss, -np.log(p))
    sure = np.array([[20, 0], [30, 0], [900, 0], [2000, 0]], np.float32)
    assert _scores.loss(read_signals(sure, np.zeros(4, int))).tolist() == [20, 30, 900, 2000]


def test_a_masked_class_is_usable_and_nan_is_not():
    logits = np.array([[1, -np.inf], [-np.inf, 1], [np.nan, 0], [np.inf, 0], [-np.inf, -np.inf]])
    found = read_signals(logits, np.zeros(5, int))
    assert found.log_odds[0] == -found.log_odds[1] > 50
    assert np.isnan(found.log_odds[2:]).all()
    assert found.correct.tolist() == [True, False, False, False, False]


@pytest.mark.parametrize("num_shadows", [4, 16, 64])
def test_lira_matches_normal_densities(num_shadows):
    target, shadows = random_shadows(num_shadows)
    densities = []
    for mask in (shadows.trained_on, ~shadows.trained_on):
        values = np.array([shadows.signals.log_odds[mask[:, i], i] for i in range(30)])
        variance = values.var(axis=1, ddof=1)
        spread = np.sqrt(variance if num_shadows >= 64 else variance.mean())
        densities.append(stats.norm.logpdf(target.log_odds, values.mean(axis=1), spread))
    np.testing.assert_allclose(_scores.lira(target, shadows), densities[0] - densities[1])


def test_rmia_ranks_as_the_share_of_a_population_does():
    target, shadows = random_shadows(8)
    ratio = special.expit(target.log_odds) / special.expit(shadows.signals.log_odds).mean(axis=0)
    shares = (ratio[:, None] / ratio[None] > 1).mean(axis=1)
    scores = _scores.rmia(target, shadows)
    np.testing.assert_allclose(scores, np.log(ratio))
    assert scores.argsort().tolist() == shares.argsort().tolist()


@given(st.integers(2, 5), st.integers(0, 1000), st.sampled_from([0, 1, 1e6]))
def test_scores_are_finite_whatever_shadows_remain(num_shadows, seed, scale):
    rng = np.random.default_rng(seed)
    values = scale * rng.normal(size=(num_shadows + 1, 6))
    shadows = Shadows(signals(values[1:]), rng.random((num_shadows, 6)) < 0.5)
    assert np.isfinite(list(_scores.score_all(signals(values[0]), shadows).values())).all()


def test_published_figures_on_memguards_outputs(shared_data):
    folder = shared_data / "tabular"
    published = json.loads((folder / "published.json").read_text())["location30_memguard"]["probs"]
    with np.load(folder / "location30_memguard_outputs.npz") as saved:
        target = read_signals(logits_of(saved["target_probs"]), saved["target_label"])
    loss = measure("loss", _scores.loss(target), 1000)
    assert loss.auc == pytest.approx(published["confidence"]["auc"], abs=1e-5)
    assert loss.tpr_at(0.01) == published["confidence"]["tpr_at_fpr_0.01"]
    assert loss.advantage == pytest.approx(published["confidence"]["advantage"])
    rule = measure("rule", _scores.rule(target), 1000)
    assert rule.auc == pytest.approx(published["rule_based_accuracy"])
    risk, wanted = _scores.risk_scores(target.loss, 1000), published["risk_score_self_15_bins"]
    np.testing.assert_allclose(risk[:5], wanted["first_five_members"], atol=1e-5)
    assert risk[:1000].mean() == pytest.approx(wanted["mean_members"], abs=1e-5)


@given(st.lists(st.floats(0, 50), min_size=4, max_size=50), st.integers(1, 3))
def test_the_groups_mean_risks_add_up_to_one_even_when_unbalanced(losses, num_members):
    risk = _scores.risk_scores(np.array(losses), num_members)
    assert risk[:num_members].mean() + risk[num_members:].mean() == pytest.approx(1)


@given(st.integers(4, 200), st.integers(0, 200), st.integers(2, 20), st.integers(2, 300))
def test_every_record_is_used_equally_often(size, spare, num_shadows, train_size):
    rng = np.random.default_rng(0)
    rows = deal_rows(rng, size, spare, num_shadows=num_shadows, train_size=train_size)
    uses = np.bincount(rows.ravel(), minlength=size)[:size]
    assert all(len(set(line)) == len(line) for line in rows)
    assert rows.max() < size + spare
    assert uses.max() - uses.min() <= 1
    if num_shadows >= 6:
        assert 2 <= uses.min() <= uses.max() <= num_shadows - 2


@pytest.mark.parametrize(
    ("spare", "train_size", "audited", "size"),
    [(0, 50, 50, 50), (99, 50, 50, 50), (99, 90, 50, 90), (10, 80, 70, 80), (0, 20, 20, 20)],
)
def test_shadows_get_the_targets_training_size(spare, train_size, audited, size):
    rows = deal_rows(np.random.default_rng(0), 100, spare, num_shadows=16, train_size=train_size)
    assert rows.shape == (16, size)
    assert ((rows < 100).sum(axis=1) == audited).all()
    if audited == 50:
        assert set(range(100)) <= set(rows[2]) | set(rows[3])


@pytest.mark.parametrize("log_odds", [np.nan, -1e4, 0.0], ids=["nan", "exploded", "stuck"])
def test_a_diverged_shadow_is_reported_and_left_out(log_odds):
    _, shadows = random_shadows(6)
    shadows.signals.log_odds[2] = log_odds
    with pytest.warns(jt.JaxtrustWarning, match="1 of 6 shadow models diverged"):
        kept, notes = drop_diverged(shadows, np.arange(30) % 2, 2)
    np.testing.assert_array_equal(kept.signals.log_odds, np.delete(shadows.signals.log_odds, 2, 0))
    np.testing.assert_array_equal(kept.trained_on, np.delete(shadows.trained_on, 2, 0))
    assert len(notes) == 1
