"""The compiled kernel: a fixed number of lanes, each running its own attack at its own step."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxtrust.attacks._losses import Goal, Scores, margin
from jaxtrust.attacks._norms import NORMS, Norm, Region, in_radii, peak_one
from jaxtrust.attacks._solving import Point, Scalar
from jaxtrust.attacks._views import View

Tree = TypeVar("Tree")
State = Any
"""A rule's own pytree. Its `steps_taken` counts the steps that led to the next point."""

# A lead below this share of the logits might not survive another runtime's rounding.
_CLEAR_LEAD = 1e-4

CPU_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 1}
"""These halve the time to compile the kernel. It runs as fast, since libraries do the products."""
if jax.__version__.startswith("0.10."):
    CPU_OPTIONS["xla_cpu_use_fusion_emitters"] = False


class Job(NamedTuple):
    """One run on one example."""

    region: Region
    goal: Goal
    num_steps: Int[Array, ""]


class Iterate(NamedTuple):
    """A point with its loss and the loss's gradient."""

    x: Point
    loss: Scalar
    gradient: Point


class Rule(NamedTuple):
    """The compiled part of an attack, for one lane.

    Attributes:
        place: Gives the point to evaluate next.
        step: Moves on from that evaluation, which is told whether it was misclassified.
        strays: Whether points may lie outside the job's region, and then do not count.
        is_trial: Tells whether the next point serves only for its gradient.
        keeps_last: Whether a run goes on to its last point, and gives that as its witness.
    """

    loss: Callable[[Scores, Goal], Scalar]
    place: Callable[[State, Job, Norm], Point]
    step: Callable[[State, Iterate, Bool[Array, ""], Job, Norm], State]
    uses_gradient: bool = True
    strays: bool = False
    is_trial: Callable[[State], Bool[Array, ""]] | None = None
    keeps_last: bool = False


class Finding(NamedTuple):
    """What a run has seen.

    Attributes:
        witness: The point at which another class came furthest, with `lead` over the label.
        clear: Whether it is misclassified beyond doubt, which ends the run.
        peak: The highest loss.
        promise: The gain that the first gradient foretold for a step of one radius.
        felt: Marks the values that have had a gradient.
    """

    witness: Point
    lead: Scalar
    clear: Bool[Array, ""]
    peak: Scalar
    promise: Scalar
    had_gradient: Bool[Array, ""]
    had_nan: Bool[Array, ""]
    felt: Bool[Array, " *shape"]


class Lane(NamedTuple):
    """A job under way. Every leaf has a leading lane axis outside this module."""

    job: Job
    state: State
    finding: Finding


def new_lanes(jobs: Any, states: State) -> Lane:
    """Gives lanes, on the host, that have seen nothing yet."""
    centres = jobs.region.centre
    lowest, no = np.full(len(centres), -np.inf, centres.dtype), np.zeros(len(centres), bool)
    felt = np.zeros(centres.shape, bool)
    finding: Any = (centres, lowest, no, lowest, np.zeros_like(lowest), no, no, felt)
    return Lane(jobs, states, Finding(*finding))


