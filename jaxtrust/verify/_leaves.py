"""Decides a domain on which the network is affine, by a linear program over the inputs.

The solver is not trusted. Its multipliers go through the same bounds as any others, and its point
is replayed like any other.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxtrust.core import pad_rows
from jaxtrust.verify._frontier import Records, as_domains
from jaxtrust.verify._kernels import Kernel
from jaxtrust.verify._problem import Problem
from jaxtrust.verify._solvers import Program, Solver

_CHUNK = 16


class Verdict(NamedTuple):
    """Whether the domain is proved empty of counterexamples, and if not, inputs to try."""

    is_closed: bool
    points: list[Float[np.ndarray, " inputs"]]


def settle(
    problem: Problem, kernel: Kernel, record: Records, solver: Solver, seconds: float
) -> Verdict:
    """Looks for an input that meets the goal's rows and the splits of the one `record`."""
    domain = jax.tree.map(lambda leaf: leaf[0], as_domains(problem, record))
    num_rows, splits = len(domain.goal.limits), np.flatnonzero(domain.sides)

    def bound(weights: np.ndarray) -> list[np.ndarray]:
        """Each line of `weights` weighs the rows, then the splits."""
        chunk = pad_rows(weights, _CHUNK).astype(kernel.plan.rounding.dtype)
        pulls = np.zeros((_CHUNK, len(domain.sides)), chunk.dtype)
        pulls[:, splits] = chunk[:, num_rows:]
        found = kernel.linear_bounds(domain, chunk[:, :num_rows], pulls)
        return [np.asarray(each, np.float64)[: len(weights)] for each in found]

    identity = np.eye(num_rows + len(splits))
    parts = [bound(identity[start : start + _CHUNK]) for start in range(0, len(identity), _CHUNK)]
    _, constants, matrix = map(np.concatenate, zip(*parts, strict=True))
    ends: Any = [np.asarray(end[: matrix.shape[1]], np.float64) for end in domain.ranges]
    middle, radius = ends[0] / 2 + ends[1] / 2, ends[1] / 2 - ends[0] / 2
    free = radius > 1e-7 * radius.max()
    slopes, values = (matrix * radius[None])[:, free], constants + matrix @ middle
    scales = np.abs(slopes).sum(axis=1) + np.abs(values) + 1e-300
    if not np.isfinite(scales).all():
        return Verdict(False, [])
    points = []
    # First the point that is deepest inside everything, then the one that most breaks the rows.
    for eased in (np.ones(len(scales)), np.arange(len(scales)) < num_rows):
        system = np.column_stack([slopes / scales[:, None], -1.0 * eased])
        reach = np.append(np.ones(free.sum()), 2)
        solution = solver.solve_fn(Program(system, -values / scales, -reach, reach), seconds)
        if solution is None:
            continue
        weights = solution.multipliers / scales
        if weights.max() > 0 and bound(weights[None] / weights.max())[0][0] > 0:
            return Verdict(True, [])
        points.append(middle.copy())
        points[-1][free] += radius[free] * solution.x[:-1]
    allowed: Any = [end[0] for end in problem.allowed(record["case"])]
    return Verdict(False, [np.clip(x.astype(problem.model.dtype), *allowed) for x in points])
