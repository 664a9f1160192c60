"""The membership scores. Each is higher for "member", and none knows who the members are."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxtrust.privacy._roc import Scores
from jaxtrust.privacy._shadows import Shadows
from jaxtrust.privacy._signals import Signals

Values = Float[np.ndarray, "shadows records"]
Mask = Bool[np.ndarray, "shadows records"]

_SHADOWS_FOR_OWN_VARIANCES = 64
_VALUES_FOR_OWN_VARIANCE = 16
_SMALLEST_VARIANCE = 1e-12
_RISK_BINS = 15
_SMALLEST_LOSS = 1e-10


def rule(target: Signals) -> Scores:
    """Calls a record a member if the model gets it right."""
    return target.correct.astype(np.float64)


def loss(target: Signals) -> Scores:
    """Ranks records by their loss, as log-odds so that the surest ones do not tie at 0."""
    return target.log_odds


def lira(target: Signals, shadows: Shadows) -> Scores:
    """Gives the log ratio of the log-odds' likelihoods with and without the record in training.

    This is the online attack of Carlini et al., "Membership Inference Attacks From First
    Principles" (2022).
    """
    values, trained_on = shadows.signals.log_odds, shadows.trained_on
    means = _fill_gaps(_mean(values, trained_on), _mean(values, ~trained_on))
    spreads = [
        _variance(values, mask, mean)
        for mask, mean in zip((trained_on, ~trained_on), means, strict=True)
    ]
    # Two or three shadows may leave a side with no spread to measure. Equal variances give the
    # same ranking whatever their size.
    known = next((spread for spread in spreads if spread is not None), np.ones(1))
    inside, outside = (
        _log_density(target.log_odds, mean, known if spread is None else spread)
        for mean, spread in zip(means, spreads, strict=True)
    )
    return inside - outside


def rmia(target: Signals, shadows: Shadows) -> Scores:
    """Gives the log ratio of the true class's probability to its mean over the shadows.

    This is the online attack of Zarifzadeh et al., "Low-Cost High-Power Membership Inference
    Attacks" (2024). Their score, the share of a population whose ratio is lower, rises with the
    ratio. So the ratio gives the same ROC, without ties and without a population.
    """
    values, trained_on = -shadows.signals.loss, shadows.trained_on
    top = values.max(axis=0)
    scaled = np.exp(values - top[None])
    sides = [_mean(scaled, mask) for mask in (trained_on, ~trained_on)]
    return -target.loss - top - np.log(np.nanmean(sides, axis=0))


class Attack(NamedTuple):
    """One row of the table.

    Attributes:
        title: Its name in text and plots.
        score_fn: `(target) -> scores`, or `(target, shadows) -> scores` if it `needs_shadows`.
    """

    title: str
    score_fn: Callable[..., Scores]
    needs_shadows: bool = False


ATTACKS = {
    "rule": Attack("rule", rule),
    "loss": Attack("loss", loss),
    "lira": Attack("LiRA", lira, needs_shadows=True),
    "rmia": Attack("RMIA", rmia, needs_shadows=True),
}


def score_all(target: Signals, shadows: Shadows | None) -> dict[str, Scores]:
    """Gives the scores of every attack that can run."""
    return {
        name: attack.score_fn(target, shadows) if attack.needs_shadows else attack.score_fn(target)
        for name, attack in ATTACKS.items()
        if shadows is not None or not attack.needs_shadows
    }


def risk_scores(losses: Scores, num_members: int) -> Scores:
    """Gives the chance, from even odds, that a record with about this loss is a member.

    Unlike the attacks, it is read off the known members. This is the privacy risk score of Song
    and Mittal, "Systematic Evaluation of Privacy Risks of Machine Learning Models" (2021).

    >>> risk_scores(np.array([0.002, 0.0022, 2, 3]), num_members=2).tolist()
    [1.0, 1.0, 0.0, 0.0]
    """
    logs = np.log(np.maximum(losses, _SMALLEST_LOSS))
    inner_edges = np.linspace(logs.min(), logs.max(), _RISK_BINS + 1)[1:-1]
    bins = np.searchsorted(inner_edges, logs, "right")
    members, non_members = (
        np.bincount(group, minlength=_RISK_BINS)[bins] / len(group)
        for group in np.split(bins, [num_members])
    )
    return members / (members + non_members)


def _mean(values: Values, mask: Mask) -> Scores:
    counts = mask.sum(axis=0)
    return np.where(counts > 0, values.sum(axis=0, where=mask) / np.maximum(counts, 1), np.nan)


def _fill_gaps(inside: Scores, outside: Scores) -> tuple[Scores, Scores]:
    """Gives a record that is in all shadows, or in none, the usual gap between the two means."""
    gaps = (inside - outside)[~np.isnan(inside - outside)]
    gap = gaps.mean() if len(gaps) else 0.0
    return (
        np.where(np.isnan(inside), outside + gap, inside),
        np.where(np.isnan(outside), inside - gap, outside),
    )


def _variance(values: Values, mask: Mask, mean: Scores) -> Scores | None:
    """Gives each record's own variance where there are enough shadows, else the records' mean."""
    counts = mask.sum(axis=0)
    if counts.max() < 2:
        return None
    own = np.square(values - mean[None]).sum(axis=0, where=mask) / np.maximum(counts - 1, 1)
    trusted = (counts >= _VALUES_FOR_OWN_VARIANCE) & (len(values) >= _SHADOWS_FOR_OWN_VARIANCES)
    return np.maximum(np.where(trusted, own, own[counts >= 2].mean()), _SMALLEST_VARIANCE)


def _log_density(value: Scores, mean: Scores, variance: Scores) -> Scores:
    return -0.5 * (np.square(value - mean) / variance + np.log(variance))
