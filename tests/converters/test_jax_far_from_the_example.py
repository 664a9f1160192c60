"""JAX functions whose conversion could match on the example and differ elsewhere."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax

import jaxtrust as jt

RNG = np.random.default_rng(0)
NEAR = RNG.uniform(0.1, 1, (3, 4)).astype(np.float32)
FAR = RNG.normal(0, 8, (64, 4)).astype(np.float32)
W = RNG.normal(size=(4, 3)).astype(np.float32)
THREES = np.full((4, 3), 3, np.int8)


def quantised(x):
    return jnp.clip(10 * x, -100, 100).astype(np.int8)


def above(x, floor):
    return jnp.where(x > floor, x, floor)


CASES = {
    "narrowed": lambda x: (100 * x).astype(np.int32).astype(np.int8),
    "widened": lambda x: quantised(x).astype(np.int32) ** 2,
    "product": lambda x: lax.dot(quantised(x), THREES, preferred_element_type=np.int32),
    "convolution": lambda x: lax.conv(
        quantised(x)[..., None], THREES.T[..., None], [1], "VALID", preferred_element_type=np.int32
    ),
    "own fill": lambda x: jnp.take(W, (3 * x).astype(int), axis=0, fill_value=7),
    "default fill": lambda x: jnp.take(W, (3 * x).astype(int), axis=0),
    "spread sigmoid": lambda x: jax.nn.relu(
        (jnp.ones_like(x) / (1 + jnp.exp(-x[:, :1]))).sum(1, keepdims=True) - 3.5
    ),
    "guarded root": lambda x: above(jnp.sqrt(x).reshape(-1, 2, 2) * 2, 0),
    "guarded logarithm": lambda x: above(jnp.log(x), -3),
}


@pytest.mark.parametrize("name", CASES)
def test_it_matches_far_from_the_example(name):
    def fn(x):
        return CASES[name](x).astype(np.float32)

    np.testing.assert_allclose(jt.convert(fn, example=NEAR)(FAR), jax.jit(fn)(FAR), atol=1e-5)


def test_a_module_of_one_example_keeps_its_layers_under_vmap():
    norm, drop = linen.BatchNorm(True), linen.Dropout(0.5, (0,), deterministic=True)
    module, x = linen.Sequential([norm, drop]), FAR.reshape(-1, 2, 4)
    shapes = jax.eval_shape(module.init, jax.random.key(0), x[0])
    variables = jax.tree.map(lambda s: jnp.array(RNG.uniform(0.5, 1, s.shape), s.dtype), shapes)
    fn = jax.vmap(lambda row: module.apply(variables, row))
    model = jt.convert(fn, example=x)
    with jax.numpy_rank_promotion("allow"):
        np.testing.assert_allclose(model(x), jax.jit(fn)(x), atol=1e-5)
    nodes = {node.op: node for node in model.graph.nodes}
    assert "batch_norm" in nodes
    assert [nodes["dropout"].shape[axis] for axis in nodes["dropout"].attrs["axes"]] == [2]


def test_an_engine_sees_the_weights_that_a_function_reads_now():
    held = {"kernel": W}

    def fn(x):
        return x @ held["kernel"]

    def labels():
        model = jt.models.as_classifier(fn, lambda: NEAR)
        return model.host_scores(NEAR).argmax(axis=1).tolist()

    assert labels() == (NEAR @ W).argmax(axis=1).tolist()
    assert jt.models.as_classifier(fn, lambda: NEAR) == jt.models.as_classifier(fn, lambda: NEAR)
    held["kernel"] = -W
    assert labels() == (NEAR @ W).argmin(axis=1).tolist()


def test_whole_numbers_in_the_data_do_not_make_a_model_of_integers():
    model = jt.models.as_network(lambda x: x @ W, lambda: np.arange(8).reshape(2, 4))
    np.testing.assert_allclose(model(NEAR), NEAR @ W, atol=1e-5)
