"""Where ART's labels for a scikit-learn model are not the model's own."""

from typing import Any

import numpy as np

from jaxtrust.core import UnsupportedError
from jaxtrust.models import Network, row_distances

_ROUNDING_NOTE = (
    "ART rounds inputs to float32, and the model is analysed in float64. That rounding can decide "
    "the label of a row that lies next to a boundary."
)


def vet(network: Network, estimator: Any, example: np.ndarray) -> tuple[str, ...]:
    """Refuses `network` if ART would label some inputs otherwise. Gives what results must say."""
    last = estimator.model
    while hasattr(last, "steps"):
        last = last.steps[-1][1]
    if getattr(last, "loss", None) == "modified_huber" and network.num_classes > 2:
        raise UnsupportedError("It labels by clipped probabilities, which tie where scores do not.")
    if not estimator.preprocessing_operations:
        return ()
    columns = network.schema.columns if network.schema else ()
    steps = np.spacing(example) * ([each.is_quantity for each in columns] or 1)
    x = example.astype(network.dtype)
    scores = network.host_scores(x)
    moved = row_distances(network.host_scores(x + steps), scores)
    if np.median(moved) > 1e-3 * (1 + np.median(np.abs(scores).max(axis=1))):
        raise UnsupportedError("It rounds inputs to float32, which is too coarse for this model.")
    return (_ROUNDING_NOTE,)
