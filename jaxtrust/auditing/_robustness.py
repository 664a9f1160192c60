"""Fills in the bracket: attacks and proofs at the main radius first, then at those around it."""

import dataclasses
import math
import time
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxtrust.attacks import Outcome, Plan, Subject, adapt, quick, search
from jaxtrust.auditing._bracket import Bracket, exhibits
from jaxtrust.auditing._forests import forest_bracket
from jaxtrust.auditing._plan import (
    ATTACK_ENDS,
    MAIN,
    MULTIPLES,
    MULTIPLY_ADDS_A_SECOND,
    OUTWARDS,
    ROBUSTNESS_ENDS,
    Gap,
)
from jaxtrust.bounds import check_supported, crown_multiply_adds
from jaxtrust.certification import check_agreement, check_searchable, prove, recheck_near_misses
from jaxtrust.core import Ball, Clip, Eps, Holding, UnsupportedError
from jaxtrust.core.data import Schema, image_layout
from jaxtrust.models import Forest, as_network

_FEWEST_WORTH_PROVING = 10


def measure_bracket(
    subject: Subject,
    norm: str,
    eps: Eps | None,
    clip: Clip,
    holding: Holding,
    num_examples: int,
    *,
    budget: float,
    seed: int,
) -> tuple[Bracket | None, list[str], list[Gap]]:
    """Gives the bracket if the model can be attacked, notes on it, and what was left unchecked."""
    model, notes = subject.model, []
    ball_fn = subject.any_ball if isinstance(model, Forest) else subject.ball
    try:
        ball = ball_fn(norm, 0 if eps is None else eps, clip, holding)
        if isinstance(model, Forest):
            check_searchable(ball)
    except UnsupportedError as error:
        return None, [], [Gap("Robustness to small changes", str(error))]
    if eps is None:
        ball, note = _default_ball(subject.data.x, ball)
        notes.append(note)
    rows = _choose_rows(subject.data.y, num_examples, seed)
    held = [Gap("Changes to some cells of the table", ball.held)] if ball.held else []
    if isinstance(model, Forest):
        seconds = ROBUSTNESS_ENDS * budget
        bracket, remarks = forest_bracket(subject.take(rows), model, ball, rows, seconds=seconds)
        return bracket, notes + remarks, held
    bracket_search = _BracketSearch(subject.take(rows), ball, budget=budget, seed=seed)
    bracket = bracket_search.run(rows)
    return bracket, notes + bracket_search.notes, held + bracket_search.gaps


def _default_ball(x: Float[np.ndarray, " rows *shape"], ball: Ball) -> tuple[Ball, str]:
    """Gives `ball` a radius that suits the data, and a note that says so."""
    advice = "the largest change that should not matter in your application."
    deviations = None if ball.schema is None else _deviations(x, ball.schema)
    if deviations is not None and ball.scales:
        deviations = deviations * ball.scales
    if ball.norm == "linf" and deviations is not None and deviations.any():
        scales = tuple(float(f"{0.1 * each:.1g}") for each in deviations)
        return dataclasses.replace(ball, eps=1.0, scales=scales), (
            "The radii are a default: a tenth of each column's standard deviation. Set --eps "
            f"COLUMN=RADIUS,... to {advice}"
        )
    eps = _default_eps(x, ball.norm, deviations)
    note = f"The radius {eps:.4g} is a default for this kind of data. Set --eps to {advice}"
    return ball.with_eps(eps), note


def _deviations(x: Float[np.ndarray, "rows columns"], schema: Schema) -> np.ndarray:
    """Gives each column's standard deviation over the cells that may change, or 0."""
    cells = np.ma.masked_array(np.nan_to_num(x), schema.fixed(x))
    return np.where(cells.ptp(axis=0).filled(0) > 0, cells.std(axis=0).filled(0), 0)


