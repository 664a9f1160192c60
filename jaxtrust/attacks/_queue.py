"""The queue of runs, and the best that they have found for each example, both on the device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxtrust.attacks._lanes import NO_TICKET, Finding, Run

EARLIER_QUEUE = -1


class Queue(NamedTuple):
    """Runs in the order in which they start. Those without a ticket are padding.

    The earliest run that clearly breaks an example gives its witness, and makes the later ones
    needless. So what is found does not depend on the number of lanes.

    Attributes:
        cursor: The first ticket that has not been handed out.
        tallies: The `Tally` of each run that has ended.
        breakers: For each example, the earliest ticket that clearly broke it.
        finders: For each example, the earliest ticket that reached its highest lead, `leads`.
    """

    runs: Run
    cursor: Int[Array, ""]
    tallies: Int[Array, "runs 5"]
    breakers: Int[Array, " rows"]
    leads: Float[Array, " rows"]
    finders: Int[Array, " rows"]


class Best(NamedTuple):
    """The parts of `Finding` that stay on the device from queue to queue, for each example."""

    witnesses: Float[Array, " rows *shape"]
    class_leads: Float[Array, "rows classes"]
    had_gradient: Bool[Array, " rows *shape"]


class Load(NamedTuple):
    """How many runs have just started, are in a lane, and still wait for one."""

    num_started: int
    num_running: int
    num_waiting: int


def dequeue(
    queue: Queue, is_free: Bool[Array, " lanes"]
) -> tuple[Int[Array, ""], Run, Int[Array, " 3"]]:
    """Hands the next runs that are still needed to the free lanes.

    Returns:
        The new cursor, a run for each lane (without a ticket if it gets none), and the `Load`.
    """
    tickets = queue.runs.ticket
    is_waiting = (tickets >= queue.cursor) & (tickets < queue.breakers[queue.runs.row])
    # The cursor would skip runs if a device's `top_k` broke ties in its own order, so none tie.
    urgency = jnp.where(is_waiting, jnp.arange(len(tickets), 0, -1, dtype=jnp.float32), 0)
    _, upcoming = jax.lax.top_k(urgency, len(is_free))
    chosen = upcoming[jnp.cumsum(is_free) - is_free]
    is_started = is_free & is_waiting[chosen]
    runs = jax.tree.map(lambda leaf: leaf[chosen], queue.runs)
    cursor = jnp.where(is_started, chosen + 1, queue.cursor).max()
    num_started = is_started.sum()
    load = Load(num_started, num_started + (~is_free).sum(), is_waiting.sum() - num_started)  # type: ignore[arg-type]
    runs = runs._replace(ticket=jnp.where(is_started, runs.ticket, NO_TICKET))
    return cursor, runs, jnp.array(load)


def record(
    queue: Queue, best: Best, runs: Run, findings: Finding, is_over: Bool[Array, " lanes"]
) -> tuple[Queue, Best, Bool[Array, " lanes"]]:
    """Enters the findings of the runs that are over. Entering one twice changes nothing.

    Returns:
        The queue, the best findings, and which lanes are now free: over, or no longer needed.
    """
    tickets = jnp.where(is_over, runs.ticket, NO_TICKET)
    # An index past the end is dropped.
    rows = jnp.where(tickets == NO_TICKET, len(queue.leads), runs.row)
    breakers = queue.breakers.at[rows].min(jnp.where(findings.is_clear, tickets, NO_TICKET))
    leads = queue.leads.at[rows].max(findings.lead)
    finders = jnp.where(leads > queue.leads, NO_TICKET, queue.finders)
    finders = finders.at[rows].min(jnp.where(findings.lead == leads[runs.row], tickets, NO_TICKET))
    winners = jnp.where(breakers < NO_TICKET, breakers, finders)
    winning_rows = jnp.where(tickets == winners[runs.row], rows, len(queue.leads))
    best = Best(
        best.witnesses.at[winning_rows].set(findings.witness),
        best.class_leads.at[rows].max(findings.class_leads),
        best.had_gradient.at[rows].max(findings.had_gradient),
    )
    tallies = queue.tallies.at[tickets].set(findings.tally)
    queue = queue._replace(tallies=tallies, breakers=breakers, leads=leads, finders=finders)
    return queue, best, is_over | (breakers[runs.row] < runs.ticket)
