"""Error margins that make bounds hold in spite of floating-point arithmetic.

XLA has no directed rounding, and may reorder sums, fuse them and flush denormals. But in any
order, a sum of k products is off by at most `k u / (1 - k u)` times the sum of their sizes, where
u is the unit roundoff (Higham, Accuracy and Stability of Numerical Algorithms, section 3.1).

That worst case needs every rounding to fall the same way. Errors that do not conspire grow as the
root of k (Higham and Mary 2019, "A new approach to probabilistic rounding error analysis").
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

# Covers the handful of single roundings around each sum: midpoints, slopes, biases, the margin.
_SPARE_TERMS = 8
_STANDARD_DEVIATIONS = 4


class Rounding(NamedTuple):
    """The dtypes in which the bounds, and the model itself, are computed.

    Our own arithmetic always gets the worst case. So does the model's, unless the bounds are
    computed in a wider type: their purpose is then to decide what the worst case leaves open.
    """

    dtype: str
    model_dtype: str

    def of_bounds(self, num_terms: int) -> float:
        """Gives the relative error of a sum in our own arithmetic."""
        return _relative_error(num_terms + _SPARE_TERMS, self.dtype)

    def of_model(self, num_terms: int) -> float:
        """Gives the relative error of a sum as the model's runtime computes it."""
        usual = (
            math.inf if self.dtype == self.model_dtype else _STANDARD_DEVIATIONS * num_terms**0.5
        )
        return _relative_error(min(num_terms, usual), self.model_dtype)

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
        return jnp.where(size < self._largest, size, jnp.inf)

    @property
    def _largest(self) -> float:
        return float(np.finfo(self.model_dtype).tiny) ** -0.4


def _relative_error(num_terms: float, dtype: str) -> float:
    share = num_terms * float(np.finfo(dtype).eps) / 2
    # Twice in the divisor, since the sum of sizes is itself rounded.
    return share / (1 - 2 * share) if share < 0.25 else np.inf
