"""The compiled steps. The model's is apart from the threat's, so all threats share its compile."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxtrust.attacks.threats._canvas import Canvas
from jaxtrust.attacks.threats._model import Image
from jaxtrust.attacks.threats._optimizers import Optimizer, Problem, Reading, Scalar, State
from jaxtrust.models import Classifier

Images = Float[Array, "lanes height width channels"]


class Job(NamedTuple):
    """One run on one image. `keys` holds the data of the scene's key and of the start's."""

    image: Image
    strength: Scalar
    keys: UInt32[Array, "2 2"]


class Lane(NamedTuple):
    """A job under way. Every leaf has a leading lane axis outside this module."""

    scene: Any
    strength: Scalar
    state: State


class Goal(NamedTuple):
    """The label to lose, the class to aim at or -1 for any, and a factor for faint logits."""

    label: Int[Array, ""]
    target: Int[Array, ""]
    gain: Scalar


class Proposal(NamedTuple):
    """The next image to try, and what the gradient that led to it was like."""

    image: Image
    allowed: Bool[Array, ""]
    had_gradient: Bool[Array, ""]
    had_nan: Bool[Array, ""]


@functools.partial(jax.jit, static_argnames="optimizer")
def start(held: Any, optimizer: Optimizer, jobs: Job) -> Lane:
    """Gives lanes at the starts of `jobs`."""

    def start_one(job: Job) -> Lane:
        scene_key, start_key = jax.random.wrap_key_data(job.keys, impl="threefry2x32")
        problem = Problem(held.threat, held.threat.prepare(scene_key, job.image), job.strength)
        return Lane(problem.scene, job.strength, optimizer.init(problem, start_key))

    return jax.vmap(start_one)(jobs)


@functools.partial(jax.jit, donate_argnames="lanes")
def place(lanes: Lane, fresh: Lane, places: Int[Array, " fresh"]) -> Lane:
    """Puts the fresh lanes in their places. One beyond the last lane is dropped."""
    return jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), lanes, fresh)


@functools.partial(jax.jit, static_argnames="optimizer", donate_argnames="lanes")
def advance(
    held: Any,
    optimizer: Optimizer,
    lanes: Lane,
    losses: Float[Array, " lanes"],
    slopes: Images,
    steps: Int[Array, " lanes"],
    num_steps: Int[Array, " lanes"],
) -> tuple[Lane, Proposal]:
    """Takes a step from what the model made of the last images. A lane at step -1 only starts."""

    def advance_one(lane: Lane, loss: Scalar, slope: Image, *clock: Array) -> tuple[Lane, Proposal]:
        problem = Problem(held.threat, lane.scene, lane.strength)
        gradient, had_gradient, had_nan = _gradient(problem, optimizer, lane.state, slope)
        moved = optimizer.step(problem, lane.state, Reading(loss, gradient, *clock))
        state = jax.tree.map(functools.partial(jnp.where, clock[0] < 0), lane.state, moved)
        image = _altered(problem, state.parameters)
        is_finite = ~jnp.isnan(image).any()
        flags = state.allowed & is_finite, had_gradient, (had_nan & (clock[0] >= 0)) | ~is_finite
        return lane._replace(state=state), Proposal(jnp.nan_to_num(image), *flags)

    return jax.vmap(advance_one)(lanes, losses, slopes, steps, num_steps)


@functools.partial(jax.jit, static_argnames=("canvas", "probabilities", "with_gradient"))
def read(
    model: Classifier,
    images: Images,
    goals: Goal,
    *,
    canvas: Canvas,
    probabilities: bool,
    with_gradient: bool,
) -> tuple[Float[Array, "lanes classes"], Float[Array, " lanes"], Images]:
    """Gives the model's logits, the losses, and their gradients or else zeros."""

    def total_loss(images: Images) -> tuple[Scalar, tuple[Array, Array]]:
        scores = model.scores(canvas.to_inputs(images, model.dtype))
        logits = as_logits(scores, probabilities).astype(jnp.float32)
        losses = jax.vmap(_loss)(logits, goals)
        return losses.sum(), (logits, losses)

    if not with_gradient:
        return *total_loss(images)[1], jnp.zeros_like(images)
    slopes, outputs = jax.grad(total_loss, has_aux=True)(images)
    return *outputs, slopes


@jax.jit
def foretell(before: tuple[Images, Images], after: tuple[Images, Images]) -> Float[Array, " lanes"]:
    """Gives the change in loss between two `(images, slopes)`, by the trapezoid rule."""
    return jnp.sum((after[0] - before[0]) * (after[1] + before[1]), axis=(1, 2, 3)) / 2


def as_logits(scores: Any, probabilities: bool) -> Any:
    """Undoes a softmax, whose gradient vanishes where the model is confident."""
    return scores.__array_namespace__().log(scores + 1e-37) if probabilities else scores


def _loss(logits: Float[Array, " classes"], goal: Goal) -> Scalar:
    # The cross-entropy is the softplus of this, and has a gradient that rounds to zero.
    classes, logits = jnp.arange(len(logits)), goal.gain * logits
    is_rival = jnp.where(goal.target < 0, classes != goal.label, classes == goal.target)
    return jax.nn.logsumexp(jnp.where(is_rival, logits, -jnp.inf)) - logits[goal.label]


def _altered(problem: Problem, parameters: Array) -> Image:
    image = problem.threat.alter(parameters, problem.scene, problem.strength)
    return jnp.clip(image, 0, 1).astype(jnp.float32)


def _gradient(
    problem: Problem, optimizer: Optimizer, state: State, slope: Image
) -> tuple[Array, Array, Array]:
    """Gives the gradient with NaN as zero, whether the model's part had any, and whether NaN."""
    if not optimizer.uses_gradients:
        return jnp.zeros_like(state.parameters), jnp.array(True), jnp.array(False)
    (gain,) = jax.vjp(functools.partial(_altered, problem), state.parameters)[1](slope)
    cost = jax.grad(problem.threat.penalty)(state.parameters, problem.scene, problem.strength)
    is_finite = jnp.isfinite(gain - cost)
    return jnp.where(is_finite, gain - cost, 0), (jnp.abs(gain) > 0).any(), ~is_finite.all()
