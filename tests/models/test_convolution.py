"""The forms of convolution, the pools and GELU, against PyTorch in values and gradients."""

import functools

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional

from jaxtrust.models import OPS, _convolution
from jaxtrust.models import _convolution_forms as forms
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


def random_layer(rng, num_in):
    """Draws any geometry that has an output, with maps that are often smaller than the window."""

    def pair(low, high):
        return tuple(rng.integers(low, high + 1, 2).tolist())

    while True:
        window, groups = pair(1, 4), int(rng.choice([2, 3, 6] if num_in == 1 else [1, 1, 3, 6]))
        geometry = {
            "strides": window if rng.random() < 0.25 else pair(1, 3),
            "padding": (pair(-1, 4), pair(0, 2)),
            "dilation": pair(1, rng.choice([1, 2])),
            "input_dilation": pair(1, rng.choice([1, 1, 3])),
            "groups": groups,
        }
        x = normal(2, rng.integers(2, 8), rng.integers(1, 4), groups * num_in)
        kernel = normal(*window, num_in, groups * rng.integers(1, 4))
        sizes = (np.array(x.shape[1:3]) - 1) * geometry["input_dilation"]
        reach = (np.array(window) - 1) * geometry["dilation"]
        if (sizes + np.sum(geometry["padding"], axis=1) >= reach).all():
            return geometry, [x, kernel, normal(kernel.shape[-1])]


FORMS = {"native": 3, "patch_product": 3, "shifted_sum": 1, "groups_in_turn": 5}


@pytest.mark.parametrize(
    "seeds", [range(5), pytest.param(range(5, 25), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.parametrize(("form", "num_in"), FORMS.items())
def test_each_form_on_random_layers(monkeypatch, unoptimised, form, num_in, seeds):
    chosen_fn = _convolution._form_for

    def form_for(x, kernel, shape):  # the input gradient of a depthwise layer may not be depthwise
        is_unfit = form == "shifted_sum" and kernel.shape[-2] > 1
        return chosen_fn(x, kernel, shape) if is_unfit else getattr(forms, form)

    monkeypatch.setattr(_convolution, "_form_for", form_for)
    for seed in seeds:
        geometry, arrays = random_layer(np.random.default_rng([seed, len(form)]), num_in)
        op_fn = (conv_for_gradients, conv)[seed % 2]
        fns = (functools.partial(fn, **geometry) for fn in (op_fn, torch_conv))
        assert_same(*fns, arrays, 1e-4)


def test_the_input_gradient_of_a_patch_embedding_needs_little_memory():
    geometry = {**PLAIN, "strides": (16, 16), "input_dilation": (1, 1), "groups": 1}
    x, kernel = normal(2, 224, 224, 3), normal(16, 16, 3, 192)
    gradient_fn = jax.grad(lambda *inputs: (conv_for_gradients(*inputs, **geometry) ** 2).sum())
    compiled = jax.jit(gradient_fn).lower(x, kernel).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10 * x.nbytes


def test_channels_that_do_not_fit_are_refused_by_a_form_that_could_broadcast():
    with pytest.raises(ValueError, match="feature"):
        conv(normal(1, 5, 5, 1), normal(3, 3, 1, 4), **PLAIN, input_dilation=(1, 1), groups=4)


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu(approximate):
    assert_same(
        functools.partial(OPS["gelu"].evaluate, approximate=approximate),
        functools.partial(functional.gelu, approximate="tanh" if approximate else "none"),
        [np.linspace(-12, 12, 2001, dtype=np.float32)],
        2e-5,
    )


def test_max_pool_gives_a_tie_to_the_first_entry():
    geometry = {"window": (3, 3), "dilation": (1, 1), "strides": (2, 2), "padding": ((1, 1),) * 2}
    assert_same(
        functools.partial(OPS["max_pool"].evaluate, **geometry),
        lambda x: functional.max_pool2d(x.movedim(3, 1), 3, 2, 1).movedim(1, 3),
        [normal(2, 7, 8, 3).round()],
        1e-5,
    )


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
