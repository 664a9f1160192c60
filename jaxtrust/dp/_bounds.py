"""What two counts say about epsilon."""

import math

import numpy as np
from jaxtyping import Float, Int

from jaxtrust.core import clopper_pearson

# No number of draws could show more, and larger values would overflow.
_LARGEST_EPSILON = 50.0

Counts = Int[np.ndarray, "pairs events"]
Totals = Int[np.ndarray, "pairs 1"]


def epsilon_lower_bound(
    count: int, other_count: int, total: int, *, delta: float, alpha: float
) -> float:
    """Gives a bound that exceeds the true epsilon with probability at most `alpha`.

    The pair and the event must have been fixed before the `total` draws a side were made.

    >>> round(epsilon_lower_bound(5000, 1500, 10_000, delta=0.0, alpha=0.05), 6)
    1.137512
    """
    least = float(clopper_pearson(count, total, alpha=alpha)[0]) - delta
    most = float(clopper_pearson(other_count, total, alpha=alpha)[1])
    return math.log(least / most) if least > most else 0.0


def excess(
    counts: Counts, others: Counts, totals: tuple[Totals, Totals], *, epsilon: float, delta: float
) -> Float[np.ndarray, "pairs events"]:
    """Gives the standard errors by which each event breaks the claim. For ranking only."""
    factor = math.exp(min(epsilon, _LARGEST_EPSILON))
    p, q = counts / totals[0], others / totals[1]
    variance = _variance(p, totals[0]) + factor**2 * _variance(q, totals[1])
    return (p - factor * q - delta) / np.sqrt(variance)


def cautious_ratio(
    counts: Counts,
    others: Counts,
    totals: tuple[Totals, Totals],
    *,
    delta: float,
    margin: np.ndarray,
) -> Float[np.ndarray, "pairs events"]:
    """Gives Wilson's bound on exp(epsilon), `margin` standard errors down. For ranking only."""
    return (_wilson(counts, totals[0], -margin) - delta) / _wilson(others, totals[1], margin)


def _variance(share: np.ndarray, total: Totals) -> np.ndarray:
    return (share * (1 - share) + 1 / total) / total  # a count of 0 is not certain


def _wilson(counts: Counts, total: Totals, z: np.ndarray) -> np.ndarray:
    square = z * z
    spread = z * np.sqrt(counts * (1 - counts / total) + square / 4)
    return (counts + square / 2 + spread) / (total + square)
