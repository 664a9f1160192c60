"""Trains many models of one architecture, each on its own rows of one data set."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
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
    shrinks_batches,
)
from jaxtrust.core.data import as_dataset
from jaxtrust.models import Network, as_network
from jaxtrust.train import _steps
from jaxtrust.train._plan import Plan, Schedule, make_plan
from jaxtrust.train._recipe import Recipe, as_recipe
from jaxtrust.train._steps import Tuning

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


@shrinks_batches
def train_many(
    model: Network,
    x: Float[np.ndarray, " records *shape"],
    y: Int[np.ndarray, " records"],
    rows: Int[np.ndarray, "models size"],
    *,
    recipe: Recipe,
    seed: int,
    measure_fn: Callable[..., Output],
    numbered: bool = False,
    description: str = "Training",
    fresh: bool = True,
    tuning: Tuning | None = None,
    only: range | None = None,
) -> list[Output]:
    """Trains a fresh model on each line of `rows`, and gives `measure_fn` of each.

    A model is dropped once it is measured, so memory does not grow with their number. Its random
    choices follow from `seed` and its position alone. Several threads call `measure_fn`, which is
    given that position before the model if `numbered`. `only` picks the positions to train.

    Raises:
        UnsupportedError: The model has no weights to train.
        InputError: A function in the recipe cannot be traced.
    """
    tunings = [tuning or Tuning()] * len(rows)
    with _started(model, x, y, rows, recipe, tunings, seed, fresh, description) as job:

        def finish(group: range) -> list[Output]:
            models = itertools.chain.from_iterable(job.train(group, [recipe.epochs]))
            pairs = zip(group, models, strict=False)
            return [measure_fn(*pair) if numbered else measure_fn(pair[1]) for pair in pairs]

        return list(itertools.chain.from_iterable(job.workers.map(finish, job.groups(only))))


@shrinks_batches
def train_in_stages(
    model: Network,
    x: Float[np.ndarray, " records *shape"],
    y: Int[np.ndarray, " records"],
    rows: Int[np.ndarray, "models size"],
    *,
    recipe: Recipe,
    tunings: Sequence[Tuning],
    epochs: Sequence[int],
    seed: int,
    measure_fn: Callable[[Network], Output],
    is_done_fn: Callable[[list[Output]], bool],
    description: str,
) -> list[list[Output]]:
    """Trains one model for each of `tunings`, and measures it after each of `epochs`.

    A model's measurements end once `is_done_fn` says so of them.
    """
    longest = dataclasses.replace(recipe, epochs=epochs[-1])
    with _started(model, x, y, rows, longest, tunings, seed, True, description) as job:

        def follow(group: range) -> list[list[Output]]:
            going = dict[int, list[Output]]({index: [] for index in group})
            histories = list(going.values())
            for models in job.train(group, epochs):
                for index, history in going.items():
                    history.append(measure_fn(models[group.index(index)]))
                going = {index: each for index, each in going.items() if not is_done_fn(each)}
                if not going:
                    break
            return histories

        return list(itertools.chain.from_iterable(job.workers.map(follow, job.groups())))


@dataclasses.dataclass(frozen=True)
class _Job:
    """What the workers share."""

    model: Network
    method: _steps.Method
    plan: Plan
    data: tuple[np.ndarray, np.ndarray]
    rows: Int[np.ndarray, "models size"]
    tunings: Sequence[Tuning]
    seed: int
    fresh: bool
    workers: Workers
    advance: Callable[[float], None]
    data_by_device: dict[Any, tuple[Array, Array]] = dataclasses.field(default_factory=dict)

    def groups(self, only: range | None = None) -> list[range]:
        """Deals the models into groups that fit one call and keep all workers busy."""
        models = only or range(len(self.rows))
        size = min(self.plan.width, math.ceil(len(models) / len(self.workers.devices)))
        return [models[start : start + size] for start in range(0, len(models), size)]

    def train(self, group: range, epochs: Sequence[int]) -> Iterator[list[Network]]:
        """Yields the models of `group` after each number of `epochs`."""
        plan, (x, y) = self.plan, self._data_here()
        rngs = [np.random.default_rng([self.seed, index]) for index in group]
        states = self._start(group, rngs)
        schedules = list(map(Schedule, rngs, self.rows[group], [plan.batch_size] * len(group)))
        ends = [each * math.ceil(self.rows.shape[1] / plan.batch_size) for each in epochs]
        for begin, end in itertools.pairwise([0, *ends]):
            for first in range(begin, end, plan.steps_per_call):
                if self.workers.stopping.is_set():
                    return
                count = min(plan.steps_per_call, end - first)
                steps = np.zeros((plan.width, plan.steps_per_call, plan.batch_size), np.int32)
                steps[: len(group), :count] = [each.take(count) for each in schedules]
                counts = np.where(np.arange(plan.width) < len(group), count, 0).astype(np.int32)
                states = _steps.advance(self.method, states, x, y, steps, counts, wide=plan.wide)
                states.step.block_until_ready()
                self.advance(count * len(group))
            yield self._models(states, len(group))

    def _start(self, group: range, rngs: Sequence[np.random.Generator]) -> _steps.State:
        weights_fn = self.model.fresh_weights if self.fresh else lambda _: self.model.weights
        drawn = [
            (weights_fn(rng), rng.integers(2**32, size=2, dtype=np.uint32), self.tunings[index])
            for index, rng in zip(group, rngs, strict=True)
        ]
        stacked = jax.tree.map(lambda *parts: pad_rows(np.stack(parts), self.plan.width), *drawn)
        return _steps.start(self.method, *stacked)

    def _models(self, states: _steps.State, count: int) -> list[Network]:
        stacked = _steps.merge(self.model.graph, states.parameters, states.others)
        return [self.model.with_weights(_steps.pick(stacked, place)) for place in range(count)]

    def _data_here(self) -> tuple[Array, Array]:
        device = jax.config.jax_default_device  # type: ignore[attr-defined]
        if device not in self.data_by_device:
            self.data_by_device[device] = jax.device_put(self.data)
        return self.data_by_device[device]


@contextlib.contextmanager
def _started(
    model: Network,
    x: np.ndarray,
    y: np.ndarray,
    rows: np.ndarray,
    recipe: Recipe,
    tunings: Sequence[Tuning],
    seed: int,
    fresh: bool,
    description: str,
) -> Iterator[_Job]:
    if not model.num_parameters:
        raise UnsupportedError("The model has no trainable weights, so no copy can be trained.")
    workers = Workers()
    counts = {"num_models": len(rows), "num_workers": len(workers.devices)}
    plan = make_plan(model, recipe, train_size=rows.shape[1], **counts)
    with precision_scope(model.dtype), progress(description, len(rows) * plan.num_steps) as advance:
        data = np.asarray(x, model.dtype), np.asarray(y, np.int32)
        method = _steps.Method.of(model, recipe, plan.batch_size)
        yield _Job(model, method, plan, data, rows, tunings, seed, fresh, workers, advance)
