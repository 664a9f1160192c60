"""The compiled kernel: a fixed number of lanes, each running its own attack at its own step."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxtrust.attacks import _losses, _optimiser
from jaxtrust.attacks._losses import Goal, Scores
from jaxtrust.attacks._optimiser import Iterate, choose
from jaxtrust.attacks._threats import THREATS, Point, Region, Threat
from jaxtrust.models import Classifier

# A lead below this share of the logits might not survive another runtime's rounding.
_CLEAR_LEAD = 1e-4


class Job(NamedTuple):
    """One run on one example. `stream` is the seed, the example's index and the run's."""

    region: Region
    goal: Goal
    num_steps: Int[Array, ""]
    stream: UInt32[Array, " 3"]


class Finding(NamedTuple):
    """The most clearly misclassified point so far. `lead` is -inf while there is none."""

    witness: Point
    lead: Float[Array, ""]
    clear: Bool[Array, ""]
    had_gradient: Bool[Array, ""]
    had_nan: Bool[Array, ""]


class Lane(NamedTuple):
    """A job under way. Every leaf has a leading lane axis outside this module."""

    job: Job
    state: _optimiser.State
    finding: Finding


@functools.partial(jax.jit, static_argnames="norm")
def start(jobs: Job, norm: str) -> Lane:
    """Gives lanes at the random starts of `jobs`."""
    return jax.vmap(functools.partial(_start_one, threat=THREATS[norm]))(jobs)


@functools.partial(jax.jit, static_argnames=("norm", "looped"))
def advance(
    model: Classifier,
    lanes: Lane,
    fresh_lanes: Lane,
    is_fresh: Bool[Array, " lanes"],
    num_gradients: Int[Array, ""],
    *,
    norm: str,
    looped: bool,
) -> Lane:
    """Swaps in the fresh lanes, then takes `num_gradients` steps in all, or one if not `looped`."""

    def step(_: Array | int, lanes: Lane) -> Lane:
        scores, pull_back = jax.vjp(model.scores, lanes.state.x)
        losses, slopes = jax.vmap(jax.value_and_grad(_losses.loss))(scores, lanes.job.goal)
        here = Iterate(lanes.state.x, losses.astype(model.dtype), *pull_back(slopes))
        return jax.vmap(functools.partial(_step_one, threat=THREATS[norm]))(lanes, here, scores)

    lanes = jax.vmap(choose)(is_fresh, fresh_lanes, lanes)
    return jax.lax.fori_loop(0, num_gradients, step, lanes) if looped else step(0, lanes)


def _start_one(job: Job, threat: Threat) -> Lane:
    seed, example, run = job.stream
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), example), run)
    state = _optimiser.init(threat.start(key, job.region), job.region, job.num_steps)
    no = jnp.array(False)
    return Lane(job, state, Finding(job.region.centre, state.best.loss, no, no, no))


def _step_one(lane: Lane, here: Iterate, scores: Scores, threat: Threat) -> Lane:
    job, state, finding = lane
    # Lanes run in whole segments, so a finished or successful one must stop recording.
    live = (state.steps_taken <= job.num_steps) & ~finding.clear
    lead = _losses.margin(scores, job.goal).astype(finding.lead.dtype)
    better = live & (scores.argmax() != job.goal.label) & (lead > finding.lead)
    is_nan = jnp.isnan(here.gradient)
    here = here._replace(gradient=jnp.where(is_nan, 0, here.gradient))
    steepest = jnp.where(is_nan, jnp.inf, jnp.abs(here.gradient)).max()
    finding = Finding(
        witness=jnp.where(better, here.x, finding.witness),
        lead=jnp.where(better, lead, finding.lead),
        clear=finding.clear | (better & (lead > _CLEAR_LEAD * jnp.abs(scores).max())),
        had_gradient=finding.had_gradient | (live & (steepest > 0)),
        had_nan=finding.had_nan | (live & (jnp.isinf(steepest) | jnp.isnan(lead))),
    )
    return Lane(job, _optimiser.step(state, here, job.region, job.num_steps, threat), finding)
