"""The three forms of convolution, and the pools, against PyTorch in values and gradients."""

import functools

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional

from jaxtrust.models import OPS
from jaxtrust.models._convolution import conv, conv_for_gradients, conv_for_training

PLAIN = {"strides": (1, 1), "padding": ((0, 0), (0, 0)), "dilation": (1, 1)}
GEOMETRIES = {
    "plain": {},
    "strided": {"strides": (2, 3), "padding": ((1, 0), (2, 1))},
    "dilated": {"dilation": (2, 1), "strides": (1, 2), "padding": ((3, 3), (0, 1))},
    "grouped": {"groups": 2, "strides": (2, 1)},
    "depthwise": {"groups": 4, "dilation": (1, 2)},
    "transposed": {"input_dilation": (2, 3), "padding": ((2, 1), (-1, 1)), "groups": 2},
    "cropped": {"padding": ((-1, 0), (0, -2))},
}


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def torch_conv(x, kernel, bias, *, strides, padding, dilation, input_dilation, groups):
    x, (rows, columns) = x.permute(0, 3, 1, 2), input_dilation
    n, channels, height, width = x.shape
    spread = x.new_zeros(n, channels, (height - 1) * rows + 1, (width - 1) * columns + 1)
    spread[..., ::rows, ::columns] = x
    padded = functional.pad(spread, (*padding[1], *padding[0]))
    y = functional.conv2d(padded, kernel.permute(3, 2, 0, 1), bias, strides, 0, dilation, groups)
    return y.permute(0, 2, 3, 1)


def assert_same(jax_fn, torch_fn, arrays, tolerance):
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = torch_fn(*tensors)
    dy = normal(*expected.shape, dtype=arrays[0].dtype)
    expected.backward(torch.from_numpy(dy))

    def value_and_gradients(*arrays):
        y, back_fn = jax.vjp(jax_fn, *arrays)
        return y, *back_fn(dy)

    wanted = [expected.detach(), *(tensor.grad for tensor in tensors)]
    for found, tensor in zip(jax.jit(value_and_gradients)(*arrays), wanted, strict=True):
        np.testing.assert_allclose(found, tensor.numpy(), 0, tolerance, strict=True)


def compare(form_fn, name, dtype, tolerance):
    geometry = {**PLAIN, "input_dilation": (1, 1), "groups": 1, **GEOMETRIES[name]}
    shapes = (2, 7, 8, 4), (3, 2, 4 // geometry["groups"], 8), (8,)
    fns = (functools.partial(fn, **geometry) for fn in (form_fn, torch_conv))
    assert_same(*fns, [normal(*shape, dtype=dtype) for shape in shapes], tolerance)


@pytest.mark.parametrize("name", GEOMETRIES)
@pytest.mark.parametrize("form_fn", [conv, conv_for_gradients, conv_for_training])
def test_every_form(form_fn, name, kernel_form):
    compare(form_fn, name, np.float32, 1e-4)


@pytest.mark.parametrize("name", ["strided", "transposed"])
@pytest.mark.parametrize("form_fn", [conv, conv_for_gradients, conv_for_training])
def test_every_form_in_float64(form_fn, name):
    with jax.enable_x64(True):
        compare(form_fn, name, np.float64, 1e-11)


@pytest.mark.parametrize(("window", "dilation"), [(3, 1), (3, 2), (9, 1)])
def test_max_pool(window, dilation):
    geometry = {"window": (window,) * 2, "dilation": (dilation,) * 2, "strides": (2, 2)}
    assert_same(
        functools.partial(OPS["max_pool"].evaluate, **geometry, padding=((1, 1),) * 2),
        lambda x: functional.max_pool2d(x.movedim(3, 1), window, 2, 1, dilation).movedim(1, 3),
        [normal(2, 10, 11, 3) - 5],
        1e-5,
    )


@pytest.mark.parametrize("dilation", [(1, 1), (2, 1)])
def test_sum_pool(dilation):
    geometry = {**PLAIN, **GEOMETRIES["strided"], "dilation": dilation}
    ones = torch.ones(3, 2, 1, 4)
    assert_same(
        functools.partial(OPS["sum_pool"].evaluate, window=(3, 2), **geometry),
        lambda x: torch_conv(x, ones, None, **geometry, input_dilation=(1, 1), groups=4),
        [normal(2, 7, 8, 4)],
        1e-5,
    )


def test_windows_of_nothing_but_padding_are_zero_in_a_large_batch():
    geometry = {"window": (2, 1), "strides": (2, 1), "dilation": (1, 1)}
    pool_fn = functools.partial(OPS["sum_pool"].evaluate, **geometry, padding=((1, 1), (0, 1)))
    x = np.random.default_rng(0).normal(size=(512, 1, 25, 1, 1)).astype(np.float32)
    padded = np.pad(x, ((0, 0), (0, 0), (1, 0), (0, 1), (0, 0)))
    expected = padded[:, :, ::2] + padded[:, :, 1::2]
    np.testing.assert_allclose(jax.jit(jax.vmap(pool_fn))(x), expected, atol=1e-6)
