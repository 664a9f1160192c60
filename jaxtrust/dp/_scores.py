"""Weighted sums of a vector output, for leaks that no single value shows."""

import numpy as np
from jaxtyping import Float

_MOST_SCORES = 2
_RIDGE = 1e-4
# A direction that hardly moves with the data could be one in which only rounding errors vary.
_WEAKEST = 0.1


def learn_weights(
    pilots: list[Float[np.ndarray, "samples outputs"]], pairs: list[tuple[int, int]]
) -> Float[np.ndarray, "scores outputs"]:
    """Gives the linear discriminants that best tell neighbours apart; none for a scalar."""
    width = pilots[0].shape[1]
    finite = [pilot[np.isfinite(pilot).all(axis=1)] for pilot in pilots]
    usable = [(one, other) for one, other in pairs if len(finite[one]) and len(finite[other])]
    if width == 1 or not usable:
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
    _, strengths, directions = np.linalg.svd(shifts, full_matrices=False)
    strong = directions[strengths > _WEAKEST * strengths[0]][:_MOST_SCORES]
    return _rounded(strong @ whitening.T * (unit.min() / unit))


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
