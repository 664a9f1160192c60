"""Bounds for one example: intervals forward, and linear bounds backward (CROWN, arXiv:1811.00866).

Everything here is pure, and is compiled and batched by its callers.
"""

import collections
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxtrust.bounds._affine import Affine, AffineMap
from jaxtrust.bounds._relaxations import Box, Enclosure, Operands, Plane, Relaxed
from jaxtrust.bounds._rounding import Rounding
from jaxtrust.bounds._rules import RULES
from jaxtrust.models import OPS, Graph, Node, ancestors

Rows = Float[Array, " rows *shape"]


class Region(NamedTuple):
    """The inputs to cover: a box, cut by an L2 ball if `centre` and `radius` are given."""

    box: Box
    centre: Float[Array, " *shape"] | None = None
    radius: Float[Array, ""] | None = None


class Fact(NamedTuple):
    """What is known of one computed node over the region, rounding included.

    Attributes:
        box: Holds the node's value.
        offset: The value is at least the node's linear part plus `offset.lower`, and at most that
            part plus `offset.upper`. None if it equals that part.
        slopes: For a nonlinear node, the linear part below and above, on its operands.
    """

    box: Box
    offset: Box | None = None
    slopes: tuple[Operands, Operands] | None = None


Facts = dict[int, Fact]


