"""Trains many models of one architecture, each on its own rows of one data set."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxtrust.core import (
    InputError,
    UnsupportedError,
    Workers,
    check_seed,
    pad_rows,
    precision_scope,
    progress,
)
from jaxtrust.core.data import as_dataset
from jaxtrust.models import Network, as_network
from jaxtrust.train import _steps
from jaxtrust.train._plan import Plan, batches, make_plan
from jaxtrust.train._recipe import Recipe, as_recipe

Output = TypeVar("Output")


def fit(model: Any, x: Any, y: Any = None, *, recipe: Recipe, seed: int = 0) -> Network:
    """Gives `model`'s architecture trained on all of `(x, y)`, from fresh weights.

    Raises:
        InputError: The data does not suit the model or `recipe.train_size`, or training diverged.
    """
    network, recipe, seed = as_network(model), as_recipe(recipe), check_seed(seed)
    data = as_dataset(x, y, network, name="the training data")
    if recipe.train_size not in (None, len(data)):
        raise InputError(
            f"The recipe's `train_size` is {recipe.train_size:,}, but there are {len(data):,} "
            "records. Leave it out."
        )
    return train_on(network, data.x, data.y, recipe, seed)


def train_on(
    model: Network,
    x: Float[np.ndarray, " records *shape"],
    y: Int[np.ndarray, " records"],
    recipe: Recipe,
    seed: int,
    *,
    fresh: bool = True,
) -> Network:
    """Does as `fit` on checked arrays, going on from the present weights unless `fresh`."""
    rows = np.arange(len(x))[None]
    (trained,) = train_many(
        model, x, y, rows, recipe=recipe, seed=seed, measure_fn=lambda each: each, fresh=fresh
    )
    parameters = itertools.compress(trained.weights, trained.trainable())
    if not all(np.isfinite(parameter).all() for parameter in parameters):
        raise InputError("Training diverged: some weights are not finite. Lower the learning rate.")
    return trained


def train_many(
    model: Network,
    x: Float[np.ndarray, " records *shape"],
    y: Int[np.ndarray, " records"],
    rows: Int[np.ndarray, "models size"],
    *,
    recipe: Recipe,
    seed: int,
    measure_fn: Callable[[Network], Output],
    description: str = "Training",
    fresh: bool = True,
) -> list[Output]:
    """Trains a fresh model on each line of `rows`, and gives `measure_fn` of each.

    A model is dropped once it is measured, so memory does not grow with their number. Its random
    choices follow from `seed` and its position alone.

    Raises:
        UnsupportedError: The model has no weights to train.
        InputError: A function in the recipe cannot be traced.
    """
    if not model.num_parameters:
        raise UnsupportedError("The model has no trainable weights, so no copy can be trained.")
    workers, outputs = Workers(), list[Output]()
    each = math.ceil(len(rows) / len(workers.devices))
    plan = make_plan(model, recipe, train_size=rows.shape[1], num_models=each)
    with precision_scope(model.dtype), progress(description, len(rows) * plan.num_steps) as advance:
        data = np.asarray(x, model.dtype), np.asarray(y, np.int32)
        method = _steps.Method.of(model, recipe, plan.batch_size)
        job = _Job(model, method, plan, data, rows, seed, fresh, workers, advance)
        for groups in _waves(len(rows), plan.width, len(workers.devices)):
            for weights in itertools.chain.from_iterable(workers.map(job.train, groups)):
                outputs.append(measure_fn(model.with_weights(jax.device_put(weights))))
    return outputs


def _waves(num_models: int, width: int, num_workers: int) -> list[list[range]]:
    """Deals the models into groups of at most `width`, one group a worker at a time."""
    waves = []
    for first in range(0, num_models, width * num_workers):
        wave = range(first, min(first + width * num_workers, num_models))
        size = math.ceil(len(wave) / num_workers)
        waves.append([wave[start : start + size] for start in range(0, len(wave), size)])
    return waves


@dataclasses.dataclass(frozen=True)
class _Job:
    """What the workers share."""

    model: Network
    method: _steps.Method
    plan: Plan
    data: tuple[np.ndarray, np.ndarray]
    rows: Int[np.ndarray, "models size"]
    seed: int
    fresh: bool
    workers: Workers
    advance: Callable[[float], None]
    data_by_device: dict[Any, tuple[Array, Array]] = dataclasses.field(default_factory=dict)

    def train(self, group: range) -> list[_steps.Weights]:
        """Gives the trained weights of each model of `group`, on the host."""
        plan, (x, y) = self.plan, self._data_here()
        rngs = [np.random.default_rng([self.seed, index]) for index in group]
        states = self._start(rngs)
        batches_fn = functools.partial(batches, batch_size=plan.batch_size)
        streams = list(map(batches_fn, rngs, self.rows[group]))
        for first in range(0, plan.num_steps, plan.steps_per_call):
            if self.workers.stopping.is_set():
                return []
            count = min(plan.steps_per_call, plan.num_steps - first)
            schedules = np.zeros((plan.width, plan.steps_per_call, plan.batch_size), np.int32)
            schedules[: len(group), :count] = [list(itertools.islice(s, count)) for s in streams]
            counts = np.where(np.arange(plan.width) < len(group), count, 0).astype(np.int32)
            states = _steps.advance(self.method, states, x, y, schedules, counts, wide=plan.wide)
            states.step.block_until_ready()
            self.advance(count * len(group))
        stacked = jax.device_get(_steps.merge(self.model.graph, states.parameters, states.others))
        return [tuple(weight[place] for weight in stacked) for place in range(len(group))]

    def _start(self, rngs: Sequence[np.random.Generator]) -> _steps.State:
        weights_fn = self.model.fresh_weights if self.fresh else lambda _: self.model.weights
        drawn = [(weights_fn(rng), rng.integers(2**32, size=2, dtype=np.uint32)) for rng in rngs]
        stacked = jax.tree.map(lambda *parts: pad_rows(np.stack(parts), self.plan.width), *drawn)
        return _steps.start(self.method, *stacked)

    def _data_here(self) -> tuple[Array, Array]:
        device = jax.config.jax_default_device  # type: ignore[attr-defined]
        if device not in self.data_by_device:
            self.data_by_device[device] = jax.device_put(self.data)
        return self.data_by_device[device]
