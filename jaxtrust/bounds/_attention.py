"""The affine forms of the two ops of attention: a product of computed matrices, and a softmax."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxtrust.bounds import _exponentials
from jaxtrust.bounds._context import Context
from jaxtrust.bounds._forms import BLOCK, Form, Symbols, blockwise, mapped
from jaxtrust.bounds._relaxations import Box
from jaxtrust.models import OPS, Node

_MOST_ELLIPSOID_WORK = 2**27
_SQUARINGS = 3


def product_form(context: Context, symbols: Symbols, node: Node, a: Form, b: Form) -> Form:
    """Gives the tangent at the centres, and a symbol for the product of the two deviations."""
    shapes = a.centre.shape, b.centre.shape
    terms, reach = mapped(_tangent, [a.terms, b.terms], shapes, a.centre, b.centre)
    gap = a.radius @ b.radius
    is_scores = all(context.graph.nodes[index].op != "softmax" for index in node.inputs)
    is_cheap = node.size * context.fan_in(node) ** 3 <= _MOST_ELLIPSOID_WORK
    if is_scores and is_cheap and min(map(len, shapes)) > 1:
        unnamed = a.rest @ (b.reach + b.rest) + a.reach @ b.rest
        gap = np.fmin(gap, _over_ellipsoids(symbols, a, b) + unnamed)
    size: Any = a.magnitude @ b.magnitude
    margin = np.asarray(context.margin(node, size, size, context.fan_in(node)))
    margin = margin + 3 * context.own_error(node) * size
    rest = gap + a.rest @ abs(b.centre) + abs(a.centre) @ b.rest + margin
    spread = abs(a.box.middle) @ b.box.radius + a.box.radius @ b.box.magnitude
    box = Box.around(a.box.middle @ b.box.middle, spread + margin)
    return symbols.named(symbols.form(a.centre @ b.centre, terms, reach, rest, box))


def softmax_form(context: Context, symbols: Symbols, node: Node, x: Form) -> Form:
    """Gives the exp of the log-softmax's tangent, put back on the plane where rows sum to 1.

    That cancels whatever a row's logarithms have in common, the tangent's remainder included.
    """
    axis, error = node.attrs["axis"], 4 * context.own_error(node)

    def total(values: Any) -> Any:
        return values.sum(axis, keepdims=True)

    def to_front(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: np.moveaxis(leaf, axis, 0), tree)

    def to_place(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: np.moveaxis(leaf, 0, axis), tree)

    logs = to_place(_exponentials.log_softmax_of(to_front(x.centre)))
    shares, shapes, radius = np.exp(logs), [node.shape], x.reach + x.rest
    ones = np.ones(node.shape)
    centring_fn = functools.partial(_centred, axis=axis)
    _, swing = mapped(centring_fn, [x.terms], shapes, ones, shares, ones)
    swing = swing * (1 + symbols.rounding.of_bounds(BLOCK + len(x.terms)))
    swing += x.rest + total(shares * x.rest) + error * (radius + total(shares * radius))
    tangent = to_place(_exponentials.tangent_at(*to_front((logs, radius, swing))))
    near = Box(*(logs + end for end in tangent.remainder)).widened(swing + tangent.error)
    within = near.within(to_place(_exponentials.log_range(to_front(x.box))))
    slopes, gaps = _exponentials.exp_band(within)

    # Each output is `level + slopes * (its score's move + a move common to the row)`, within `gap`.
    level = slopes * logs + gaps.middle
    common = total(shares * radius) + abs(tangent.remainder.lower) + tangent.remainder.upper
    size = slopes * (abs(logs) + radius + common) + gaps.magnitude
    gap = gaps.radius + slopes * (tangent.error + x.rest) + error * size
    weights = slopes / total(slopes)
    terms, reach = mapped(centring_fn, [x.terms], shapes, slopes, ones, weights)
    named = np.where(gap > 0.01 * reach / len(to_front(reach)) ** 0.5, gap, 0)
    fresh, more = mapped(centring_fn, [symbols.fresh(named)], shapes, ones, ones, weights)
    rest = gap - named + weights * total(gap - named)
    rest += error * (size + gap + weights * (1 + total(size + gap)))

    range_ = _exponentials.exp_range(within)
    rows = jax.tree.map(lambda end: np.expand_dims(end, axis + 1), to_front(x.box))
    runtime = _exponentials.softmax_error(rows, range_, symbols.rounding.model_unit)
    centre = level - weights * (total(level) - 1)
    return symbols.form(
        centre, terms | fresh, reach + more, rest + runtime, range_.widened(runtime)
    )


def _over_ellipsoids(symbols: Symbols, a: Form, b: Form) -> Any:
    """Bounds the product of two deviations by way of an ellipsoid around each row and column.

    Interval arithmetic lets all entries of a row be extreme at once, which they seldom can. With
    the shapes `A` and `B`, the product is at most the root of the largest eigenvalue of `A B`, and
    that eigenvalue to the power `m` at most the trace of `(A B)^m`.
    """
    left, left_size = _ellipsoids(symbols, a, axis=-1)
    right, right_size = _ellipsoids(symbols, b, axis=-2)
    power = left[..., :, None, :, :] @ right[..., None, :, :, :]
    for _ in range(_SQUARINGS):
        power = power @ power
    # Both have a trace of 1, so no product of them has a Frobenius norm above that.
    count, exponent = power.shape[-1], 2**_SQUARINGS
    trace = np.einsum("...ii", power) + 4 * exponent * count * symbols.rounding.of_bounds(count)
    sizes = np.sqrt(left_size)[..., :, None] * np.sqrt(right_size)[..., None, :]
    return trace ** (0.5 / exponent) * sizes * (1 + symbols.rounding.of_bounds(32))


def _ellipsoids(symbols: Symbols, form: Form, *, axis: int) -> tuple[Any, Any]:
    """Gives the shape, with a trace of 1, and the scale of an ellipsoid around each vector.

    For any positive `w`, Cauchy and Schwarz put a sum of `g * symbol` inside the ellipsoid whose
    shape is `sum(w) * sum(g g' / w)`. The lengths of the `g` give the smallest trace.
    """
    parts = [_moments(block, axis=axis) for block in form.terms.values()]
    shapes, lengths = (sum(map(np.asarray, each)) for each in zip(*parts, strict=True))
    shapes = shapes / 2 + np.swapaxes(shapes, -1, -2) / 2
    error = 2 * symbols.rounding.of_bounds(BLOCK + len(parts) + shapes.shape[-1])
    padding = error * np.einsum("...ii", shapes) + symbols.rounding.floor
    shapes = shapes + padding[..., None, None] * np.eye(shapes.shape[-1])
    traces = np.einsum("...ii", shapes)
    return shapes / traces[..., None, None], traces * lengths * (1 + error)


@functools.partial(jax.jit, static_argnames="axis")
def _moments(block: Float[Array, " block *shape"], *, axis: int) -> tuple[Array, Array]:
    vectors = jnp.moveaxis(block, (axis, 0), (-2, -1))
    lengths = jnp.sqrt(jnp.square(vectors).sum(-2, keepdims=True)) + 1e-100
    shapes = OPS["matmul"].evaluate(vectors / lengths, jnp.swapaxes(vectors, -1, -2))
    return shapes, lengths.sum((-2, -1))


@blockwise()
def _tangent(terms: Sequence[Array], a: Array, b: Array) -> Array:
    return OPS["matmul"].evaluate(terms[0], b) + OPS["matmul"].evaluate(a, terms[1])


@blockwise("axis")
def _centred(
    terms: Sequence[Array], scales: Array, inner: Array, outer: Array, *, axis: int
) -> Array:
    scaled = scales * terms[0]
    return scaled - outer * (inner * scaled).sum(axis, keepdims=True)
