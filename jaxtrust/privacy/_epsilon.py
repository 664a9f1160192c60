"""The empirical epsilon: what an attack's error rates imply for differential privacy."""

import numpy as np
from numpy.typing import ArrayLike

from jaxtrust.core import clopper_pearson
from jaxtrust.privacy._roc import Scores, count_above

_ALPHA = 0.05
_MOST_THRESHOLDS_TO_TRY_ALL = 16


def epsilon_interval(
    hits: ArrayLike,
    num_members: int,
    alarms: ArrayLike,
    num_non_members: int,
    delta: float,
    alpha: float = _ALPHA,
) -> tuple[np.ndarray, np.ndarray]:
    """Gives the interval of the epsilon that true and false positives imply, at `1 - alpha`.

    >>> round(float(epsilon_interval(900, 1000, 10, 1000, 1e-5)[0]), 5)
    3.87196
    """
    tpr = clopper_pearson(hits, num_members, alpha=alpha)
    fpr = clopper_pearson(alarms, num_non_members, alpha=alpha)
    return _implied(tpr[0], fpr[1], delta), _implied(tpr[1], fpr[0], delta)


def estimate_epsilon(members: Scores, non_members: Scores, delta: float) -> tuple[float, float]:
    """Gives the interval at the most telling threshold, with Bonferroni's correction for all tried.

    All records count and nothing is random, so the same scores always give the same interval.
    """
    hits, alarms = (each[1:-1] for each in count_above(members, non_members))
    if not len(hits):
        return 0.0, 0.0
    if len(hits) <= _MOST_THRESHOLDS_TO_TRY_ALL:
        alpha = _ALPHA / len(hits)
        lower, upper = epsilon_interval(hits, len(members), alarms, len(non_members), delta, alpha)
        found = list(zip(lower, upper, strict=True))
    else:
        # Clearing non-members by a low score is the same test with the groups' roles swapped.
        found = _ladder(members, non_members, delta) + _ladder(-non_members, -members, delta)
    lower, upper = max(found)
    return float(lower), float(upper)


def _ladder(higher: Scores, lower: Scores, delta: float) -> list[tuple[np.ndarray, np.ndarray]]:
    """Gives the intervals at thresholds that let 0, 1, 2, 4 ... of the `lower` group through.

    Each threshold is an order statistic of that group, for which Clopper and Pearson's limit is
    exact, and independent of the other. The first, which shows the largest leaks, gets half of the
    ladder's error rate.
    """
    errors = np.append(0, 2 ** np.arange((len(lower) - 1).bit_length()))
    hits = len(higher) - np.searchsorted(np.sort(higher), np.sort(lower)[::-1][errors], "right")
    shares = np.where(errors == 0, 0.5, 0.5 / max(1, len(errors) - 1))
    return [
        epsilon_interval(found, len(higher), wrong, len(lower), delta, share * _ALPHA / 2)
        for found, wrong, share in zip(hits, errors, shares, strict=True)
    ]


def _implied(tpr: np.ndarray, fpr: np.ndarray, delta: float) -> np.ndarray:
    def log_ratio(right: np.ndarray, wrong: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(right > delta, np.log((right - delta) / wrong), 0)

    return np.maximum(np.maximum(log_ratio(tpr, fpr), log_ratio(1 - fpr, 1 - tpr)), 0)
