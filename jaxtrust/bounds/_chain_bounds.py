"""The bounds of `_sweeping` and `_tuning` for a `Chain`, on a batch, in NumPy or under `jit`."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from jaxtrust.bounds._arrays import namespace, spread, top_indices
from jaxtrust.bounds._ascent import Goal, Trial, Tuning, ascend
from jaxtrust.bounds._chain import Chain, Link, Matrices, times
from jaxtrust.bounds._relaxations import Box, Enclosure
from jaxtrust.bounds._rounding import Rounding
from jaxtrust.bounds._rules import RULES

Rows = Float[Array, "batch rows size"]
Entries = Float[Array, "batch size"]

_CACHED_ENTRIES = 2**16


class Activation(NamedTuple):
    """What is known of one activation: each output lies between `slopes * z + intercepts`.

    Attributes:
        slopes: Below and above.
        intercepts: The same, rounding included.
        offsets: The intercepts for `v @ weights` in place of `z`.
        enclosure: Without rounding.
        gaps: As in `Slack`.
    """

    slopes: tuple[Entries, Entries]
    intercepts: Box
    offsets: Box
    enclosure: Enclosure
    gaps: Entries


class Pass(NamedTuple):
    """A backward pass, as in `Bound`. `rows` are those at the input, then at each activation."""

    lower: Float[Array, "batch rows"]
    over_box: Float[Array, "batch rows"]
    rows: list[Rows]


class ChainBounds:
    """Works out all ranges of a batch of domains, and then bounds goals on them.

    Attributes:
        boxes: Of the input, then of each layer's output before its activation.
        activations: One a layer but the last.
        spreads: With forward bounds, how much each of the `inputs` moves each layer's outputs.
        inputs: Those that forward bounds follow.
        tightenings: By layer, the entries that got a backward pass, and that pass.
    """

    def __init__(
        self,
        chain: Chain,
        known: Sequence[Box],
        ball: tuple[Array, Array] | None,
        rounding: Rounding,
        *,
        num_lines: int,
        width: int,
    ) -> None:
        self._chain, self._ball, self._rounding = chain, ball, rounding
        self._xp, self._errors = namespace(known[0].lower), list[Entries]()
        self._longest = max(max(layer.weights.shape) for layer in chain.layers)
        self._summing = rounding.of_bounds(self._longest + 8 * len(chain.layers) + 8)
        self.boxes, self.activations, self.spreads = [known[0]], list[Activation](), list[Rows]()
        self.inputs: Any = None
        self.tightenings: dict[int, tuple[Int[Array, "batch width"], Pass]] = {}
        self._region = known[0].widened(self._summing * rounding.guarded(known[0].magnitude))
        values, lines = known[0], self._input_lines(num_lines) if num_lines else None
        for index, (layer, link) in enumerate(zip(chain.layers, chain.links, strict=True)):
            box = self._interval(layer, link, values)
            box = box.within(known[index + 1]) if link.activation else box
            if lines is not None:
                lines = self._lines_through_layer(layer, link, lines)
                box = box.within(self._range_of(lines))
            if link.activation and width and (index or ball is not None):
                box = self._tighten(index, box, width)
            self.boxes.append(box)
            if link.activation:
                values = self._activate(layer, link, box)
                lines = None if lines is None else self._lines_through_activation(lines)

    def bound(self, goal: Goal) -> Pass:
        """Bounds each of the goal's functions."""
        last = self._chain.layers[-1]
        constant = (goal.rows * last.bias[None, None]).sum(2) - self._eased(goal)
        constant -= (abs(goal.rows) * self._errors[-1][:, None]).sum(2)
        return self._backward(len(self.activations), times(goal.rows, last.transposed), constant)

    def tune(
        self, goal: Goal, start: Tuning, sides: Entries, num_steps: int
    ) -> tuple[Tuning, Pass]:
        """Does as the function `tune`."""
        xp, tuned = self._xp, _Tuned(self, goal, sides)
        start = start._replace(
            slopes=xp.where(xp.isnan(start.slopes), tuned.preferred, start.slopes)
        )
        best = ascend(tuned.trial, start, num_steps, aims_at_zero=True)
        return best, tuned.backward(best)[0]

    def _interval(self, layer: Matrices, link: Link, values: Box) -> Box:
        xp, rounding, sizes = self._xp, self._rounding, self._rounding.guarded(values.magnitude)
        middle = times(values.middle, layer.weights) + layer.bias[None]
        reach = times(values.radius, layer.absolute)
        size = (
            times(sizes, layer.absolute if layer.sizes is None else layer.sizes) + layer.base[None]
        )
        # A sparse product would skip an input that has overflowed, and the model's does not.
        size = rounding.guarded(size + 0 * sizes.max(1, keepdims=True))
        error = rounding.of_bounds(link.longest_sum) * size + link.longest_sum * rounding.floor
        if link.roundings is not None:
            count, extra = layer.num_terms[None], rounding.of_model(0, size, size) / 6
            if link.sees_zeros:
                count = xp.minimum(count, (sizes != 0).sum(1, keepdims=True, dtype=size.dtype))
            total = xp.minimum(size, abs(middle) + reach + layer.base[None] + error)
            early = link.roundings * (1 + 4 * link.roundings * rounding.model_unit) * extra
            error = error + early + rounding.of_model(count, size + early, total + early)
        self._errors.append(error)
        return values if link.roundings is None else Box.around(middle, reach + error)

    def _enclose(self, link: Link, box: Box) -> tuple[Any, Enclosure, Entries]:
        assert link.activation is not None
        rule: Any = RULES[link.activation.op]
        enclosure = rule.enclose(Box(box.lower[None], box.upper[None]), **link.activation.attrs)
        below, above = enclosure.below, enclosure.above
        gaps = (
            (above.slopes - below.slopes)[0] * enclosure.cuts[0] + above.intercept - below.intercept
        )
        noise = 16 * self._rounding.of_bounds(0) * enclosure.box.magnitude + 1e-30
        return rule, enclosure, self._xp.where(gaps > noise, gaps, 0)

    def _activate(self, layer: Matrices, link: Link, box: Box) -> Box:
        xp, rounding, error = self._xp, self._rounding, self._errors[-1]
        rule, enclosure, gaps = self._enclose(link, box)
        slopes = enclosure.below.slopes[0], enclosure.above.slopes[0]
        steepest = xp.maximum(abs(slopes[0]), abs(slopes[1]))
        if enclosure.options:
            first, second = (abs(pair[0].slopes[0]) for pair in enclosure.options[:2])
            steepest = xp.maximum(steepest, xp.maximum(first, second))
        size = steepest * (box.magnitude + abs(layer.bias)[None] + error) + enclosure.box.magnitude
        theirs = rule.error * rounding.model_unit + (
            0 if rule.exact else rounding.of_model(1, size, size)
        )
        margin = 2 * self._summing * rounding.guarded(size) + theirs + 4 * rounding.floor
        intercepts = Box(enclosure.below.intercept, enclosure.above.intercept).widened(margin)
        offsets = Box(
            intercepts.lower + slopes[0] * layer.bias[None] - abs(slopes[0]) * error,
            intercepts.upper + slopes[1] * layer.bias[None] + abs(slopes[1]) * error,
        )
        self.activations.append(Activation(slopes, intercepts, offsets, enclosure, gaps))
        # An error that is not finite means overflow, which the activation must not hide.
        return enclosure.box.widened(0 * error if rule.exact else margin)

    def _tighten(self, index: int, box: Box, width: int) -> Box:
        gaps = self._enclose(self._chain.links[index], box)[2]
        if self._xp is not np:
            return box.within(self._bound_entries(index, gaps, width, slice(None)))
        counts = np.minimum((gaps > 0).sum(1), width)
        if self.inputs is None:  # then the scores need the whole batch's pass
            found = counts.any() and self._bound_entries(index, gaps, counts.max(), slice(None))
            return box.within(found) if found else box
        # Domains with about as many loose neurons go together, in groups that fit the cache.
        order, box = np.argsort(-counts)[: np.count_nonzero(counts)], Box(*map(np.array, box))  # type: ignore[arg-type]
        while len(order):
            size = max(1, _CACHED_ENTRIES // (2 * counts[order[0]] * self._longest))
            group, order = order[:size], order[size:]
            found = self._bound_entries(index, gaps[group], counts[group[0]], group)
            for end, ends in zip(box, found.within(Box(*(end[group] for end in box))), strict=True):
                end[group] = ends
        return box

    def _bound_entries(self, index: int, gaps: Entries, width: int, group: Any) -> Box:
        """Gives ranges for the loosest of a layer's outputs, in some of the domains."""
        xp, layer, entries = self._xp, self._chain.layers[index], top_indices(gaps, width)
        picked = layer.transposed[entries.ravel()]
        picked = picked.toarray() if hasattr(picked, "nnz") else picked
        rows, bias = picked.reshape(*entries.shape, -1), layer.bias[entries]
        error = xp.take_along_axis(self._errors[index][group], entries, axis=1)
        constant = xp.concatenate([bias - error, -bias - error], axis=1)
        found = self._backward(index, xp.concatenate([rows, -rows], axis=1), constant, group)
        if self.inputs is None:
            self.tightenings[index] = entries, found
        lower, negated = (
            spread(x, entries, gaps.shape[1], -np.inf) for x in xp.split(found.lower, 2, 1)
        )
        return Box(lower, -negated)

    def _backward(self, count: int, rows: Rows, constant: Array, group: Any = slice(None)) -> Pass:
        """Carries rows on the output of activation `count - 1`, or on the input, to the input."""
        arrived = []
        for index in reversed(range(count)):
            (below, above), _, offsets, *_ = self.activations[index]
            arrived.append(rows)
            rising = self._xp.maximum(rows, 0)
            falling = rows - rising
            constant = constant + _dots(rising, offsets.lower[group], falling, offsets.upper[group])
            rising *= below[group][:, None]
            falling *= above[group][:, None]
            rising += falling
            rows = times(rising, self._chain.layers[index].transposed)
        return Pass(*self._least(rows, constant, group), [rows, *arrived[::-1]])

    def _least(self, rows: Rows, constant: Array, group: Any = slice(None)) -> tuple[Array, Array]:
        xp, floor = self._xp, self._rounding.floor
        rising = xp.maximum(rows, 0)
        constant = constant - floor * (self._chain.multiply_adds + 1)
        lower = over_box = constant + _dots(
            rising, self._region.lower[group], rows - rising, self._region.upper[group]
        )
        if self._ball is not None:
            centre, radius = self._ball[0].reshape(1, 1, -1), self._ball[1]
            peak = abs(rows).max(2) + floor
            lengths = peak * xp.sqrt(xp.square(rows / peak[..., None]).sum(2) + floor)
            at_centre = (rows * centre - self._summing * abs(rows * centre)).sum(2)
            lower = xp.maximum(lower, constant + at_centre - lengths * radius * (1 + self._summing))
        lower, over_box = (xp.where(xp.isfinite(each), each, -np.inf) for each in (lower, over_box))
        return lower, over_box

    def _eased(self, goal: Goal) -> Array:
        """Gives the goal's limits, raised by the rounding of its rows and of sums of them."""
        reach = self.boxes[-1].magnitude + abs(self._chain.layers[-1].bias)[None] + self._errors[-1]
        sizes = (abs(goal.rows) * reach[:, None]).sum(2) + abs(goal.limits)
        return goal.limits + (self._summing + self._rounding.of_bounds(sizes.shape[1])) * sizes

    def _input_lines(self, count: int) -> Box:
        """Lines are a lower and an upper affine function, with terms as in `Lines`."""
        xp, box = self._xp, self._region
        self.inputs = top_indices(box.radius, count)
        picks = self.inputs[:, :, None] == xp.arange(box.lower.shape[1])[None, None]
        slopes, is_followed = picks * box.radius[:, None], picks.any(1)
        constants = (xp.where(is_followed, box.middle, end)[:, None] for end in box)
        return Box(*(xp.concatenate([slopes, each], axis=1) for each in constants))

    def _lines_through_layer(self, layer: Matrices, link: Link, lines: Box) -> Box:
        error = self._rounding.of_bounds(link.longest_sum + 8) * 4 * lines.magnitude.sum(1)
        middle = _plus(times(lines.middle, layer.weights), layer.bias[None])
        radius = _plus(times(_plus(lines.radius, error), layer.absolute), self._errors[-1])
        return Box.around(middle, radius)

    def _range_of(self, lines: Box) -> Box:
        lower, upper = abs(lines.lower), abs(lines.upper)
        self.spreads.append((lower + upper)[:, :-1])
        error = self._rounding.of_bounds(lower.shape[1]) * (lower + upper).sum(1)
        least = lines.lower[:, -1] - lower[:, :-1].sum(1)
        return Box(least, lines.upper[:, -1] + upper[:, :-1].sum(1)).widened(error)

    def _lines_through_activation(self, lines: Box) -> Box:
        xp, (slopes, intercepts, *_) = self._xp, self.activations[-1]
        error = 2 * self._rounding.of_bounds(0) * lines.magnitude.sum(1)
        below, above = (each[:, None] for each in slopes)
        lower = below * xp.where(below >= 0, lines.lower, lines.upper)
        upper = above * xp.where(above >= 0, lines.upper, lines.lower)
        return Box(
            _plus(lower, intercepts.lower - abs(slopes[0]) * error),
            _plus(upper, intercepts.upper + abs(slopes[1]) * error),
        )


class _Tuned:
    """One mix of a goal's rows as a function of its tuning, on all neurons side by side."""

    def __init__(self, bounds: ChainBounds, goal: Goal, sides: Entries) -> None:
        xp, acts, layers = bounds._xp, bounds.activations, bounds._chain.layers
        self._bounds, self._goal, self._limits = bounds, goal, bounds._eased(goal)
        self._num_inputs = bounds.boxes[0].lower.shape[1]
        ends = itertools.accumulate((act.gaps.shape[1] for act in acts), initial=0)
        self._parts = [slice(*pair) for pair in itertools.pairwise(ends)]
        self._tunable = [at for at, act in enumerate(acts) if act.enclosure.options]
        self._empty = sides[:, :0]
        options: Any = [acts[at].enclosure.options for at in self._tunable]
        self._first, second = (self._join([o[n][0].slopes[0] for o in options]) for n in (0, 1))
        self._rise, self.preferred = second - self._first, self._join([o[2] for o in options])
        self._intercepts = [self._join([act.intercepts[n] for act in acts]) for n in (0, 1)]
        self._bias = self._join(
            [xp.broadcast_to(x.bias, a.gaps.shape) for x, a in zip(layers, acts, strict=False)]
        )
        self._errors, self._sides = self._join(bounds._errors[:-1]), sides[:, self._num_inputs :]
        box = Box(*(self._join([each[n] for each in bounds.boxes[1:-1]]) for n in (0, 1)))
        slack = self._sides * 2 * bounds._summing * (box.magnitude + abs(self._bias) + self._errors)
        self._ends = xp.where(self._sides > 0, box.upper, box.lower) + slack

    def backward(self, tuning: Tuning) -> tuple[Pass, Entries, Entries, list[Entries], Entries]:
        """Gives the pass; its rows after and before the activations; its slopes and intercepts."""
        bounds, xp, layers = self._bounds, self._bounds._xp, self._bounds._chain.layers
        tuned, start = self._first + tuning.slopes * self._rise, 0
        belows = [act.slopes[0] for act in bounds.activations]
        for at in self._tunable:
            belows[at], start = (
                tuned[:, start : start + belows[at].shape[1]],
                start + belows[at].shape[1],
            )
        pulls = tuning.multipliers[:, self._num_inputs :] * self._sides
        row = (tuning.mix[:, :, None] * self._goal.rows).sum(1)
        constant = (row * layers[-1].bias[None] - abs(row) * bounds._errors[-1]).sum(1)
        row, afters, befores, slopes = times(row, layers[-1].transposed), [], [], []
        for at in reversed(range(len(belows))):
            afters.append(row)
            slopes.append(xp.where(row > 0, belows[at], bounds.activations[at].slopes[1]))
            befores.append(row * slopes[-1] + pulls[:, self._parts[at]])
            row = times(befores[-1], layers[at].transposed)
        after, before = self._join(afters[::-1]), self._join(befores[::-1])
        intercepts = xp.where(after > 0, *self._intercepts)
        terms = (
            after * intercepts
            + before * self._bias
            - abs(before) * self._errors
            - pulls * self._ends
        )
        # A sum a layer, as `summing` assumes.
        constant += sum(terms[:, part].sum(1) for part in self._parts)
        constant -= (tuning.mix * self._limits).sum(1)
        rows = [each[:, None] for each in (row, *afters[::-1])]
        found = Pass(*bounds._least(rows[0], constant[:, None]), rows)
        return found, after, before, slopes[::-1], intercepts

    def trial(self, tuning: Tuning) -> Trial:
        """The gradient comes from running the planes that the pass used, at its lowest input."""
        bounds, xp, layers = self._bounds, self._bounds._xp, self._bounds._chain.layers
        found, after, before, slopes, intercepts = self.backward(tuning)
        row, inner = found.rows[0][:, 0], []
        value = xp.where(row > 0, *bounds.boxes[0])
        if bounds._ball is not None:
            lengths = xp.sqrt(xp.square(row).sum(1, keepdims=True)) + 1e-30
            on_ball = bounds._ball[0].reshape(1, -1) - bounds._ball[1] * row / lengths
            value = xp.where(found.lower > found.over_box, on_ball, value)
        for layer, slope, part in zip(layers, slopes, self._parts, strict=False):
            inner.append(times(value, layer.weights) + layer.bias[None])
            value = slope * inner[-1] + intercepts[:, part]
        outputs, z = times(value, layers[-1].weights) + layers[-1].bias[None], self._join(inner)
        pressed, squares = xp.maximum(after, 0) * z, xp.square(before)
        if len(self._tunable) < len(self._parts):
            pressed = self._join([pressed[:, self._parts[at]] for at in self._tunable])
        gradients = Tuning(
            pressed * self._rise,
            self._join([xp.zeros_like(row), self._sides * (z - self._ends)]),
            (self._goal.rows * outputs[:, None]).sum(2) - self._limits,
        )
        scales = [
            xp.sqrt(squares[:, at].mean(1, keepdims=True)) + 0 * z[:, at] for at in self._parts
        ]
        return Trial(found.lower[:, 0], gradients, self._join([xp.zeros_like(row), *scales]))

    def _join(self, parts: Sequence[Entries]) -> Entries:
        return self._bounds._xp.concatenate(parts, axis=1) if parts else self._empty


def _dots(rows: Rows, vectors: Entries, other_rows: Rows, other_vectors: Entries) -> Array:
    if namespace(rows) is np:
        return (rows @ vectors[:, :, None] + other_rows @ other_vectors[:, :, None])[..., 0]
    return (rows * vectors[:, None] + other_rows * other_vectors[:, None]).sum(2)


def _plus(terms: Rows, constant: Entries) -> Rows:
    return namespace(terms).concatenate([terms[:, :-1], terms[:, -1:] + constant[:, None]], axis=1)
