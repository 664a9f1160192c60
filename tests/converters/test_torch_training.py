"""What retraining needs of a conversion: PyTorch's train mode, initialisers and frozen weights."""

import copy

import jax
import numpy as np
import optax
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

import jaxtrust as jt
from tests.converters.torch_models import Wrapped, assert_close, batch, ops_of, randomised

RATE = 0.1


class KeptInEvaluation(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


def convolutional():
    first, tied = nn.Linear(4, 4), nn.Linear(4, 4)
    tied.weight = first.weight
    first.bias.requires_grad_(False)
    layers = [nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4, momentum=0.3), nn.PReLU(4)]
    layers += [nn.ConvTranspose2d(4, 2, 2, 2, groups=2), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
    layers += [nn.BatchNorm1d(8, affine=False), parametrizations.weight_norm(nn.Linear(8, 4))]
    return nn.Sequential(*layers, KeptInEvaluation(4), first, nn.Tanh(), tied), batch(6, 2, 4, 4)


def transformer():
    def forward(m, ids):
        tokens = torch.cat([m.first.expand(len(ids), -1, -1), m.embed(ids)], 1)
        return m.encode(tokens)[:, 0]

    module = Wrapped(
        forward,
        first=nn.Parameter(torch.zeros(1, 1, 4)),
        embed=nn.Embedding(5, 4, padding_idx=1),
        encode=nn.TransformerEncoderLayer(4, 2, 6, dropout=0, batch_first=True),
    )
    return module, np.random.default_rng(0).integers(5, size=(6, 3))


@jax.jit
def sgd_step(network, x, labels):
    def loss_fn(weights):
        scores, updated = network.with_weights(weights).train_scores(jax.random.key(0), x)
        return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean(), updated

    gradients, updated = jax.grad(loss_fn, has_aux=True, allow_int=True)(network.weights)
    parts = zip(updated, gradients, network.trainable(), strict=True)
    return [weight - RATE * gradient if learns else weight for weight, gradient, learns in parts]


@pytest.mark.parametrize("make", [convolutional, pytest.param(transformer, marks=pytest.mark.slow)])
def test_one_step_of_sgd_matches_pytorch(make):
    module, x = make()
    labels = np.arange(len(x)) % 4
    network = jt.convert(randomised(module), example=x)
    assert network.num_parameters == sum(p.numel() for p in module.parameters() if p.requires_grad)

    F.cross_entropy(module.train()(torch.tensor(x)), torch.tensor(labels)).backward()
    torch.optim.SGD(module.parameters(), lr=RATE).step()

    stepped = jt.convert(module, example=x)
    assert stepped.fingerprint() != network.fingerprint()
    for found, expected in zip(sgd_step(network, x, labels), stepped.weights, strict=True):
        assert_close(found, np.asarray(expected, float))


def test_dropout_keeps_its_rate_and_drops_whole_channels():
    def forward(m, x):
        return F.dropout(m.channels(x), 0.25, inplace=True) if m.training else m.channels(x)

    x = np.ones((400, 5, 8, 2), np.float32)
    network = jt.convert(Wrapped(forward, channels=nn.Dropout2d(0.5)).eval(), example=x[:2])
    y = np.asarray(jax.jit(network.train_scores)(jax.random.key(0), x)[0]).reshape(-1, 16)
    np.testing.assert_allclose(np.unique(y), [0, 1 / (0.5 * 0.75)], rtol=1e-6)
    # Both limits lie over four standard errors away.
    assert y.any(axis=1).mean() == pytest.approx(0.5, abs=0.05)
    assert (y[y.any(axis=1)] == 0).mean() == pytest.approx(0.25, abs=0.02)
    assert network.notes == ()


def test_attention_keeps_the_dropout_that_only_train_mode_shows():
    def forward(m, x):
        heads = m.attend(x, x, x, need_weights=False)[0].unflatten(2, (2, 2)).transpose(1, 2)
        y = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1 * m.training)
        return y.transpose(1, 2).contiguous().view(len(x), -1)

    module = Wrapped(forward, attend=nn.MultiheadAttention(4, 2, dropout=0.2, batch_first=True))
    network = jt.convert(module, example=batch(2, 3, 4))
    rates = [node.attrs["rate"] for node in network.graph.nodes if node.op == "dropout"]
    assert (rates, network.notes) == ([0.2, 0.1], ())


