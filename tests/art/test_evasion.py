"""Our stepping and searching attacks under ART's interface, against ART's own."""

import numpy as np
import pytest
import torch
from art.attacks import evasion
from art.estimators.classification import PyTorchClassifier
from torch import nn

import jaxtrust as jt

pytestmark = pytest.mark.filterwarnings("ignore:::art", "ignore::DeprecationWarning")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("FastGradientMethod", {"eps": 0.1}),
        ("FastGradientMethod", {"eps": 0.5, "norm": 2, "targeted": True}),
        ("ProjectedGradientDescent", {"eps": 0.1, "eps_step": 0.02, "max_iter": 7}),
        ("BasicIterativeMethod", {"eps": 0.1, "eps_step": 0.03, "max_iter": 4, "targeted": True}),
    ],
)
def test_plain_steps_land_where_arts_do(digits, name, options):
    x, y, estimator = digits.x[700:730], digits.y[730:760], digits.theirs()
    ours, theirs = (
        getattr(kind, name)(estimator, **options).generate(x, y) for kind in (jt.art, evasion)
    )
    assert np.mean(np.abs(ours - theirs) < 1e-4) > 0.99


@pytest.mark.slow
def test_attacks_that_query_are_as_strong_as_arts(digits):
    x, estimator = digits.x[700:712], digits.theirs()
    y = estimator.predict(x).argmax(axis=1)

    def run(name, model=estimator, **options):
        pair = (getattr(kind, name)(model, verbose=False, **options) for kind in (jt.art, evasion))
        return [attack.generate(x, np.eye(10)[y]) for attack in pair]

    def count_right(points):
        return (estimator.predict(np.float32(points)).argmax(axis=1) == y).sum()

    ours, theirs = run("SquareAttack", eps=0.2)
    assert count_right(ours) <= count_right(theirs) + 2 < 12
    suite = jt.art.AutoAttack(estimator, eps=0.2).generate(x)
    assert count_right(suite) <= count_right(ours)
    assert np.abs(suite - x).max() <= 0.2 + 1e-6
    ours, theirs = run("HopSkipJump", digits.ours, max_iter=8)
    assert count_right(ours) == 0
    distances = [
        np.linalg.norm((each - x).reshape(12, -1), axis=1).mean() for each in (ours, theirs)
    ]
    assert distances[0] <= 1.1 * distances[1]


@pytest.mark.parametrize("kind", ["squared error", "smoothed labels", "a softmax too many"])
def test_an_estimators_own_loss_is_what_is_climbed(kind):
    torch.manual_seed(0)
    x = np.random.default_rng(0).random((16, 6), np.float32)
    layers = [nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4), *[nn.Softmax(1)] * ("softmax" in kind)]
    loss = nn.CrossEntropyLoss(label_smoothing=0.3 * ("smoothed" in kind))
    loss = nn.MSELoss() if "squared" in kind else loss
    estimator = PyTorchClassifier(nn.Sequential(*layers), loss, (6,), 4, device_type="cpu")
    with pytest.warns(jt.JaxtrustWarning, match="a loss other than"):
        ours = jt.art.FastGradientMethod(estimator, eps=0.1).generate(x)
    np.testing.assert_array_equal(ours, evasion.FastGradientMethod(estimator, eps=0.1).generate(x))
