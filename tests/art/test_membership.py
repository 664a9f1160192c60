"""Our label-only attacks and shadow models under ART's interface, against ART's own."""

import numpy as np
import pytest
import torch
from art.attacks.inference import membership_inference as membership
from art.estimators import classification
from sklearn.linear_model import LogisticRegression

import jaxtrust as jt

pytestmark = pytest.mark.filterwarnings("ignore:::art", "ignore::DeprecationWarning")

X = np.random.default_rng(0).random((40, 3), np.float32)


def linear(*head):
    layer = torch.nn.Linear(3, 1)
    layer.load_state_dict({"weight": torch.tensor([[2.0, 0, 0]]), "bias": torch.tensor([-1.0])})
    return classification.PyTorchClassifier(torch.nn.Sequential(layer, *head), None, (3,), 2)


@pytest.mark.parametrize("head", [[], [torch.nn.Sigmoid()]], ids=["logit", "probability"])
def test_the_rule_reads_a_single_output_alike_in_every_batch(head):
    x = np.array([[0.6, 0, 0], [0.1, 0, 0]], np.float32)  # the first logit is 0.2
    attack = jt.art.LabelOnlyGapAttack(linear(*head))
    assert attack.infer(x[:1], np.ones(1)).tolist() == [1]
    assert attack.infer(x, np.ones(2)).tolist() == [1, 0]


def test_the_boundary_attack_thresholds_the_true_distance():
    def labels_fn(x):
        return np.eye(2)[(x[:, 0] > 0.5).astype(int)]

    estimator = classification.BlackBoxClassifier(labels_fn, (3,), 2, clip_values=(0, 1))
    y, far, effort = labels_fn(X), abs(X[:, 0] - 0.5) > 0.25, {"max_iter": 8, "verbose": False}
    attack = jt.art.LabelOnlyDecisionBoundary(estimator)
    with pytest.raises(jt.InputError, match="no threshold yet"):
        attack.infer(X, y)
    attack.calibrate_distance_threshold(X[far], y[far], X[~far], y[~far], **effort)
    assert attack.distance_threshold_tau == pytest.approx(0.25, abs=0.03)
    assert (attack.infer(X, y, **effort) == far).mean() > 0.95
    assert attack.infer(X, y, probabilities=True, **effort)[far, 1].mean() > 0.6
    assert not attack.infer(X, 1 - y, **effort).any()
    attack.calibrate_distance_threshold_unsupervised(top_t=80, **effort)
    assert attack.distance_threshold_tau == pytest.approx(0.4, abs=0.07)


@pytest.mark.slow
def test_shadows_of_a_pytorch_template_learn_as_arts_do(digits):
    x, y, accuracies = digits.x[:600], np.eye(10)[digits.y[:600]], []
    for kind in (membership, jt.art):
        shadows = kind.ShadowModels(digits.theirs(), 3, random_state=0)
        members, others = shadows.generate_shadow_dataset(x, y)
        assert [part.shape for part in members] == [(900, 1, 8, 8), (900, 10), (900, 10)]
        accuracies.append([(p.argmax(1) == t.argmax(1)).mean() for _, t, p in (members, others)])
    np.testing.assert_allclose(*accuracies, atol=0.04)
    last, (own, _) = shadows.get_shadow_models()[-1], shadows.get_shadow_models_train_sets()[-1]
    assert isinstance(last, jt.art.Classifier)
    np.testing.assert_array_equal(last.predict(own), members[2][600:])


def test_any_other_template_trains_its_own_shadows_on_disjoint_records():
    y = np.eye(2)[np.arange(40) % 2]
    template = classification.SklearnClassifier(LogisticRegression().fit(X, y[:, 1]))
    shadows = jt.art.ShadowModels(template, 2, disjoint_datasets=True, random_state=0)
    members, others = shadows.generate_shadow_dataset(X, y, member_ratio=0.75)
    assert (len(members[0]), len(np.unique(np.vstack([members[0], others[0]]), axis=0))) == (30, 40)
    with pytest.raises(jt.InputError, match="`member_ratio`"):
        shadows.generate_shadow_dataset(X, y, member_ratio=1)
