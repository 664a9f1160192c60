"""The scores that compare each record's log-odds with those that shadow models give it.

LiRA is from Carlini et al., "Membership Inference Attacks From First Principles" (2022), and RMIA
from Zarifzadeh et al., "Low-Cost High-Power Membership Inference Attacks" (2024). RMIA's score is
the share of a population whose ratio is lower, which rises with the ratio. So the ratio itself
gives the same ROC, without ties and without a population.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxtrust.privacy._roc import Scores, auc
from jaxtrust.privacy._signals import loss_of

Values = Float[np.ndarray, "shadows records"]
Masks = Bool[np.ndarray, "shadows records"]

_SHADOWS_FOR_OWN_VARIANCES = 64
_VALUES_FOR_OWN_VARIANCE = 16
_SMALLEST_VARIANCE = 1e-12
_SLOPES = np.linspace(0, 0.9, 10)
_USUAL_SLOPE = 0.3
_SHADOWS_TO_TUNE = 4


class References(NamedTuple):
    """The shadows' log-odds for some records, and which count as trained with and without each."""

    log_odds: Values
    inside: Masks
    outside: Masks


def lira(target: Scores, shadows: References, pool: References) -> Scores:
    """Gives the log ratio of the log-odds' likelihoods with and without the record in training.

    What all records share, such as a variance, is taken from the shadows' own records: the `pool`.
    """
    means = _means(shadows, pool)
    pooled = [_pooled_variance(pool.log_odds, mask) for mask in pool[1:]]
    # Two or three shadows may leave a side with no spread to measure. Equal variances give the
    # same ranking whatever their size.
    known = pooled[0] or pooled[1] or 1.0
    inside, outside = (
        _log_density(target, mean, _variance(shadows.log_odds, mask, shared or known))
        for mean, mask, shared in zip(means, shadows[1:], pooled, strict=True)
    )
    return inside - outside


def lira_offline(target: Scores, shadows: References, pool: References) -> Scores:
    """Gives the standard deviations by which the log-odds exceed those without the record."""
    shared = _pooled_variance(pool.log_odds, pool.outside) or 1.0
    variance = _variance(shadows.log_odds, shadows.outside, shared)
    return (target - _means(shadows, pool)[1]) / np.sqrt(variance)


def rmia(target: Scores, shadows: References, pool: References) -> Scores:
    """Gives the log ratio of the true class's probability to its mean over the shadows."""
    values = -loss_of(shadows.log_odds)
    top = values.max(axis=0)
    sides = [_mean(np.exp(values - top[None]), mask) for mask in shadows[1:]]
    return -loss_of(target) - top - np.log(np.nanmean(sides, axis=0))


def rmia_offline(target: Scores, shadows: References, pool: References) -> Scores:
    """Does as `rmia`, with the mean inside taken as a linear function of the mean outside."""
    return _rmia_at(tuned_slope(pool), target, _chance_outside(shadows))


def tuned_slope(pool: References) -> float:
    """Gives the paper's `a` that does best on the first shadow, judged by all but its partner."""
    is_member = pool.inside[0]
    if len(pool.log_odds) < _SHADOWS_TO_TUNE or is_member.all() or not is_member.any():
        return _USUAL_SLOPE
    outside = _chance_outside(References(*(part[2:] for part in pool)))
    scores = (_rmia_at(slope, pool.log_odds[0], outside) for slope in _SLOPES)
    return float(_SLOPES[np.argmax([auc(each[is_member], each[~is_member]) for each in scores])])


def _rmia_at(slope: float, target: Scores, outside: Scores) -> Scores:
    return -loss_of(target) - np.log((1 + slope) / 2 * outside + (1 - slope) / 2)


def _chance_outside(shadows: References) -> Scores:
    chances = np.exp(-loss_of(shadows.log_odds))
    mean = _mean(chances, shadows.outside)
    return np.where(np.isnan(mean), chances.mean(axis=0), mean)


def _mean(values: Values, mask: Masks) -> Scores:
    counts = mask.sum(axis=0)
    return np.where(counts > 0, values.sum(axis=0, where=mask) / np.maximum(counts, 1), np.nan)


def _means(shadows: References, pool: References) -> tuple[Scores, Scores]:
    """Gives a record that is in all shadows, or in none, the usual gap between the two means."""
    inside, outside = (_mean(shadows.log_odds, mask) for mask in shadows[1:])
    gaps = _mean(pool.log_odds, pool.inside) - _mean(pool.log_odds, pool.outside)
    gap = 0.0 if np.isnan(gaps).all() else np.nanmean(gaps)
    return (
        np.where(np.isnan(inside), outside + gap, inside),
        np.where(np.isnan(outside), inside - gap, outside),
    )


def _own_variance(values: Values, mask: Masks) -> Scores:
    squares = np.square(values - _mean(values, mask)[None]).sum(axis=0, where=mask)
    return np.maximum(squares / np.maximum(mask.sum(axis=0) - 1, 1), _SMALLEST_VARIANCE)


def _pooled_variance(values: Values, mask: Masks) -> float | None:
    measured = mask.sum(axis=0) >= 2
    return float(_own_variance(values, mask)[measured].mean()) if measured.any() else None


def _variance(values: Values, mask: Masks, pooled: float) -> Scores:
    """Gives each record's own variance where there are shadows enough."""
    if len(values) < _SHADOWS_FOR_OWN_VARIANCES:
        return np.full(values.shape[1], pooled)
    trusted = mask.sum(axis=0) >= _VALUES_FOR_OWN_VARIANCE
    return np.where(trusted, _own_variance(values, mask), pooled)


def _log_density(value: Scores, mean: Scores, variance: Scores) -> Scores:
    return -0.5 * (np.square(value - mean) / variance + np.log(variance))