def choose(condition: Bool[Array, ""], if_true: Tree, if_false: Tree) -> Tree:
    """Gives one of two pytrees of the same structure."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


@functools.cache
def compiled_advance() -> Callable[..., Lane]:
    """Gives `advance`, compiled for this platform."""
    options = CPU_OPTIONS if jax.default_backend() == "cpu" else None
    return jax.jit(advance, static_argnames=("rule", "norm"), compiler_options=options)


def advance(view: View, lanes: Lane, count: Array | None, *, rule: Rule, norm: str) -> Lane:
    """Evaluates and moves all lanes `count` times in a loop, or once if that is None."""

    def step(_: Any, moving: tuple[State, Finding]) -> tuple[State, Finding]:
        current = Lane(lanes.job, *moving)
        x = place(current, rule=rule, norm=norm)
        if not rule.uses_gradient:
            return update(current, x, view.draws(x), None, rule=rule, norm=norm)
        scores, pull_back = jax.vjp(view.draws, x)
        slopes = jax.vmap(jax.grad(functools.partial(_mean, rule.loss)))(scores, lanes.job.goal)
        return update(current, x, scores, *pull_back(slopes), rule=rule, norm=norm)

    moving = lanes.state, lanes.finding
    moved = step(0, moving) if count is None else jax.lax.fori_loop(0, count, step, moving)
    return Lane(lanes.job, *moved)


@functools.partial(jax.jit, static_argnames=("rule", "norm"))
def place(lanes: Lane, *, rule: Rule, norm: str) -> Float[Array, " lanes *shape"]:
    """Gives the points to evaluate next."""
    return jax.vmap(lambda lane: rule.place(lane.state, lane.job, NORMS[norm]))(lanes)


@functools.partial(jax.jit, static_argnames=("rule", "norm"))
def update(
    lanes: Lane,
    x: Float[Array, " lanes *shape"],
    scores: Float[Array, "lanes draws classes"],
    gradients: Float[Array, " lanes *shape"] | None,
    *,
    rule: Rule,
    norm: str,
) -> tuple[State, Finding]:
    """Records the evaluation of `x`, and moves on from it."""
    update_fn = functools.partial(_update_one, rule=rule, norm=NORMS[norm])
    return jax.vmap(update_fn)(lanes, x, scores, gradients)


def _mean(loss_fn: Callable[[Scores, Goal], Scalar], draws: Array, goal: Goal) -> Scalar:
    return jax.vmap(loss_fn, (0, None))(draws, goal).mean()


def _update_one(
    lane: Lane, x: Point, draws: Array, gradient: Point | None, *, rule: Rule, norm: Norm
) -> tuple[State, Finding]:
    (region, goal, num_steps), state, found = lane
    loss = _mean(rule.loss, draws, goal).astype(x.dtype)
    leads = jax.vmap(margin, (0, None))(draws, goal).astype(x.dtype)
    # A tie goes to the first class, so it counts as a lead only if that is another.
    earlier = jnp.where(jnp.arange(draws.shape[1])[None] < goal.label, draws, -jnp.inf)
    wins_tie = (leads.mean() == 0) & (earlier.max() == draws.max())
    lead = jnp.where(wins_tie, jnp.finfo(x.dtype).tiny, leads.mean())
    # Lanes run in whole segments, so a finished or successful one must stop recording.
    live = (state.steps_taken <= num_steps) & ~found.clear
    counts = live & _is_inside(x, region, norm) if rule.strays else live
    counts = counts & ~rule.is_trial(state) if rule.is_trial else counts
    better = counts & ((lead > found.lead) | rule.keeps_last)
    is_clear = (leads.min() > _CLEAR_LEAD * jnp.abs(draws).max()) & (not rule.keeps_last)
    found = found._replace(
        witness=jnp.where(better, x, found.witness),
        lead=jnp.where(better, lead, found.lead),
        clear=found.clear | (better & is_clear),
        peak=jnp.where(counts & (loss > found.peak), loss, found.peak),
    )
    if gradient is not None:
        gradient = jnp.where(region.lower < region.upper, gradient, 0)
        promise = norm.dual_length(gradient * _usable_radius(region))
        found = found._replace(
            promise=jnp.where(state.steps_taken == 0, promise, found.promise),
            had_gradient=found.had_gradient | (live & (promise > 0)),
            had_nan=found.had_nan | (live & ~jnp.isfinite(promise + lead)),
            felt=found.felt | (live & (gradient != 0)),
        )
        gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
    here = Iterate(x, loss, x if gradient is None else gradient)
    return rule.step(state, here, lead > 0, lane.job, norm), found


def _usable_radius(region: Region) -> Point:
    """Gives the radius, cut down for values with a far narrower range than the others."""
    widths = region.upper - region.lower
    return jnp.minimum(region.radius, 2 * region.radius.max() * peak_one(widths))


def _is_inside(x: Point, region: Region, norm: Norm) -> Bool[Array, ""]:
    in_box = ((region.lower <= x) & (x <= region.upper)).all()
    # Outside Linf, a region's radius is short of the true one by more than this.
    return in_box & (norm.length(in_radii(x - region.centre, region)) <= 1 + 3e-6)
