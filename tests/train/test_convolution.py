import functools

import jax
import numpy as np
import pytest
import torch

from jaxtrust.models import _convolution


@pytest.mark.parametrize(
    ("window", "strides", "padding", "dilation", "groups"),
    [
        ((3,), (2,), ((2, 0),), (2,), 1),
        ((2, 3), (3, 1), ((0, 1), (2, 1)), (1, 2), 1),
        ((2, 1, 2), (1, 2, 2), ((1, 0), (0, 0), (0, 1)), (2, 1, 1), 1),
        ((2, 2), (2, 2), ((-1, 0), (0, -1)), (1, 1), 1),
        ((3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1), 2),
    ],
)
@pytest.mark.parametrize("most_entries", [0, 2**30])
def test_values_and_gradients_match_pytorch(
    monkeypatch, most_entries, window, strides, padding, dilation, groups
):
    monkeypatch.setattr(_convolution, "_MOST_PATCH_ENTRIES", most_entries)
    monkeypatch.setattr(_convolution, "_CACHED_ENTRIES", 0)
    rng, rank = np.random.default_rng(0), len(window)
    x = rng.normal(size=(11, *(7, 6, 5)[:rank], 4)).astype(np.float32)
    kernel = rng.normal(size=(*window, 4 // groups, 6)).astype(np.float32)
    shared = {"dilation": dilation, "groups": groups}

    def objective(x, kernel):
        geometry = {"strides": strides, "padding": padding, "input_dilation": (1,) * rank}
        one_fn = functools.partial(_convolution.conv_for_training, **geometry, **shared)
        y = jax.vmap(one_fn, (0, None))(x[:, None], kernel)[:, 0]
        return (y**2).mean(), y

    ours, y = jax.jit(jax.grad(objective, argnums=(0, 1), has_aux=True))(x, kernel)

    inputs = [torch.tensor(array, requires_grad=True) for array in (x, kernel)]
    amounts = [amount for pair in reversed(padding) for amount in pair]
    padded = torch.nn.functional.pad(inputs[0].movedim(-1, 1), amounts)
    conv_fn = getattr(torch.nn.functional, f"conv{rank}d")
    theirs = conv_fn(padded, inputs[1].movedim((-1, -2), (0, 1)), stride=strides, **shared)
    theirs.square().mean().backward()

    np.testing.assert_allclose(y, theirs.detach().movedim(1, -1), atol=1e-5)
    for gradient, tensor in zip(ours, inputs, strict=True):
        np.testing.assert_allclose(gradient, tensor.grad, atol=1e-5)
