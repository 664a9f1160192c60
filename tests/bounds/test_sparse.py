"""The unrolled form against the network itself, float64 formulas and an exact MILP."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxtrust as jt
from jaxtrust.bounds import sparse
from jaxtrust.bounds.sparse import _passes
from jaxtrust.models import GraphBuilder
from tests.small_networks import exact_minimum, random_layers, relu_network


def never():
    return False


def window(rng):
    sizes = [tuple(rng.integers(1, 3, 2).tolist()) for _ in range(3)]
    return {"window": sizes[0], "strides": sizes[1], "dilation": sizes[2]}


def convolutions(builder, rng):
    image = builder.op(
        "transpose", builder.reshape(builder.input, (1, 2, 5, 4)), order=(0, 2, 3, 1)
    )
    image = builder.op("div", builder.op("sub", image, 0.3), 0.5)
    geometry = window(rng) | {"padding": ((1, 2), (2, int(rng.integers(-1, 2))))}
    groups, spread = int(rng.choice([1, 2])), tuple(rng.integers(1, 3, 2).tolist())
    kernel = rng.normal(size=(*geometry.pop("window"), 2 // groups, 4))
    bias = rng.normal(size=4)
    first = builder.op(
        "conv", image, kernel, bias, groups=groups, input_dilation=spread, **geometry
    )
    normed = builder.op("batch_norm", first, *rng.uniform(0.5, 1, (4, 4)), epsilon=1e-3, momentum=0)
    stream = builder.op("relu", normed)
    branch = builder.conv(
        builder.conv(stream, rng.normal(size=(1, 1, 4, 3))), np.ones((1, 1, 3, 4))
    )
    return builder.op("leaky_relu", builder.op("sub", branch, stream), slope=0.1)


def pools(builder, rng):
    image = builder.op("relu", builder.reshape(hidden(builder, rng, 40), (1, 5, 4, 2)))
    geometry = window(rng) | {"padding": ((0, 1), (0, 0)), "window": (3, 2), "dilation": (1, 2)}
    a, b = (builder.op(op, image, **geometry) for op in ("max_pool", "sum_pool"))
    joined = builder.op(
        "concat", builder.op("minimum", a, 0.7), builder.op("maximum", b, a), axis=3
    )
    parts = (builder.op(op, joined, axes=(1, 3)) for op in ("max", "mean"))
    return builder.op("add", *parts)


def curves(builder, rng):
    value = builder.op("tanh", hidden(builder, rng, 6))
    value = builder.op("sigmoid", builder.dense(value, 4 * rng.normal(size=(6, 6))))
    return builder.op("abs", builder.op("sub", 0.5, builder.op("mul", value, np.arange(6.0))))


def moves(builder, rng):
    grid = builder.reshape(builder.op("relu", hidden(builder, rng, 12)), (3, 4))
    padded = builder.op("pad", grid, 0.25, padding=((1, 0), (-1, 2)))
    cut = builder.op("slice", padded, starts=(0, 1), limits=(4, 5), strides=(1, 2))
    picked = builder.op("gather", cut, np.int32([3, 0, -2, 3]), axis=0)
    wide = builder.op("broadcast", builder.op("sum", picked, axes=(1,)), shape=(4, 2))
    mixed = builder.op("matmul", builder.op("sub", wide, cut), rng.normal(size=(2, 3)))
    return builder.op("relu", builder.op("neg", mixed))


def hidden(builder, rng, size):
    return builder.dense(builder.input, rng.normal(size=(40, size)) / 4, rng.normal(size=size))


def goals_over(model, lower, upper, rows, limits=None):
    limits = np.zeros(rows.shape[:2]) if limits is None else limits
    layers = sparse.with_goals(sparse.unroll(model), lower.size, rows, limits)
    bounds = sparse.SparseBounds(layers, np.float32([lower, upper]))
    assert bounds.sweep(sparse.by_ascent(0, never))
    return bounds, np.arange(*bounds.firsts[-2:])


@pytest.mark.parametrize("build_fn", [convolutions, pools, curves, moves])
@settings(max_examples=3)
@given(seed=st.integers(0, 2**16))
def test_every_op_is_unrolled_as_it_is_evaluated_and_bounded_below_any_attack(build_fn, seed):
    rng, builder = np.random.default_rng(seed), GraphBuilder((40,))
    last = build_fn(builder, rng)
    size = int(np.prod(last.shape))
    model = builder.build(builder.dense(builder.reshape(last, (size,)), rng.normal(size=(size, 3))))
    rows, limits, centre = rng.normal(size=(8, 3, 3)), rng.normal(size=(8, 3)), rng.random(40)

    def exact(x):
        return ((rows * np.asarray(model(x))[:, None]).sum(2) - limits).max(1)

    for radius in (1e-5, 0.03, 0.5):
        box = np.float32([centre - radius, centre + radius])
        bounds, goals = goals_over(model, *box, rows, limits)
        x, least = np.float32(rng.uniform(*box, (8, 40))), np.inf
        for step in range(12):
            values, gradients = bounds.run(goals, x, np.zeros(8))
            np.testing.assert_allclose(values, exact(x), rtol=1e-4, atol=1e-3)
            least = np.minimum(least, exact(x))
            x = np.clip(x - np.float32(radius * 0.8**step) * np.sign(gradients), *box)
        for tighten_fn in (sparse.by_ascent(5, never), sparse.by_branching(16, 2**24, never)):
            assert bounds.sweep(tighten_fn)
            found = bounds.bound(goals, 1, sparse.Ascent(20, stops_at_zero=False))
            assert (found <= least).all()
            assert radius > 1e-5 or (least - found < 0.01 * (1 + abs(least))).all()


@settings(max_examples=8)
@given(seed=st.integers(0, 2**16))
def test_branching_brings_each_range_down_to_that_of_a_milp_and_no_further(seed):
    rng = np.random.default_rng(seed)
    layers, centre = random_layers(rng, (12, 5, 4, 2, 1)), np.float32(rng.normal(size=12))
    bounds, _ = goals_over(relu_network(layers), centre - 1, centre + 1, np.ones((1, 1, 1)))
    assert bounds.sweep(sparse.by_branching(512, 2**24, never))
    for neuron, row in zip(range(*bounds.firsts[2:4]), np.eye(2), strict=True):
        for sign, end in ((1, bounds.lower[neuron]), (-1, -bounds.upper[neuron])):
            least = exact_minimum(layers[:3], sign * row, centre - 1, centre + 1)
            assert end <= least + 1e-6
            assert end > least - 0.05 or neuron not in bounds.loose


@given(
    lower=st.floats(-100, 100, width=32) | st.floats(-6, 6, width=32),
    width=st.floats(0, 150, width=32) | st.floats(0, 4, width=32),
    op=st.sampled_from(["sigmoid", "tanh"]),
)
@settings(max_examples=60)
def test_the_lines_of_a_curve_hold_and_reach_its_convex_hull(lower, width, op):
    builder = GraphBuilder((1,))
    model = builder.build(
        builder.op("concat", builder.op(op, builder.input), builder.input, axis=0)
    )
    box = np.float32([[lower], [lower + width]])
    slopes = np.append(0, np.geomspace(1e-4, 1.2, 15))
    rows = np.stack([np.ones(16), -slopes], axis=1)
    rows = np.concatenate([rows, -rows])
    bounds, goals = goals_over(model, *box, rows[:, None])
    z = np.linspace(*np.float64(box[:, 0]), 20001)
    curve = np.tanh(z) if op == "tanh" else (1 + np.tanh(z / 2)) / 2
    least = (rows @ np.stack([curve, z])).min(axis=1)
    for num_steps in (0, 3, 80):
        ascent = sparse.Ascent(num_steps, decay=0.9, ambition=1e30, stops_at_zero=False)
        assert ((found := bounds.bound(goals, 1, ascent)) <= least).all()
    assert (least - found < 0.005 + 0.002 * width).all()


@pytest.mark.parametrize("count", [1000, 20_000])
def test_bounds_allow_for_a_float32_sum_whose_roundings_all_fall_one_way(count):
    terms = np.float32([1, *[0.99 * 2**-24] * count])
    model = relu_network([(terms[:, None], np.zeros(1, np.float32))])
    ones = np.ones(len(terms), np.float32)
    bounds, goals = goals_over(model, ones, ones, np.float64([[[1]], [[-1]]]))
    lower, negated = bounds.bound(goals, 1, sparse.Ascent())
    assert lower <= np.cumsum(terms)[-1] == 1 < terms.sum(dtype=float) <= -negated


@pytest.mark.parametrize("weight", [1e30, np.inf, np.nan])
def test_overflow_proves_nothing(weight):
    layers = random_layers(np.random.default_rng(0), (200, 100, 2))
    layers[0][0][0, 0], layers[0][1][0] = -weight, -1
    ends = jt.bounds.crown(relu_network(layers), np.full(200, 1e10), np.full(200, 2e10))
    assert np.isinf(ends).all()


def test_ops_without_this_form_are_left_to_the_general_one():
    builder = GraphBuilder((3,))
    assert sparse.unroll(builder.build(builder.op("mul", builder.input, builder.input))) is None


def chain_of(size, *steps):
    builder = GraphBuilder((size,))
    value = builder.input
    for op, *stored in steps:
        value = builder.op(op, value, *stored)
    return builder.build(value)


@pytest.mark.parametrize(
    "steps",
    [
        [("add", 3e38), ("add", 3e38), ("mul", 1e-37)],
        [("add", 1e33), ("mul", 1e6), ("mul", 0.0)],
        [("minimum", np.inf)],
    ],
)
def test_biases_that_may_overflow_on_the_way_are_left_to_the_general_form(steps):
    assert sparse.unroll(chain_of(2, *steps)) is None


def test_bounds_allow_for_a_flushed_weight_whose_product_is_scaled_up():
    model, x = chain_of(1, ("mul", 1e-38), ("mul", 1e6)), np.float32([1e14])
    bounds, goals = goals_over(model, x, x, np.float64([[[1]], [[-1]]]))
    lower, negated = bounds.bound(goals, 1, sparse.Ascent())
    assert lower <= 0 < 1e-18 <= -negated


def test_the_far_limits_of_a_clip_cost_no_precision():
    model = chain_of(1, ("maximum", -1e9), ("minimum", 1e9))
    bounds, goals = goals_over(model, *np.float32([[1], [2]]), np.float64([[[1]], [[-1]]]))
    np.testing.assert_allclose(bounds.bound(goals, 1, sparse.Ascent()), [1, -2], atol=1e-4)


def test_values_with_no_axes_are_unrolled():
    builder = GraphBuilder((3,))
    a, b = (builder.op("gather", builder.input, np.int32(at), axis=0) for at in (0, -1))
    model = builder.build(builder.reshape(builder.op("maximum", a, b), (1,)))
    bounds, goals = goals_over(model, *np.float32([[1, 9, 3], [2, 9, 4]]), np.ones((1, 1, 1)))
    np.testing.assert_allclose(bounds.bound(goals, 1, sparse.Ascent()), 3, atol=1e-4)


def test_long_sums_are_not_copied_to_each_entry_of_a_larger_tensor():
    builder = GraphBuilder((2000,))
    total = builder.op("sum", builder.input, axes=(0,))
    layers = sparse.unroll(builder.build(builder.op("sub", builder.input, total)))
    assert sum(len(layer.weights) for layer in layers) == 3 * 2000


def test_no_number_of_goals_is_refused():
    count = 6000
    rows = np.lib.stride_tricks.sliding_window_view(np.arange(2 * count - 1) == count - 1, count)
    x = np.arange(count, dtype=np.float32)
    bounds, goals = goals_over(chain_of(count, ("neg",)), x, x, rows[:, None])
    np.testing.assert_allclose(bounds.lower[goals], -x[::-1], rtol=1e-5, atol=1e-5)


def test_kernels_for_another_number_of_lanes_are_cached_under_another_name():
    assert _passes.answer.__qualname__.endswith(f"_{sparse.LANES}")
