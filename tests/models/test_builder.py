"""The builder rearranges transposes and reshapes, which must never change what a graph computes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxtrust as jt
from jaxtrust.core import size_limit
from jaxtrust.models import GraphBuilder

# Each step takes the builder, a value and its NumPy twin, and gives the next pair. Entries are
# small integers, so both sides are exact.


def transpose(draw, builder, value, array):
    order = draw(st.permutations(range(array.ndim)))
    return builder.transpose(value, order), array.transpose(order)


def reshape(draw, builder, value, array):
    shape = draw(st.permutations(array.shape))
    return builder.reshape(value, shape), array.reshape(shape)


def add_constant(draw, builder, value, array):
    shape = [draw(st.sampled_from([1, size])) for size in array.shape[draw(st.integers(0, 3)) :]]
    constant = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    if draw(st.booleans()):
        return builder.op("sub", constant, value), constant - array
    return builder.op("sub", value, constant), array - constant


def relu(draw, builder, value, array):
    return builder.op("relu", value), np.maximum(array, 0)


def reduce(draw, builder, value, array):
    axes, name = (
        tuple(sorted(draw(st.sets(st.integers(0, 2), max_size=2)))),
        draw(st.sampled_from(["sum", "max"])),
    )
    reduced = builder.op(name, value, axes=axes)
    return builder.op("sub", reduced, value), getattr(np, name)(array, axes, keepdims=True) - array


def pad(draw, builder, value, array):
    padding = [(draw(st.integers(0, 1)), draw(st.integers(0, 2))) for _ in array.shape]
    return builder.op("pad", value, 7.0, padding=padding), np.pad(array, padding, constant_values=7)


def cut(draw, builder, value, array):
    starts = [draw(st.integers(0, size // 2)) for size in array.shape]
    strides = [draw(st.integers(1, 2)) for _ in array.shape]
    return (
        builder.op("slice", value, starts=starts, limits=array.shape, strides=strides),
        array[tuple(map(slice, starts, array.shape, strides))],
    )


def concat(draw, builder, value, array):
    axis, other = draw(st.integers(0, 2)), np.arange(array.size, dtype="f").reshape(array.shape)
    return builder.op("concat", value, other, axis=axis), np.concatenate([array, other], axis)


STEPS = st.sampled_from([reshape, add_constant, relu, reduce, pad, cut, concat])


@settings(max_examples=60)
@given(st.permutations([1, 2, 3]) | st.just([2, 3, 4]) | st.just([2, 2, 2]), st.data())
def test_random_graphs_compute_what_numpy_does(shape, data):
    builder = GraphBuilder(shape)
    x = np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32)
    pair = builder.input, x
    for step_fn in data.draw(st.lists(STEPS, min_size=1, max_size=4)):
        pair = step_fn(data.draw, builder, *transpose(data.draw, builder, *pair))
    np.testing.assert_array_equal(builder.build(pair[0])(x), pair[1], strict=True)


def test_transposes_around_convolutions_cancel():
    builder = GraphBuilder((1, 3, 4, 5))
    value = builder.input
    for _ in range(3):
        inner = builder.conv(builder.transpose(value, (0, 2, 3, 1)), np.ones((1, 1, 3, 3)))
        value = builder.op("add", builder.op("relu", builder.transpose(inner, (0, 3, 1, 2))), value)
    ops = [node.op for node in builder.build(value).graph.nodes]
    first, last = ops.index("conv"), len(ops) - 1
    assert ops.count("transpose") <= 3
    assert ops[first:last].count("transpose") <= 1


def test_what_the_output_does_not_need_is_dropped():
    builder = GraphBuilder((2,))
    builder.dense(builder.input, np.ones((2, 5)))
    network = builder.build(builder.dense(builder.input, np.eye(2)))
    assert (network.num_parameters, network([1, 2]).tolist()) == (4, [1, 2])


def test_bad_graphs_are_refused():
    builder = GraphBuilder((2,))
    with pytest.raises(
        jt.InputError, match=r"`dense` cannot take inputs of shape \(2,\), \(3, 1\)"
    ):
        builder.dense(builder.input, np.ones((3, 1)))
    with pytest.raises(jt.InputError, match="does not depend on its input"):
        builder.build(builder.constant(1.0))
    with size_limit("1M"), pytest.raises(jt.InputError, match="size limit"):
        builder.op("broadcast", builder.input, shape=(10**6, 2))
