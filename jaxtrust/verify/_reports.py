"""What the search hands to a kernel, and what it gets back. All have a leading batch axis."""

from typing import Any, NamedTuple

from jaxtyping import Array, Float, Int

from jaxtrust.bounds import Box, Goal, Tuning, namespace

Ball = tuple[Float[Array, " *shape"], Float[Array, ""]] | None

_INDIRECT = 1.1
_FROM_BELOW = 0.001


class Domain(NamedTuple):
    """Part of one case: the inputs that keep every splittable entry within `ranges`.

    Attributes:
        ranges: What is known of those entries, and what splits have imposed on them.
        sides: 1 where a split has set the upper end, and -1 the lower.
        tuning: Where the parent's ascent ended.
        goal: The case's comparisons.
    """

    ranges: Box
    sides: Int[Array, "*batch splittable"]
    tuning: Tuning
    goal: Goal


class Report(NamedTuple):
    """The bounds of a domain. A pass is that of each row of the goal, and last of their best mix.

    Attributes:
        bounds: Of each pass.
        over_box: The same over the domain's box, whatever ball cuts it.
        input_rows: Each pass's linear bound has these slopes.
        ranges: Of the splittable entries.
        logits: Their range.
        tuning: The best found.
        scores: DeepSplit's, of each splittable entry as a neuron.
        cuts: Where each is best split.
        input_scores: What each input's range costs by way of the neurons' ranges.
    """

    bounds: Float[Array, "*batch passes"]
    over_box: Float[Array, "*batch passes"]
    input_rows: Float[Array, "*batch passes inputs"]
    ranges: Box
    logits: Box
    tuning: Tuning
    scores: Float[Array, "*batch splittable"]
    cuts: Float[Array, "*batch splittable"]
    input_scores: Float[Array, "*batch inputs"]


def first_mix(mix: Array, bounds: Array) -> Array:
    """Gives the parent's mix, or else the best single row."""
    xp = namespace(mix)
    is_best = (
        xp.arange(mix.shape[-1]).reshape(*(1,) * (mix.ndim - 1), -1) == bounds.argmax(-1)[..., None]
    )
    return xp.where(xp.isnan(mix), is_best, mix).astype(mix.dtype)


def direct_weights(rows: Any) -> Any:
    """Gives what a unit of gap at each neuron costs the bound that has these rows.

    A gap that is met from below counts for less, since tuning wins part of it back. A neuron that
    the bound does not use must still come before none at all.
    """
    return namespace(rows).where(rows < 0, -rows, _FROM_BELOW * rows) + 1e-20


def indirect_weights(scores: Any, box: Box) -> Any:
    """Gives what a unit of slack in the lower, then the upper bound of some neurons costs."""
    xp = namespace(scores)
    reaches = abs(xp.concatenate(box, axis=-1))
    reaches = reaches + 0.01 * reaches.max(-1, keepdims=True) + 1e-30
    return _INDIRECT * xp.concatenate([scores, scores], axis=-1) / reaches
