"""The compiled part of training: a run of steps, for a group of models."""

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from jaxtrust.core import InputError, digest
from jaxtrust.models import Graph, Network
from jaxtrust.train._identity import identity, is_all_optax
from jaxtrust.train._recipe import Recipe

Weights = tuple[Array, ...]

COMPILER_OPTIONS = (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version__.startswith("0.10.") else None
)
"""On a CPU, XLA's older emitters compile one model's step in half the time, and it runs faster."""


@dataclasses.dataclass(frozen=True)
class Method:
    """All that is static in a step. Equal methods share their compilations."""

    graph: Graph
    functions: Hashable
    recipe: Recipe = dataclasses.field(compare=False)

    @classmethod
    def of(cls, model: Network, recipe: Recipe, batch_size: int) -> "Method":
        """Gives the method that trains `model`'s architecture by `recipe`."""
        functions = recipe.optimizer, recipe.loss_fn, recipe.augment_fn
        method = cls(model.graph, identity(functions), recipe)
        if is_all_optax(functions):
            return method
        code = _traced_code(method, model.weights, batch_size)
        return dataclasses.replace(method, functions=(method.functions, code))


class Tuning(NamedTuple):
    """A variation of a recipe that is data, so that all variations share one compilation.

    Attributes:
        rate: A factor on the optimizer's updates, and so on its learning rate.
        decay: This times each weight is added to its gradient.
    """

    rate: Any = 1.0
    decay: Any = 0.0


class State(NamedTuple):
    """One model in training. The optimizer is never shown the `others`: statistics, constants."""

    parameters: Weights
    others: Weights
    optimizer_state: optax.OptState
    key_data: UInt32[Array, " 2"]
    tuning: Tuning
    step: Int[Array, ""]


@functools.partial(jax.jit, static_argnames="method")
def start(
    method: Method, weights: Weights, key_data: UInt32[Array, "models 2"], tunings: Tuning
) -> State:
    """Gives the states of a group of models from their stacked initial weights."""
    return jax.vmap(functools.partial(_start_one, method))(weights, key_data, tunings)


def _advance(
    method: Method,
    states: State,
    x: Float[Array, " records *shape"],
    y: Int[Array, " records"],
    schedules: Int[Array, "models steps batch"],
    num_steps: Int[Array, " models"],
    *,
    wide: bool,
) -> State:
    """Trains each model on the first `num_steps` batches of its schedule of rows.

    The models run side by side if `wide`, all for the largest number of steps. Otherwise they run
    in turn, which keeps one model in a CPU's cache and makes a model with no steps free.
    """

    def run(state: State, schedule: Array, count: Array) -> State:
        def body(index: Array, state: State) -> State:
            rows = schedule[index]
            return _step(method, state, _take(x, rows), _take(y, rows))

        return lax.fori_loop(0, count, body, state)

    if wide:
        return jax.vmap(run, in_axes=(0, 0, None))(states, schedules, num_steps.max())
    return lax.map(lambda each: run(*each), (states, schedules, num_steps))


# Models that run side by side are tiny, and every core has its own: splitting an op only costs.
_WIDE_OPTIONS = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_ADVANCE = {
    wide: jax.jit(_advance, static_argnames=("method", "wide"), compiler_options=options)
    for wide, options in {True: _WIDE_OPTIONS, False: COMPILER_OPTIONS}.items()
}


def advance(*arguments: Any, wide: bool) -> State:
    """Does as `_advance`, compiled in the way that suits its form."""
    return _ADVANCE[wide](*arguments, wide=wide)


@functools.partial(jax.jit, compiler_options=COMPILER_OPTIONS)
def pick(stacked: Weights, place: int) -> Weights:
    """Gives one model's weights from a group's, without a trip through the host."""
    return tuple(weight[place] for weight in stacked)


def merge(graph: Graph, parameters: Weights, others: Weights) -> Weights:
    """Gives all weights in the network's order."""
    sources = {True: iter(parameters), False: iter(others)}
    return tuple(next(sources[flag]) for flag in Network(graph, ()).trainable())


