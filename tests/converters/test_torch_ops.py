"""Every rule, against PyTorch: outputs and input gradients on rows that are new to it."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import jaxtrust as jt
from tests.converters.torch_models import (
    SideBySide,
    Wrapped,
    assert_same_function,
    batch,
    randomised,
)


def activations():
    return (6,), {
        "relu6": lambda x: F.relu6(5 * x),
        "hardtanh": nn.Hardtanh(-0.5, 0.7),
        "leaky": nn.LeakyReLU(0.2, inplace=True),
        "prelu": nn.PReLU(6),
        "rrelu": nn.RReLU(),
        "elu": nn.ELU(0.7),
        "selu": nn.SELU(),
        "celu": nn.CELU(0.6),
        "gelu": nn.GELU(),
        "gelu_tanh": nn.GELU("tanh"),
        "silu": nn.SiLU(inplace=True),
        "mish": nn.Mish(),
        "softplus": nn.Softplus(beta=2, threshold=1),
        "softsign": nn.Softsign(),
        "hardsigmoid": lambda x: F.hardsigmoid(3 * x),
        "hardswish": lambda x: F.hardswish(3 * x),
        "log_sigmoid": nn.LogSigmoid(),
        "glu": nn.GLU(),
        "threshold": nn.Threshold(0.3, -2),
        "floor_at": nn.Threshold(0.3, 0.3),
        "hardshrink": nn.Hardshrink(),
        "softshrink": nn.Softshrink(),
        "tanhshrink": nn.Tanhshrink(),
        "softmax": nn.Softmax(-1),
        "log_softmax": nn.LogSoftmax(1),
        "alpha_dropout": nn.AlphaDropout(),
    }


def arithmetic():
    steps = torch.arange(4.0)
    return (3, 4), {
        "scaled": lambda x: torch.add(x, x.sin(), alpha=3) - torch.sub(x.cos(), steps, alpha=2),
        "reversed": lambda x: (1 - x) * 2**x + 1 / (2 + x.abs()),
        "powers": lambda x: x**3 + x.square() + (1 + x**2).rsqrt() + (1 + x**2).sqrt().log(),
        "curves": lambda x: x.erf() + (-x).exp() + x.abs().log1p() + x.tanh() * x.sigmoid(),
        "steps": lambda x: x * (x.floor() + x.ceil() + x.round() + x.sign()),
        "clamp": lambda x: x.clamp(-0.3, 0.4) + x.clamp_min(0.1) + x.clamp(max=steps / 4),
        "pairwise": lambda x: torch.max(x, -x / 2) + torch.minimum(x, steps),
        "where": lambda x: torch.where((x > 0) & (x <= 1) | ~(x >= -1), x, 0.5),
        "masked": lambda x: x.masked_fill(torch.logical_not(x < 0.2), -1) * (x != 0),
        "casts": lambda x: x * (3 * x).long().float() + (x > 0).type_as(x) + (x.int() > 0.5),
        "sums": lambda x: x.sum(1) + x.mean((1, 2), keepdim=True)[:, 0] + x.logsumexp(1),
        "extremes": lambda x: x.max(2).values + x.min(-1)[0] * x.amax(2) + x.amin(2),
        "any": lambda x: x[..., 0] * (x > 1).any(2) + (x > -1).all(2) + (x > 0).sum(2),
        "spread": lambda x: x.var(1) + x.std(1, unbiased=False) + x.var(1, correction=2),
        "norms": lambda x: x.norm(dim=1) + x.norm(1, dim=1) + torch.linalg.norm(x, torch.inf, 1),
        "normalize": lambda x: F.normalize(x, dim=2),
    }


def shapes():
    return (4, 3, 4), {
        "views": lambda x: x.view(-1, 6, 8).transpose(1, 2).unflatten(1, (2, 4))[:, None].mT,
        "moves": lambda x: x.permute(3, 1, 0, 2).movedim((2, 0), (0, 2)).swapaxes(1, 3),
        "merged": lambda x: (
            x.transpose(0, 1).reshape(-1, 4).softmax(1).view(4, -1, 12).movedim(1, 0)
        ),
        "slices": lambda x: x[:, 1:, -1, ::3] + x.narrow(1, -3, 3)[..., 0, :2],
        "splits": lambda x: x.chunk(3, 1)[1] * x.split([1, 3], 1)[0] + x.unbind(1)[2][:, None],
        "stack": lambda x: torch.stack([x, 2 * x], -2),
        "cat": lambda x: torch.cat([x[:, :0], x.new_ones(len(x), 1, 3, 4), x], 1),
        "augmented": lambda x: sum(torch.cat([x, x.flip(3)]).softmax(1).chunk(2)),
        "repeats": lambda x: (
            x.repeat(1, 2, 1, 2) + x[:, :1].repeat_interleave(2, 3).expand(-1, 8, 3, 8)
        ),
        "constant_pad": lambda x: F.pad(x, (1, -1, 0, 2), value=0.5),
        "reflect": nn.ReflectionPad2d((2, 1, 0, 1)),
        "replicate": nn.ReplicationPad2d(2),
        "roll": lambda x: x.roll((1, -1), (2, 3)).rot90(1, (2, 3)),
        "index": lambda x: x[:, [0, 3, -1], [2, 0, 1]] + x[torch.arange(len(x)), 1],
        "index_select": lambda x: x.index_select(1, torch.tensor([2, 2, 0])),
        "diagonal": lambda x: x.diagonal(0, 1, 3) + x.triu(1).sum(3).mT,
        "patches": nn.Unfold(2, padding=(1, 0), stride=2),
        "shuffles": lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).flip(3), 2),
        "nearest": nn.Upsample(size=(7, 6)),
        "nearest_exact": nn.Upsample(scale_factor=1.5, mode="nearest-exact"),
        "bilinear": nn.Upsample(scale_factor=(2, 1.5), mode="bilinear"),
        "corners": nn.Upsample(size=(2, 7), mode="bicubic", align_corners=True),
        "antialias": lambda x: F.interpolate(x, (2, 2), mode="bilinear", antialias=True),
    }


def _through_a_slice(x):
    earlier = x[:, 1]
    x[:, :, ::2] *= 3
    x[:, 1:].transpose(1, 2)[:, 0].add_(1).relu_()
    return x + earlier[:, None]


def _into_zeros(x):
    out = torch.zeros(len(x), 3, 4)
    before, column = out + 1, out[..., 1]
    out[:, 0] = x[:, 2]
    out[:, 1:, 1:3] += x[:, :2, 2:]
    return out * before + column[..., None]


def _through_a_reshape(x):
    copied = x.transpose(1, 2).reshape(len(x), -1)
    shared = x.reshape(len(x), -1)
    copied.mul_(2)
    shared.sub_(1)
    x.narrow(2, 1, 2).zero_()
    return x.flatten(1) + copied


def _under_a_mask(x):
    x[x < 0] = 0.25
    x.unsqueeze_(1).transpose_(2, 3).clamp_(max=1)
    return x


def _through_dropout(m, x):
    m.drop(x).add_(1)
    return x * x


def _mask_built_in_place(x):
    mask = torch.ones(3, 4)
    first = x + mask
    mask[1].fill_(2)
    return first + x * mask.cumsum(1)


def in_place():
    fns = _through_a_slice, _into_zeros, _through_a_reshape, _under_a_mask, _mask_built_in_place
    cases = {fn.__name__: fn for fn in fns}
    return (3, 4), cases | {"dropout": Wrapped(_through_dropout, drop=nn.Dropout())}


def convolutions():
    def flat(layer):
        return nn.Sequential(nn.Flatten(2), layer)

    return (4, 6, 5), {
        "strided": nn.Conv2d(4, 2, (3, 2), (2, 1), (1, 2), bias=False),
        "grouped": nn.Conv2d(4, 6, 2, dilation=(2, 1), groups=2, padding="valid"),
        "same": nn.Conv2d(4, 2, (2, 4), padding="same", dilation=(3, 1)),
        "reflect": nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"),
        "circular": nn.Conv2d(4, 2, (2, 3), padding="same", padding_mode="circular"),
        "line": flat(nn.Conv1d(4, 4, 3, 2, 2, groups=4, padding_mode="replicate")),
        "transposed": nn.ConvTranspose2d(4, 6, (3, 2), (2, 3), (1, 2), (1, 2), 2, dilation=(2, 1)),
        "transposed_line": flat(nn.ConvTranspose1d(4, 1, 2, padding=3)),
        "volume": nn.Sequential(
            nn.Unflatten(1, (2, 2)), nn.Conv3d(2, 1, 2), nn.AvgPool3d((1, 2, 2))
        ),
    }


def pools():
    return (2, 7, 6), {
        "max": nn.MaxPool2d(3, 2, 1),
        "max_ceil": nn.MaxPool2d(2, (2, 3), 1, dilation=(1, 2), ceil_mode=True),
        "max_line": lambda x: F.max_pool1d(x.flatten(1), 4, return_indices=True)[0],
        "average": nn.AvgPool2d(2),
        "average_ceil": nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        "average_inside": nn.AvgPool2d(3, (3, 2), 1, ceil_mode=True, count_include_pad=False),
        "divisor": nn.AvgPool2d(2, divisor_override=3),
        "average_line": lambda x: F.avg_pool1d(x.flatten(2), 4, 3, 2, ceil_mode=True),
        "global": nn.AdaptiveAvgPool2d(1),
        "uneven": nn.AdaptiveAvgPool2d((3, 8)),
        "uneven_max": nn.AdaptiveMaxPool2d((4, None)),
        "global_max": lambda x: F.adaptive_max_pool1d(x.flatten(2), 1),
        "local_response": nn.LocalResponseNorm(2, alpha=0.5),
    }


def normalisations():
    return (4, 3, 2), {
        "batch": nn.BatchNorm2d(4, eps=0.1),
        "bare_batch": nn.Sequential(nn.Flatten(), nn.BatchNorm1d(24, affine=False)),
        "layer": nn.LayerNorm((3, 2)),
        "bare_layer": nn.LayerNorm((4, 3, 2), elementwise_affine=False),
        "group": nn.GroupNorm(2, 4),
        "instance": nn.InstanceNorm2d(4, affine=True),
        "tracked_instance": nn.InstanceNorm2d(4, track_running_stats=True),
        "rms": nn.RMSNorm((3, 2)),
    }


def weights():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        hooked = nn.utils.weight_norm(nn.Linear(4, 2), dim=None)
    return (4,), {
        "tied": nn.Sequential(first, nn.Tanh(), second),
        "transposed": Wrapped(lambda m, x: m.first(x) @ m.first.weight, first=first),
        "weight_norm": parametrizations.weight_norm(nn.Linear(4, 3)),
        "hooked_weight_norm": hooked,
        "spectral": parametrizations.spectral_norm(nn.Linear(4, 3)),
        "orthogonal": parametrizations.orthogonal(nn.Linear(4, 4)),
        "pruned": prune.l1_unstructured(nn.Linear(4, 3), "weight", 0.5),
        "plain": Wrapped(
            lambda m, x: x * m.scales[0] + m.shift, scales=[torch.rand(4)], shift=torch.rand(4)
        ),
        "buffer": Wrapped(lambda m, x: x - m.mean, mean=nn.Buffer(torch.rand(4), persistent=False)),
    }


def _pooled_by_queries(m, x):
    return m.attend(m.queries.expand(len(x), -1, -1), x, x, need_weights=False)[0]


def _sequence_first(m, x):
    sequence = x.transpose(0, 1)
    padding = (torch.arange(3) == 2).expand(len(x), -1)
    y, shares = m.attend(sequence, sequence, sequence, padding, attn_mask=torch.eye(3) > 0)
    return torch.cat([y.transpose(0, 1), shares], 2)


def _heads(x, count=2):
    return x.unflatten(2, (-1, 4 // count)).transpose(1, 2)


def products():
    matrix, attend = torch.randn(4, 3), F.scaled_dot_product_attention
    sees = torch.tensor([[True, False, True], [False] * 3, [True] * 3])
    return (3, 4), {
        "matmul": lambda x: x @ x.mT + (matrix.T @ x.mT) + (x @ matrix[:, 0])[..., None],
        "batch_last": lambda x: (matrix.T @ x[:, 0].T).T,
        "added": lambda x: torch.baddbmm(x @ matrix, x, x.mT, beta=0.5, alpha=2),
        "addmm": lambda x: torch.addmm(matrix[0], x[:, 0], matrix),
        "einsum": lambda x: torch.einsum("bij,jk,blk->bli", x, matrix, x[..., :3]),
        "ellipsis": lambda x: (
            torch.einsum("...j,...k", x, x) + torch.einsum("bij->bj", x)[:, None, None]
        ),
        "encoder": nn.TransformerEncoderLayer(4, 2, 6, batch_first=True, norm_first=True),
        "sequence_first": Wrapped(
            _sequence_first, attend=nn.MultiheadAttention(4, 2, add_bias_kv=True)
        ),
        "queries": Wrapped(
            _pooled_by_queries,
            attend=nn.MultiheadAttention(6, 2, kdim=4, vdim=4, batch_first=True),
            queries=nn.Parameter(torch.zeros(1, 2, 6)),
        ),
        "causal": lambda x: attend(x, x, x, is_causal=True, scale=0.3),
        "blind_query": lambda x: attend(x, x, x, sees),
        "computed_mask": lambda x: attend(x, x, x, x[..., :3]),
        "shared_heads": lambda x: attend(_heads(x, 4), *[_heads(x, 4)[:, :2]] * 2, enable_gqa=True),
    }


FAMILIES = [
    activations,
    in_place,
    pools,
    normalisations,
    *(
        pytest.param(each, marks=pytest.mark.slow)
        for each in (arithmetic, shapes, convolutions, weights, products)
    ),
]


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("family", FAMILIES)
def test_ops_match_pytorch(family):
    torch.manual_seed(0)
    shape, cases = family()
    module = randomised(SideBySide(cases))
    network = jt.convert(module, example=batch(1, *shape))
    assert_same_function(network, module.eval(), batch(4, *shape, seed=2))
