"""Finds each image's smallest breaking strength under one threat model."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxtrust.attacks._subject import Subject
from jaxtrust.attacks.threats._canvas import Canvas
from jaxtrust.attacks.threats._lanes import Lanes, Setting
from jaxtrust.attacks.threats._model import ThreatModel, optimizers_of
from jaxtrust.attacks.threats._optimizers import Optimizer, RandomSearch
from jaxtrust.attacks.threats._schedule import Case, Plan, plan
from jaxtrust.core import Workers, progress, warn

_ROWS_AT_ONCE = 2000

BLIND = (
    "On some unbroken images the gradient was zero throughout, or something was NaN, so the attack "
    "could not search well there and may overstate robustness."
)
_MASKED = (
    "Random search broke images that gradients did not, so the model's gradients mislead and the "
    "attack may overstate robustness."
)
_MISLED = (
    "On many unbroken images the loss did not change as the gradient foretold, so the model's "
    "gradients mislead and the attack may overstate robustness."
)
_UNSTEADY = (
    "Some misclassified images were classified correctly on a second look, and do not count. The "
    "model's output may vary between calls or with the rest of the batch."
)


class Found(NamedTuple):
    """How many of the strengths each image survived, and the witness of the next, if any."""

    num_survived: Int[np.ndarray, " rows"]
    points: Float[np.ndarray, " rows *shape"]
    predictions: Int[np.ndarray, " rows"]
    num_gradients: int
    notes: tuple[str, ...]

    @classmethod
    def nothing(cls, subject: Subject, num_strengths: int) -> "Found":
        """Gives the state before any attack."""
        counts = np.where(subject.correct, num_strengths, 0)
        return cls(counts, subject.data.x.copy(), subject.predictions, 0, ())


def search(
    subject: Subject,
    canvas: Canvas,
    threat: ThreatModel,
    strengths: Sequence[float],
    *,
    seed: int,
    first_row: int = 0,
) -> Found:
    """Attacks at ascending `strengths`. A strength of 0 leaves an image as it is.

    Each image's search depends on nothing but that image, `seed` and its row plus `first_row`.
    """
    optimizers, held = optimizers_of(threat), threat._held(canvas.shape)
    found, grid = Found.nothing(subject, len(strengths)), np.array(strengths, np.float32)
    setting = Setting(subject, canvas, held, grid, seed, first_row, subject.gives_probabilities)
    rows, notes, num_gradients = np.flatnonzero(subject.correct), [threat._caveat(canvas.shape)], 0
    with progress("Attacking", len(rows) * len(optimizers)) as advance:
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            cases = [_case(setting, row) for row in rows[first : first + _ROWS_AT_ONCE]]
            for rank, optimizer in enumerate(optimizers):
                close = [case for case in cases if case.is_close]
                num_gradients += _sweep(setting, optimizer, close, advance, probing=rank == 0)
                advance(len(cases) - len(close))
            notes += _without_gradients(setting, cases)
            notes += _confirm(setting, cases, found)
    warnings = tuple(warn(note) for note in dict.fromkeys(notes) if note)
    return found._replace(num_gradients=num_gradients, notes=warnings)


def _case(setting: Setting, row: int) -> Case:
    logits = setting.logits(row)
    return Case(row, logits - logits[setting.subject.data.y[row]], len(setting.strengths))


def _sweep(
    setting: Setting,
    optimizer: Optimizer,
    cases: list[Case],
    advance: Callable[[float], None],
    *,
    probing: bool,
) -> int:
    """Runs one optimizer on all workers, and gives the gradients that it spent."""
    waiting, lock, workers, spent = iter(cases), threading.Lock(), Workers(), []
    lowest = int(np.sum(setting.strengths <= 0))

    def counted(case: Case) -> Plan:
        yield from plan(case, optimizer, lowest=lowest, probing=probing)
        advance(1)

    def take() -> tuple[Case, Plan] | None:
        with lock:
            case = next(waiting, None)
        return None if case is None else (case, counted(case))

    def work() -> None:
        lanes = Lanes(setting, optimizer, take)
        lanes.run(workers.stopping.is_set)
        spent.append(lanes.num_gradients)

    workers.run(work, at_most=-(-len(cases) // 8))
    return sum(spent)


def _without_gradients(setting: Setting, cases: list[Case]) -> list[str]:
    """Gives random search the images on which gradients were of no use."""
    suspects = [case for case in cases if case.num_survived and (case.is_blind or case.is_misled)]
    before = [case.num_survived for case in suspects]
    _sweep(setting, RandomSearch(), suspects, lambda amount: None, probing=False)
    if any(case.is_blind and case.num_survived for case in suspects):
        return [BLIND]
    lowered = sum(case.num_survived < old for case, old in zip(suspects, before, strict=True))
    # On any model, a lucky draw now and then beats a run.
    if lowered > len(cases) / 20:
        return [_MASKED]
    misled = [case.is_misled for case in cases if case.num_survived]
    return [_MISLED] if sum(misled) > len(misled) / 4 else []


def _confirm(setting: Setting, cases: list[Case], found: Found) -> list[str]:
    """Records each image's weakest witness that a fresh forward pass misclassifies too."""
    subject, num_refuted = setting.subject, 0
    while cases := [case for case in cases if case.witnesses]:
        levels, images = zip(*(case.witnesses.pop() for case in cases), strict=True)
        rows = np.array([case.row for case in cases])
        points = setting.canvas.to_inputs(np.stack(images), subject.model.dtype)
        points = points.clip(*setting.canvas.clip)
        scores = subject.model.host_scores(points)
        holds = (scores.argmax(axis=1) != subject.data.y[rows]) & ~np.isnan(scores).any(axis=1)
        found.num_survived[rows[holds]] = np.array(levels)[holds]
        found.points[rows[holds]] = points[holds]
        found.predictions[rows[holds]] = scores[holds].argmax(axis=1)
        cases = [case for case, is_done in zip(cases, holds, strict=True) if not is_done]
        num_refuted += len(cases)
    return [_UNSTEADY] if num_refuted else []
