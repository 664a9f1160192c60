"""Which runs to make on one image, as generators that yield a `Run` and are sent its `Outcome`."""

import dataclasses
from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxtrust.attacks.threats._optimizers import Optimizer

# A rival class gets a run of its own if less than this share of the clean lead over it is left.
_CLOSE = 0.3
_PROBE_SHARE = 5


class Run(NamedTuple):
    """An attack at the strength with index `level`. `target` is a class, or -1 for any."""

    level: int
    num_steps: int
    target: int = -1


class Outcome(NamedTuple):
    """What a run met: a misclassified image, if any, and each class's best lead over the label."""

    witness: Any
    leads: Float[np.ndarray, " classes"]
    had_gradient: bool
    had_nan: bool
    was_misled: bool


@dataclasses.dataclass
class Case:
    """The search on one image.

    Attributes:
        row: Its index.
        clean_leads: Each class's lead over the label on the image as given.
        num_survived: The index of the smallest strength with a witness, or their number.
        witnesses: Each `(index of the strength, image)` found, the smallest last.
        is_close: Whether the last attack that it survived came close.
        is_blind: Whether the gradients of the run that it survived were zero throughout, or NaN.
        is_misled: Whether they seldom foretold how the loss would change.
    """

    row: int
    clean_leads: Float[np.ndarray, " classes"]
    num_survived: int
    witnesses: list[tuple[int, Any]] = dataclasses.field(default_factory=list)
    num_runs: int = 0
    is_close: bool = True
    is_blind: bool = False
    is_misled: bool = False


Plan = Generator[Run, Outcome, Any]


def plan(case: Case, optimizer: Optimizer, *, lowest: int, probing: bool) -> Plan:
    """Lowers `case.num_survived` until the strength below it survives the whole attack.

    Short runs bisect first, so that the whole attack is mostly spent on that one strength.
    """
    low = lowest
    while probing and case.num_survived - lowest > 1 and low < case.num_survived:
        level = (low + case.num_survived - 1) // 2
        outcome = yield from _run(case, Run(level, max(optimizer.num_steps // _PROBE_SHARE, 1)))
        low = low if outcome.witness is not None else level + 1
    low, num_broken = lowest, 0
    while low < case.num_survived:
        stride = 2 ** max(num_broken - 1, 0)
        level = max(case.num_survived - stride, (low + case.num_survived) // 2)
        if (yield from _whole_attack(case, optimizer, level)):
            num_broken += 1
        else:
            low = level + 1


def _whole_attack(case: Case, optimizer: Optimizer, level: int) -> Plan:
    outcomes = []
    for _ in range(optimizer.num_restarts):
        outcomes.append((yield from _run(case, Run(level, optimizer.num_steps))))
        if outcomes[-1].witness is not None:
            return True
    rivals = _close_rivals(case, outcomes)
    for target in rivals[: optimizer.num_targets]:
        if (yield from _run(case, Run(level, optimizer.num_steps, target))).witness is not None:
            return True
    case.is_close = bool(rivals)
    case.is_blind |= any(each.had_nan for each in outcomes)
    case.is_blind |= not any(each.had_gradient for each in outcomes)
    case.is_misled |= all(each.was_misled for each in outcomes)
    return False


def _run(case: Case, run: Run) -> Plan:
    outcome = yield run
    case.num_runs += 1
    if outcome.witness is not None:
        case.num_survived = run.level
        case.witnesses.append((run.level, outcome.witness))
    return outcome


def _close_rivals(case: Case, outcomes: list[Outcome]) -> list[int]:
    leads, clean = np.max([each.leads for each in outcomes], axis=0), case.clean_leads
    left = np.divide(leads, clean, out=np.full_like(leads, np.inf), where=clean < 0)
    return [int(at) for at in np.argsort(left, kind="stable") if left[at] < _CLOSE]
