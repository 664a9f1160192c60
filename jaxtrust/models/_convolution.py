"""Convolution of channels-last arrays with `(*window, in / groups, out)` kernels, in three forms.

Inside a compiled loop, XLA's CPU back end is fast only on this layout, and the backward
convolutions that autodiff builds are not in it: they take 4 to 10 times as long.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxtrust.core import on_accelerator
from jaxtrust.models._precision import product_precision
from jaxtrust.models._windows import Padding, Sizes, windows

Images = Float[Array, "n ... channels"]

_MOST_PATCH_ENTRIES = 2**14  # of one example


class _Geometry(NamedTuple):
    strides: Sizes
    padding: Padding
    dilation: Sizes
    input_dilation: Sizes
    groups: int
    precision: lax.Precision


def conv(x: Images, kernel: Array, bias: Array | None = None, **geometry: Any) -> Images:
    """The plain form, which every JAX transformation accepts."""
    return add_bias(
        _convolve(x, kernel, _Geometry(**geometry, precision=product_precision())), bias
    )


def conv_for_gradients(
    x: Images, kernel: Array, bias: Array | None = None, **geometry: Any
) -> Images:
    """The form with a fast input gradient. It allows reverse mode only."""
    convolve_fn = _convolve if on_accelerator() else _convolve_both_ways
    return add_bias(
        convolve_fn(x, kernel, _Geometry(**geometry, precision=product_precision())), bias
    )


def conv_for_training(
    x: Images, kernel: Array, bias: Array | None = None, **geometry: Any
) -> Images:
    """The form with a fast kernel gradient: on a CPU, patches times a matrix if they are small."""
    shape = _Geometry(**geometry, precision=product_precision())
    if on_accelerator() or not _has_patches(shape):
        return add_bias(_convolve(x, kernel, shape), bias)
    if x.dtype == jnp.float32 and _patch_entries(x, kernel, shape) > _MOST_PATCH_ENTRIES:
        return add_bias(_over_the_batch(shape)(x, kernel), bias)
    # With the matrix stored as `(out, in)`, its gradient is a product that XLA's fast library
    # takes. The barrier keeps XLA from folding the transpose back in.
    matrix = lax.optimization_barrier(_as_matrix(kernel).T)
    patches = _patches(x, kernel.shape[:-2], shape)
    return add_bias(jnp.einsum("...i,oi->...o", patches, matrix, precision=shape.precision), bias)


def add_bias(y: Float[Array, "... out"], bias: Float[Array, " out"] | None) -> Array:
    """Adds `bias` along the last axis."""
    return y if bias is None else y + jnp.broadcast_to(bias, y.shape)


def _convolve(x: Images, kernel: Array, shape: _Geometry) -> Images:
    if x.dtype == jnp.float64 and _has_patches(shape) and not on_accelerator():
        return _multiply_patches(x, kernel, shape)  # XLA has no tuned float64 convolution
    last, spatial = x.ndim - 1, range(1, x.ndim - 1)
    layout = (0, last, *spatial)
    numbers = lax.ConvDimensionNumbers(layout, (last, last - 1, *range(last - 1)), layout)
    return lax.conv_general_dilated(
        x,
        kernel,
        shape.strides,
        shape.padding,
        shape.input_dilation,
        shape.dilation,
        numbers,
        shape.groups,
        precision=shape.precision,
    )


def _has_patches(shape: _Geometry) -> bool:
    return shape.groups == 1 and set(shape.input_dilation) == {1}


def _multiply_patches(x: Images, kernel: Array, shape: _Geometry) -> Images:
    patches = _patches(x, kernel.shape[:-2], shape)
    return jnp.matmul(patches, _as_matrix(kernel), precision=shape.precision)


def _patches(x: Images, window: Sizes, shape: _Geometry) -> Images:
    """Sets each window's entries side by side, an axis at a time: few slices compile faster."""
    for axis in reversed(range(len(window))):
        here = [other == axis for other in range(len(window))]
        views = windows(
            x,
            window=tuple(window[axis] if flag else 1 for flag in here),
            strides=tuple(shape.strides[axis] if flag else 1 for flag in here),
            padding=tuple(shape.padding[axis] if flag else (0, 0) for flag in here),
            dilation=shape.dilation,
        )
        x = jnp.concatenate(views, axis=-1)
    return x


