"""How well scores tell members from non-members, and how sure we can be of that.

Every score is higher for "member", and member is the positive class.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import optimize, special

from jaxtrust.core import clopper_pearson

Scores = Float[np.ndarray, " records"]

_TAIL = 0.025
_PSEUDO_RECORDS = 2
_KOLMOGOROV_95 = 1.358
_NUM_SHUFFLES = 400
_MOST_RECORDS_TO_SHUFFLE = 1000


class Counts(NamedTuple):
    """The members and non-members at or above each distinct score, from none to all."""

    members: Int[np.ndarray, " thresholds"]
    non_members: Int[np.ndarray, " thresholds"]


def count_above(members: Scores, non_members: Scores) -> Counts:
    """Gives the ROC in records. Equal scores make one step."""
    thresholds = np.unique(np.concatenate([members, non_members]))[::-1]

    def above(scores: Scores) -> np.ndarray:
        return np.append(0, len(scores) - np.searchsorted(np.sort(scores), thresholds))

    return Counts(above(members), above(non_members))


def share_below(scores: Scores, others: Scores) -> Scores:
    """Gives, for each score, the share of `others` that it beats. A tie counts as half."""
    ordered = np.sort(others)
    twice = np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")
    return twice / (2 * len(others))


def auc(members: Scores, non_members: Scores) -> float:
    """Gives the chance that a random member scores above a random non-member."""
    return float(share_below(members, non_members).mean())


def auc_interval(members: Scores, non_members: Scores) -> tuple[float, float]:
    """Gives a 95% interval from DeLong's variance.

    That variance is zero when the groups are fully apart or fully tied, however few the records.
    So, as in Agresti and Coull's interval, each group gains records at both extremes.
    """
    area = auc(members, non_members)
    padding = _PSEUDO_RECORDS * (area**2 + (1 - area) ** 2)
    groups = share_below(members, non_members), share_below(non_members, members)
    variance = sum((len(group) * group.var() + padding) / len(group) ** 2 for group in groups)
    reach = float(special.ndtri(1 - _TAIL)) * math.sqrt(variance)
    return max(area - reach, 0.0), min(area + reach, 1.0)


def log_auc(members: Scores, non_members: Scores) -> float:
    """Gives the area under the ROC with the false positive rate on a log axis from 1%.

    Unlike the AUC, it gives as much weight to rates below 10% as to those above.
    """
    hits, alarms = count_above(members, non_members)
    rates = np.geomspace(0.01, 1, 64)
    return float(np.interp(rates, alarms / alarms[-1], hits / hits[-1]).mean())


def advantage(counts: Counts) -> float:
    """Gives the largest gap between the true and false positive rates."""
    gaps = counts.members / counts.members[-1] - counts.non_members / counts.non_members[-1]
    return float(np.abs(gaps).max())


def chance_advantage(num_members: int, num_non_members: int) -> float:
    """Gives about the mean advantage of random scores: that of Kolmogorov's distribution."""
    size = num_members * num_non_members / (num_members + num_non_members)
    return math.sqrt(math.pi / 2) * math.log(2) / math.sqrt(size) - 1 / (4 * size)


def advantage_interval(value: float, num_members: int, num_non_members: int) -> tuple[float, float]:
    """Gives a cautious 95% interval. It reaches further down, since the best gap flatters."""
    scale = math.sqrt(1 / num_members + 1 / num_non_members)
    return max(value - _KOLMOGOROV_95 * scale, 0.0), min(value + scale, 1.0)


def luck(scores: Scores, num_members: int, rng: np.random.Generator) -> tuple[float, float]:
    """Gives the mean advantage of `scores` dealt to the groups at random, and its 95% limit."""
    num_non_members = len(scores) - num_members
    if min(num_members, num_non_members) > _MOST_RECORDS_TO_SHUFFLE / 2:
        limit = _KOLMOGOROV_95 * math.sqrt(1 / num_members + 1 / num_non_members)
        return chance_advantage(num_members, num_non_members), limit
    # Only the smaller group is dealt. The gap is largest just before or after one of its records.
    few, many = sorted([num_members, num_non_members])
    ordered = np.sort(scores)
    places = np.sort(_deal(rng, len(scores), few))
    offsets = len(scores) * np.arange(_NUM_SHUFFLES)[:, None]
    gaps = []
    for ends in (np.searchsorted(ordered, ordered), np.searchsorted(ordered, ordered, "right")):
        passed = ends[places]
        own = np.searchsorted((places + offsets).ravel(), passed + offsets)
        own -= few * np.arange(_NUM_SHUFFLES)[:, None]
        gaps.append(abs(own / few - (passed - own) / many).max(axis=1))
    found = np.maximum(*gaps)
    return float(found.mean()), float(np.quantile(found, 0.95, method="higher"))


