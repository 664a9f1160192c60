"""What a model's outputs say about each record, in a form that does not saturate."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxtrust.models import Classifier, Forest, Network

Outputs = Float[np.ndarray, "records classes"]

_SMALLEST_PROBABILITY = 1e-30
_SUM_TOLERANCE = 1e-3


class Signals(NamedTuple):
    """For one model, or with a leading axis for many.

    Attributes:
        log_odds: Of the true class against all others, LiRA's phi. A float32 probability is
            exactly 1 from a logit gap of 17, while this goes on rising.
        correct: Whether the true class has the highest output.
    """

    log_odds: Float[np.ndarray, "*models records"]
    correct: Bool[np.ndarray, "*models records"]

    @property
    def loss(self) -> Float[np.ndarray, "*models records"]:
        """The cross-entropy."""
        with np.errstate(invalid="ignore"):
            return np.logaddexp(0, -self.log_odds)


def read_signals(logits: Outputs, y: Int[np.ndarray, " records"]) -> Signals:
    """Gives the signals in float64. A record whose logits are of no use gets NaN."""
    z = logits.astype(np.float64)
    usable = np.isfinite(z.max(axis=1))
    z[~usable] = 0
    # A class that is ruled out, by a mask or the logarithm of 0, falls just below all others.
    lowest = np.where(np.isfinite(z), z, np.inf).min(axis=1, keepdims=True)
    z = np.where(np.isneginf(z), lowest + np.log(_SMALLEST_PROBABILITY), z)
    is_label = y[:, None] == np.arange(z.shape[1])
    others = np.where(is_label, -np.inf, z)
    top = others.max(axis=1)
    log_odds = z[is_label] - top - np.log(np.exp(others - top[:, None]).sum(axis=1))
    return Signals(np.where(usable, log_odds, np.nan), usable & (z.argmax(axis=1) == y))


def log_odds_of(outputs: Outputs, y: Int[np.ndarray, " records"]) -> Float[np.ndarray, " records"]:
    """Gives the log-odds of `y` from outputs that may be logits or probabilities."""
    return read_signals(logits_of(outputs) if _are_probabilities(outputs) else outputs, y).log_odds


def gives_probabilities(model: Classifier, outputs: Outputs) -> bool:
    """Whether `outputs` are probabilities whose softmax or sigmoid could not be split off."""
    if isinstance(model, Network) and model.graph.logits < len(model.graph.nodes) - 1:
        return False
    return not isinstance(model, Forest) and _are_probabilities(outputs)


def logits_of(probabilities: Outputs) -> Outputs:
    """Gives logits whose softmax is `probabilities`."""
    p = probabilities.astype(np.float64)
    if _is_single(p):
        p[:, 0] = 1 - p[:, 1]
    return np.log(np.maximum(p, _SMALLEST_PROBABILITY))


def _are_probabilities(outputs: Outputs) -> bool:
    if not ((outputs >= 0) & (outputs <= 1 + _SUM_TOLERANCE)).all():
        return False
    return _is_single(outputs) or bool((abs(outputs.sum(axis=1) - 1) < _SUM_TOLERANCE).all())


def _is_single(outputs: Outputs) -> bool:
    """Whether these are a model's only output, which `scores` sets beside a column of zeros."""
    return outputs.shape[1] == 2 and not outputs[:, 0].any()