class Propagator:
    """The bound rules of one network, inside one trace."""

    def __init__(self, graph: Graph, weights: Sequence[Array], rounding: Rounding) -> None:
        self._graph, self._rounding = graph, rounding
        self._readers = collections.Counter(i for node in graph.nodes for i in node.inputs)
        self._stored: dict[int, Array] = {}
        for position, node in enumerate(graph.nodes):
            if node.op == "weight":
                self._stored[position] = weights[node.attrs["slot"]]
            elif not graph.computed[position]:
                inputs = [self._stored[index] for index in node.inputs]
                self._stored[position] = OPS[node.op].evaluate(*inputs, **node.attrs)

    def forward(self, position: int, facts: Facts) -> Fact:
        """Gives the fact of a node from those of its inputs, by interval arithmetic."""
        node = self._graph.nodes[position]
        rule = RULES[node.op]
        if isinstance(rule, Affine):
            return self._affine_fact(node, rule, facts)
        return self._relaxed_fact(node, rule, facts)

    def loose_entries(self, position: int, facts: Facts) -> dict[int, Bool[Array, " *shape"]]:
        """Marks, in each input of a nonlinear node, where a tighter range would tighten it."""
        node = self._graph.nodes[position]
        rule = RULES[node.op]
        assert isinstance(rule, Relaxed)
        _, below, above = self._enclose(node, rule, facts)
        loose = (below.slopes != above.slopes).any(0) | (below.intercept != above.intercept)
        marks = jnp.broadcast_to(loose, below.slopes.shape).astype(self._rounding.dtype)
        counts = self._transposed(node, self._operands_fn(node, rule))(marks)
        loose_entries: dict[int, Array] = {}
        for index, count in zip(self._computed(node), counts, strict=True):
            loose_entries[index] = loose_entries.get(index, False) | (count > 0)
        return loose_entries

    def backward(
        self, position: int, rows: Rows, facts: Facts, region: Region, *, symbolic: bool
    ) -> Float[Array, " rows"]:
        """Gives a lower bound of `sum(row * node)` for each row, or -inf.

        Rows are carried back to the input, or, unless `symbolic`, to the last nonlinear nodes.
        """
        pending, total = {position: rows}, jnp.zeros(len(rows), rows.dtype)
        for index in reversed(ancestors(self._graph.nodes, position)):
            if index not in pending:
                continue
            node, fact, rows = self._graph.nodes[index], facts[index], pending.pop(index)
            if index == 0:
                total += self._least_over_region(rows, region)
            elif fact.slopes is not None and not symbolic:
                total += _least(rows, self._for_summing(fact.box))
            else:
                total += 0 if fact.offset is None else _least(rows, fact.offset)
                for source, part in zip(
                    self._computed(node), self._carry(node, fact, rows), strict=True
                ):
                    pending[source] = pending[source] + part if source in pending else part
        total -= self._rounding.floor * (self._graph.multiply_adds + 1)
        return jnp.where(jnp.isfinite(total), total, -jnp.inf)

    def _affine_fact(self, node: Node, rule: Affine, facts: Facts) -> Fact:
        fn = AffineMap(rule, node, self._stored_inputs(node))
        boxes = [facts[index].box for index in self._computed(node)]
        zeros = [jnp.zeros_like(box.lower) for box in boxes]
        sole_reader = all(self._readers[index] == 1 for index in self._computed(node))
        if rule.moves_only and sole_reader and len(boxes) == len(node.inputs):
            return Fact(Box(fn(*(box.lower for box in boxes)), fn(*(box.upper for box in boxes))))
        middles = [box.lower / 2 + box.upper / 2 for box in boxes]
        radii = [box.upper / 2 - box.lower / 2 for box in boxes]
        size = fn.absolute(
            *(self._rounding.guarded(box.magnitude) for box in boxes), with_offset=True
        )
        middle, reach = fn(*middles), fn.absolute(*radii, with_offset=False)
        # Adding zero is exact, and most inputs of a layer behind a ReLU are zero throughout.
        num_terms = sum((box.magnitude != 0).sum(dtype=size.dtype) for box in boxes)
        margin = self._margin(node, size, jnp.abs(middle) + reach, num_terms)
        offset = _around(fn(*zeros), margin)
        return Fact(_around(middle, reach + margin), self._for_summing(offset))

    def _relaxed_fact(self, node: Node, rule: Relaxed, facts: Facts) -> Fact:
        box, below, above = self._enclose(node, rule, facts)
        sizes = self._operand_box(node, rule, facts).magnitude
        steepest = jnp.maximum(jnp.abs(below.slopes), jnp.abs(above.slopes))
        size = _weighted_sum(steepest, sizes) + box.magnitude
        # An op such as the sigmoid would hide that its input may overflow, and so be NaN.
        is_finite = [jnp.isfinite(facts[i].box.magnitude).all() for i in self._computed(node)]
        error = jnp.where(
            jnp.stack(is_finite).all(), rule.error * self._rounding.model_unit, jnp.inf
        )
        margin = self._margin(node, size, size, 1) + error
        zeros = [jnp.zeros_like(facts[index].box.lower) for index in self._computed(node)]
        stored = self._operands_fn(node, rule)(*zeros)

        def intercept(plane: Plane) -> Array:
            return plane.intercept + _weighted_sum(plane.slopes, stored)

        offset = self._for_summing(Box(intercept(below) - margin, intercept(above) + margin))
        rounds = 0 if rule.exact else self._margin(node, box.magnitude, box.magnitude, 1)
        box = _widened(box, rounds + error)
        return Fact(box, offset, (below.slopes, above.slopes))

    def _enclose(self, node: Node, rule: Relaxed, facts: Facts) -> Enclosure:
        return rule.enclose(self._operand_box(node, rule, facts), **node.attrs)

    def _operand_box(self, node: Node, rule: Relaxed, facts: Facts) -> Box:
        operands_fn = self._operands_fn(node, rule, fill=-math.inf)
        ends = zip(*(facts[index].box for index in self._computed(node)), strict=True)
        return Box(*(operands_fn(*end) for end in ends))

    def _operands_fn(self, node: Node, rule: Relaxed, fill: float = 0.0) -> Callable[..., Operands]:
        def operands_fn(*inputs: Array) -> Operands:
            given = iter(inputs)
            arrays = [next(given) if each is None else each for each in self._stored_inputs(node)]
            return rule.operands(node, *arrays, fill=fill)

        return operands_fn

    def _carry(self, node: Node, fact: Fact, rows: Rows) -> Sequence[Rows]:
        """Turns rows on a node into rows on its computed inputs."""
        rule = RULES[node.op]
        if isinstance(rule, Affine):
            return jax.vmap(
                self._transposed(node, AffineMap(rule, node, self._stored_inputs(node)))
            )(rows)
        assert fact.slopes is not None
        (below, above), rows = fact.slopes, rows[:, None]
        weighted = rows * jnp.where(rows > 0, below[None], above[None])
        return jax.vmap(self._transposed(node, self._operands_fn(node, rule)))(weighted)

    def _transposed(
        self, node: Node, fn: Callable[..., Array]
    ) -> Callable[[Array], Sequence[Array]]:
        shapes = (self._graph.nodes[index].shape for index in self._computed(node))
        return jax.vjp(fn, *(jnp.zeros(shape, self._rounding.dtype) for shape in shapes))[1]

    def _least_over_region(self, rows: Rows, region: Region) -> Float[Array, " rows"]:
        over_box = _least(rows, self._for_summing(region.box))
        if region.centre is None or region.radius is None:
            return over_box
        # Scaled, so that no square overflows, or vanishes where that would matter.
        flat = rows.reshape(len(rows), -1)
        peak = jnp.abs(flat).max(1, keepdims=True, initial=self._rounding.floor)
        lengths = peak[:, 0] * jnp.sqrt(jnp.square(flat / peak).sum(1) + self._rounding.floor)
        reach = region.radius * lengths * (1 + self._summing_error(flat.shape[1]))
        over_ball = _least(rows, self._for_summing(Box(region.centre, region.centre))) - reach
        return jnp.maximum(over_box, over_ball)

    def _margin(self, node: Node, size: Array, total: Array, num_terms: Array | int) -> Array:
        """Bounds the rounding at a node, the model's and ours; see `Rounding.of_model`."""
        fan_in, fan_out = self._graph.fan_in(node), _fan_out(self._graph, node)
        joins = max(self._readers[index] for index in self._computed(node))
        size = self._rounding.guarded(size)
        ours = self._rounding.of_bounds(max(fan_in, fan_out) + joins) * size
        theirs = self._rounding.of_model(jnp.minimum(num_terms, fan_in), size, total + ours)
        return ours + theirs + (fan_in + 1) * self._rounding.floor

    def _for_summing(self, box: Box) -> Box:
        """Widens a box by the error of multiplying it with a row and adding that to the bound."""
        error = self._summing_error(box.lower.size)
        return _widened(box, error * self._rounding.guarded(box.magnitude) + self._rounding.floor)

    def _summing_error(self, size: int) -> float:
        return self._rounding.of_bounds(size + sum(self._graph.computed))

    def _computed(self, node: Node) -> list[int]:
        return [index for index in node.inputs if self._graph.computed[index]]

    def _stored_inputs(self, node: Node) -> list[Array | None]:
        def cast(array: Array | None) -> Array | None:
            is_float = array is not None and jnp.issubdtype(array.dtype, jnp.floating)
            return array.astype(self._rounding.dtype) if array is not None and is_float else array

        return [cast(self._stored.get(index)) for index in node.inputs]


