"""Compiled code follows a user's function, however that changes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtrust.core import Snapshot

X = np.ones(600, np.float32)


@functools.partial(jax.jit, static_argnums=0)
def compiled(snapshot, x):
    return jax.value_and_grad(lambda x: snapshot(x).sum())(x)


def custom(weights):
    @jax.custom_vjp
    def fn(x):
        return x

    fn.defvjp(lambda x: (x, None), lambda _, slope: (weights * slope,))
    return fn


CAPTURES = {
    "numpy": lambda weights: lambda x: weights * x,
    "jax": lambda weights: functools.partial(jnp.multiply, jnp.array(weights)),
    "bfloat16": lambda weights: lambda x: x * weights.astype(jnp.bfloat16),
    "nested jit": lambda weights: jax.jit(lambda x: weights * x),
    "branch": lambda weights: lambda x: jax.lax.cond(x[0] > 0, lambda: weights * x, lambda: x),
    "loop": lambda weights: lambda x: jax.lax.fori_loop(0, 2, lambda _, y: weights * y, x),
    "backward pass": custom,
}


@pytest.mark.parametrize("name", CAPTURES)
def test_one_changed_value_of_a_large_array_is_seen(name):
    changed = X.copy()
    changed[300] = 2
    snapshots = []
    for weights in (X, changed, X.copy()):
        fn = CAPTURES[name](weights)
        snapshots.append(Snapshot.of(fn, X, differentiated=True))
        value, gradient = compiled(snapshots[-1], X)
        assert value == fn(X).sum()
        assert (gradient == jax.grad(lambda x, fn=fn: fn(x).sum())(X)).all()
    assert snapshots[0] == snapshots[2] != snapshots[1]


def test_an_array_changed_in_place_does_not_change_what_was_compiled():
    memory = np.full(616, 3, np.float32)
    start = -memory.ctypes.data % 64 // 4  # JAX shares only aligned memory
    weights = memory[start : start + 600]
    assert compiled(Snapshot.of(lambda x: weights * x, X), X)[0] == 1800
    as_it_was = weights.copy()
    weights[:] = 5
    assert compiled(Snapshot.of(lambda x: as_it_was * x, X), X)[0] == 1800
    assert compiled(Snapshot.of(lambda x: weights * x, X), X)[0] == 3000


def test_a_stopped_gradient_and_a_callback_are_seen():
    def calling(factor):
        return lambda x: jax.pure_callback(lambda x: factor * np.asarray(x), x, x)

    take = functools.partial(Snapshot.of, differentiated=True)
    assert take(lambda x: 2 * x, X) != take(lambda x: jax.lax.stop_gradient(2 * x), X)
    assert take(calling(1), X) != take(calling(2), X)