def balanced_accuracy(members: np.ndarray, non_members: np.ndarray) -> float:
    """Gives the mean of both groups' shares of right decisions, with a single rounding."""
    hits, cleared = int(members.sum()), int((~non_members).sum())
    return (hits * len(non_members) + cleared * len(members)) / (
        2 * members.size * non_members.size
    )


def _deal(rng: np.random.Generator, total: int, few: int) -> Int[np.ndarray, "shuffles few"]:
    if total <= _MOST_RECORDS_TO_SHUFFLE:
        return rng.permuted(np.tile(np.arange(total), (_NUM_SHUFFLES, 1)), axis=1)[:, :few]
    return np.stack([rng.choice(total, few, replace=False) for _ in range(_NUM_SHUFFLES)])


def difference_interval(
    first: np.ndarray, second: np.ndarray, sizes: tuple[int, int] | None = None
) -> tuple[float, float]:
    """Gives a 95% interval of the difference between two shares, from masks, as Newcombe does.

    `sizes` are the numbers of independent records behind the masks, if fewer than their entries.
    """
    share, other = first.mean(), second.mean()
    size, other_size = sizes or (len(first), len(second))
    low, high = clopper_pearson(share * size, size)
    other_low, other_high = clopper_pearson(other * other_size, other_size)
    return (
        float(share - other - np.hypot(share - low, other_high - other)),
        float(share - other + np.hypot(high - share, other - other_low)),
    )


def tpr_at(counts: Counts, fpr: float) -> float | None:
    """Gives the largest true positive rate within `fpr`, or None if that is under one record."""
    allowed = math.floor(fpr * counts.non_members[-1] * (1 + 1e-12))  # 0.29 * 100 is below 29
    return float(_caught(counts, allowed) / counts.members[-1]) if allowed else None


def tpr_interval(counts: Counts, fpr: float) -> tuple[float, float] | None:
    """Gives a 95% interval of `tpr_at` that allows for the threshold being estimated too.

    The number of non-members above the true threshold is binomial. For each such number, the
    threshold lies between two known scores, and the share of members above those has Clopper and
    Pearson's beta distributions. The ends are quantiles of the mixture: what a smoothed bootstrap
    of both groups would converge to.
    """
    estimate = tpr_at(counts, fpr)
    if estimate is None:
        return None
    total, num_non_members = int(counts.members[-1]), int(counts.non_members[-1])
    above = np.arange(num_non_members + 1)
    weights = np.diff(special.bdtr(above, num_non_members, fpr), prepend=0)
    above, weights = above[weights > 1e-12], weights[weights > 1e-12]
    fewest, most = np.where(above > 0, _caught(counts, above - 1), 0), _caught(counts, above)
    lower = _lower_end(fewest, total, weights)
    upper = 1 - _lower_end(total - most, total, weights)
    return min(lower, estimate), max(upper, estimate)


def _caught(counts: Counts, allowed: int | np.ndarray) -> np.ndarray:
    """Gives the most members that a threshold catches with at most `allowed` false positives."""
    return counts.members[np.searchsorted(counts.non_members, allowed, "right") - 1]


def _lower_end(hits: np.ndarray, total: int, weights: np.ndarray) -> float:
    def excess(share: float) -> float:
        below = special.betainc(np.maximum(hits, 1), total - hits + 1, share)
        return float(weights @ np.where(hits > 0, below, 1.0)) - _TAIL

    return 0.0 if excess(0.0) >= 0 else float(optimize.brentq(excess, 0.0, 1.0))
