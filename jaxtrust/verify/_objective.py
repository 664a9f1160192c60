"""`Objective`: a network, the inputs to cover, and what safe means."""

from fractions import Fraction
from typing import Any

import numpy as np

from jaxtrust.core import InputError
from jaxtrust.core.data import to_numpy
from jaxtrust.models import Network, as_network, check_attackable
from jaxtrust.verify._cases import Case, InputBox, alternatives, cases_of
from jaxtrust.verify._formulas import Linear, as_formula


class Objective:
    """A property of a network: on all inputs in a box, its outputs keep to some constraints.

    Args:
        model: A `Network`, or anything that `jaxtrust.convert` takes.
        input_bounds: The lower and upper bound of each input, in the shape `(*input_shape, 2)`.
        logits: Whether the constraints speak of the values before a final softmax or sigmoid.

    Attributes:
        model: The converted network.

    >>> objective = Objective(lambda x: abs(x), [[-1, 1], [2, 3]])
    >>> out = objective.output_vars
    >>> objective.add_constraints((out[0] < 0.5) | (out[0] < out[1]))
    """

    model: Network
    _declarations: tuple[str, ...] = ()
    """Of the input and the output, if it comes from VNN-LIB 2.0."""

    def __init__(self, model: Any, input_bounds: Any, *, logits: bool = False) -> None:
        try:
            bounds = to_numpy(input_bounds).astype(np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"`input_bounds` must be an array of numbers ({error}).") from None
        shape = bounds.shape[:-1]
        network = as_network(model, lambda: np.moveaxis(bounds, -1, 0).astype(np.float32))
        if bounds.shape[-1:] != (2,) or shape not in (
            network.input_shape,
            (1, *network.input_shape),
        ):
            raise InputError(
                f"`input_bounds` must have the shape {(*network.input_shape, 2)}: a lower and an "
                f"upper bound for each input. Got {bounds.shape}."
            )
        ends = bounds.reshape(-1, 2).T
        if len(wrong := np.flatnonzero(~(np.isfinite(ends).all(axis=0) & (ends[0] <= ends[1])))):
            raise InputError(
                f"Input {wrong[0]} has the bounds {ends[:, wrong[0]].tolist()}. They must be "
                "finite, with the lower one first."
            )
        self._start(network, [InputBox(ends, np.zeros(ends.shape, int))], None, logits)

    @classmethod
    def _of(
        cls, network: Network, boxes: list[InputBox], cases: list[Case], logits: bool
    ) -> "Objective":
        objective = cls.__new__(cls)
        objective._start(network, boxes, cases, logits)
        return objective

    def _start(
        self, network: Network, boxes: list[InputBox], cases: list[Case] | None, logits: bool
    ) -> None:
        check_attackable(network)
        self.model, self._boxes, self._cases, self._logits = network, boxes, cases, logits
        self._target = target_of(network, logits)
        # A file may cut a box down by comparisons of several inputs.
        regions = (
            Case(box, tuple(c for c in comparisons if all(key < 0 for key, _ in c.terms)))
            for box, comparisons in ([Case(0, ())] if cases is None else cases)
        )
        self._regions = list(dict.fromkeys(regions))

    @property
    def output_vars(self) -> np.ndarray:
        """A variable for each output, flattened. Add them, scale them and compare them."""
        variables = np.empty(self.model.graph.nodes[self._target].size, object)
        for index in range(len(variables)):
            variables[index] = Linear({index: Fraction(1)})
        return variables

    def add_constraints(self, constraints: Any) -> None:
        """Adds to what safe means: these constraints, and all that were added before, must hold.

        Args:
            constraints: Linear comparisons of `output_vars` joined by `&` and `|`, or a list of
                such constraints.

        Raises:
            InputError: A constraint is not linear, or multiplies out to over 100,000 alternatives.
        """
        listed = constraints if isinstance(constraints, list | tuple) else [constraints]
        try:
            ways_to_fail = [way for each in listed for way in alternatives(~as_formula(each))]
        except RecursionError:
            raise InputError("The constraint is nested too deeply. Flatten it.") from None
        used = (variable for way in ways_to_fail for each in way for variable, _ in each.terms)
        if max(used, default=0) >= len(self.output_vars):
            raise InputError("A constraint uses the `output_vars` of another model.")
        new = [
            case
            for box, limits in self._regions
            for case in cases_of(box, ((*limits, *way) for way in ways_to_fail))
        ]
        self._cases = [*(self._cases or ()), *new] if listed else self._cases


def target_of(network: Network, logits: bool) -> int:
    """Gives the position of the node that a property speaks of."""
    return network.graph.logits if logits else len(network.graph.nodes) - 1


def advice_on(objective: Objective) -> tuple[str, ...]:
    """Gives a note if the property goes through a final softmax, which it may not need to."""
    graph = objective.model.graph
    head = {node.op for node in graph.nodes[graph.logits + 1 : objective._target + 1]}
    note = (
        "The property speaks of the outputs of a final softmax, whose bounds are looser and slower "
        "than those of the values before it. If it only compares outputs with each other, state it "
        "on those values, with `logits=True` or --logits: their order is that of the outputs."
    )
    return (note,) if head & {"softmax", "log_softmax"} else ()
