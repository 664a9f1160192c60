"""`Network` as users and engines call it, against NumPy and PyTorch."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy import special

import jaxtrust as jt
from jaxtrust.models import GraphBuilder, as_classifier, check_attackable


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def affine(head_fn=lambda builder, z: z, *, outputs=3, seed=0, dtype=np.float32, **metadata):
    builder = GraphBuilder((4,), dtype)
    z = builder.dense(builder.input, normal(4, outputs, seed=seed), normal(outputs, seed=seed))
    return builder.build(head_fn(builder, z), **metadata)


def logits_of(x, outputs=3):
    return np.float64(x) @ normal(4, outputs) + normal(outputs)


def softmax(builder, z):
    return builder.op("softmax", z, axis=0)


@pytest.mark.parametrize("wrap_fn", [np.asarray, jnp.asarray, torch.from_numpy, np.ndarray.tolist])
def test_calls_take_a_batch_or_one_example_of_any_array(wrap_fn):
    network, x = affine(), normal(5, 4)
    np.testing.assert_allclose(network(wrap_fn(x)), logits_of(x), atol=1e-5)
    np.testing.assert_allclose(network(wrap_fn(x[0])), logits_of(x[0]), atol=1e-5)
    assert network.predict(wrap_fn(x)).tolist() == logits_of(x).argmax(1).tolist()


def test_an_empty_batch_gives_empty_outputs():
    network, x = affine(), normal(0, 4)
    assert network(x).shape == network.logits(x).shape == (0, 3)
    assert network.predict(x).shape == (0,)


def test_a_wrong_shape_names_both_shapes():
    with pytest.raises(jt.InputError, match=r"\(4,\).*\(5, 3\)"):
        affine()(normal(5, 3))


def test_labels_have_the_models_names():
    x = normal(9, 4)
    expected = ["abc"[index] for index in logits_of(x).argmax(1)]
    assert affine(classes=("a", "b", "c")).predict(x).tolist() == expected


def test_float64_is_kept_without_changing_global_settings():
    x = np.float64(normal(5, 4)) / 3
    np.testing.assert_allclose(affine(dtype=np.float64)(x), logits_of(x), rtol=1e-13, strict=True)
    assert jnp.ones(1).dtype == np.float32


def test_calls_can_be_compiled_and_differentiated():
    gradient = jax.jit(jax.grad(lambda x: affine()(x).sum()))(normal(4))
    np.testing.assert_allclose(gradient, normal(4, 3).sum(1), atol=1e-6)


HEADS = {
    "softmax": (softmax, lambda z: special.softmax(z, 1)),
    "log softmax": (
        lambda b, z: b.op("log_softmax", z, axis=0),
        lambda z: special.log_softmax(z, 1),
    ),
    "log of softmax": (
        lambda b, z: b.op("log", softmax(b, z)),
        lambda z: special.log_softmax(z, 1),
    ),
    "softmax of a map": (
        lambda b, z: b.transpose(b.op("softmax", b.reshape(z, (1, 3)), axis=1), (1, 0)),
        lambda z: special.softmax(z, 1)[..., None],
    ),
}


@pytest.mark.parametrize("name", HEADS)
def test_a_final_softmax_is_split_off(name):
    (head_fn, expected_fn), x = HEADS[name], normal(5, 4)
    network = affine(head_fn)
    np.testing.assert_allclose(network(x), expected_fn(logits_of(x)), atol=1e-5)
    np.testing.assert_allclose(network.logits(x), logits_of(x), atol=1e-5)


def test_the_sigmoid_of_one_output_is_a_two_class_head():
    def head_fn(builder, z):  # as after a convolution of a channels-first model
        return builder.op("sigmoid", builder.transpose(builder.reshape(z, (1, 1, 1)), (0, 2, 1)))

    network, x = affine(head_fn, outputs=1), normal(20, 4)
    np.testing.assert_allclose(network.logits(x), logits_of(x, 1), atol=1e-5)
    assert network.num_classes == 2
    assert network.predict(x).tolist() == (logits_of(x, 1)[:, 0] > 0).tolist()


@pytest.mark.parametrize(
    "head_fn",
    [
        lambda b, z: b.op("sigmoid", z),
        lambda b, z: b.op("softmax", b.reshape(z, (2, 2)), axis=1),
        lambda b, z: b.op("softmax", b.reshape(z, (4, 1)), axis=1),
        lambda b, z: b.op("neg", softmax(b, z)),
    ],
)
def test_other_endings_are_part_of_the_scores(head_fn):
    network, x = affine(head_fn, outputs=4), normal(5, 4)
    np.testing.assert_array_equal(network.logits(x), network(x).reshape(5, 4))


def test_other_weights_do_not_retrace(traces):
    def use(network, rows):
        network(normal(5, 4)), network.logits(normal(5, 4)), network.predict(normal(rows, 4))

    first, second = (affine(softmax, outputs=17, seed=seed) for seed in (0, 1))
    use(first, 3)
    assert traces
    traces.clear()
    use(second, 70)
    assert traces == []


def test_the_fingerprint_follows_weights_and_structure_and_survives_pickling():
    assert pickle.loads(pickle.dumps(affine())).fingerprint() == affine().fingerprint()
    assert len({each.fingerprint() for each in (affine(), affine(seed=1), affine(softmax))}) == 3


def test_fresh_weights_follow_their_roles():
    builder = GraphBuilder((100,))
    x = builder.dense(builder.op("sub", builder.input, normal(100)), normal(100, 50))
    parts = [builder.weight(normal(50), init=init) for init in ("ones", "zeros")]
    network = builder.build(builder.op("add", builder.op("mul", x, parts[0]), parts[1]))
    mean, kernel, scale, shift = network.fresh_weights(np.random.default_rng(0))
    np.testing.assert_array_equal(mean, normal(100))
    assert -0.1 <= kernel.min() < -0.099 < 0.099 < kernel.max() <= 0.1
    assert (set(scale), set(shift), network.num_parameters) == ({1}, {0}, 5100)


def test_dropout_acts_only_in_train_mode_and_anew_for_each_row():
    builder = GraphBuilder((2000,))
    network = builder.build(builder.op("dropout", builder.input, rate=0.2))
    x = np.ones((2, 2000), np.float32)
    scores = np.asarray(network.train_scores(jax.random.key(0), x)[0])
    assert set(scores.ravel()) == {0, 1.25}
    assert np.mean(scores == 0) == pytest.approx(0.2, abs=0.03)  # 4.7 standard deviations
    assert not np.array_equal(*scores)
    np.testing.assert_array_equal(network(x), x)


def test_batch_norm_in_train_mode_has_pytorchs_values_gradients_and_statistics():
    module = torch.nn.BatchNorm1d(3, momentum=0.3)
    builder = GraphBuilder((5, 3))
    weights = [builder.weight(np.ones(3)), builder.weight(np.zeros(3))]
    weights += [builder.weight(np.full(3, start, float), role="statistic") for start in (0, 1)]
    network = builder.build(
        builder.op("batch_norm", builder.input, *weights, epsilon=module.eps, momentum=0.7)
    )
    x, dy = 2 * normal(6, 5, 3) + 1, normal(6, 15)
    scores, back_fn, updated = jax.vjp(
        lambda x: network.train_scores(jax.random.key(0), x), x, has_aux=True
    )
    tensor = torch.tensor(x, requires_grad=True)
    expected = module(tensor.transpose(1, 2)).transpose(1, 2).flatten(1)
    expected.backward(torch.from_numpy(dy))
    np.testing.assert_allclose(scores, expected.detach(), atol=1e-5)
    np.testing.assert_allclose(back_fn(dy)[0], tensor.grad, atol=1e-5)
    np.testing.assert_allclose(updated[2:], [module.running_mean, module.running_var], rtol=1e-5)


def test_engines_take_a_bare_function_and_refuse_what_they_cannot_run():
    model = as_classifier(lambda x: 2 * x, lambda: normal(5, 4))
    np.testing.assert_array_equal(model.host_scores(normal(5, 4)), 2 * normal(5, 4))
    with pytest.raises(jt.InputError, match="JAX function of a batch"):
        as_classifier(lambda x: np.asarray(x), lambda: normal(5, 4))
    with pytest.raises(jt.UnsupportedError, match=r"builtins\.dict.*ONNX"):
        jt.convert({})
    builder = GraphBuilder((4,), np.int64)
    with pytest.raises(jt.UnsupportedError, match="floating-point inputs"):
        check_attackable(builder.build(builder.input))
