"""The empirical epsilon: what an attack's error rates imply for differential privacy."""

import numpy as np
from numpy.typing import ArrayLike

from jaxtrust.core import clopper_pearson
from jaxtrust.privacy._roc import Scores
from jaxtrust.privacy._signals import Mask
from jaxtrust.privacy._thresholds import Folds

_CANDIDATES_A_SIDE = 24


def epsilon_interval(
    hits: ArrayLike, num_members: int, alarms: ArrayLike, num_non_members: int, delta: float
) -> tuple[np.ndarray, np.ndarray]:
    """Gives the 95% interval of the epsilon that true and false positives imply.

    >>> round(float(epsilon_interval(900, 1000, 10, 1000, 1e-5)[0]), 5)
    3.87196
    """
    tpr, fpr = clopper_pearson(hits, num_members), clopper_pearson(alarms, num_non_members)
    return _implied(tpr[0], fpr[1], delta), _implied(tpr[1], fpr[0], delta)


def estimate_epsilon(
    scores: Scores, is_member: Mask, halves: Folds, delta: float
) -> tuple[float, float]:
    """Counts each half of the records at the threshold that is best on the other half."""
    called = np.zeros(len(scores), bool)
    for own in (halves == 0, halves == 1):
        members, non_members = (np.sort(scores[~own & mask]) for mask in (is_member, ~is_member))
        called[own] = scores[own] >= _sharpest_threshold(members, non_members, delta)
    counts = [(called[mask].sum(), int(mask.sum())) for mask in (is_member, ~is_member)]
    lower, upper = epsilon_interval(*counts[0], *counts[1], delta)
    return float(lower), float(upper)


def _implied(tpr: np.ndarray, fpr: np.ndarray, delta: float) -> np.ndarray:
    def log_ratio(right: np.ndarray, wrong: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(right > delta, np.log((right - delta) / wrong), 0)

    return np.maximum(np.maximum(log_ratio(tpr, fpr), log_ratio(1 - fpr, 1 - tpr)), 0)


def _sharpest_threshold(members: Scores, non_members: Scores, delta: float) -> float:
    """Tries thresholds with ever more errors of each kind. Both groups are sorted."""

    def ladder(ordered: Scores) -> Scores:
        return ordered[np.geomspace(1, len(ordered), _CANDIDATES_A_SIDE).astype(int) - 1]

    candidates = np.unique([ladder(members), np.nextafter(ladder(non_members[::-1]), np.inf)])
    hits, alarms = (
        len(each) - np.searchsorted(each, candidates) for each in (members, non_members)
    )
    lower, _ = epsilon_interval(hits, len(members), alarms, len(non_members), delta)
    gaps = hits / len(members) - alarms / len(non_members)
    return float(candidates[np.lexsort([gaps, lower])[-1]])
