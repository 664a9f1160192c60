"""Error margins that make bounds hold in spite of floating-point arithmetic.

XLA has no directed rounding, and may reorder sums, fuse them and flush denormals. But in any
order, a sum of k products is off by at most `k u / (1 - k u)` times the sum of their sizes, where
u is the unit roundoff (Higham, Accuracy and Stability of Numerical Algorithms, section 3.1).
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from jaxtrust.bounds._arrays import namespace

# Covers the handful of single roundings around each sum: midpoints, slopes, biases, the margin.
_SPARE_TERMS = 8
_SINGLE_ROUNDINGS = 6


class Rounding(NamedTuple):
    """The dtypes in which the bounds, and the model itself, are computed."""

    dtype: str
    model_dtype: str

    def of_bounds(self, num_terms: int) -> float:
        """Gives the relative error of a sum in our own arithmetic."""
        return _relative_error(num_terms + _SPARE_TERMS, self.dtype)

    def of_model(self, num_terms: Array | int, size: Array, total: Array) -> Array:
        """Bounds the error of a sum as the model's runtime computes it, in any order.

        Each addition errs by a unit roundoff of its result. That is at most the sum of the terms
        of one sign: half of `size + total`.

        Args:
            num_terms: How many terms can be other than zero.
            size: Bounds the sum of their absolute values.
            total: Bounds the absolute value of their sum.
        """
        share = (num_terms + _SINGLE_ROUNDINGS) * self.model_unit
        growth = namespace(size).where(share < 0.25, 1 / (1 - 2 * share), np.inf).astype(size.dtype)
        return (
            growth * self.model_unit * (num_terms * (size + total) / 2 + _SINGLE_ROUNDINGS * size)
        )

    @property
    def model_unit(self) -> float:
        """The model's unit roundoff."""
        return float(np.finfo(self.model_dtype).eps) / 2

    @property
    def floor(self) -> float:
        """The most that one flushed denormal can matter beside values of an accepted size."""
        return float(np.finfo(self.model_dtype).tiny) * self._largest

    def guarded(self, size: Array) -> Array:
        """Makes sizes at which overflow or a flushed denormal could matter prove nothing."""
        return namespace(size).where(size < self._largest, size, np.inf)

    @property
    def _largest(self) -> float:
        return float(np.finfo(self.model_dtype).tiny) ** -0.4


def _relative_error(num_terms: float, dtype: str) -> float:
    share = num_terms * float(np.finfo(dtype).eps) / 2
    # Twice in the divisor, since the sum of sizes is itself rounded.
    return share / (1 - 2 * share) if share < 0.25 else np.inf
