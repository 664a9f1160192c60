"""Random small architectures, against PyTorch: directly, and by way of an ONNX export."""

import io
import math
import warnings

import hypothesis
import numpy as np
import onnx
import pytest
import torch
from hypothesis import strategies as st
from torch import nn

import jaxtrust as jt
from tests.converters.torch_models import (
    Wrapped,
    as_module,
    assert_close,
    assert_same_function,
    batch,
    randomised,
)

ACTIVATIONS = [nn.ReLU, nn.ReLU6, nn.Tanh, nn.GELU, nn.SiLU, nn.ELU, nn.LeakyReLU, nn.PReLU]


def convolution(random, channels, size):
    groups, dilation = random.choice([1, 2]), random.randint(1, 2 if size > 2 else 1)
    window = random.randint(1, min(3, (size - 1) // dilation + 1))
    mode = random.choice(["zeros", "reflect", "replicate", "circular"])
    stride, padding = random.randint(1, 2), random.randint(0, min(2, size - 1))
    return nn.Conv2d(channels, 4, window, stride, padding, dilation, groups, padding_mode=mode)


def transposed(random, channels, size):
    stride, groups = random.randint(1, 2), random.choice([1, 2])
    padding, extra = random.randint(0, 1), random.randrange(stride)
    return nn.ConvTranspose2d(channels, 2, 3, stride, padding, extra, groups)


def pool(random, channels, size):
    window = random.randint(1, min(size, 3))
    geometry = window, random.randint(1, 2), random.randint(0, window // 2)
    rounds_up, counts_padding = random.random() < 0.5, random.random() < 0.5
    average = nn.AvgPool2d(*geometry, rounds_up, counts_padding)
    return random.choice([average, nn.MaxPool2d(*geometry, ceil_mode=rounds_up)])


def norm(random, channels, size):
    return random.choice([nn.BatchNorm2d(channels), nn.GroupNorm(1, channels, eps=0.1)])


def residual(random, channels, size):
    body = nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1), nn.Dropout2d())
    return Wrapped(lambda m, x: torch.cat([m.body(x).add_(x), x], 1), body=body)


def architecture(random, x):
    layers, y = [], torch.tensor(x)
    for _ in range(random.randint(2, 4)):
        make = random.choice([convolution, transposed, pool, norm, residual])
        block = nn.Sequential(make(random, *y.shape[1:3]), random.choice(ACTIVATIONS)())
        layers.append(block)
        y = block.eval()(y)
    return randomised(nn.Sequential(*layers, nn.Flatten(), nn.Linear(y[0].numel(), 3))).eval()


def as_onnx(module, x):
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.tensor(x[:1]),), buffer, dynamo=False, opset_version=19)
    return onnx.load_from_string(buffer.getvalue())


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.slow
@hypothesis.settings(max_examples=8)
@hypothesis.given(st.randoms(use_true_random=True))
def test_both_routes_match_pytorch_in_outputs_and_gradients(random):
    x = batch(3, 2, 6, 6)
    module = architecture(random, x)
    for network in (jt.convert(module, example=x), jt.convert(as_onnx(module, x))):
        assert_same_function(network, module, batch(3, 2, 6, 6, seed=1), tolerance=1e-4)


def shuffled_and_back(random, x):
    """Takes the batch through other layouts, and applies an op along one axis of the last."""
    undo = []
    for _ in range(2):
        sizes = random.sample([2, 2, 2, 3], 4)
        cut = random.randint(1, 3)
        shape = [math.prod(sizes[:cut]), *sizes[cut:]]
        order = random.sample(range(len(shape)), len(shape))
        undo.append((np.argsort(order).tolist(), x.shape))
        x = x.reshape(shape).permute(order)
    axis = random.randrange(x.ndim)
    x = random.choice([x.softmax(axis), x.roll(1, axis), x - x.mean(axis, keepdim=True)])
    for order, shape in reversed(undo):
        x = x.permute(order).reshape(shape)
    return x


@pytest.mark.slow
@hypothesis.settings(max_examples=40)
@hypothesis.given(st.randoms(use_true_random=True))
def test_rows_are_followed_through_any_layout(random):
    state = random.getstate()

    def forward(x):
        random.setstate(state)
        return shuffled_and_back(random, x)

    x = torch.tensor(batch(2, 12))
    mixes = bool(torch.autograd.functional.jacobian(forward, x)[0, :, 1].any())
    try:
        network, refusal = jt.convert(torch.export.export(as_module(forward), (x,))), ""
    except jt.UnsupportedError as error:
        network, refusal = None, str(error)
    if network is None:  # by following the batch, and not only by the final comparison
        assert "across the batch" in refusal or "is not the batch" in refusal
    else:
        assert not mixes
        assert_close(network(x), forward(x).numpy())
