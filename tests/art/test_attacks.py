"""Our attacks under ART's interface, against ART's classes of the same names."""

import inspect

import numpy as np
import pytest
from art.attacks import evasion
from art.attacks.inference import attribute_inference, model_inversion
from art.attacks.inference import membership_inference as membership
from art.estimators.classification import SklearnClassifier
from sklearn.ensemble import RandomForestClassifier

import jaxtrust as jt

pytestmark = pytest.mark.filterwarnings("ignore:::art", "ignore::DeprecationWarning")


@pytest.mark.parametrize("name", sorted(set(jt.art.__all__) - {"Classifier"}))
def test_arguments_and_defaults_are_arts(name):
    modules = evasion, membership, attribute_inference, model_inversion
    ours = getattr(jt.art, name)
    theirs = next(getattr(each, name) for each in modules if hasattr(each, name))
    for method in {"__init__", "fit", "generate", "infer"} & set(vars(theirs)):
        found, expected = (
            [(each.name, each.default) for each in inspect.signature(fn).parameters.values()]
            for fn in (getattr(ours, method), getattr(theirs, method))
        )
        assert found[: len(expected)] == expected


@pytest.mark.parametrize(("norm", "eps"), [(np.inf, 0.08), (2, 0.4)])
def test_apgd_breaks_at_least_what_arts_breaks(digits, norm, eps):
    x, y, estimator = digits.x[700:760], digits.y[700:760], digits.theirs()
    options = {"norm": norm, "eps": eps, "max_iter": 20, "nb_random_init": 1, "verbose": False}
    ours, theirs = (
        kind.AutoProjectedGradientDescent(estimator, **options).generate(x, y)
        for kind in (jt.art, evasion)
    )
    clean, our_count, their_count = (
        (estimator.predict(each).argmax(axis=1) == y).sum() for each in (x, ours, theirs)
    )
    assert our_count <= their_count + 1 < clean
    assert np.linalg.norm((ours - x).reshape(60, -1), norm, axis=1).max() <= eps * (1 + 1e-6)
    assert 0 <= ours.min() <= ours.max() <= 1


def test_what_our_apgd_lacks_goes_to_arts(digits):
    attack = jt.art.AutoProjectedGradientDescent(digits.ours, max_iter=10, nb_random_init=1)
    attack.set_params(eps=1.0, verbose=False, loss_type="cross_entropy")
    x, targets = digits.x[:4], np.array([5, 6, 7, 8])
    attack.set_params(targeted=True)
    with pytest.warns(jt.JaxtrustWarning, match="a target"):
        adversarial = attack.generate(x, targets)
    np.testing.assert_array_equal(digits.theirs().predict(adversarial).argmax(axis=1), targets)
    with pytest.raises(jt.InputError, match="`norm` must be one of"):
        attack.set_params(norm=3)


@pytest.fixture(scope="module")
def memoriser():
    rng = np.random.default_rng(0)
    x, y = rng.random((800, 8), np.float32), rng.integers(4, size=800)
    forest = RandomForestClassifier(20, random_state=0).fit(x[:400], y[:400])
    return SklearnClassifier(forest), x, y


def test_the_rule_answers_as_arts(memoriser):
    estimator, x, y = memoriser
    ours, theirs = (
        kind.MembershipInferenceBlackBoxRuleBased(estimator) for kind in (jt.art, membership)
    )
    for options in ({}, {"probabilities": True}):
        np.testing.assert_array_equal(ours.infer(x, y, **options), theirs.infer(x, y, **options))


@pytest.mark.parametrize(
    ("options", "labelled"),
    [({}, True), ({"attack_model_type": "rf"}, False), ({"input_type": "loss"}, True)],
)
def test_the_learned_attack_finds_new_members(memoriser, options, labelled):
    estimator, x, y = memoriser
    labels = (y[:200], y[600:], y[200:600]) if labelled else (None,) * 3
    attack = jt.art.MembershipInferenceBlackBox(estimator, **options)
    with pytest.raises(jt.InputError, match="fit"):
        attack.infer(x, y)
    attack.fit(x[:200], labels[0], x[600:], labels[1])
    inferred = attack.infer(x[200:600], labels[2])
    assert inferred.shape == (400, 1)
    assert (inferred[:, 0] == (np.arange(400) < 200)).mean() > 0.85
