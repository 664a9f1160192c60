"""The order in which a network's ranges are worked out, and where they are kept."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxtrust.bounds._affine import Affine
from jaxtrust.bounds._relaxations import Relaxed
from jaxtrust.bounds._rules import rule_for
from jaxtrust.models import Graph, ancestors


class Stage(NamedTuple):
    """The nodes to evaluate before the ranges that a nonlinear node reads can be tightened.

    Attributes:
        positions: The last stage's nonlinear node, and the affine ones after it.
        nonlinear: The node that comes next; None for the stage that ends at the logits.
        tightened: Those of its inputs that a backward pass can bound better than intervals.
    """

    positions: tuple[int, ...]
    nonlinear: int | None
    tightened: tuple[int, ...]


class Layout(NamedTuple):
    """Some nodes, with their entries side by side in one vector."""

    positions: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]
    ends: tuple[int, ...]

    @classmethod
    def of(cls, graph: Graph, positions: list[int]) -> "Layout":
        """Lays out these nodes in this order."""
        nodes = [graph.nodes[position] for position in positions]
        ends = itertools.accumulate((node.size for node in nodes), initial=0)
        return cls(tuple(positions), tuple(node.shape for node in nodes), tuple(ends))

    @property
    def size(self) -> int:
        """The length of the vector."""
        return self.ends[-1]

    def split(self, vector: Float[Any, "*batch size"]) -> dict[int, Any]:
        """Gives each node's part."""
        parts = zip(self.positions, self.shapes, itertools.pairwise(self.ends), strict=True)
        return {at: vector[..., a:b].reshape(*vector.shape[:-1], *s) for at, s, (a, b) in parts}

    def join(self, parts: Mapping[int, Array], dtype: Any) -> Float[Array, " size"]:
        """Gives the vector of the parts; zeros for any that are absent."""
        pairs = zip(self.positions, self.shapes, strict=True)
        flat = [(parts[at] if at in parts else jnp.zeros(s, dtype)).ravel() for at, s in pairs]
        return jnp.concatenate(flat).astype(dtype) if flat else jnp.zeros(0, dtype)


@functools.lru_cache(maxsize=64)
def stages(graph: Graph, *, is_box: bool) -> tuple[Stage, ...]:
    """Cuts the graph before each nonlinear node."""
    found: list[Stage] = []
    positions: list[int] = []
    # Intervals are exact over a box until one op has mixed entries, and after that op too. Nor can
    # a backward pass improve the range of a nonlinear node, whose own inputs are already tight.
    unmixed, settled = {0} if is_box else set(), {0}
    for position in filter(graph.computed.__getitem__, ancestors(graph.nodes, graph.logits)[1:]):
        node = graph.nodes[position]
        rule, inputs = rule_for(graph, node), [i for i in node.inputs if graph.computed[i]]
        if isinstance(rule, Relaxed):
            found.append(Stage(tuple(positions), position, tuple(sorted(set(inputs) - settled))))
            positions = []
            settled.add(position)
        elif isinstance(rule, Affine) and len(inputs) == 1:
            entrywise = graph.fan_in(node) == 1 and node.size <= graph.nodes[inputs[0]].size
            if inputs[0] in unmixed or (entrywise and inputs[0] in settled):
                settled.add(position)
            if inputs[0] in unmixed and entrywise:
                unmixed.add(position)
        positions.append(position)
    return (*found, Stage(tuple(positions), None, ()))


def nonlinear_nodes(graph: Graph) -> list[int]:
    """Gives the positions of the nodes that are enclosed, not exact."""
    return [each.nonlinear for each in stages(graph, is_box=True) if each.nonlinear is not None]


@functools.lru_cache(maxsize=64)
def splittable(graph: Graph) -> Layout:
    """Lays out the entries whose range can be split: the input, then all that enclosures read."""
    read = (index for at in nonlinear_nodes(graph) for index in graph.nodes[at].inputs)
    return Layout.of(graph, sorted({0, *filter(graph.computed.__getitem__, read)}))


@functools.lru_cache(maxsize=64)
def tunable(graph: Graph) -> Layout:
    """Lays out the entries that have a range of planes to choose from."""
    rules: dict[int, Any] = {at: rule_for(graph, graph.nodes[at]) for at in nonlinear_nodes(graph)}
    return Layout.of(graph, [at for at, rule in rules.items() if rule.tunable])
