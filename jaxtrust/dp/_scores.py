"""Weighted sums of a vector output, for leaks that no single value shows."""

import numpy as np
from jaxtyping import Float

_MOST_SHARED = 2
_RIDGE = 1e-4
# A direction that hardly moves with the data could be one in which only rounding errors vary.
_WEAKEST = 0.1
_SAME_DIRECTION = 0.99
_MOSTLY_FINITE = 0.9


def learn_weights(
    pilots: list[Float[np.ndarray, "samples outputs"]], pairs: list[tuple[int, int]]
) -> Float[np.ndarray, "scores outputs"]:
    """Gives the linear discriminants that best tell neighbours apart; none for a scalar.

    A value that is often NaN or infinite, such as padding, gets no weight: it would spoil the sum.
    """
    kept = np.mean([np.isfinite(pilot).mean(axis=0) for pilot in pilots], axis=0) > _MOSTLY_FINITE
    learnt = _discriminants([pilot[:, kept] for pilot in pilots], pairs)
    weights = np.zeros((len(learnt), len(kept)))
    weights[:, kept] = learnt
    return weights


def _discriminants(pilots: list[np.ndarray], pairs: list[tuple[int, int]]) -> np.ndarray:
    width = pilots[0].shape[1]
    finite = [pilot[np.isfinite(pilot).all(axis=1)] for pilot in pilots]
    usable = [(one, other) for one, other in pairs if len(finite[one]) and len(finite[other])]
    if width < 2 or not usable:
        return np.zeros((0, width))
    unit = np.max([np.abs(rows).max(axis=0, initial=0) for rows in finite], axis=0)
    unit[unit == 0] = 1
    means, covariances = {}, []
    for place, rows in enumerate(finite):
        if len(rows):
            means[place] = (rows / unit).mean(axis=0)
            covariances.append(np.cov(rows / unit, rowvar=False, bias=True))
    whitening = _whitening(np.mean(covariances, axis=0))
    shifts = np.array([means[one] - means[other] for one, other in usable]) @ whitening
    return _rounded(_directions(shifts) @ whitening.T * (unit.min() / unit))


def _directions(shifts: Float[np.ndarray, "pairs outputs"]) -> np.ndarray:
    """Gives the directions that the pairs share, and that of the pair that moves furthest.

    Privacy is lost on the worst pair, whose direction an average over all pairs can miss.
    """
    _, strengths, directions = np.linalg.svd(shifts, full_matrices=False)
    shared = directions[strengths > _WEAKEST * strengths[0]][:_MOST_SHARED]
    furthest = shifts[np.linalg.norm(shifts, axis=1).argmax()]
    if np.abs(shared @ furthest).max(initial=0) >= _SAME_DIRECTION * np.linalg.norm(furthest):
        return shared
    return np.vstack([shared, furthest])


def _whitening(covariance: np.ndarray) -> np.ndarray:
    spread = np.sqrt(np.diag(covariance))
    spread = np.where(spread > 1e-12, spread, 1)
    variances, axes = np.linalg.eigh(covariance / np.outer(spread, spread))
    return axes / np.sqrt(np.abs(variances) + _RIDGE) / spread[:, None]


def _rounded(weights: np.ndarray) -> np.ndarray:
    """Makes each row's largest weight 1, and keeps few enough digits to print them all."""
    largest = np.take_along_axis(weights, np.abs(weights).argmax(axis=1, keepdims=True), axis=1)
    short = [float(f"{weight:.4g}") for weight in (weights / largest).flat]
    return np.reshape(short, weights.shape)
