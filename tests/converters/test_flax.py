"""Flax modules, against Flax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState
from scipy import stats

import jaxtrust as jt
from jaxtrust.models._initialisers import draw
from jaxtrust_converters.jax._initialisers import read_initialiser

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(4, 6, 6, 2)).astype(np.float32), np.array([0, 1, 2, 1])


class Linen(linen.Module):
    rate: float = 0.25

    @linen.compact
    def __call__(self, x, train: bool):
        x = linen.Conv(4, (3, 3), strides=2, kernel_init=linen.initializers.he_uniform())(x)
        x = linen.relu(linen.BatchNorm(use_running_average=not train, momentum=0.8)(x))
        x = linen.Dropout(self.rate, broadcast_dims=(1, 2), deterministic=not train)(x)
        x = linen.max_pool(x + linen.Conv(4, (2, 2), feature_group_count=2)(x), (2, 2))
        return linen.Dense(3)(x.reshape(len(x), -1))


class Nnx(nnx.Module):
    def __init__(self, rate=0.25):
        rngs = nnx.Rngs(jax.random.key(0, impl="rbg"))
        self.conv = nnx.Conv(2, 4, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.8, rngs=rngs)
        self.drop = nnx.Dropout(rate, broadcast_dims=(1, 2), rngs=rngs)
        self.head = nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.drop(nnx.relu(self.norm(self.conv(x)))).mean((1, 2)))


class Transformer(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.ConvTranspose(4, (3, 3), (2, 2), transpose_kernel=True)(x[:, :2, :2])
        x = linen.avg_pool(linen.GroupNorm(2)(x), (3, 3), (2, 2), "SAME", count_include_pad=False)
        x = linen.Conv(4, (2,), padding="CIRCULAR", kernel_dilation=2)(x.reshape(len(x), -1, 4))
        token = self.param("token", linen.initializers.normal(), (1, 1, 4))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], axis=1)
        x = x + linen.MultiHeadAttention(2)(linen.LayerNorm()(x))
        return linen.softmax(linen.Dense(3)(linen.gelu(x[:, 0])))


def random_variables(module, *args, **kwargs):
    shapes = jax.eval_shape(functools.partial(module.init, **kwargs), jax.random.key(0), *args)

    def fill(path, leaf):
        low = 0.2 if path[-1].key == "var" else -1
        return RNG.uniform(low, 1, leaf.shape).astype(np.float32)

    return jax.tree.map_with_path(fill, shapes)


@pytest.fixture(autouse=True)
def _flax_promotes_ranks():
    with jax.numpy_rank_promotion("allow"):
        yield


def assert_matches(model, fn):
    def both(fn):
        return jax.jit(lambda x: (fn(x), jax.grad(lambda x: jnp.sin(fn(x)).sum())(x)))(X)

    for ours, theirs in zip(both(model), both(fn), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5)


def settings_of(model, op):
    return [node.attrs for node in model.graph.nodes if node.op == op]


def test_every_way_to_hold_a_linen_model_gives_the_same_network():
    class State(TrainState):
        batch_stats: dict

    module = Linen()
    variables = random_variables(module, X, train=False)
    fn = functools.partial(module.apply, variables, train=False)
    state = State.create(apply_fn=module.apply, tx=optax.sgd(1), **variables)
    first, *others = (
        jt.convert(form, example=X)
        for form in ((module, variables), module.bind(variables), state, fn, jax.jit(fn))
    )
    assert_matches(first, fn)
    assert {each.fingerprint() for each in others} == {first.fingerprint()}
    assert first.num_parameters == sum(leaf.size for leaf in jax.tree.leaves(variables["params"]))
    assert settings_of(first, "dropout") == [{"axes": (1, 2), "rate": 0.25}]
    reach = (6 / 18) ** 0.5
    assert settings_of(first, "weight")[0]["init"] == ("uniform", -reach, reach)


def test_attention_norms_and_other_convolutions_match():
    variables = random_variables(Transformer(), X)
    model = jt.convert((Transformer(), variables["params"]), example=X)
    assert_matches(model, functools.partial(Transformer().apply, variables))
    assert model.num_parameters == sum(leaf.size for leaf in jax.tree.leaves(variables))
    np.testing.assert_allclose(jax.nn.softmax(model.logits(X)), model(X), atol=1e-6)


def test_an_embedding_takes_integers():
    module, tokens = linen.Embed(7, 3), np.array([[0, 6], [3, 3]])
    variables = random_variables(module, tokens)
    model = jt.convert((module, variables), example=tokens)
    np.testing.assert_array_equal(model(tokens), variables["params"]["embedding"][tokens])
    assert model.num_parameters == 21


def test_an_nnx_module_is_converted_for_inference_and_left_as_it_was():
    module = Nnx()
    module.norm.mean[...] = jnp.arange(4.0) / 4
    before = jax.tree.leaves(nnx.state(module))
    model = jt.convert(module, example=X)
    assert not module.drop.deterministic
    assert type(module.norm) is nnx.BatchNorm
    assert all(a is b for a, b in zip(before, jax.tree.leaves(nnx.state(module)), strict=True))
    module.eval()
    assert_matches(model, module)
    assert settings_of(model, "dropout") == [{"axes": (1, 2), "rate": 0.25}]
    assert settings_of(model, "weight")[0]["init"][0] == "truncated_normal"


def our_step(model):
    def loss_fn(weights):
        scores, updated = model.with_weights(weights).train_scores(jax.random.key(0), X)
        return optax.softmax_cross_entropy_with_integer_labels(scores, Y).mean(), updated

    gradients, updated = jax.jit(jax.grad(loss_fn, has_aux=True))(model.weights)
    steps = zip(updated, gradients, model.trainable(), strict=True)
    return model.with_weights([w - 0.1 * np.asarray(g) * flag for w, g, flag in steps])


def test_one_sgd_step_matches_linen():
    module = Linen(rate=0)
    variables = random_variables(module, X, train=False)

    def loss_fn(params):
        scores, updated = module.apply({**variables, "params": params}, X, True, mutable=True)
        return optax.softmax_cross_entropy_with_integer_labels(scores, Y).mean(), updated

    gradients, updated = jax.jit(jax.grad(loss_fn, has_aux=True))(variables["params"])
    updated["params"] = jax.tree.map(
        lambda w, g: w - 0.1 * np.asarray(g), updated["params"], gradients
    )
    expected = jt.convert((module, updated), example=X)
    found = our_step(jt.convert((module, variables), example=X))
    for ours, theirs in zip(found.weights, expected.weights, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_one_sgd_step_matches_nnx():
    module = Nnx(rate=0)
    found = our_step(jt.convert(module, example=X))

    @nnx.jit
    def step(module, optimizer):
        def loss_fn(module):
            return optax.softmax_cross_entropy_with_integer_labels(module(X), Y).mean()

        optimizer.update(module, nnx.grad(loss_fn)(module))

    step(module, nnx.Optimizer(module, optax.sgd(0.1), wrt=nnx.Param))
    for ours, theirs in zip(found.weights, jt.convert(module, example=X).weights, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_initialisers_draw_what_jax_draws():
    """Each of the 9 tests has a false-alarm rate of 1e-4."""
    inits, shape = linen.initializers, (3, 40, 60)
    fns = [
        *(inits.lecun_normal(), inits.glorot_uniform(), inits.orthogonal(2.0), inits.normal(0.3)),
        *(inits.uniform(0.2), inits.truncated_normal(0.5, lower=-1), inits.constant(0.5)),
        *(inits.variance_scaling(2, "fan_out", "normal", batch_axis=0), inits.ones_init()),
    ]
    drawn = jax.jit(lambda key: [fn(key, shape) for fn in fns])(jax.random.key(0, impl="rbg"))
    for fn, theirs in zip(fns, drawn, strict=True):
        ours = draw(read_initialiser(fn, shape), RNG, np.zeros(shape, np.float32))
        assert stats.ks_2samp(ours.ravel(), np.ravel(theirs)).pvalue > 1e-4
    assert read_initialiser(lambda key, shape: 0, shape) == "like"


def test_a_linen_module_needs_its_variables():
    with pytest.raises(jt.InputError, match=r"\(module, variables\)"):
        jt.convert(Linen(), example=X)
