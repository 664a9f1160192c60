"""The demo: a small network trained on the spot, and two mechanisms, one of them faulty."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxtrust import dp
from jaxtrust.auditing._audit import audit
from jaxtrust.auditing._result import AuditResult
from jaxtrust.core import check_seed
from jaxtrust.models import GraphBuilder
from jaxtrust.train import Recipe, fit

_NUM_TRAIN = 800
_HIDDEN = 64
_EPSILON = 1.0
_LARGEST_RECORD = 2.0


def noisy_sum(key: PRNGKeyArray, records: Float[Array, " records"]) -> Float[Array, ""]:
    """Adds noise in proportion to the most that one record can contribute."""
    total = jnp.clip(records, 0, _LARGEST_RECORD).sum()
    return total + _LARGEST_RECORD / _EPSILON * jax.random.laplace(key)


def faulty_noisy_sum(key: PRNGKeyArray, records: Float[Array, " records"]) -> Float[Array, ""]:
    """Forgets that proportion, and so spends twice what it claims."""
    return jnp.clip(records, 0, _LARGEST_RECORD).sum() + 1 / _EPSILON * jax.random.laplace(key)


def demo(*, seed: int = 0) -> AuditResult:
    """Trains on scikit-learn's digits, audits the network, and tests both mechanisms."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.random.default_rng(check_seed(seed)).permutation(len(digits.target))
    x, y = (digits.images[order, None] / 16).astype(np.float32), digits.target[order]
    train, test = (x[:_NUM_TRAIN], y[:_NUM_TRAIN]), (x[_NUM_TRAIN:], y[_NUM_TRAIN:])

    builder = GraphBuilder(x.shape[1:])
    value = builder.reshape(builder.input, (x[0].size,))
    value = builder.op(
        "relu", builder.dense(value, np.zeros((x[0].size, _HIDDEN)), np.zeros(_HIDDEN))
    )
    untrained = builder.build(builder.dense(value, np.zeros((_HIDDEN, 10)), np.zeros(10)))
    recipe = Recipe(optimizer=optax.adam(3e-3), epochs=100, batch_size=50)
    model = fit(untrained, *train, recipe=recipe, seed=seed)

    result = audit(model, train=train, test=test, eps=0.05, recipe=recipe, seed=seed)
    subjects = {"a noisy sum": noisy_sum, "a noisy sum with a planted fault": faulty_noisy_sum}
    mechanisms = {
        name: dp.audit(fn, epsilon=_EPSILON, bounds=(0, _LARGEST_RECORD), alpha=1e-3, seed=seed)
        for name, fn in subjects.items()
    }
    name = f"{result.model}, trained on the UCI handwritten digits (Alpaydin and Kaynak)"
    return dataclasses.replace(result, model=name, mechanisms=mechanisms)
