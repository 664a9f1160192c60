"""The arrays that the compiled passes work on."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

BLOCK = 8
"""Neurons that share one list of sources, so that each value fetched serves eight products."""

UNIT = 2.0**-24
"""The unit roundoff of float32."""

SIGMOID = 2.0
"""Stands for that activation among the leaks, which lie from -1 to 1."""

LOWER, UPPER, SIDE, SHARE, PULL = range(5)
"""The rows of `States`, and the first of those that each loose neuron has in `Work.fields`."""

NUM_STATES = 5
MOVE, MEAN, SQUARES = 2, 4, 6
"""How far behind a share or a pull its next move stands, and the moments of its gradient."""

(
    WEIGHT,  # on the neuron's output
    SLOPE,
    INTERCEPT,
    LEVER,  # of the share on the slope, times the weight
    TOUCH,  # where the line meets a sigmoid
    AT_LOWER,  # a sigmoid's values over its range
    AT_UPPER,
    AT_MIDDLE,
    MOST_BELOW,  # the steepest useful lines around a sigmoid
    MOST_ABOVE,
    NUM_FIELDS,
) = range(PULL + SQUARES + 1, PULL + SQUARES + 12)

States = Float[np.ndarray, "domains 5 loose"]
"""Parts of the box, and how far their bounds have been tuned. For each loose neuron:

- `LOWER`, `UPPER`: its range.
- `SIDE`: 1 where a split has set the upper end, -1 for the lower end, and otherwise 0.
- `SHARE`: how far its line's slope is from the least to the most; NaN for the default.
- `PULL`: the multiplier of its split.
"""


class Layer(NamedTuple):
    """Neurons `activation(weights @ values + biases)`, the weights as compressed sparse rows.

    Values are numbered from the inputs on. A row may name one twice, so that each of the model's
    own terms is there.

    Attributes:
        starts: Of each neuron's terms.
        sources: The value that each term reads.
        weights: Of each term.
        biases: Of each neuron.
        bases: Bound the sum of the sizes of the terms that make up each bias.
        leak: The activation's slope below 0, or `SIGMOID`. Above 0 the slope is 1.
        roundings: That the model makes on a term's way, besides those of the sum.
        least_terms: How many terms the model rounds even where their sources are zero.
        gain: The most that the model scales up what it loses to a flushed denormal on the way.
    """

    starts: Int[np.ndarray, " neurons+1"]
    sources: Int[np.ndarray, " terms"]
    weights: Float[np.ndarray, " terms"]
    biases: Float[np.ndarray, " neurons"]
    bases: Float[np.ndarray, " neurons"]
    leak: float
    roundings: int
    least_terms: int
    gain: float


class Blocks(NamedTuple):
    """The inputs and the neurons that are not always zero, each in a slot, by blocks of slots.

    Attributes:
        starts: Of each block's entries.
        sources: The slot that each entry reads.
        weights: Of each entry, on the neurons of its block.
        readers: How many entries read each slot, or more.
        biases: By slot, as are the next four.
        errors: Bound how far the model's rounding moves a neuron.
        sizes: Bound the sum of the sizes of its terms.
        gains: The slope of a neuron that is linear over the region; a loose one's leak.
        loose: Its place among the loose neurons, or -1.
        depths: The layer of each block.
        box: The ends of the inputs, which fill the first blocks.
    """

    starts: Int[np.ndarray, " blocks+1"]
    sources: Int[np.ndarray, " entries"]
    weights: Float[np.ndarray, "entries block"]
    readers: Int[np.ndarray, " slots"]
    biases: Float[np.ndarray, " slots"]
    errors: Float[np.ndarray, " slots"]
    sizes: Float[np.ndarray, " slots"]
    gains: Float[np.ndarray, " slots"]
    loose: Int[np.ndarray, " slots"]
    depths: Int[np.ndarray, " blocks"]
    box: Float[np.ndarray, "2 inputs"]


class Queries(NamedTuple):
    """Lower bounds to find, each on `sign * neuron` before its activation.

    Attributes:
        slots: Of those neurons.
        signs: 1 or -1.
        states: One for each query, which is tuned in place; or one for all, which is only read.
        bounds: The answers; -inf where arithmetic failed.
        picks: If there is a state for each, the loose neuron whose line loses most, or -1.
        corners: Unless it has no rows, the input at which each last linear bound is least.
    """

    slots: Int[np.ndarray, " queries"]
    signs: Float[np.ndarray, " queries"]
    states: States
    bounds: Float[np.ndarray, " queries"]
    picks: Int[np.ndarray, " queries"]
    corners: Float[np.ndarray, "queries inputs"]


class Ascent(NamedTuple):
    """The steps of Adam on the slopes and the multipliers.

    Attributes:
        num_steps: With none, the bound is CROWN's.
        share_rate: The first step on a slope, as a share of its range.
        pull_rate: That on a multiplier, over the size of the weights around it.
        decay: Of both rates, at each step.
        ambition: As in Polyak's rule, a step that promises more than this many times what the
            bound is away from 0 would overshoot, and is cut short.
        momentum: Of the gradients.
        stops_at_zero: Whether any bound above 0 will do.
    """

    num_steps: int = 0
    share_rate: float = 0.5
    pull_rate: float = 0.5
    decay: float = 0.85
    ambition: float = 3.0
    momentum: float = 0.5
    stops_at_zero: bool = True


class Work(NamedTuple):
    """One thread's memory.

    Attributes:
        values: For each slot: the weight on it on the way back, and its value on the way forward.
        fields: `NUM_FIELDS` rows for each loose neuron.
        scales: For each layer, the sum of the squares of its weights, and their number.
        totals: The bound so far, and the best one.
        lanes: Two rows that hand numbers to vectors, and back.
        marks: Of the blocks that the queries depend on: 1, or 2 if one of them is about it.
        is_split: Whether each loose neuron has a side in any lane.
    """

    values: Float[np.ndarray, "slots lanes"]
    fields: Float[np.ndarray, "fields lanes"]
    scales: Float[np.ndarray, "2*layers lanes"]
    totals: Float[np.ndarray, "2 lanes"]
    lanes: Float[np.ndarray, "2 lanes"]
    marks: Int[np.ndarray, " blocks"]
    is_split: Int[np.ndarray, " loose"]
