"""Unrolls a network into layers of single neurons, each a sparse sum of earlier values.

Convolutions, pools, residual sums and every change of layout become lists of sources. A tanh
becomes a scaled sigmoid, and a maximum a tree of ReLUs.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxtrust.bounds._chain import as_entrywise
from jaxtrust.bounds._unrollable import MOST_TERMS
from jaxtrust.bounds.sparse._layering import Layering, UnsuitedError
from jaxtrust.bounds.sparse._places import MOVES, operands, windows
from jaxtrust.bounds.sparse._records import SIGMOID, Layer
from jaxtrust.bounds.sparse._sums import Sum, broadcast, constant, joined, product, reshaped
from jaxtrust.models import OPS, Network, Node, ancestors

_LARGEST_BIAS = 1e15
_MOST_COPIED_TERMS = 2**21
_FAR = 32.0
"""A clip's limit beyond this is likely out of reach, and would bring its rounding for nothing."""


def unroll(model: Network) -> list[Layer] | None:
    """Gives a network that `suits_unrolling` as layers, the logits last; or else None."""
    try:
        with np.errstate(all="ignore"):
            return _Unrolling(model).layers
    except UnsuitedError:
        return None


class _Unrolling(Layering):
    def __init__(self, model: Network) -> None:
        super().__init__(most_terms=2 * MOST_TERMS)
        nodes, self._model = model.graph.nodes, model
        self._known: dict[int, Any] = {0: self.new_values(nodes[0].shape)}
        positions = ancestors(nodes, model.graph.logits)
        last_readers = {index: at for at in positions for index in nodes[at].inputs}
        for position in positions[1:]:
            node = nodes[position]
            self._known[position] = self._evaluate(node, model.graph.computed[position])
            for index in {each for each in node.inputs if last_readers[each] == position}:
                del self._known[index]
        self.emit(self._known[model.graph.logits], 1.0)

    def _evaluate(self, node: Node, is_computed: bool) -> Any:
        if node.op == "weight":
            return np.asarray(self._model.weights[node.attrs["slot"]])
        inputs = [self._input(index, node) for index in node.inputs]
        if not is_computed:
            return np.asarray(OPS[node.op].evaluate(*inputs, **node.attrs))
        if node.op not in _RULES or node.dtype != "float32" or not node.size:
            raise UnsuitedError
        return _moderate(_RULES[node.op](self, node, *inputs))

    def _input(self, position: int, reader: Node) -> Any:
        """Gives long sums a layer first if the reader is larger, since each entry gets as many."""
        value = self._known[position]
        if isinstance(value, Sum):
            copied = (reader.size - value.biases.size) * (value.sources.shape[-1] - 1)
            if copied > _MOST_COPIED_TERMS:
                value = self._known[position] = self.emit(value, 1.0)
        return value

    def _single(self, value: Any, node: Node) -> Sum:
        """Gives the first input of a product with one term an entry, since sums would multiply."""
        if not isinstance(value, Sum) or sum(map(self._is_computed, node.inputs)) > 1:
            raise UnsuitedError
        if value.sources.shape[-1] > 1:
            value = self.emit(value, 1.0)
            self._known[next(filter(self._is_computed, node.inputs))] = value
        return value

    def _is_computed(self, position: int) -> bool:
        return self._model.graph.computed[position]

    def _exact(self, value: Any, shape: tuple[int, ...]) -> Sum:
        """Gives what the model holds as it is, for comparisons to be made on."""
        value = _moderate(broadcast(value, shape))
        return self.emit(value, 1.0) if value.roundings else value

    def move(self, node: Node, *inputs: Any) -> Sum:
        if node.op == "gather":
            if isinstance(inputs[1], Sum) or (abs(inputs[1] + 0.5) > _length(node, inputs)).any():
                raise UnsuitedError
            return inputs[0].at(np.take(inputs[0].places, inputs[1], node.attrs["axis"]))
        parts = [each if isinstance(each, Sum) else constant(each) for each in inputs]
        firsts = np.cumsum([0, *(part.biases.size for part in parts)])
        places = [first + part.places for first, part in zip(firsts, parts, strict=False)]
        return joined(parts).at(MOVES[node.op](*places, **node.attrs))

    def entrywise(self, node: Node, *inputs: Any) -> Sum:
        sums = [broadcast(each, node.shape) for each in inputs if isinstance(each, Sum)]
        if len(sums) == 2 and node.op in ("add", "sub"):
            widest = max(each.sources.shape[-1] for each in sums)
            # Along a residual stream with no activation, the terms would keep piling up.
            sums = [self.emit(s, 1.0) if s.roundings > 16 and widest > 1 else s for s in sums]
            return sums[0].plus(sums[1].scaled(1 if node.op == "add" else -1))
        stored = [None if isinstance(each, Sum) else each for each in inputs]
        if len(sums) > 1 or (found := as_entrywise(node, stored)) is None:
            raise UnsuitedError
        return sums[0].scaled(*found, roundings=6 if node.op == "batch_norm" else 2)

    def dense(self, node: Node, x: Any, kernel: Any, bias: Any = 0.0) -> Sum:
        if not isinstance(x, Sum) or getattr(kernel, "ndim", None) != 2:
            raise UnsuitedError
        x = self._single(x, node)
        return product(x, x.places[..., None, :], kernel.T, bias)

    def conv(self, node: Node, x: Any, kernel: Any, bias: Any = 0.0) -> Sum:
        x, geometry = self._single(x, node), node.attrs
        groups, (*window, _, channels) = geometry.pop("groups"), kernel.shape
        seen = windows(x.places, window=window, **geometry)
        # From `(..., groups, channels of a group, offsets)` to the kernel's order.
        seen = seen.reshape(*seen.shape[:-2], groups, 1, -1, seen.shape[-1]).swapaxes(-1, -2)
        factors = kernel.reshape(-1, groups, channels // groups).transpose(1, 2, 0)
        shifts = np.broadcast_to(bias, channels).reshape(groups, -1)
        found = product(x, seen.reshape(*seen.shape[:-2], -1), factors, shifts)
        return reshaped(found, node.shape)

    def total(self, node: Node, x: Any) -> Sum:
        x = self._single(x, node)
        places = operands(node, x.places)
        found = product(x, places, np.ones(places.shape[-1]), 0.0)
        return found.scaled(1 / places.shape[-1], roundings=2) if node.op == "mean" else found

    def hinge(self, node: Node, x: Sum) -> Sum:
        leak = {"abs": -1.0, "relu": 0.0}.get(node.op, node.attrs.get("slope"))
        if leak is None or not -1 <= leak <= 1:
            raise UnsuitedError
        # The product with the leak rounds as if its input had.
        return self.emit(x.scaled(1, roundings=2) if node.op == "leaky_relu" else x, leak)

    def s_shaped(self, node: Node, x: Sum) -> Sum:
        if node.op == "sigmoid":
            return self.emit(x, SIGMOID)
        return self.emit(x.scaled(2), SIGMOID).scaled(2, -1, 1)

    def extreme(self, node: Node, *inputs: Any) -> Sum:
        sign = -1 if node.op == "minimum" else 1
        if len(inputs) == 2:
            rivals = [self._exact(each, node.shape).scaled(sign) for each in inputs]
            # The second of two rivals stays in the answer, where the first may drop out.
            if not isinstance(inputs[1], Sum) and (rivals[1].biases < -_FAR).any():
                rivals.reverse()
        else:
            x = self._exact(inputs[0], inputs[0].biases.shape)
            places = operands(node, x.places)
            if (places.max(-1) < 0).any():
                raise UnsuitedError
            places = np.where(places < 0, places.max(-1, keepdims=True), places)
            rivals = [x.at(each) for each in np.moveaxis(places, -1, 0)]
        return self.largest(rivals).scaled(sign)


def _moderate(value: Sum) -> Sum:
    """Refuses a bias that may overflow in the model, even if a later factor would shrink ours."""
    if not (value.bases < _LARGEST_BIAS).all():
        raise UnsuitedError
    return value


def _length(node: Node, inputs: tuple[Any, ...]) -> int:
    return inputs[0].biases.shape[node.attrs["axis"]]


_FAMILIES: dict[tuple[str, ...], Callable[..., Sum]] = {
    (*MOVES, "gather"): _Unrolling.move,
    ("add", "batch_norm", "div", "mul", "neg", "sub"): _Unrolling.entrywise,
    ("dense", "matmul"): _Unrolling.dense,
    ("mean", "sum", "sum_pool"): _Unrolling.total,
    ("abs", "leaky_relu", "relu"): _Unrolling.hinge,
    ("sigmoid", "tanh"): _Unrolling.s_shaped,
    ("max", "max_pool", "maximum", "minimum"): _Unrolling.extreme,
    ("conv",): _Unrolling.conv,
}
_RULES = {op: rule for ops, rule in _FAMILIES.items() for op in ops}