@pytest.mark.slow
def test_fresh_weights_are_drawn_as_pytorch_draws_them():
    def forward(m, ids):
        x = m.embed(ids)
        return m.rest(m.attend(x, x, x)[0])

    torch.manual_seed(0)
    rest = [nn.Conv1d(6, 200, 3), nn.BatchNorm1d(200), nn.PReLU(init=0.1), nn.GroupNorm(2, 200)]
    rest += [nn.ConvTranspose1d(200, 40, 2), nn.LayerNorm(31), nn.Flatten(), nn.Linear(1240, 100)]
    untrained = Wrapped(
        forward,
        embed=nn.Embedding(50, 32, padding_idx=0),
        attend=nn.MultiheadAttention(32, 2, batch_first=True),
        rest=nn.Sequential(*rest),
    )
    ids = np.arange(12).reshape(2, 6)
    trained = jt.convert(randomised(copy.deepcopy(untrained)), example=ids)
    pairs = (
        trained.fresh_weights(np.random.default_rng(0)),
        jt.convert(untrained, example=ids).weights,
    )
    for found, expected in zip(*pairs, strict=True):
        if np.ptp(expected) == 0:
            np.testing.assert_array_equal(found, expected)
        else:  # nine tests, which together raise a false alarm once in a thousand
            assert stats.ks_2samp(found.ravel(), np.ravel(expected)).pvalue > 1e-4
            assert np.std(found) == pytest.approx(float(np.std(expected)), rel=3 / found.size**0.5)


def test_weight_norm_starts_at_the_scale_of_its_layer():
    module = parametrizations.weight_norm(nn.Linear(400, 50, bias=False))
    x = batch(20, 400)
    expected = module(torch.tensor(x)).std().item()
    network = jt.convert(randomised(module), example=x)
    fresh = network.with_weights(network.fresh_weights(np.random.default_rng(0)))
    assert np.std(fresh(x)) == pytest.approx(expected, rel=0.15)


def test_a_frozen_part_is_kept_but_a_frozen_whole_is_retrained():
    module = randomised(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2)))
    module[:2].requires_grad_(False)
    part = jt.convert(module, example=batch(2, 4))
    pairs = zip(part.fresh_weights(np.random.default_rng(0)), part.weights, strict=True)
    assert sum(new.size for new, old in pairs if not np.array_equal(new, old)) == 8
    assert part.notes == ("21 parameters are frozen; retrained copies keep their values.",)
    whole = jt.convert(module.requires_grad_(False), example=batch(2, 4))
    assert (whole.num_parameters, whole.notes) == (29, ())


def _stochastic_depth(m, x):
    return x + m.body(x) * (torch.rand(len(x), 1) > 0.2 if m.training else 1)


def _layer_drop(m, x):
    return x if m.training and torch.rand(()) < 0.2 else m.body(x)


LOST = {
    "Train mode does more in forward": _stochastic_depth,
    "Train mode cannot be traced": _layer_drop,
    "has other outputs": lambda m, x: (m.body(x), x) if m.training else m.body(x),
    "keep the trained result of atan": lambda m, x: m.body(x) * m.body[0].bias.atan(),
}


@pytest.mark.parametrize("note", LOST)
def test_what_retraining_cannot_follow_is_noted(note):
    body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    network = jt.convert(Wrapped(LOST[note], body=body), example=batch(2, 4))
    (found,) = network.notes
    assert note in found
    assert {"batch_norm", "dropout"} <= set(ops_of(network))


def test_a_cumulative_average_is_noted():
    network = jt.convert(nn.Sequential(nn.BatchNorm1d(4, momentum=None)), example=batch(2, 4))
    assert network.notes[0].startswith("Batch norm in '0' averages over all batches")
    assert [node.attrs["momentum"] for node in network.graph.nodes if node.op == "batch_norm"] == [
        0.9
    ]