def _start_one(method: Method, weights: Weights, key_data: Array, tuning: Tuning) -> State:
    parameters, others = _split(method.graph, weights)
    with _blaming("optimizer", "an optax optimizer that takes a flat tuple of weights"):
        optimizer_state = method.recipe.optimizer.init(parameters)
    return State(parameters, others, optimizer_state, key_data, tuning, jnp.zeros((), jnp.int32))


def _traced_code(method: Method, weights: Weights, batch_size: int) -> str:
    """Gives the hash of a step as it is now: a user's function may read what has since changed."""

    def first_step(weights: Weights, key_data: Array, x: Array, y: Array) -> State:
        return _step(method, _start_one(method, weights, key_data, Tuning()), x, y)

    example = method.graph.nodes[0]
    traced = jax.jit(first_step).trace(
        weights,
        jax.ShapeDtypeStruct((2,), jnp.uint32),
        jax.ShapeDtypeStruct((batch_size, *example.shape), example.dtype),
        jax.ShapeDtypeStruct((batch_size,), jnp.int32),
    )
    return digest(traced.lower().as_text())


def _split(graph: Graph, weights: Weights) -> tuple[Weights, Weights]:
    pairs = list(zip(weights, Network(graph, ()).trainable(), strict=True))
    return tuple(w for w, flag in pairs if flag), tuple(w for w, flag in pairs if not flag)


def _take(array: Array, rows: Int[Array, " batch"]) -> Array:
    return array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _step(method: Method, state: State, x: Array, y: Int[Array, " batch"]) -> State:
    graph, recipe = method.graph, method.recipe
    key = jax.random.wrap_key_data(state.key_data, impl="threefry2x32")
    augment_key, dropout_key = jax.random.split(jax.random.fold_in(key, state.step))
    x = _augment(recipe, augment_key, x)

    def objective(parameters: Weights) -> tuple[Array, Weights]:
        model = Network(graph, merge(graph, parameters, state.others))
        logits, weights = model.train_scores(dropout_key, x)
        return _loss(recipe, logits, y), _split(graph, weights)[1]

    gradients, others = jax.grad(objective, has_aux=True)(state.parameters)
    rate, decay = state.tuning
    gradients = jax.tree.map(lambda g, w: g + _like(decay, w) * w, gradients, state.parameters)
    with _blaming("optimizer", "an optax optimizer that needs only gradients and weights"):
        updates, optimizer_state = recipe.optimizer.update(
            gradients, state.optimizer_state, state.parameters
        )
    updates = jax.tree.map(lambda update: _like(rate, update) * update, updates)
    parameters = optax.apply_updates(state.parameters, updates)
    return State(parameters, others, optimizer_state, state.key_data, state.tuning, state.step + 1)


def _like(number: Any, array: Array) -> Array:
    return jnp.asarray(number, array.dtype)


def _augment(recipe: Recipe, key: PRNGKeyArray, x: Float[Array, " batch *shape"]) -> Array:
    if recipe.augment_fn is None:
        return x
    with _blaming("augment_fn", "a JAX function `(key, example) -> example` that keeps the shape"):
        altered = jax.vmap(recipe.augment_fn)(jax.random.split(key, len(x)), x)
        if altered.shape != x.shape:
            raise ValueError(f"it turned shape {x.shape[1:]} into {altered.shape[1:]}")
    return altered.astype(x.dtype)


def _loss(recipe: Recipe, logits: Float[Array, "batch classes"], y: Int[Array, " batch"]) -> Array:
    if recipe.loss_fn is None:
        # A mask has a cheaper gradient than indexing, whose transpose is a scatter.
        is_label = jax.nn.one_hot(y, logits.shape[-1], dtype=bool)
        return -jnp.where(is_label, jax.nn.log_softmax(logits), 0).sum() / len(y)
    with _blaming("loss_fn", "a JAX function `(logits, integer labels) -> losses` of a batch"):
        return jnp.mean(recipe.loss_fn(logits, y))


@contextlib.contextmanager
def _blaming(field: str, wanted: str) -> Iterator[None]:
    """Names the field of the recipe whose code could not be traced."""
    try:
        yield
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise InputError(
            f"The recipe's `{field}` must be {wanted}, but it failed "
            f"({type(error).__name__}: {reason})."
        ) from error
