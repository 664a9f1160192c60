"""Carries affine forms through a network with attention, and gives what is left as a `Sketch`.

Attention is nearly linear over a small box, but needs the range of every query, key, value and
score. One forward pass gives them all, where backward passes would take two rows for each.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxtrust.bounds._affine import Affine, AffineMap
from jaxtrust.bounds._attention import product_form, softmax_form
from jaxtrust.bounds._context import Context
from jaxtrust.bounds._facts import Fact, derive
from jaxtrust.bounds._forms import BLOCK, Form, Symbols, blockwise, mapped
from jaxtrust.bounds._relaxations import Box
from jaxtrust.bounds._rounding import Rounding
from jaxtrust.bounds._sketch import Hinges, Linear, Sketch
from jaxtrust.bounds._stages import nonlinear_nodes, splittable
from jaxtrust.core import precision_scope
from jaxtrust.models import IDENTITIES, Graph, Network, Node

_VIEWS = (*IDENTITIES, "reshape", "transpose")
_MOST_HINGES = 1024
_LIVE_TENSORS = 3
"""About how many tensors of the largest size have their forms in memory at once."""


def suits_zonotopes(graph: Graph, memory: int = 2**30) -> bool:
    """Whether a graph has attention, and its forms fit in `memory` bytes."""
    nonlinear = set(nonlinear_nodes(graph))
    ops = {graph.nodes[position].op for position in nonlinear}
    if not ("matmul" in ops and ops & {"exp", "softmax"}) or jax.default_backend() == "tpu":
        return False
    sizes = np.array([node.size for node in graph.nodes]) * graph.computed
    has_symbols = [not position or position in nonlinear for position in range(len(sizes))]
    num_symbols = np.cumsum((sizes + BLOCK) * has_symbols, dtype=float)
    return bool(8 * _LIVE_TENSORS * (num_symbols * sizes).max() <= memory)


def sketch_of(model: Network, box: Box, should_stop: Callable[[], bool]) -> Sketch | None:
    """Gives the sketch over one box, or None if it was stopped or a value may overflow."""
    with precision_scope("float64"), np.errstate(all="ignore"):
        return _Pass(model).run(Box(*(end.astype(np.float64) for end in box)), should_stop)


class _Pass:
    def __init__(self, model: Network) -> None:
        self._model, self._rounding = model, Rounding("float64", model.dtype.name)
        self._context, self._symbols = Context(model, self._rounding), Symbols(self._rounding)
        self._hinges: list[Hinges] = []

    def run(self, box: Box, should_stop: Callable[[], bool]) -> Sketch | None:
        context, symbols, graph = self._context, self._symbols, self._model.graph
        # The first symbols are the inputs, in their order.
        radius: Any = box.radius + self._rounding.floor
        rest = self._rounding.of_bounds(0) * box.magnitude + self._rounding.floor
        forms = {0: symbols.form(box.middle, symbols.fresh(radius), radius, rest, box)}
        boxes = {0: box}
        last_uses = {i: at for at in context.positions for i in graph.nodes[at].inputs}
        for position in context.positions[1:]:
            sources = context.sources(graph.nodes[position])
            form = forms[position] = self._form(position, [forms[index] for index in sources])
            if should_stop() or not np.isfinite(self._rounding.guarded(form.magnitude)).all():
                return None
            boxes[position] = form.box
            forms = {at: each for at, each in forms.items() if last_uses.get(at, np.inf) > position}
        logits = self._linear(forms[graph.logits], np.arange(graph.nodes[graph.logits].size))
        ends = zip(*(boxes[at] for at in splittable(graph).positions), strict=True)
        ranges: Any = [np.concatenate([each.ravel() for each in end]) for end in ends]
        logit_box = Box(*(end.ravel() for end in boxes[graph.logits]))
        return Sketch.of(logits, logit_box, self._hinges, Box(*ranges), self._rounding)

    def _form(self, position: int, inputs: Sequence[Form]) -> Form:
        node = self._model.graph.nodes[position]
        if isinstance(self._context.rule(node), Affine):
            return self._affine(node, inputs)
        if node.op in _ATTENTION:
            return _ATTENTION[node.op](self._context, self._symbols, node, *inputs)
        return self._relu(node, *inputs) if node.op == "relu" else self._enclosed(position, inputs)

    def _affine(self, node: Node, inputs: Sequence[Form]) -> Form:
        fn = self._context.affine_map(node)
        # Without its inputs' positions, like nodes of all layers share one compilation.
        static = {"rule": fn.rule, "node": node._replace(inputs=())}
        shapes, parts = [each.centre.shape for each in inputs], [each.terms for each in inputs]
        terms, reach = mapped(functools.partial(_linear, **static), parts, shapes, fn.stored)
        if node.op in _VIEWS:
            (x,) = inputs
            centre, reach, rest, box = jax.tree.map(fn, (x.centre, x.reach, x.rest, x.box))
            return Form(centre, terms, reach, rest, box)
        points = [np.stack([each.centre, each.box.middle]) for each in inputs]
        spreads = [np.stack([each.rest, each.box.radius]) for each in inputs]
        sizes = [each.magnitude for each in inputs]
        found = jax.device_get(_affine_parts(fn.stored, points, spreads, sizes, **static))
        (centre, middle), (rest, radius), size = found
        total = np.minimum(abs(centre) + reach + rest, abs(middle) + radius)
        margin = self._context.margin(node, size, total, self._context.fan_in(node))
        box = Box.around(middle, radius + margin)
        return self._symbols.form(centre, terms, reach, rest + margin, box)

    def _relu(self, node: Node, x: Form) -> Form:
        """A ReLU is its chord's slope times its input, plus a gap from 0 to `heights`."""
        symbols, error = self._symbols, self._context.own_error(node)
        lower, upper = np.minimum(x.box.lower, 0), np.maximum(x.box.upper, 0)
        slopes = np.where(upper > 0, upper / (upper - lower), 0)
        heights = np.maximum(-slopes * lower, (1 - slopes) * upper) * (1 + error)
        entries = np.flatnonzero(heights / 2)
        if 0 < len(entries) <= _MOST_HINGES - sum(len(each.slopes) for each in self._hinges):
            places = symbols.num_blocks * BLOCK + np.arange(len(entries))
            parts = (each.ravel()[entries] for each in (lower, upper, slopes, heights))
            self._hinges.append(Hinges(self._linear(x, entries), places, *parts))
        terms, reach = mapped(_scaled, [x.terms], [node.shape], slopes)
        terms |= symbols.fresh(heights / 2)
        rest = slopes * x.rest + error * (slopes * x.magnitude + heights) + self._rounding.floor
        box = jax.tree.map(lambda end: np.maximum(end, 0), x.box)
        centre = slopes * x.centre + heights / 2
        return symbols.named(symbols.form(centre, terms, reach + heights / 2, rest, box))

    def _enclosed(self, position: int, inputs: Sequence[Form]) -> Form:
        """Any other op follows the mean of its two planes."""
        context, static = self._context, {"position": position, "rounding": self._rounding}
        node = context.graph.nodes[position]
        shapes, parts = [each.centre.shape for each in inputs], [each.terms for each in inputs]
        known = [(each.box, each.centre, each.rest, each.magnitude) for each in inputs]
        slopes, centre, rest, box = jax.device_get(_mean_plane(self._model, known, **static))
        linear_fn = functools.partial(_along_plane, **static)
        terms, reach = mapped(linear_fn, parts, shapes, self._model, slopes)
        rest = rest * (1 + context.own_error(node))
        return self._symbols.named(self._symbols.form(centre, terms, reach, rest, box))

    def _linear(self, form: Form, entries: np.ndarray) -> Linear:
        parts = (each.ravel()[entries] for each in (form.centre, form.rest, form.magnitude))
        return Linear(form.columns(entries, self._symbols.num_blocks), *parts)


