"""Arrays of any framework, on any device, as NumPy arrays."""

from typing import Any

import numpy as np


def to_numpy(array: Any) -> np.ndarray:
    """Gives a NumPy, JAX or PyTorch array, a DataFrame or nested lists as a NumPy array."""
    return np.asarray(array.detach().cpu() if hasattr(array, "detach") else array)
