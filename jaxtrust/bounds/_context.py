"""What every pass over a network shares: its rules, its stored arrays and its rounding margins."""

import collections
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxtrust.bounds._affine import Affine, AffineMap
from jaxtrust.bounds._arrays import namespace
from jaxtrust.bounds._relaxations import Box, Operands, Relaxed
from jaxtrust.bounds._rounding import Rounding
from jaxtrust.bounds._rules import rule_for
from jaxtrust.models import IDENTITIES, OPS, Network, Node, ancestors

_ENTRYWISE = {"add", "batch_norm", "div", *IDENTITIES, "mul", "neg", "reshape", "sub", "transpose"}
# Building a plane, mixing two, and folding an offset into one.
_PLANE_ROUNDINGS = 8


class Context:
    """One network inside one trace.

    Attributes:
        positions: The computed nodes that the logits depend on, in order, from the input on.
    """

    def __init__(self, model: Network, rounding: Rounding) -> None:
        self.graph, self.rounding = model.graph, rounding
        nodes, computed = model.graph.nodes, model.graph.computed
        self.positions = [i for i in ancestors(nodes, model.graph.logits) if computed[i]]
        self._readers: dict[int, list[Node]] = collections.defaultdict(list)
        for node in (nodes[position] for position in self.positions):
            for index in node.inputs:
                self._readers[index].append(node)
        self._stored: dict[int, Array] = {}
        for position, node in enumerate(nodes):
            if node.op == "weight":
                self._stored[position] = model.weights[node.attrs["slot"]]
            elif not computed[position]:
                inputs = [self._stored[index] for index in node.inputs]
                self._stored[position] = OPS[node.op].evaluate(*inputs, **node.attrs)

    def rule(self, node: Node) -> Affine | Relaxed:
        """Gives the rule of a computed node other than the input."""
        return rule_for(self.graph, node)

    def sources(self, node: Node) -> list[int]:
        """Gives the positions of a node's computed inputs."""
        return [index for index in node.inputs if self.graph.computed[index]]

    def has_one_reader(self, position: int) -> bool:
        """Whether a node's value goes to one place only."""
        return len(self._readers[position]) == 1

    def hands_over(self, position: int) -> bool:
        """Whether a node's offset is folded into its reader's, which saves a pass over all rows."""
        if not position or not self.has_one_reader(position):
            return False
        (reader,) = self._readers[position]
        is_cheap = reader.op in _ENTRYWISE or isinstance(self.rule(reader), Relaxed)
        return is_cheap and isinstance(self.rule(self.graph.nodes[position]), Affine)

    def affine_map(self, node: Node) -> AffineMap:
        """Gives an affine node as a function of its computed inputs."""
        rule = self.rule(node)
        assert isinstance(rule, Affine)
        return AffineMap(rule, node, self._stored_inputs(node))

    def operands_fn(
        self, node: Node, *, fill: float = 0.0, linear: bool = False
    ) -> Callable[..., Operands]:
        """Gives a nonlinear node's operands as a function of its computed inputs.

        `fill` stands for padding. If `linear`, stored operands count as zero.
        """
        rule, stored = self.rule(node), self._stored_inputs(node)
        assert isinstance(rule, Relaxed)
        if linear:
            stored = [None if each is None else jnp.zeros_like(each) for each in stored]

        def operands_fn(*inputs: Array) -> Operands:
            given = iter(inputs)
            arrays = [next(given) if each is None else each for each in stored]
            return rule.operands(node, *arrays, fill=fill)

        return operands_fn

    def transposed(
        self, node: Node, fn: Callable[..., Array]
    ) -> Callable[[Array], Sequence[Array]]:
        """Gives the transpose of an affine function of a node's computed inputs."""
        return jax.vjp(fn, *self.zeros(node))[1]

    def zeros(self, node: Node) -> list[Array]:
        """Gives zeros for each computed input of a node."""
        shapes = (self.graph.nodes[index].shape for index in self.sources(node))
        return [jnp.zeros(shape, self.rounding.dtype) for shape in shapes]

    def fan_in(self, node: Node) -> int:
        """Gives the most entries of its first input that one entry of `node` combines."""
        is_rowwise = node.op in ("log_softmax", "softmax")
        return node.shape[node.attrs["axis"]] if is_rowwise else self.graph.fan_in(node)

    def own_error(self, node: Node) -> float:
        """Gives the relative error of our arithmetic at a node, forward or backward."""
        joins = max(len(self._readers[index]) for index in self.sources(node))
        extra = _PLANE_ROUNDINGS if isinstance(self.rule(node), Relaxed) else 0
        return self.rounding.of_bounds(max(self.fan_in(node), self._fan_out(node)) + joins + extra)

    def margin(self, node: Node, size: Array, total: Array, num_terms: Array | int) -> Array:
        """Bounds the rounding at a node, the model's and ours; see `Rounding.of_model`."""
        fan_in, rule, size = self.fan_in(node), self.rule(node), self.rounding.guarded(size)
        ours = self.own_error(node) * size + (fan_in + 1) * self.rounding.floor
        if rule.moves_only if isinstance(rule, Affine) else rule.exact:
            return ours
        num_terms = namespace(size).minimum(num_terms, fan_in)
        return ours + self.rounding.of_model(num_terms, size, total + ours)

    def for_summing(self, box: Box) -> Box:
        """Widens a box by the error of multiplying it with a row and adding that to the bound."""
        error = self.summing_error(box.lower.size) * self.rounding.guarded(box.magnitude)
        return box.widened(error + self.rounding.floor)

    def summing_error(self, size: int) -> float:
        """Gives the relative error of one node's share of a bound."""
        return self.rounding.of_bounds(size + 3 * len(self.positions))

    def _stored_inputs(self, node: Node) -> list[Array | None]:
        def cast(array: Array | None) -> Array | None:
            is_float = array is not None and jnp.issubdtype(array.dtype, jnp.floating)
            return array.astype(self.rounding.dtype) if array is not None and is_float else array

        return [cast(self._stored.get(index)) for index in node.inputs]

    def _fan_out(self, node: Node) -> int:
        """Bounds how many entries of `node` one entry of an input reaches."""
        nodes = self.graph.nodes
        first = nodes[node.inputs[0]]
        if node.op == "conv":
            *window, _, channels = nodes[node.inputs[1]].shape
            return math.prod(window) * channels
        if node.op in ("matmul", "gather", "substitute"):
            return node.size
        if node.op == "dense":
            return node.size // max(1, first.size // max(1, first.shape[-1]))
        smallest = min(nodes[index].size for index in self.sources(node))
        return math.prod(node.attrs.get("window", ())) * -(-node.size // max(1, smallest))
