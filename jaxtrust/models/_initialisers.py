"""How each kind of weight is drawn afresh. NumPy draws them, since JAX would compile per shape."""

from collections.abc import Callable

import numpy as np

Initialiser = Callable[[np.random.Generator, np.ndarray, int], np.ndarray]
"""`(generator, the trained value, fan_in) -> a fresh value`."""

INITIALISERS: dict[str, Initialiser] = {
    "keep": lambda rng, old, fan_in: old,
    "zeros": lambda rng, old, fan_in: np.zeros_like(old),
    "ones": lambda rng, old, fan_in: np.ones_like(old),
    # PyTorch's default for the kernels and biases of dense and convolutional layers.
    "uniform": lambda rng, old, fan_in: (2 * rng.random(old.shape, old.dtype) - 1) / fan_in**0.5,
    # For a parameter whose initialiser is unknown, such as a position embedding.
    "like": lambda rng, old, fan_in: rng.normal(old.mean(), old.std(), old.shape),
}
