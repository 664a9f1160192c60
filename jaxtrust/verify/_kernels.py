"""Runs the search's arithmetic in the form that suits the network and the device.

A chain of dense layers runs in NumPy on a CPU. XLA is hardly faster there, and takes seconds to
compile where most small properties take milliseconds. Other graphs are traced, and compiled once
that pays; on an accelerator, everything is compiled at once.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxtrust.bounds import Bounder, Box, Chain, Goal, Region, as_chain, nonlinear_nodes, splittable
from jaxtrust.core import on_accelerator, pad_rows
from jaxtrust.verify._attack import descend, goal_values
from jaxtrust.verify._chain_kernel import bound_chain, ranges_of, run_chain, sweep_chain
from jaxtrust.verify._graph_kernel import bound_graph, linear_bounds, run_graph
from jaxtrust.verify._interpreter import Patient
from jaxtrust.verify._plan import make_plan
from jaxtrust.verify._problem import Problem
from jaxtrust.verify._reports import Domain, Report
from jaxtrust.verify._settings import Settings

_MOST_ROOT_WIDTH = 512

_bound_chain, _bound_graph = Patient(bound_chain), Patient(bound_graph)
_linear_bounds = Patient(linear_bounds)
_descend = jax.jit(descend, static_argnums=0)


class Kernel:
    """The bounds, the attack and the forward pass of one problem. Threads may share it.

    Attributes:
        plan: The static settings.
        in_numpy: Whether the network is a chain on a CPU.
        seconds_compiling: That the search has had to wait for.
    """

    def __init__(self, problem: Problem, settings: Settings, dtype: str, memory: int) -> None:
        self._problem, self._method = problem, settings.method
        self._chain = as_chain(problem.model, dtype, allow_sparse=not on_accelerator())
        self.plan = make_plan(problem, self._chain, settings, dtype, memory)
        self._ball: Any = problem.ball and tuple(np.asarray(each, dtype) for each in problem.ball)
        self.in_numpy = self._chain is not None and not on_accelerator()
        self._memory, self.seconds_compiling = memory, 0.0

    def bound(self, domains: Domain, seconds_left: float) -> Report:
        """Bounds up to `plan.batch_size` domains."""
        if self._chain and self.in_numpy:
            return bound_chain(self._chain, domains, self._ball, plan=self.plan)
        padded = jax.tree.map(lambda leaf: pad_rows(leaf, self.plan.batch_size), domains)
        bound_fn = _bound_graph if self._chain is None else _bound_chain
        arguments = self._runner()[1], padded, self._ball
        report, waited = bound_fn(*arguments, plan=self.plan, seconds_left=seconds_left)
        self.seconds_compiling += waited
        return jax.tree.map(lambda leaf: leaf[: len(domains.sides)], report)

    def linear_bounds(self, domain: Domain, mixes: np.ndarray, pulls: np.ndarray) -> Any:
        """Does as the function of this name."""
        found, waited = _linear_bounds(self._problem.model, domain, mixes, pulls, plan=self.plan)
        self.seconds_compiling += waited
        return found

    def root_ranges(self, box: int, should_stop: Callable[[], bool]) -> np.ndarray:
        """Gives the ends of a box, and of all neurons if steps would be slow to find those."""
        model, plan = self._problem.model, self.plan
        ends = self._problem.outer[box].astype(plan.rounding.dtype)
        # XLA reads a denormal as zero, and the model's runtime may not.
        widened = np.stack([ends[0] - plan.rounding.floor, ends[1] + plan.rounding.floor])
        if len(nonlinear_nodes(model.graph)) < 2 or self._method != "crown" or plan.num_lines:
            return widened
        if self._chain and self.in_numpy:
            size = splittable(model.graph).size
            known = np.full((2, 1, size), [[[-np.inf]], [[np.inf]]], widened.dtype)
            known[:, 0, : ends.shape[1]] = widened
            width = int(np.clip(self._memory // (8 * size * ends.itemsize), 1, _MOST_ROOT_WIDTH))
            bounds = sweep_chain(self._chain, Box(*known), self._ball, plan._replace(width=width))
            return np.concatenate(ranges_of(bounds))
        shaped: Any = ends.reshape(2, 1, *model.input_shape)
        region = Region(Box(*shaped), *(each[None] for each in self._ball or ()))
        bounder = Bounder(model, dtype=plan.rounding.dtype)
        return np.concatenate(bounder.ranges(region, should_stop=should_stop))

    def attack(self, starts: np.ndarray, widths: np.ndarray, allowed: Box, goals: Goal) -> Any:
        """Does as `descend`."""
        run_fn, model, dtype = self._runner()
        arrays = jax.tree.map(lambda each: each.astype(dtype), (starts, widths, allowed, goals))
        return jax.device_get((descend if self.in_numpy else _descend)(run_fn, model, *arrays))

    def excesses(self, points: Float[np.ndarray, "count inputs"], goals: Goal) -> np.ndarray:
        """Gives the largest of each goal's functions, for up to two points a domain."""
        run_fn, model, dtype = self._runner()
        if self._chain and self.in_numpy:
            return goal_values(goals, self._chain.run(points.astype(dtype))[0]).max(axis=1)
        padded = pad_rows(points, 2 * self.plan.batch_size).astype(dtype)
        return goal_values(goals, np.asarray(_logits(run_fn, model, padded))[: len(points)]).max(
            axis=1
        )

    def _runner(self) -> tuple[Any, Any, Any]:
        if self._chain is None:
            return run_graph, self._problem.model, self._problem.model.dtype
        return run_chain, self._chain if self.in_numpy else self._placed, self.plan.rounding.dtype

    @functools.cached_property
    def _placed(self) -> Chain:
        return jax.device_put(self._chain)


@functools.partial(jax.jit, static_argnums=0)
def _logits(run_fn: Any, model: Any, points: jax.Array) -> jax.Array:
    return run_fn(model, points, 0 * points[:, 0])[0]
