"""The attack model of a learned membership attack."""

from collections.abc import Callable

import numpy as np
import optax
from jaxtyping import Float, Int
from scipy import special

from jaxtrust.models import GraphBuilder
from jaxtrust.train import Recipe, train_on

Features = Float[np.ndarray, "records features"]

_HIDDEN = (64, 32)


def fit_attack_network(
    features: Features,
    is_member: Int[np.ndarray, " records"],
    *,
    epochs: int,
    batch_size: int,
    learning_rate: float,
    seed: int,
) -> Callable[[Features], Float[np.ndarray, " records"]]:
    """Trains a small network, and gives its chance that each record is a member."""
    builder = GraphBuilder(features.shape[1:])
    value = builder.input
    for width in _HIDDEN:
        layer = builder.dense(value, np.zeros((*value.shape, width)), np.zeros(width))
        value = builder.op("relu", layer)
    # The direct path lets the network start from what a linear attack would find.
    joined = builder.op("concat", value, builder.input, axis=0)
    untrained = builder.build(builder.dense(joined, np.zeros((*joined.shape, 1)), np.zeros(1)))
    recipe = Recipe(optimizer=optax.adam(learning_rate), epochs=epochs, batch_size=batch_size)
    model = train_on(untrained, features, is_member, recipe, seed)
    return lambda rows: special.expit(model.host_scores(rows.astype(model.dtype))[:, 1])
