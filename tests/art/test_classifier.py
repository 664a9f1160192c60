"""Our estimator, against ART's `PyTorchClassifier` and under ART's own attacks."""

import numpy as np
import pytest
from art.attacks import evasion
from art.attacks.inference import membership_inference as membership
from art.attacks.inference.model_inversion import MIFace
from art.defences.postprocessor import Rounded
from art.defences.preprocessor import SpatialSmoothing
from scipy import special

import jaxtrust as jt

# ART's own code warns of NumPy's and PyTorch's deprecations.
pytestmark = pytest.mark.filterwarnings("ignore:::art", "ignore::DeprecationWarning")


def test_outputs_losses_and_gradients_match_under_preprocessing(digits):
    x, y, theirs = digits.x[:5], digits.y[1:6], digits.theirs()
    calls = {
        "predict": [(x,), (x[:1],), (digits.x[:50],)],
        "compute_loss": [(x, y), (x, np.eye(10)[y], "mean"), (x, y, "sum")],
        "loss_gradient": [(x, np.eye(10)[y])],
        "class_gradient": [(x,), (x, 3), (x, y)],
    }
    for name, cases in calls.items():
        for arguments in cases:
            found, expected = (getattr(e, name)(*arguments) for e in (digits.ours, theirs))
            assert found.shape == expected.shape
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-5)
    assert digits.ours.predict(x).flags.writeable
    assert digits.ours.predict(x[:0]).shape == (0, 10)
    relu = next(name for name in digits.ours.layer_names if name.startswith("relu"))
    expected = theirs.get_activations(x, 1, batch_size=5)
    np.testing.assert_allclose(digits.ours.get_activations(x, relu), expected, atol=1e-5)


def test_defences_apply_as_in_art(digits):
    defences = {
        "preprocessing_defences": SpatialSmoothing(channels_first=True),
        "postprocessing_defences": Rounded(1),
    }
    ours = jt.art.Classifier(digits.ours.model, preprocessing=(0.3, 0.5), **defences)
    x = digits.x[:8]
    np.testing.assert_allclose(ours.predict(x), digits.theirs(**defences).predict(x), atol=1e-5)


def test_other_batch_lengths_do_not_compile(digits, traces):
    for count in (1, 2, 9):
        digits.ours.predict(digits.x[:count])
    traces.clear()
    for count in (1, 5, 8, 20, 33, 100):
        digits.ours.predict(digits.x[:count].astype(np.float64))
    assert not traces


QUIET = {"verbose": False}
ATTACKS = {
    evasion.FastGradientMethod: {"eps": 0.3},
    evasion.ProjectedGradientDescent: {"eps": 0.3, "max_iter": 10, **QUIET},
    evasion.AutoProjectedGradientDescent: {"max_iter": 10, "nb_random_init": 1, **QUIET},
    evasion.DeepFool: {"max_iter": 10, "epsilon": 0.02, **QUIET},
    evasion.CarliniL2Method: {
        "initial_const": 10,
        "binary_search_steps": 2,
        "max_iter": 30,
        **QUIET,
    },
    evasion.SquareAttack: {"eps": 0.4, "max_iter": 200, **QUIET},
    evasion.HopSkipJump: {"max_iter": 2, "max_eval": 100, "init_eval": 10, **QUIET},
}


@pytest.mark.parametrize("attack", ATTACKS, ids=lambda attack: attack.__name__)
def test_arts_attacks_fool_the_source_model(digits, attack):
    x, theirs = digits.x[:4], digits.theirs()
    adversarial = attack(digits.ours, **ATTACKS[attack]).generate(x).astype(np.float32)
    # A little further, since some attacks stop right on the boundary.
    scores = theirs.predict(x + 1.01 * (adversarial - x))
    assert (scores.argmax(axis=1) != theirs.predict(x).argmax(axis=1)).sum() >= 3


def test_miface_finds_what_it_finds_on_the_source(digits):
    start, labels = np.full((2, 1, 8, 8), 0.3, np.float32), np.array([1, 4])
    ours, theirs = (
        MIFace(each, max_iter=5, threshold=0.0, **QUIET).infer(start.copy(), labels)
        for each in (digits.ours, digits.theirs())
    )
    assert np.abs(ours - start).max() > 0.01
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_arts_membership_attacks_answer_as_on_the_source(digits):
    x, y, answers = digits.x[500:700], digits.y[500:700], []
    for estimator in (digits.ours, digits.theirs()):
        attack = membership.MembershipInferenceBlackBox(estimator, "loss", "lr")
        attack.fit(x[:100], y[:100], x[100:], y[100:])
        rule = membership.MembershipInferenceBlackBoxRuleBased(estimator).infer(x, y)
        answers.append(np.c_[rule, attack.infer(x, y, probabilities=True)])
    np.testing.assert_allclose(*answers, atol=1e-3)


def test_shadow_models_are_trained_afresh_and_leave_the_template_alone(digits):
    recipe = jt.train.Recipe(epochs=30, batch_size=32)
    template = jt.art.Classifier(digits.ours.model, preprocessing=(0.3, 0.5), recipe=recipe)
    x, y = digits.x[600:1400], np.eye(10)[digits.y[600:1400]]
    shadows = membership.ShadowModels(template, num_shadow_models=2, random_state=0)
    first, second = (each.predict(x) for each in shadows.get_shadow_models())
    assert np.abs(first - second).max() > 0.1
    assert (first.argmax(axis=1) == y.argmax(axis=1)).mean() < 0.4
    _, (_, labels, outputs) = shadows.generate_shadow_dataset(x, y)
    assert (labels.argmax(axis=1) == outputs.argmax(axis=1)).mean() > 0.8
    np.testing.assert_array_equal(template.predict(x), digits.ours.predict(x))
    before = template.compute_loss(x[:400], y[:400], "mean")
    template.fit(x[:400], y[:400], nb_epochs=1)
    assert template.compute_loss(x[:400], y[:400], "mean") < before


def test_a_single_probability_becomes_two_columns():
    import jax

    model = jt.convert(lambda x: jax.nn.sigmoid(x.sum(axis=1)), example=np.ones((1, 2), "f"))
    x, p = [[1.0, 0.5]], special.expit(1.5)
    np.testing.assert_allclose(jt.art.Classifier(model).predict(x), [[1 - p, p]], rtol=1e-5)
    assert jt.art.Classifier(model, use_logits=True).predict(x).tolist() == [[0, 1.5]]
    gradient = jt.art.Classifier(model).class_gradient(np.array(x), 1)
    np.testing.assert_allclose(gradient, [[2 * [p * (1 - p)]]], rtol=1e-5)


def test_bad_arguments_are_explained(digits):
    x = digits.x[:2]
    for call, message in [
        (lambda: digits.ours.predict(x[:, 0]), r"shape \(1, 8, 8\)"),
        (lambda: digits.ours.class_gradient(x, 10), "class index below 10"),
        (lambda: digits.ours.compute_loss(x, [1]), "each of 2 examples"),
        (lambda: digits.ours.get_activations(x, 99), "no layer 99"),
        (lambda: jt.art.Classifier(digits.ours.model, input_shape=(64,)), "model takes"),
    ]:
        with pytest.raises(jt.InputError, match=message):
            call()