def _fan_out(graph: Graph, node: Node) -> int:
    """Bounds how many entries of `node` one entry of an input reaches."""
    first = graph.nodes[node.inputs[0]]
    if node.op == "conv":
        *window, _, channels = graph.nodes[node.inputs[1]].shape
        return math.prod(window) * channels
    if node.op in ("matmul", "gather"):
        return node.size
    if node.op == "dense":
        return node.size // max(1, first.size // max(1, first.shape[-1]))
    smallest = min(graph.nodes[index].size for index in node.inputs if graph.computed[index])
    return math.prod(node.attrs.get("window", ())) * -(-node.size // max(1, smallest))


def _least(rows: Rows, box: Box) -> Float[Array, " rows"]:
    terms = rows * jnp.where(rows > 0, box.lower[None], box.upper[None])
    return terms.reshape(len(rows), -1).sum(1)


def _weighted_sum(slopes: Operands, operands: Operands) -> Array:
    # An operand with no weight may be infinite: a pool's padding, or the open end of a clip.
    return jnp.where(slopes == 0, 0, slopes * operands).sum(0)


def _around(middle: Array, reach: Array) -> Box:
    return Box(middle - reach, middle + reach)


def _widened(box: Box, margin: Array) -> Box:
    return Box(box.lower - margin, box.upper + margin)