def _choose_rows(labels: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Gives the leading rows, which papers compare on, unless they would misrepresent the rest."""
    shares = np.bincount(labels) / len(labels)
    changes_if_shuffled = (len(labels) - 1) * (1 - shares @ shares)
    if np.count_nonzero(np.diff(labels)) >= changes_if_shuffled / 2:
        return np.arange(min(count, len(labels)))
    return np.sort(np.random.default_rng(seed).permutation(len(labels))[:count])


def _default_eps(
    x: Float[np.ndarray, " rows *shape"], norm: str, deviations: np.ndarray | None
) -> float:
    """Gives the customary radius for such pictures, or a tenth of a table's usual deviation."""
    layout, span = image_layout(x.shape[1:]), float(np.ptp(x))
    if layout is None:
        deviations = x.std(axis=0, dtype=np.float64) if deviations is None else deviations
        eps = (
            float(f"{0.1 * np.median(deviations[deviations > 0]):.1g}") if deviations.any() else 0.1
        )
    else:
        is_grey = layout == "hw" or x.shape[1 if layout == "chw" else -1] == 1
        eps = (0.1 if is_grey else 2 / 255) * (1 if x.min() >= 0 and x.max() <= 1 else span or 1)
    return eps if norm == "linf" else float(f"{eps * math.sqrt(x[0].size) / 2:.2g}")


class _BracketSearch:
    """A proof holds at every smaller radius and a counterexample at every larger one.

    Attributes:
        notes: What the reader should know about the figures.
        gaps: What was left unchecked.
    """

    def __init__(self, subject: Subject, ball: Ball, *, budget: float, seed: int) -> None:
        self._subject, self._budget, self._seed = subject, budget, seed
        self._balls = [ball.with_eps(float(ball.eps * multiple)) for multiple in MULTIPLES]
        self._proved, self._broken = np.zeros((2, len(MULTIPLES), len(subject.data)), bool)
        self._proved[0] = True
        self.notes: list[str] = []
        self.gaps: list[Gap] = []

    def run(self, rows: np.ndarray) -> Bracket:
        """Gives the bracket of the examples, which are the test data's `rows`."""
        start, correct = time.monotonic(), self._subject.correct
        end = start + ROBUSTNESS_ENDS * self._budget
        # Examples that will be proved are attacked in full too: each side checks the other.
        outcome = self._attack(MAIN, adapt, correct, start + ATTACK_ENDS * self._budget)
        self.notes += outcome.warn_if_masked()
        for at in OUTWARDS:
            hopeless = self._broken[at] if at > MAIN else ~self._broken[at + 1]
            self._attack(at, quick, correct & ~hopeless, end)
        method = self._choose_method()
        if method:
            self._prove_main(method, end)
        for done, at in enumerate(OUTWARDS):
            share = min(1, 2 / (len(OUTWARDS) - done))
            self._fill_in(at, method, time.monotonic() + share * (end - time.monotonic()))
        for ball, proved, broken in zip(self._balls, self._proved, self._broken, strict=True):
            check_agreement(ball, proved, broken)
        data = self._subject.data
        return Bracket(
            ball=self._balls[MAIN],
            radii=np.array([ball.eps for ball in self._balls]),
            rows=rows,
            correct=correct,
            proved=self._proved & correct,
            unbroken=~self._broken & correct,
            exhibits=exhibits(
                self._subject, outcome.points, outcome.predictions, outcome.broken, rows
            ),
            feature_names=data.schema.names if data.schema else data.feature_names,
        )

    def _attack(
        self, at: int, plan: Plan, among: Bool[np.ndarray, " rows"], deadline: float
    ) -> Outcome:
        options: Any = {"among": among, "seed": self._seed, "deadline": deadline}
        outcome = search(self._subject, self._balls[at], plan, **options)
        self._broken[at:] |= outcome.broken
        if not outcome.finished:
            self._ran_out("attack", at, "so a full one may break more")
        return outcome

    def _choose_method(self) -> str | None:
        graph = as_network(self._subject.model).graph
        try:
            check_supported(graph)
        except UnsupportedError as error:
            self.gaps.append(Gap("Proofs of robustness", str(error)))
            return None
        seconds = crown_multiply_adds(graph) / MULTIPLY_ADDS_A_SECOND
        if min(_FEWEST_WORTH_PROVING, len(self._subject.data)) * seconds <= self._budget:
            return "crown"
        reason = (
            "The model is too large for them within the time budget, so only quick interval "
            "bounds ran, which prove little. Raise --budget, or run `jaxtrust certify` on a few "
            "examples with a long --timeout."
        )
        self.gaps.append(Gap("The stronger proofs of robustness", reason))
        return "interval"

    def _prove_main(self, method: str, deadline: float) -> None:
        subject, ball, broken = self._subject, self._balls[MAIN], self._broken[MAIN]
        # Broken examples come last, and get the cheap part of the bounds as a check.
        order = np.argsort(broken, kind="stable")
        options: Any = {"method": method, "deadline": deadline}
        timeout = np.where(broken, 0, math.inf)
        proofs = prove(subject, ball, order[subject.correct[order]], timeout=timeout, **options)
        proofs = recheck_near_misses(subject, ball, proofs, broken=broken, **options)
        self._record(MAIN, proofs.proved, deadline)

    def _fill_in(self, at: int, method: str | None, deadline: float) -> None:
        """Narrows the bracket at a radius whose neighbour towards the main one is done."""
        if method:
            hopeful = self._open(at) & (self._proved[at - 1] if at > MAIN else True)
            options: Any = {"method": method, "deadline": deadline}
            proofs = prove(self._subject, self._balls[at], np.flatnonzero(hopeful), **options)
            self._record(at, proofs.proved, deadline)
        hopeful = self._open(at) & (True if at > MAIN else self._broken[at + 1])
        self._attack(at, adapt, hopeful, deadline)

    def _open(self, at: int) -> Bool[np.ndarray, " rows"]:
        return self._subject.correct & ~self._proved[at] & ~self._broken[at]

    def _record(self, at: int, proved: Bool[np.ndarray, " rows"], deadline: float) -> None:
        self._proved[: at + 1] |= proved
        if time.monotonic() > deadline and self._open(at).any():
            self._ran_out("proof", at, "so more examples may be provable")

    def _ran_out(self, side: str, at: int, effect: str) -> None:
        where = "the main radius" if at == MAIN else "some other radii of the chart"
        note = f"The {side} ran out of time at {where}, {effect}. Raise --budget to finish it."
        if note not in self.notes:
            self.notes.append(note)
