"""The steps of the search for a chain of dense layers. They run in NumPy, or under `jit`."""

import itertools
from typing import Any

from jaxtyping import Array, Float

from jaxtrust.bounds import Box, Chain, ChainBounds, namespace, spread, times
from jaxtrust.verify._plan import Plan
from jaxtrust.verify._reports import (
    Ball,
    Domain,
    Report,
    direct_weights,
    first_mix,
    indirect_weights,
)


def bound_chain(chain: Chain, domains: Domain, ball: Ball, *, plan: Plan) -> Report:
    """Bounds each domain of a batch."""
    xp, goal = namespace(domains.sides), domains.goal
    bounds = sweep_chain(chain, domains.ranges, ball, plan)
    singly = bounds.bound(goal)
    start = domains.tuning._replace(mix=first_mix(domains.tuning.mix, singly.lower))
    tuning, found = bounds.tune(goal, start, domains.sides.astype(start.mix.dtype), plan.num_steps)
    passes = ((each.lower, each.over_box, each.rows[0]) for each in (singly, found))
    lower, over_box, rows = (xp.concatenate(each, axis=1) for each in zip(*passes, strict=True))
    scores = _score(bounds, [each[:, 0] for each in found.rows])
    return Report(lower, over_box, rows, ranges_of(bounds), bounds.boxes[-1], tuning, *scores)


def sweep_chain(chain: Chain, ranges: Box, ball: Ball, plan: Plan) -> ChainBounds:
    """Works out the ranges of a batch, within the given ones."""
    ends = itertools.accumulate((layer.weights.shape[0] for layer in chain.layers), initial=0)
    known = [Box(*(end[:, a:b] for end in ranges)) for a, b in itertools.pairwise(ends)]
    return ChainBounds(
        chain, known, ball, plan.rounding, num_lines=plan.num_lines, width=plan.width
    )


def ranges_of(bounds: ChainBounds) -> Box:
    """Gives the ranges of the splittable entries, side by side."""
    xp = namespace(bounds.boxes[0].lower)
    return Box(*(xp.concatenate(ends, axis=1) for ends in zip(*bounds.boxes[:-1], strict=True)))


def run_chain(chain: Chain, x: Float[Array, "batch inputs"], leaks: Array) -> tuple[Array, Any]:
    """Does as `run_graph`."""
    logits, derivatives = chain.run(x)

    def pull_back(rows: Array) -> Array:
        for layer, derivative in zip(chain.layers[:0:-1], derivatives[::-1], strict=True):
            leaky = namespace(x).where(derivative == 0, leaks[:, None], derivative)
            rows = times(rows, layer.transposed) * leaky
        return times(rows, chain.layers[0].transposed)

    return logits, pull_back


def _score(bounds: ChainBounds, rows: list[Array]) -> tuple[Array, Array, Array]:
    xp, nothing = namespace(rows[0]), 0 * rows[0]
    weights, scores = [direct_weights(row) for row in rows[1:]], list[Array]()
    for index in reversed(range(len(weights))):
        scores.insert(0, bounds.activations[index].gaps * weights[index])
        if index in bounds.tightenings:
            entries, found = bounds.tightenings[index]
            score, *box = (
                xp.take_along_axis(each, entries, axis=1)
                for each in (scores[0], *bounds.boxes[index + 1])
            )
            worth = indirect_weights(score, Box(*box))[:, :, None]
            for earlier, arrived in enumerate(found.rows[1:]):
                weights[earlier] = weights[earlier] + (worth * xp.maximum(-arrived, 0)).sum(1)
    totals, by_input = xp.concatenate([nothing, *scores], axis=1), nothing
    if bounds.inputs is not None and scores:
        spreads = xp.concatenate(bounds.spreads[:-1], axis=2)
        shares = totals[:, nothing.shape[1] :] / (spreads.sum(1) + 1e-30)
        by_input = spread((spreads * shares[:, None]).sum(2), bounds.inputs, nothing.shape[1], 0)
    cuts: Any = [each.enclosure.cuts for each in bounds.activations]
    return totals, xp.concatenate([nothing, *(each[0] for each in cuts)], axis=1), by_input
