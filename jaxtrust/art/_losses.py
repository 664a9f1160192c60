"""Tells whether an ART estimator's loss is the one that our attacks and training use."""

from typing import Any

import numpy as np

from jaxtrust.art import _kernels
from jaxtrust.models import Network, black_box_of, has_gradients

_PLAIN_LOSS = {"label_smoothing": 0.0, "reduction": "mean"}
_NUM_ROWS = 8
_LEAST_COSINE = 0.9999


def is_plain_cross_entropy(loss: Any) -> bool:
    """Whether `loss` is PyTorch's cross-entropy, with its default options."""
    if type(loss).__name__ != "CrossEntropyLoss" or loss.weight is not None:
        return False
    return all(getattr(loss, name) == value for name, value in _PLAIN_LOSS.items())


def has_cross_entropy(estimator: Any, model: Any, x: np.ndarray) -> bool:
    """Whether the estimator's loss rises the way that the cross-entropy of `model`'s logits does.

    `model` is its conversion. Unless that is evident, their gradients are compared on some of `x`.
    """
    if type(estimator).__module__.startswith("jaxtrust") or not has_gradients(model):
        return True
    gives_logits = model.graph.logits == len(model.graph.nodes) - 1 and not black_box_of(model)
    if gives_logits and is_plain_cross_entropy(getattr(estimator, "loss", None)):
        return True
    return _gradients_agree(estimator, model, x[:_NUM_ROWS])


def _gradients_agree(estimator: Any, model: Network, x: np.ndarray) -> bool:
    # At the model's own label, a confident loss has only rounding for a gradient.
    runners_up = model.host_scores(x.astype(model.dtype)).argsort(axis=1)[:, -2]
    labels = np.eye(model.num_classes, dtype=np.float32)[runners_up]
    ours = _kernels.run(_kernels.loss_gradients, model, x, labels)
    ours, theirs = (
        np.reshape(each, (len(x), -1)).astype(np.float64)
        for each in (ours, estimator.loss_gradient(x, labels))
    )
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    cosines = (ours * theirs).sum(axis=1)[lengths > 0] / lengths[lengths > 0]
    return bool(len(cosines) and np.median(cosines) > _LEAST_COSINE)
