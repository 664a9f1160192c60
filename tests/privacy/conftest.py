import numpy as np
import optax
import pytest

from jaxtrust.models import GraphBuilder
from jaxtrust.privacy import train_shadows
from jaxtrust.train import Recipe, fit


@pytest.fixture(scope="session")
def recipe():
    return Recipe(optimizer=optax.adam(0.01), epochs=25, batch_size=50)


@pytest.fixture(scope="session")
def groups():
    """Three groups of 200 records from one noisy source."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 20)).astype(np.float32)
    y = (x[:, :4] + 0.7 * rng.normal(size=(600, 4))).argmax(axis=1)
    return list(zip(np.split(x, 3), np.split(y, 3), strict=True))


@pytest.fixture(scope="session")
def target(groups, recipe):
    """A network that overfits the first group."""
    builder = GraphBuilder((20,))
    hidden = builder.op("relu", builder.dense(builder.input, np.zeros((20, 64)), np.zeros(64)))
    model = builder.build(builder.dense(hidden, np.zeros((64, 4)), np.zeros(4)))
    return fit(model, *groups[0], recipe=recipe, seed=100)


@pytest.fixture(scope="session")
def audited(groups):
    return {"members": groups[0], "non_members": groups[1]}


@pytest.fixture(scope="session")
def shadows(target, audited, recipe):
    return train_shadows(target, **audited, recipe=recipe, shadows=8)