_ATTENTION: dict[str, Callable[..., Form]] = {"matmul": product_form, "softmax": softmax_form}


@blockwise("rule", "node")
def _linear(terms: Sequence[Array], stored: Any, *, rule: Affine, node: Node) -> Array:
    return AffineMap(rule, node, stored).linear(*terms)


@blockwise()
def _scaled(terms: Sequence[Array], slopes: Array) -> Array:
    return slopes * terms[0]


@functools.partial(jax.jit, static_argnames=("rule", "node"))
def _affine_parts(
    stored: Any, points: Any, spreads: Any, sizes: Any, *, rule: Affine, node: Node
) -> tuple[Array, Array, Array]:
    fn = AffineMap(rule, node, stored)
    spread_fn = functools.partial(fn.absolute, with_offset=False)
    size = fn.absolute(*sizes, with_offset=True)
    return jax.vmap(fn)(*points), jax.vmap(spread_fn)(*spreads), size


@functools.partial(jax.jit, static_argnames=("position", "rounding"))
def _mean_plane(
    model: Network, known: Any, *, position: int, rounding: Rounding
) -> tuple[Array, Array, Array, Box]:
    """Gives the slopes, the new centre, how far the value may be from that plane, and its range."""
    context, node = Context(model, rounding), model.graph.nodes[position]
    boxes, centres, rests, sizes = zip(*known, strict=True)
    facts = {index: Fact(box) for index, box in zip(context.sources(node), boxes, strict=True)}
    box, offset, planes = derive(context, position, facts)
    assert offset is not None
    assert planes is not None
    slopes, tilts = planes[0] / 2 + planes[1] / 2, planes[1] / 2 - planes[0] / 2
    # The offsets already hold the stored operands' part.
    operands_fn = context.operands_fn(node, linear=True)
    tilted = [tilts * operands_fn(*end) for end in zip(*boxes, strict=True)]
    gaps = offset.widened(jnp.maximum(*tilted).sum(0))
    size = ((jnp.abs(slopes) + jnp.abs(tilts)) * operands_fn(*sizes)).sum(0) + gaps.magnitude
    rest = gaps.radius + (jnp.abs(slopes) * operands_fn(*rests)).sum(0)
    centre = (slopes * operands_fn(*centres)).sum(0) + gaps.middle
    return slopes, centre, rest + 2 * context.own_error(node) * size, box


@blockwise("position", "rounding")
def _along_plane(
    terms: Sequence[Array], model: Network, slopes: Array, *, position: int, rounding: Rounding
) -> Array:
    operands_fn = Context(model, rounding).operands_fn(model.graph.nodes[position], linear=True)
    return (slopes * operands_fn(*terms)).sum(0)
