"""The optimizers that threat models share. Each raises a loss for one image, a step at a time."""

import abc
import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxtrust.attacks._solving import spend_on_steepest
from jaxtrust.core import check_count, check_number, internal

if TYPE_CHECKING:
    from jaxtrust.attacks.threats._model import ThreatModel

Parameters = Float[Array, " *parameters"]
Scalar = Float[Array, ""]


class Problem(NamedTuple):
    """A threat model on one image at one strength."""

    threat: "ThreatModel"
    scene: Any
    strength: Scalar

    def limits(self) -> tuple[Parameters, Parameters]:
        """Gives the lowest and highest value of each parameter."""
        ends = self.threat.limits(self.scene, self.strength)
        lower, upper = jnp.broadcast_arrays(*(jnp.asarray(end, jnp.float32) for end in ends))
        return lower, upper

    def reach(self) -> Parameters:
        """Gives half the distance between the limits, which is the unit of step sizes."""
        lower, upper = self.limits()
        return (upper - lower) / 2

    def confine(self, parameters: Parameters) -> Parameters:
        """Gives allowed parameters near the given ones."""
        boxed = jnp.clip(parameters, *self.limits())
        projected = self.threat.project(boxed, self.scene, self.strength)
        return jnp.clip(projected, *self.limits()).astype(jnp.float32)

    def start(self, key: PRNGKeyArray) -> Parameters:
        """Gives allowed parameters to start from."""
        return self.confine(self.threat.start(key, self.scene, self.strength))

    def draw(self, key: PRNGKeyArray) -> Parameters:
        """Gives parameters spread evenly between the limits."""
        lower, upper = self.limits()
        return jax.random.uniform(key, lower.shape, jnp.float32, lower, upper)


class State(NamedTuple):
    """The next parameters to try. They can break the model only if they are `allowed`."""

    parameters: Parameters
    memory: Any = ()
    allowed: Bool[ArrayLike, ""] = True


class Reading(NamedTuple):
    """What the model made of the state's parameters, at step `step` of `num_steps`."""

    loss: Scalar
    gradient: Parameters
    step: Int[Array, ""]
    num_steps: Int[Array, ""]

    def decay(self) -> Scalar:
        """Falls from 1 towards 0 over the run, as a cosine."""
        return (1 + jnp.cos(jnp.pi * self.step / self.num_steps)) / 2


@internal("init", "step", "uses_gradients")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Optimizer(abc.ABC):
    """The base of all optimizers.

    Attributes:
        num_steps: Of a run.
        num_restarts: The runs that every image gets, each from its own start.
        num_targets: The most classes that get a run of their own, if those runs came close.
    """

    uses_gradients: ClassVar[bool] = True

    num_steps: int = 20
    num_restarts: int = 1
    num_targets: int = 2

    def __post_init__(self) -> None:
        check_count("num_steps", self.num_steps)
        check_count("num_restarts", self.num_restarts)
        check_count("num_targets", self.num_targets, minimum=0)
        check_number("step_size", getattr(self, "step_size", 1), positive=True)

    def init(self, problem: Problem, key: PRNGKeyArray) -> State:
        """Gives the start of a run."""
        return State(problem.start(key))

    @abc.abstractmethod
    def step(self, problem: Problem, state: State, reading: Reading) -> State:
        """Gives the next state."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class SignAscent(Optimizer):
    """Steps along the sign of the gradient, by less and less. The default optimizer.

    Attributes:
        step_size: The first step, as a share of half the distance between the limits.
    """

    step_size: float = 1.0

    def step(self, problem: Problem, state: State, reading: Reading) -> State:
        """Gives the next state."""
        move = self.step_size * reading.decay() * problem.reach() * jnp.sign(reading.gradient)
        return State(problem.confine(state.parameters + move))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """Adam (arXiv:1412.6980), which suits threat models that have a `penalty`.

    Attributes:
        step_size: The learning rate, as a share of half the distance between the limits.
    """

    step_size: float = 0.1

    def init(self, problem: Problem, key: PRNGKeyArray) -> State:
        """Gives the start of a run."""
        parameters = problem.start(key)
        return State(parameters, optax.scale_by_adam().init(parameters))

    def step(self, problem: Problem, state: State, reading: Reading) -> State:
        """Gives the next state. A shortened run takes longer steps, to get as far."""
        direction, moments = optax.scale_by_adam().update(reading.gradient, state.memory)
        rate = self.step_size * self.num_steps / reading.num_steps * problem.reach()
        return State(problem.confine(state.parameters + rate * direction), moments)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FrankWolfe(Optimizer):
    """For parameters whose absolute values may sum to the strength, and whose limits enclose 0.

    Step `k` moves `1 / (k + 1)` of the way to the allowed point that the gradient likes best.
    """

    def step(self, problem: Problem, state: State, reading: Reading) -> State:
        """Gives the next state."""
        lower, upper = problem.limits()
        room = jnp.where(reading.gradient > 0, upper, -lower)
        sizes = spend_on_steepest(jnp.abs(reading.gradient), room, problem.strength)
        vertex = jnp.sign(reading.gradient) * sizes
        moved = state.parameters + (vertex - state.parameters) / (reading.step + 1)
        return State(problem.confine(moved))


@dataclasses.dataclass(frozen=True, kw_only=True)
class GridSearch(Optimizer):
    """For one parameter: tries both limits, then ever finer steps between. Needs no gradients."""

    uses_gradients = False

    num_steps: int = 32
    num_targets: int = 0

    def init(self, problem: Problem, key: PRNGKeyArray) -> State:
        """Gives the start of a run."""
        return State(problem.confine(problem.limits()[1]))

    def step(self, problem: Problem, state: State, reading: Reading) -> State:
        """Gives the next state: the step's bits, reversed, are 0, 1/2, 1/4, 3/4 and so on."""
        places = jnp.arange(16)
        share = jnp.sum(((reading.step >> places) & 1) * 0.5 ** (places + 1))
        lower, upper = problem.limits()
        return State(problem.confine(lower + share * (upper - lower)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomSearch(Optimizer):
    """Redraws ever fewer parameters, and keeps what raises the loss. Needs no gradients."""

    uses_gradients = False

    num_steps: int = 200
    num_targets: int = 0

    def init(self, problem: Problem, key: PRNGKeyArray) -> State:
        """Gives the start of a run."""
        start_key, later_key = jax.random.split(key)
        parameters = problem.confine(problem.draw(start_key))
        return State(
            parameters, (parameters, jnp.float32(-jnp.inf), jax.random.key_data(later_key))
        )

    def step(self, problem: Problem, state: State, reading: Reading) -> State:
        """Gives the next state."""
        best, best_loss, key_data = state.memory
        best = jnp.where(reading.loss >= best_loss, state.parameters, best)
        key = jax.random.fold_in(
            jax.random.wrap_key_data(key_data, impl="threefry2x32"), reading.step
        )
        lots, places = jax.random.uniform(key, (2, *best.shape), jnp.float32)
        chosen = lots <= jnp.maximum(0.02 + 0.3 * reading.decay() ** 2, lots.min())
        # Most draws land on a limit, where the worst changes tend to lie.
        drawn = problem.limits()[0] + problem.reach() * (6 * places - 2)
        memory = best, jnp.fmax(best_loss, reading.loss), key_data
        return State(problem.confine(jnp.where(chosen, drawn, best)), memory)
