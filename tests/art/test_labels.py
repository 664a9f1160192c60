"""Estimators whose labels or ranges are not simply those of the model inside them."""

import dataclasses

import jax
import numpy as np
import pytest
import torch
from art.defences.postprocessor import Rounded
from art.estimators import classification
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxtrust as jt

pytestmark = pytest.mark.filterwarnings("ignore:::art", "ignore::DeprecationWarning")

RNG = np.random.default_rng(0)
X, W = RNG.random((60, 4), np.float32), RNG.normal(size=(4, 3)).astype(np.float32)


def defended(*head, example=X):
    layer = torch.nn.Linear(4, 1)
    layer.load_state_dict({"weight": torch.tensor([[8.0, 0, 0, 0]]), "bias": torch.tensor([-4.0])})
    module, options = torch.nn.Sequential(layer, *head), {"postprocessing_defences": Rounded(6)}
    estimator = classification.PyTorchClassifier(module, None, (4,), 2, **options)
    with pytest.warns(jt.JaxtrustWarning, match="black box"):
        return jt.convert(estimator, example=example), layer


@pytest.mark.parametrize("head", [[], [torch.nn.Sigmoid()]], ids=["logit", "probability"])
def test_a_black_box_with_one_output_gives_both_labels(head):
    model, _ = defended(*head)
    np.testing.assert_array_equal(model.predict(X), X[:, 0] > 0.5)
    slopes = jax.grad(lambda x: np.array([-1, 1]) @ model.scores(x).sum(axis=0))(X)
    assert (slopes[:, 0] > 0).all()


def test_a_logit_that_looked_like_a_probability_is_refused_when_it_shows():
    model, _ = defended(example=np.full((2, 4), 0.55))
    with pytest.raises(jt.InputError, match="taken for a probability"):
        jt.models.black_box_of(model).predict_fn(X)


def test_a_black_box_leaves_the_gradients_of_the_weights_alone():
    model, layer = defended()
    assert layer.weight.grad is None
    layer.weight.grad = torch.ones(1, 4)
    jax.grad(lambda x: model(x).sum())(X).block_until_ready()
    assert layer.weight.grad.tolist() == [[1, 1, 1, 1]]


def test_probabilities_that_tie_are_not_replaced_by_their_scores():
    y = X[:, :3].argmax(axis=1)
    source = SGDClassifier(loss="modified_huber", random_state=0).fit(X, y)
    estimator, x = classification.SklearnClassifier(source), RNG.normal(size=(200, 4))
    assert (estimator.predict(x).argmax(axis=1) != source.predict(x)).any()
    with pytest.warns(jt.JaxtrustWarning, match="black box"):
        model = jt.convert(estimator, example=np.eye(3, 4))
    np.testing.assert_array_equal(model.predict(x), estimator.predict(x).argmax(axis=1))


def test_arts_rounding_to_float32_is_noted_and_kept_where_it_matters():
    def estimator_of(x):
        source = make_pipeline(StandardScaler(), LogisticRegression()).fit(x, X[:, 0] > 0.5)
        return classification.SklearnClassifier(source)

    x = 1000 * X.astype(np.float64)
    assert "float32" in jt.convert(estimator_of(x), example=x).notes[0]
    estimator = estimator_of(x + 1.7e9)
    with pytest.warns(jt.JaxtrustWarning, match="black box.*float32"):
        model = jt.convert(estimator, example=x + 1.7e9)
    np.testing.assert_array_equal(model.predict(x + 1.7e9), estimator.predict(x + 1.7e9).argmax(1))


def test_a_models_own_range_is_not_that_of_the_inputs_before_preprocessing():
    model = dataclasses.replace(jt.convert(lambda x: x @ W, example=X), clip=(0.0, 1.0))
    assert jt.art.Classifier(model).clip_values.tolist() == [0, 1]
    assert jt.art.Classifier(model, preprocessing=(0, 255)).clip_values is None


def test_our_estimator_refuses_a_single_output_that_is_no_logit():
    with pytest.raises(jt.UnsupportedError, match="one output"):
        jt.art.Classifier(lambda x: jax.nn.softmax(x @ W)[:, 1:2], input_shape=(4,))
