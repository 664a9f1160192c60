"""Decides a network's examples: a quick attack, bounds, a full attack, then branch and bound."""

import time
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxtrust.attacks import Subject, adapt, quick, search
from jaxtrust.certification._branching import branch
from jaxtrust.certification._proofs import check_agreement, prove, recheck_near_misses
from jaxtrust.core import Ball, progress

_SHARE_FOR_BOUNDS = 0.75
_MOST_PROBES = 20
_PROBES_A_TIMEOUT = 8
_RADIUS_TOLERANCE = 0.01
_CUT_SHORT = (
    "The attack on the undecided examples ran out of time; a longer `timeout` may break more."
)


class Verdicts(NamedTuple):
    """`margins` above 0 are proofs, and `points` holds a counterexample where `broken`."""

    margins: Float[np.ndarray, " rows"]
    points: Float[np.ndarray, " rows *shape"]
    broken: Bool[np.ndarray, " rows"]
    notes: tuple[str, ...] = ()


def decide_network(
    subject: Subject, ball: Ball, *, method: str, timeout: float, seed: int
) -> Verdicts:
    """Spends up to `timeout` seconds on each example, compilation apart."""
    first = search(subject, ball, quick, among=np.ones(len(subject.data), bool), seed=seed)
    # Broken examples get the cheap part of the bounds too, as a check on both sides.
    timeouts = np.where(first.broken, 0, timeout * _SHARE_FOR_BOUNDS)
    order = np.argsort(first.broken, kind="stable")
    proofs = prove(subject, ball, order, method=method, timeout=timeouts)
    check_agreement(ball, proofs.proved, first.broken)
    still_open = ~first.broken & ~proofs.proved
    deadline = time.monotonic() + timeout * (1 - _SHARE_FOR_BOUNDS) * still_open.sum()
    full = search(subject, ball, adapt, among=still_open, seed=seed, deadline=deadline)
    broken, points = first.broken | full.broken, first.points.copy()
    points[full.broken] = full.points[full.broken]
    margins, seconds = recheck_near_misses(subject, ball, proofs, broken=broken, method=method)
    rows = np.flatnonzero(~broken & ~(margins > 0) & (seconds > 0) & (method != "interval"))
    for row, (bound, point) in zip(rows, branch(subject, ball, rows, seconds, method), strict=True):
        margins[row] = max(margins[row], bound)
        if point is not None:
            broken[row], points[row] = True, point
    is_open = ~broken & ~(margins > 0)
    notes = full.warn_if_masked(is_open)
    if is_open.any() and not full.finished:
        notes += (_CUT_SHORT,)
    return Verdicts(margins, points, broken, notes)


def network_radii(
    subject: Subject, ball: Ball, verdicts: Verdicts, *, method: str, timeout: float, seed: int
) -> tuple[Float[np.ndarray, " rows"], Float[np.ndarray, " rows"]]:
    """Gives the largest radius proved for each example, and the smallest at which it is broken.

    From the `verdicts` at `ball`, radii are doubled until a proof fails, and then bisected.
    """
    proved = np.where(verdicts.margins > 0, ball.eps, 0.0)
    unproved = np.where(verdicts.margins > 0, np.inf, ball.eps)
    broken = np.where(verdicts.broken, ball.eps, np.inf)
    options = {"method": method, "timeout": timeout / _PROBES_A_TIMEOUT, "seed": seed}
    with progress("Finding radii", _MOST_PROBES) as advance:
        for _ in range(_MOST_PROBES):
            probes = np.where(np.isinf(unproved), 2 * proved, (proved + unproved) / 2)
            is_due = proved < (1 - _RADIUS_TOLERANCE) * unproved
            for eps in np.unique(probes[is_due]).tolist():
                rows = np.flatnonzero(is_due & (probes == eps))
                found = decide_network(subject.take(rows), ball.with_eps(eps), **options)  # type: ignore[arg-type]
                is_proved = found.margins > 0
                proved[rows[is_proved]], unproved[rows[~is_proved]] = eps, eps
                broken[rows[found.broken]] = eps
            advance(1)
    return proved, broken
