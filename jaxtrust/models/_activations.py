"""Activations whose form in `jax.nn`, or its gradient, is slow on a CPU."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array


def gelu(x: Array, *, approximate: bool = True) -> Array:
    """The exact GELU uses erf, as PyTorch and ONNX do: JAX's erfc takes three times as long."""
    return jax.nn.gelu(x) if approximate else _exact_gelu(x)


def _normal_cdf(x: Array) -> Array:
    return 0.5 + 0.5 * lax.erf(x * math.sqrt(0.5))


@jax.custom_jvp
def _exact_gelu(x: Array) -> Array:
    return x * _normal_cdf(x)


@_exact_gelu.defjvp
def _exact_gelu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    cdf = _normal_cdf(x)
    density = jnp.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5
    return x * cdf, (cdf + x * density) * dx
