"""Linear bounds carried forward from the input: symbolic interval propagation (SSIP)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxtrust.bounds._context import Context
from jaxtrust.bounds._facts import Fact
from jaxtrust.bounds._relaxations import Box

Terms = Float[Array, " terms *shape"]


class Lines(NamedTuple):
    """A value lies within `middle ± radius`. Both are affine in some of the inputs, scaled to
    [-1, 1]: a term for each of those, then a constant."""

    middle: Terms
    radius: Terms

    def shifted(self, offset: Box | None) -> "Lines":
        """Gives the lines of the value plus an offset."""
        if offset is None:
            return self
        return Lines(_plus(self.middle, offset.middle), _plus(self.radius, offset.radius))

    def widened(self, error: float) -> "Lines":
        """Makes room for a relative error in every term."""
        size = (jnp.abs(self.middle) + jnp.abs(self.radius)).sum(0)
        return Lines(self.middle, _plus(self.radius, 2 * error * size))

    def box(self, context: Context) -> Box:
        """Gives the value's range."""
        middle, radius = self.widened(context.rounding.of_bounds(len(self.middle)))
        lower, upper = middle - radius, middle + radius
        return Box(lower[-1] - jnp.abs(lower[:-1]).sum(0), upper[-1] + jnp.abs(upper[:-1]).sum(0))


def input_lines(context: Context, box: Box, count: int) -> tuple[Lines, Int[Array, " count"]]:
    """Gives the input's lines, with a term for its `count` widest entries, and their indices."""
    radius, size = box.radius, box.lower.size
    widths = radius.ravel().astype(jnp.float32)
    chosen = jnp.arange(size) if count == size else jax.lax.top_k(widths, count)[1]
    picks = jax.nn.one_hot(chosen, size, dtype=radius.dtype).reshape(count, *radius.shape)
    middle = jnp.concatenate([picks * radius[None], box.middle[None]])
    rest = radius * (1 - picks.sum(0)) + context.rounding.floor
    return Lines(middle, _plus(jnp.zeros_like(middle), rest)), chosen


def linear_part(context: Context, position: int, fact: Fact, lines: dict[int, Lines]) -> Lines:
    """Gives the lines of a node without its offset, from those that its inputs pass on."""
    node = context.graph.nodes[position]
    given = [lines[index] for index in context.sources(node)]
    if fact.slopes is not None or not context.affine_map(node).rule.moves_only:
        given = [each.widened(context.own_error(node)) for each in given]
    middles, radii = zip(*given, strict=True)
    if fact.slopes is None:
        fn = context.affine_map(node)
        absolute_fn = jax.vmap(lambda *inputs: fn.absolute(*inputs, with_offset=False))
        return Lines(jax.vmap(fn.linear)(*middles), absolute_fn(*radii))
    operands_fn = jax.vmap(context.operands_fn(node, linear=True))
    middle, radius = operands_fn(*middles), operands_fn(*radii)
    below, above = (slopes[None] for slopes in fact.slopes)
    lower = (below * middle - jnp.abs(below) * radius).sum(1)
    upper = (above * middle + jnp.abs(above) * radius).sum(1)
    return Lines(upper / 2 + lower / 2, upper / 2 - lower / 2)


def _plus(terms: Terms, constant: Array) -> Terms:
    is_constant = (jnp.arange(len(terms)) == len(terms) - 1).reshape(-1, *(1,) * constant.ndim)
    return jnp.where(is_constant, terms + constant[None], terms)
