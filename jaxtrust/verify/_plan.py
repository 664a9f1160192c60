"""Chooses the shape of the search from the structure of the problem."""

from typing import NamedTuple

import numpy as np

from jaxtrust.bounds import Chain, Rounding, nonlinear_nodes, splittable
from jaxtrust.core import on_accelerator, shrunk
from jaxtrust.verify._problem import Problem
from jaxtrust.verify._settings import Settings

_LINE_COUNTS = (2, 8, 32)
_NUM_STEPS = 6
_STEP_COST = 8e8
_DOMAIN_COST = 8e6
_ATTACK_COST = 4e6
_ELEMENT_COST = 30
"""An entrywise pass over a row costs about as much as this many multiply-adds an entry."""

_MOST_TRACED_DEPTH = 4
"""Backward passes from every layer take a time to trace that grows as the depth squared."""


class Plan(NamedTuple):
    """All that is static in a step.

    Attributes:
        rounding: The dtypes of the bounds and of the model.
        batch_size: Domains a step.
        num_lines: How many inputs forward bounds follow. With none, only neurons are split.
        width: How many neurons a layer get a backward pass in each domain.
        num_steps: Of gradient ascent on each domain's bound.
        num_starts: Of each round of the attack.
    """

    rounding: Rounding
    batch_size: int
    num_lines: int
    width: int
    num_steps: int
    num_starts: int


def choose_dtype(problem: Problem, precision: int | None) -> str:
    """Dense layers on a CPU get float64, which costs little there and leaves less to rounding."""
    is_cheap = not _has_convolutions(problem) and not on_accelerator()
    return f"float{max(precision or (64 if is_cheap else 32), 8 * problem.model.dtype.itemsize)}"


def make_plan(
    problem: Problem, chain: Chain | None, settings: Settings, dtype: str, memory: int
) -> Plan:
    """Gives the plan, with a step that needs at most about `memory` bytes."""
    graph, scale = problem.model.graph, 64 if on_accelerator() else 1
    depth, multiply_adds = len(nonlinear_nodes(graph)), (chain or graph).multiply_adds
    computed = (node for node, used in zip(graph.nodes, graph.computed, strict=True) if used)
    entries = splittable(graph).size if chain else sum(node.size for node in computed)
    row_cost = multiply_adds + _ELEMENT_COST * entries
    num_lines = _num_lines(problem, settings.method, depth)
    recomputes = chain or (depth <= _MOST_TRACED_DEPTH and not _has_convolutions(problem))
    width = _power_of_two(_DOMAIN_COST / (depth * row_cost + 1), 8, 32)
    width = width if recomputes and settings.method == "crown" else 0
    # A deep graph with few inputs gains less from ascent than tracing it costs.
    num_steps = _NUM_STEPS if chain or not num_lines or depth <= 2 * _MOST_TRACED_DEPTH else 0
    num_rows = width * max(depth - 1, 0) + 2 * num_lines + 2 * num_steps + 8
    per_domain = np.dtype(dtype).itemsize * 4 * entries * (num_rows + problem.limits.shape[1])
    wanted = min(scale * _STEP_COST / (num_rows * row_cost), memory / per_domain)
    return Plan(
        Rounding(dtype, problem.model.dtype.name),
        max(2, shrunk(_power_of_two(wanted, 2, (256 if chain else 64) * scale))),
        num_lines,
        width,
        num_steps,
        _power_of_two(scale * _ATTACK_COST / (multiply_adds + 1), 8, 64 * scale),
    )


def splits_inputs(problem: Problem) -> bool:
    """Whether so few inputs are free that halving them pays."""
    return _num_lines(problem, "crown", len(nonlinear_nodes(problem.model.graph))) > 0


def _num_lines(problem: Problem, method: str, depth: int) -> int:
    num_free = int((problem.inner[:, 0] < problem.inner[:, 1]).sum(axis=1).max())
    counts = (*_LINE_COUNTS, num_free) if method == "ssip" else _LINE_COUNTS
    # With one layer, lines only serve to split inputs, which does not pay for many of them.
    fitting = (count for count in (counts if depth > 1 else _LINE_COUNTS[:-1]) if num_free <= count)
    return min(next(fitting, 0), problem.outer.shape[2])


def _power_of_two(wanted: float, least: int, most: int) -> int:
    return 1 << (int(min(max(wanted, least), most)).bit_length() - 1)


def _has_convolutions(problem: Problem) -> bool:
    return any(node.op == "conv" for node in problem.model.graph.nodes)
