"""Our inversion and attribute inference under ART's interface, against ART's own."""

import numpy as np
import pytest
import torch
from art.attacks.inference import attribute_inference, membership_inference, model_inversion
from art.estimators.classification import SklearnClassifier
from sklearn.ensemble import RandomForestClassifier

import jaxtrust as jt

pytestmark = pytest.mark.filterwarnings("ignore:::art", "ignore::DeprecationWarning")

LEARNED = [f"AttributeInference{name}" for name in ("Baseline", "BaselineTrueLabel", "BlackBox")]
RNG = np.random.default_rng(0)
REST = RNG.normal(size=(500, 2))
CODES = np.digitize(REST[:, 0] + 0.4 * RNG.normal(size=500), [-0.5, 0.5])
X = np.float32(np.column_stack([REST, 2 * np.eye(3)[CODES] - 0.5]))
Y = ((CODES == 2) ^ (RNG.random(500) < 0.1)).astype(int)


@pytest.fixture(scope="module")
def forest():
    return SklearnClassifier(RandomForestClassifier(5, random_state=0).fit(X[:300], Y[:300]))


@pytest.mark.parametrize("batch_size", [1, pytest.param(5, marks=pytest.mark.slow)])
def test_miface_takes_arts_steps_and_stops_where_it_does(digits, batch_size):
    estimator = digits.theirs(torch.nn.Sequential(digits.module, torch.nn.Softmax(dim=1)))
    options = {"max_iter": 12, "window_length": 4, "batch_size": batch_size, "verbose": False}
    x, y = digits.x[:10] / 2, np.arange(10) * 3 % 10
    expected = model_inversion.MIFace(estimator, **options).infer(x, y)
    with pytest.warns(jt.JaxtrustWarning, match="one step") if batch_size == 1 else np.errstate():
        found = jt.art.MIFace(estimator, **options).infer(x, y)
    assert abs(expected - x).max() > 0.05
    np.testing.assert_allclose(found, expected, atol=1e-4)


def guesses(module, name, forest, feature, **options):
    attack = getattr(module, name)(
        *[forest] * name.endswith("Box"), attack_feature=feature, **options
    )
    labels = [] if name.endswith("Baseline") else [Y]
    attack.fit(X[:300], *(each[:300] for each in labels))
    pred = forest.predict(X[300:]).argmax(axis=1)[:, None]
    return attack.infer(
        np.delete(X[300:], feature, axis=1), *(each[300:] for each in labels), pred=pred
    )


@pytest.mark.parametrize("name", LEARNED)
@pytest.mark.parametrize(
    ("feature", "options"),
    [(slice(2, 5), {}), (4, {}), (0, {"is_continuous": True})],
    ids=["one-hot", "column", "quantity"],
)
def test_learned_attacks_answer_as_arts_do(name, forest, feature, options):
    ours, theirs = (
        guesses(module, name, forest, feature, attack_model_type="lr", **options)
        for module in (jt.art, attribute_inference)
    )
    assert ours.shape == theirs.shape
    assert np.isclose(ours, theirs, atol=1e-3).mean() > 0.97


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Implicit dimension", "ignore:Using a target size")
def test_the_network_is_as_good_as_arts(forest):
    options = {"nn_model_epochs": 10, "nn_model_learning_rate": 0.01}
    torch.manual_seed(0)
    for feature, more in [(slice(2, 5), {}), (0, {"is_continuous": True})]:
        ours, theirs = (
            abs(
                guesses(module, LEARNED[2], forest, feature, **options, **more).squeeze()
                - X[300:, feature]
            ).mean()
            for module in (jt.art, attribute_inference)
        )
        assert ours < 1.2 * theirs


@pytest.mark.parametrize(
    ("feature", "values"), [(slice(2, 5), [[-0.5, 1.5]] * 3), (4, [-0.5, 1.5])]
)
def test_the_membership_attack_picks_arts_values(forest, feature, values):
    learner = membership_inference.MembershipInferenceBlackBox(forest, attack_model_type="lr")
    learner.fit(X[:150], Y[:150], X[300:], Y[300:])
    ours, theirs = (
        module.AttributeInferenceMembership(forest, learner, feature).infer(
            np.delete(X, feature, axis=1), Y, values=values
        )
        for module in (jt.art, attribute_inference)
    )
    assert len(np.unique(ours, axis=0)) > 1
    np.testing.assert_array_equal(ours, theirs)


def test_text_columns_are_encoded_and_mistakes_explained():
    x = np.array([["a", "no"], ["b", "yes"]] * 10, object)
    attack = jt.art.AttributeInferenceBaseline(
        "dt", attack_feature=1, non_numerical_features=[0, 1]
    )
    with pytest.raises(jt.InputError, match="not been fitted"):
        attack.infer(x[:, :1])
    attack.fit(x)
    assert attack.infer(x[:2, :1]).tolist() == ["no", "yes"]
    with pytest.raises(jt.InputError, match="other than the attacked feature"):
        attack.infer(x)
