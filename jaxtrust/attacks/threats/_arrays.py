"""Array helpers that several threat models use."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxtrust.attacks.threats._model import Image
from jaxtrust.attacks.threats._optimisers import Scalar

LUMA = (0.299, 0.587, 0.114)


def has_colour(shape: tuple[int, ...]) -> bool:
    """Whether the first three channels are red, green and blue. Any others are left alone."""
    return shape[-1] >= 3


def with_colours(image: Image, colours: Image) -> Image:
    """Gives `image` with its leading channels replaced."""
    return jnp.concatenate([colours, image[..., colours.shape[-1] :]], axis=-1)


def mix(matrix: ArrayLike, planes: Float[Array, " inputs *shape"]) -> Float[Array, " out *shape"]:
    """Multiplies a small constant matrix into the first axis, in a form that XLA fuses."""
    rows = np.asarray(matrix).tolist()
    return jnp.stack([sum(map(jnp.multiply, row, planes), jnp.float32(0)) for row in rows])


def roughness(vectors: Float[Array, " parts *grid"]) -> Scalar:
    """Sums, over the points of a grid and their neighbours, the length of the difference."""
    gaps = (jnp.diff(vectors, axis=axis) for axis in range(1, vectors.ndim))
    return 2 * sum((jnp.sqrt(sum(gap**2) + 1e-10).sum() for gap in gaps), jnp.float32(0))


def to_unit_range(values: Array) -> Array:
    """Shifts and scales `values` to run from 0 to 1."""
    return (values - values.min()) / (values.max() - values.min() + 1e-12)
