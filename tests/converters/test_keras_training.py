"""A converted Keras model is trained as Keras trains it."""

import jax
import keras
import numpy as np
import optax
import pytest
from keras import initializers, layers
from scipy import stats

import jaxtrust as jt

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(6, 5, 5, 2)).astype(np.float32), np.array([0, 1, 2, 1, 0, 2])


@pytest.fixture(autouse=True)
def _keras_promotes_ranks():
    with jax.numpy_rank_promotion("allow"):
        yield


def nodes_of(network, op):
    return [node.attrs for node in network.graph.nodes if node.op == op]


class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.conv = layers.Conv2D(3, 3, activation="tanh")
        self.norm = layers.BatchNormalization(momentum=0.8, gamma_initializer="random_normal")
        self.pinned = layers.BatchNormalization(moving_mean_initializer="random_normal")
        self.frozen = layers.Dense(3, trainable=False)
        self.head = layers.Dense(3)

    def call(self, x, training=False):
        x = self.pinned(self.norm(self.conv(x), training=training), training=False)
        return self.head(keras.ops.mean(keras.ops.relu(self.frozen(x)), (1, 2)))


def test_one_sgd_step_gives_keras_s_weights_and_statistics():
    model = Net()
    model(X)
    for weight in model.weights:
        weight.assign(weight.numpy() + RNG.uniform(0, 0.1, weight.shape))
    network = jt.convert(model, example=X[:2])
    slots = {np.asarray(each).tobytes(): slot for slot, each in enumerate(network.weights)}
    places = [slots[weight.numpy().tobytes()] for weight in model.weights]

    def loss_fn(weights):
        scores, updated = network.with_weights(weights).train_scores(jax.random.key(0), X)
        return optax.softmax_cross_entropy_with_integer_labels(scores, Y).mean(), updated

    gradients, updated = jax.jit(jax.grad(loss_fn, has_aux=True))(network.weights)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.5), loss, run_eagerly=True)
    model.train_on_batch(X, Y)
    for weight, slot in zip(model.weights, places, strict=True):
        step = 0.5 * np.asarray(gradients[slot]) * network.trainable()[slot]
        np.testing.assert_allclose(updated[slot] - step, weight, atol=1e-5, err_msg=weight.path)
    assert not np.allclose(model.norm.moving_mean, network.weights[places[4]])
    assert network.notes == ()


class Dropping(keras.Model):
    def __init__(self, noisy=False):
        super().__init__()
        self.noisy = noisy
        self.spatial, self.off = layers.SpatialDropout2D(0.25), layers.Dropout(0.1)
        self.branch = layers.Dropout(0.5)

    def call(self, x, training=False):
        x = self.off(self.spatial(x, training=training), training=False)
        if training:
            x = self.branch(x * 2 if self.noisy else x, training=True)
        return keras.ops.reshape(x, (-1, 50))


def test_dropout_acts_where_it_does_in_the_source():
    model = Dropping()
    model(X)
    network = jt.convert(model, example=X)
    assert nodes_of(network, "dropout") == [
        {"rate": 0.25, "axes": (1, 2)},
        {"rate": 0.5, "axes": ()},
    ]
    assert network.notes == ()


def test_code_that_runs_only_in_training_never_reaches_inference():
    model = Dropping(noisy=True)
    model(X)
    network = jt.convert(model, example=X)
    np.testing.assert_array_equal(network(X), X.reshape(6, 50))
    assert [each["rate"] for each in nodes_of(network, "dropout")] == [0.25]
    assert "own code does only in training" in network.notes[0]


class Unaware(keras.Model):
    def __init__(self):
        super().__init__()
        self.norm = layers.BatchNormalization()

    def call(self, x):
        return self.norm(x)


def test_a_call_without_the_training_argument_trains_as_under_fit_once_compiled():
    model = Unaware()
    model(X)
    assert nodes_of(jt.convert(model), "batch_norm")
    model.compile("sgd", "mse", run_eagerly=True)
    model.train_on_batch(X + 1, X)
    assert not model.norm.moving_mean.numpy().any()
    assert not nodes_of(jt.convert(model), "batch_norm")


def test_notes_name_what_training_leaves_out():
    stack = [layers.RandomFlip(name="flip"), layers.RandomRotation(0.1, name="turn")]
    options = {"kernel_regularizer": "l2", "bias_constraint": "non_neg"}
    head = layers.Dense(2, kernel_initializer=lambda shape, dtype: np.ones(shape), **options)
    network = jt.convert(keras.Sequential([keras.Input(X.shape[1:]), *stack, head]))
    left_out, unknown = network.notes
    assert "regularisers, constraints, RandomFlip 'flip', RandomRotation 'turn'." in left_out
    assert "kernel' are not known" in unknown


class Holder(layers.Layer):
    """Keeps no record of its initialisers, as most custom layers do not."""

    def build(self, _):
        self.parts = [self.add_weight(shape=(40, 60), initializer=each) for each in INITIALISERS]

    def call(self, x):
        return sum(x @ part for part in self.parts)


INITIALISERS = [
    *(None, "glorot_normal", "he_uniform", "lecun_normal", "orthogonal", "identity", "ones"),
    initializers.VarianceScaling(3.0, "fan_out", "untruncated_normal"),
    initializers.RandomUniform(1, 2),
    initializers.RandomNormal(1, 0.5),
    initializers.TruncatedNormal(-1, 2),
    initializers.Constant(0.25),
]


def test_fresh_weights_are_drawn_as_keras_draws_them():
    """Each of 19 two-sample tests raises a false alarm once in a million."""
    keras.utils.set_random_seed(0)
    x = keras.Input((3, 40))
    y = layers.DepthwiseConv1D(3, depth_multiplier=4, depthwise_initializer="he_normal")(
        Holder()(x)
    )
    y = layers.MultiHeadAttention(4, 8, use_bias=False)(y, y)
    model = keras.Model(x, layers.SeparableConv1D(8, 1, use_bias=False)(y))
    drawn = [weight.numpy() for weight in model.weights]
    for at, weight in enumerate(model.weights):
        weight.assign(np.full(weight.shape, (at + 1) / 1024))
    network = jt.convert(model)
    fresh = network.fresh_weights(np.random.default_rng(0))
    by_value = {np.ravel(old)[0]: new for old, new in zip(network.weights, fresh, strict=True)}
    for at, (weight, expected) in enumerate(zip(model.weights, drawn, strict=True)):
        found = by_value[(at + 1) / 1024]
        test = stats.ks_2samp(found.ravel(), expected.ravel(), method="asymp")
        assert test.pvalue > 1e-6, weight.path
    assert network.notes == ()
