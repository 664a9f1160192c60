"""Turns a network of a whole batch into the network of one row, if the graph proves that it may.

Sampling cannot show that rows never influence each other, so this follows the batch through every
op. A tensor's `run` is the number of neighbouring entries, in C order, that belong to one row:
entry `i` belongs to row `i // run % rows`. A reshape leaves that alone.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxtrust.core import InputError
from jaxtrust.models import OPS, GraphBuilder, Network, Node, Value

AxisRule = Callable[[Node, Sequence[Node], int, int], int | None]
"""`(node, its inputs, which input, an axis of that input)` gives the axis of the output that it
becomes, or None if the op combines entries along it."""


def one_row(network: Network) -> Network | None:
    """Gives what `network` does to each row of its input, or None unless it treats all alike."""
    nodes, rows = network.graph.nodes, network.input_shape[0]
    runs = _follow_rows(network, rows)
    last = len(nodes) - 1
    if runs is None or nodes[last].shape[:1] != (rows,) or runs[last] * rows != nodes[last].size:
        return None
    builder = GraphBuilder(network.input_shape[1:], network.dtype)
    values = [builder.reshape(builder.input, (1, *builder.input.shape))]
    for position, node in enumerate(nodes[1:], start=1):
        inputs, shape = [values[index] for index in node.inputs], list(node.shape)
        if position in runs:
            axis = _locate(node, runs[position], rows) or 0
            shape[axis] //= rows
            for place, index in enumerate(node.inputs):
                if nodes[index].op == "weight" and (
                    OPS[node.op].elementwise or node.op == "concat"
                ):
                    shared = _shared_row(network, nodes[index], axis, rows)
                    if shared is not None:
                        inputs[place] = _store(builder, nodes[index], shared)
        try:
            values.append(_repeat(builder, network, node, inputs, shape))
        except InputError:
            return None
        if values[-1].shape != tuple(shape):  # a constant differs from row to row
            return None
    return builder.build(builder.reshape(values[-1], values[-1].shape[1:]), notes=network.notes)


def _follow_rows(network: Network, rows: int) -> dict[int, int] | None:
    """Gives the run of each computed node, or None if some op mixes rows."""
    nodes, runs = network.graph.nodes, {0: math.prod(network.input_shape[1:])}
    for position, node in enumerate(nodes):
        inputs = [nodes[index] for index in node.inputs]
        found = {
            _run_after(node, inputs, place, runs[index], rows)
            for place, index in enumerate(node.inputs)
            if index in runs
        }
        if found:
            run = found.pop()
            if found or run is None or _locate(node, run, rows) is None:
                return None
            runs[position] = run
    return runs


def _run_after(node: Node, inputs: Sequence[Node], place: int, run: int, rows: int) -> int | None:
    if node.op == "reshape":
        return run
    source, rule = inputs[place], _same if OPS[node.op].elementwise else _RULES.get(node.op)
    axis = _locate(source, run, rows)
    target = None if axis is None or rule is None else rule(node, inputs, place, axis)
    if axis is None or target is None or node.shape[target] != source.shape[axis]:
        return None
    return run // math.prod(source.shape[axis + 1 :]) * math.prod(node.shape[target + 1 :])


def _locate(node: Node, run: int, rows: int) -> int | None:
    """Gives the one axis along which the row changes."""
    for axis, size in enumerate(node.shape if node.size and run else ()):
        stride = math.prod(node.shape[axis + 1 :])
        if run % stride == 0 and size * stride % (run * rows) == 0:
            return axis
    return None


def _shared_row(network: Network, weight: Node, axis: int, rows: int) -> np.ndarray | None:
    """Gives one row's part of a weight that is merely repeated along `axis`."""
    array = np.asarray(network.weights[weight.attrs["slot"]])
    first = array.take([0], axis) if array.shape[axis] == rows else None
    return first if first is not None and np.all(array == first) else None


def _store(builder: GraphBuilder, weight: Node, array: Any) -> Value:
    return builder.weight(array, **{key: value for key, value in weight.settings if key != "slot"})


def _repeat(
    builder: GraphBuilder, network: Network, node: Node, inputs: list[Value], shape: list[int]
) -> Value:
    """Adds `node` again, with the output `shape`."""
    settings = node.attrs
    if node.op == "weight":
        return _store(builder, node, network.weights[settings["slot"]])
    if node.op == "reshape":
        return builder.reshape(inputs[0], shape)
    if node.op == "transpose":
        return builder.transpose(inputs[0], settings["order"])
    if node.op == "broadcast":
        settings["shape"] = shape
    if node.op == "slice":
        settings["limits"] = list(map(min, settings["limits"], inputs[0].shape))
    return builder.op(node.op, *inputs, **settings)


def _same(node: Node, inputs: Sequence[Node], place: int, axis: int) -> int | None:
    settings = node.attrs
    return None if axis in (settings.get("axis"), *settings.get("axes", ())) else axis


def _not_last(node: Node, inputs: Sequence[Node], place: int, axis: int) -> int | None:
    return axis if place == 0 and axis < len(inputs[0].shape) - 1 else None


def _first(node: Node, inputs: Sequence[Node], place: int, axis: int) -> int | None:
    return 0 if place == axis == 0 else None


def _matmul(node: Node, inputs: Sequence[Node], place: int, axis: int) -> int | None:
    ranks = [len(each.shape) for each in inputs]
    if min(ranks) == 1:
        return _not_last(node, inputs, place, axis)
    return None if axis == ranks[place] - 1 - place else axis + len(node.shape) - ranks[place]


def _gather(node: Node, inputs: Sequence[Node], place: int, axis: int) -> int | None:
    along = node.attrs["axis"]
    if place == 1:
        return along + axis
    return None if axis == along else axis + (axis > along) * (len(inputs[1].shape) - 1)


_RULES: dict[str, AxisRule] = {
    # A slice or a pad along the batch changes its size, which no rule allows.
    **dict.fromkeys(("broadcast", "concat", "pad", "slice"), _same),
    **dict.fromkeys(("log_softmax", "max", "mean", "softmax", "sum"), _same),
    **dict.fromkeys(("batch_norm", "dense"), _not_last),
    **dict.fromkeys(("conv", "max_pool", "sum_pool"), _first),
    "gather": _gather,
    "matmul": _matmul,
    "transpose": lambda node, inputs, place, axis: node.attrs["order"].index(axis),
}
