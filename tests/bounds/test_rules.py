"""Every rule's bounds hold every sampled value. A new rule is tested by being listed."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxtrust import UnsupportedError
from jaxtrust.bounds import Bounder, Box, Region
from jaxtrust.bounds._rules import RULES
from jaxtrust.models import OPS, GraphBuilder

SHAPE = (1, 4, 4, 2)
POOL = {"window": (2, 3), "strides": (2, 1), "padding": ((1, 0), (1, 1)), "dilation": (1, 1)}
RNG = np.random.default_rng(0)
PER_CHANNEL = [RNG.normal(size=2) for _ in range(3)]
KERNEL = RNG.normal(size=(2, 3, 1, 4))

CASES = {
    **{
        name: lambda b, x, y, name=name: b.op(name, x)
        for name in ("abs", "erf", "exp", "neg", "relu", "sigmoid", "tanh")
    },
    "add": lambda b, x, y: b.op("add", b.op("add", x, x), b.op("mean", y, axes=(1,))),
    "batch_norm": lambda b, x, y: b.op(
        "batch_norm", x, *PER_CHANNEL, [0.5, 2.0], epsilon=1e-5, momentum=0.9
    ),
    "broadcast": lambda b, x, y: b.op("broadcast", x, shape=(3, 4, 4, 2)),
    "concat": lambda b, x, y: b.op("concat", x, -np.ones(SHAPE), y, axis=2),
    "conv": lambda b, x, y: b.conv(
        x, KERNEL, -np.ones(4), strides=(2, 1), padding=((1, 0), (2, 1)), groups=2, dilation=(1, 2)
    ),
    "conv transposed": lambda b, x, y: b.conv(x, KERNEL, groups=2, input_dilation=(2, 2)),
    "dense": lambda b, x, y: b.dense(x, [[1.0, -2.0, 0.5], [-1.0, 0.3, 0.0]], [1.0, -1.0, 0.0]),
    "div": lambda b, x, y: b.op("div", x, [-0.5, 3.0]),
    "div computed": lambda b, x, y: b.op("div", x, b.op("sub", b.op("tanh", y), [2.0, -1.5])),
    "dropout": lambda b, x, y: b.op("dropout", x, rate=0.5),
    "stop_gradient": lambda b, x, y: b.op("stop_gradient", x),
    "gather": lambda b, x, y: b.op("gather", x, np.array([3, -3, 3, 0]), axis=1),
    "gelu": lambda b, x, y: b.op("gelu", x, approximate=False),
    "leaky_relu": lambda b, x, y: b.op("leaky_relu", x, slope=0.1),
    "leaky_relu concave": lambda b, x, y: b.op("leaky_relu", x, slope=2.5),
    "log_softmax": lambda b, x, y: b.op("log_softmax", x, axis=3),
    "matmul": lambda b, x, y: b.op("matmul", KERNEL.reshape(6, 4), x),
    "matmul computed": lambda b, x, y: b.op("matmul", x, b.reshape(y, (4, 2, 4))),
    "max": lambda b, x, y: b.op("max", x, axes=(1, 3)),
    "max_pool": lambda b, x, y: b.op("max_pool", x, **POOL),
    "maximum": lambda b, x, y: b.op("maximum", x, b.op("mean", y, axes=(2,))),
    "maximum with constants": lambda b, x, y: b.op("maximum", [0.3, -np.inf], x),
    "mean": lambda b, x, y: b.op("mean", x, axes=(1, 2)),
    "minimum": lambda b, x, y: b.op("minimum", x, y),
    "minimum with constants": lambda b, x, y: b.op("minimum", x, [-0.2, 3.4e38]),
    "mul": lambda b, x, y: b.op("mul", [-2.0, 0.5], x),
    "mul computed": lambda b, x, y: b.op("mul", x, b.op("mul", x, b.op("mean", y, axes=(1,)))),
    "pad": lambda b, x, y: b.op("pad", x, -1.5, padding=((0, 0), (1, -1), (0, 2), (0, 0))),
    "reshape": lambda b, x, y: b.reshape(x, (8, 4)),
    "slice": lambda b, x, y: b.op(
        "slice", x, starts=(0, 1, 0, 0), limits=(1, 4, 4, 1), strides=(1, 2, 1, 1)
    ),
    "softmax": lambda b, x, y: b.op("softmax", x, axis=1),
    "sqrt": lambda b, x, y: b.op("sqrt", b.op("add", b.op("mul", x, x), 0.5)),
    "sub": lambda b, x, y: b.op("sub", b.op("sub", [1.0, -1.0], x), y),
    "substitute": lambda b, x, y: b.op(
        "substitute",
        b.input,
        *np.sin(np.arange(8.0)).reshape(2, 4),
        columns=(2, 0, 2, 1),
        num_kept=2,
    ),
    "sum": lambda b, x, y: b.op("sum", x, axes=(3,)),
    "sum_pool": lambda b, x, y: b.op("sum_pool", x, **POOL),
    "transpose": lambda b, x, y: b.transpose(x, (0, 3, 1, 2)),
}


@functools.cache
def network_around(name):
    rng, builder = np.random.default_rng(1), GraphBuilder((3,))
    x, y = (
        builder.reshape(builder.dense(builder.input, *rng.normal(size=(2, 3, 32))[:1]), SHAPE)
        for _ in range(2)
    )
    value = CASES[name](builder, x, y)
    return builder.build(builder.reshape(value, (int(np.prod(value.shape)),)))


def test_every_rule_is_listed_and_names_an_op():
    assert {name.split()[0] for name in CASES} == set(RULES) <= set(OPS)


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize("method", ["crown", pytest.param("ssip", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
@settings(max_examples=12)
@given(seed=st.integers(0, 2**16), radius=st.sampled_from([0.0, 1e-6, 0.03, 0.4, 3.0, 50.0]))
def test_bounds_hold_sampled_values_and_close_on_a_point(name, method, seed, radius):
    model, rng = network_around(name), np.random.default_rng(seed)
    centre = rng.normal(size=(1, 3))
    lower, upper = np.float32(centre - radius), np.float32(centre + radius)
    samples = np.clip(np.float32(centre + radius * rng.uniform(-2, 2, (512, 3))), lower, upper)
    outputs = np.minimum(np.asarray(model(samples), np.float64), 1e300)
    single = np.eye(outputs.shape[1])[rng.integers(outputs.shape[1], size=6)]
    rows = np.float32([*single, *-single, *rng.normal(size=(4, outputs.shape[1]))])

    bounder = Bounder(model, method=method)
    (bounds,), _ = bounder(Region(Box(lower, upper)), rows[None], num_steps=3 * (method == "ssip"))

    least = (outputs @ rows.T).min(axis=0)
    assert (bounds <= least).all()
    assert np.isfinite(bounds).all() or (name == "exp" and radius > 3)
    if radius <= 1e-6:
        size_of_terms = np.abs(rows) @ np.abs(outputs[0])
        np.testing.assert_array_less(least - bounds, 1e-3 * (1 + size_of_terms))


def test_ops_without_a_rule_are_all_named():
    builder = GraphBuilder((3,))
    product = builder.op("dense", builder.input, builder.op("sin", builder.input))
    with pytest.raises(UnsupportedError, match="`dense` by a computed value, `sin`"):
        Bounder(builder.build(product))
