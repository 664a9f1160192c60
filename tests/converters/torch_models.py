"""Small PyTorch models, and comparisons with PyTorch itself."""

import jax
import numpy as np
import torch
from torch import nn


class Wrapped(nn.Module):
    """A module whose `forward` is `fn(self, *inputs)`, with `parts` as its attributes."""

    def __init__(self, fn, **parts):
        super().__init__()
        self.fn = fn
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.fn(self, *inputs)


class SideBySide(nn.Module):
    """Runs each case on its own copy of the input, so that all share one compilation."""

    def __init__(self, cases):
        super().__init__()
        self.cases = nn.ModuleDict({name: as_module(case) for name, case in cases.items()})

    def parts(self, x):
        return {name: case(x.clone()).reshape(len(x), -1) for name, case in self.cases.items()}

    def forward(self, x):
        return torch.cat(list(self.parts(x).values()), dim=1)


def as_module(case):
    return case if isinstance(case, nn.Module) else Wrapped(lambda _, x: case(x))


def randomised(module):
    """Moves every weight and statistic off its initial value, as training would."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if name.endswith("running_var"):
                tensor.uniform_(0.5, 2, generator=generator)
            elif tensor.is_floating_point() and not name.endswith("mask"):
                tensor.normal_(0, 0.4, generator=generator)
    return module


def batch(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def outputs_of(module, x):
    with torch.no_grad():
        return module.eval()(torch.tensor(x)).numpy()


def assert_close(found, expected, tolerance=2e-5):
    scale = max(np.abs(expected).max(), 1e-3)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)


def assert_same_function(network, run_fn, x, tolerance=2e-5):
    """Compares outputs, and the input gradient of a random mix of them."""
    tensor = torch.tensor(x, requires_grad=True)
    expected = run_fn(tensor.clone())
    mix = batch(*expected.shape, seed=1, dtype=x.dtype)
    expected.backward(torch.tensor(mix))

    @jax.jit
    def both(network, x):
        found, pull_back = jax.vjp(network, x)
        return found, pull_back(mix)[0]

    found, gradient = both(network, x)
    assert_close(found, expected.detach().numpy(), tolerance)
    assert_close(gradient, tensor.grad.numpy(), tolerance)


def ops_of(network):
    return [node.op for node in network.graph.nodes]