def _as_matrix(kernel: Array) -> Float[Array, "patch out"]:
    return kernel.reshape(math.prod(kernel.shape[:-1]), kernel.shape[-1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve_both_ways(x: Images, kernel: Array, shape: _Geometry) -> Images:
    return _convolve(x, kernel, shape)


def _forward(x: Images, kernel: Array, shape: _Geometry) -> tuple[Images, tuple[Array, Array]]:
    return _convolve(x, kernel, shape), (x, kernel)


def _backward(shape: _Geometry, saved: tuple[Array, Array], dy: Images) -> tuple[Images, Array]:
    x, kernel = saved
    dx, dkernel = jax.vjp(functools.partial(_convolve, shape=shape), x, kernel)[1](dy)
    if x.dtype != jnp.float64:
        # Tuned bounds differentiate this backward pass in turn.
        mirrored = _mirror(kernel, shape.groups)
        dx = _convolve_both_ways(dy, mirrored, _transposed(shape, x, kernel, dy))
    return dx, dkernel


def _mirror(kernel: Array, groups: int) -> Array:
    *window, num_in, num_out = kernel.shape
    flipped = jnp.flip(kernel, tuple(range(len(window))))
    by_group = flipped.reshape(*window, num_in, groups, num_out // groups)
    return jnp.swapaxes(by_group, -1, -3).reshape(*window, num_out // groups, groups * num_in)


def _transposed(shape: _Geometry, x: Images, kernel: Array, dy: Images) -> _Geometry:
    padding = []
    for axis, (before, _) in enumerate(shape.padding):
        reach = (kernel.shape[axis] - 1) * shape.dilation[axis]
        wanted = (x.shape[axis + 1] - 1) * shape.input_dilation[axis]
        given = (dy.shape[axis + 1] - 1) * shape.strides[axis]
        padding.append((reach - before, wanted - given + before))
    return shape._replace(
        strides=shape.input_dilation, input_dilation=shape.strides, padding=tuple(padding)
    )


_convolve_both_ways.defvjp(_forward, _backward)


def _patch_entries(x: Images, kernel: Array, shape: _Geometry) -> int:
    return x.size * math.prod(kernel.shape[:-2]) // math.prod(shape.strides)


def _over_the_batch(shape: _Geometry) -> Callable[[Images, Array], Images]:
    """Gives a convolution that `vmap` turns into one call, whose kernel gradient is one too."""

    def batched(_: int, is_batched: list[bool], x: Array, kernel: Array) -> tuple[Array, bool]:
        if is_batched[1]:
            in_axes = (0 if is_batched[0] else None, 0)
            return jax.vmap(functools.partial(_convolve, shape=shape), in_axes)(x, kernel), True
        y = _convolve_all_ways(x.reshape(-1, *x.shape[2:]), kernel, shape)
        return y.reshape(*x.shape[:2], *y.shape[1:]), True

    convolve_fn = jax.custom_batching.custom_vmap(lambda x, kernel: _convolve(x, kernel, shape))
    convolve_fn.def_vmap(batched)
    return convolve_fn


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve_all_ways(x: Images, kernel: Array, shape: _Geometry) -> Images:
    return _convolve(x, kernel, shape)


def _backward_all_ways(
    shape: _Geometry, saved: tuple[Array, Array], dy: Images
) -> tuple[Array, Array]:
    """The kernel's gradient convolves the input with `dy`, with examples and channels swapped.

    The barriers keep XLA from folding the transposes in, which is 30 times slower inside a loop.
    """
    x, kernel = saved
    images, window = lax.optimization_barrier((jnp.swapaxes(x, 0, -1), jnp.moveaxis(dy, 0, -2)))
    geometry = shape._replace(strides=shape.dilation, dilation=shape.strides)
    dkernel = jnp.moveaxis(lax.optimization_barrier(_convolve(images, window, geometry)), 0, -2)
    return _backward(shape, saved, dy)[0], dkernel[tuple(map(slice, kernel.shape))]


_convolve_all_ways.defvjp(_forward, _backward_all_ways)
