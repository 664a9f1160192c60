"""Decides a forest's examples by the exact search, and replays what that finds."""

import functools
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxtrust import forests
from jaxtrust.attacks import Subject
from jaxtrust.certification._result import Change
from jaxtrust.core import Ball, InputError, SoundnessError, UnsupportedError
from jaxtrust.core.data import Schema
from jaxtrust.models import Forest

Rows = Float[np.ndarray, "rows columns"]

_DOUBTFUL = (
    "On {:,} examples the answer rests on scores so close that the source's own rounding decides "
    "between them. They count as undecided."
)
_UNSETTLED = (
    "On {:,} examples, `reachable_labels` also lists labels that were neither reached nor ruled "
    "out. A longer `timeout` may settle them."
)


def check_searchable(ball: Ball) -> None:
    """Refuses a set that is not a box."""
    if ball.norm != "linf":
        raise UnsupportedError('Forests are verified in Linf only. Use `norm="linf"`.')
    if ball.limits:
        raise UnsupportedError("Forests are verified within one range. Give `clip` as (low, high).")


def decide_forest(
    forest: Forest, x: Rows, ball: Ball, *, timeout: float, labels: bool = False
) -> forests.Verdicts:
    """Gives verdicts whose counterexamples the model's own prediction has confirmed."""
    regions = _regions(x, ball, np.arange(len(x)), np.full(len(x), ball.eps))
    verdicts = forests.decide(forest.trees, regions, timeout=timeout, labels=labels)
    assert verdicts.points is not None
    _replay(forest, regions.take(verdicts.unstable), verdicts.points[verdicts.unstable])
    return verdicts


def forest_findings(
    subject: Subject,
    forest: Forest,
    ball: Ball,
    *,
    method: str,
    timeout: float,
    find_radii: bool,
    find_labels: bool,
) -> dict[str, Any]:
    """Gives the fields of a `CertificationResult` that say what was found."""
    check_searchable(ball)
    data = subject.data
    if method != "interval":
        verdicts = decide_forest(forest, data.x, ball, timeout=timeout, labels=find_labels)
    elif find_radii or find_labels or ball.free:
        raise InputError("Radii, labels and free categories need the search. Leave out `method`.")
    else:
        everyone, radii = np.arange(len(data)), np.full(len(data), ball.eps)
        verdicts = forests.bound(forest.trees, _regions(data.x, ball, everyone, radii))
    points = data.x
    if verdicts.points is not None:
        points = np.where(verdicts.unstable[:, None], verdicts.points, data.x)
    schema = ball.schema or Schema.of_quantities(data.x.shape[1]).with_names(data.feature_names)
    counts = {_DOUBTFUL: verdicts.doubtful.sum()}
    found: dict[str, Any] = {}
    if verdicts.reached is not None and verdicts.unsettled is not None:
        found["reachable"] = verdicts.reached | verdicts.unsettled
        counts[_UNSETTLED] = verdicts.unsettled.any(axis=1).sum()
    if find_radii:
        found["certified_radii"], found["breaking_radii"] = _radii(forest, data.x, ball, timeout)
    return found | {
        "notes": subject.notes + tuple(note.format(n) for note, n in counts.items() if n),
        "margins": np.full(len(data), np.nan),
        "stable": verdicts.stable,
        "doubtful": verdicts.doubtful,
        "tied": verdicts.top.sum(axis=1) > 1,
        "counterexamples": data.as_given(points, only=verdicts.unstable),
        "changes": tuple(_changes(*pair, schema) for pair in zip(data.x, points, strict=True)),
    }


def _radii(forest: Forest, x: Rows, ball: Ball, timeout: float) -> tuple[np.ndarray, np.ndarray]:
    regions_fn = functools.partial(_regions, x, ball)
    cuts = forest.trees.cuts[np.abs(forest.trees.cuts) < 1e38]
    start = ball.eps or float(np.std(cuts) if len(cuts) else 0) / 100 or 1.0
    found = forests.find_radii(
        forest.trees, regions_fn, num_rows=len(x), start=start, timeout=timeout
    )
    rows = np.flatnonzero(np.isfinite(found.breaking))
    _replay(forest, regions_fn(rows, found.breaking[rows]), found.points[rows])
    return found.certified, found.breaking


def _regions(x: Rows, ball: Ball, rows: np.ndarray, radii: np.ndarray) -> forests.Regions:
    x, (low, high) = x[rows], ball.clip or (-np.inf, np.inf)
    with np.errstate(over="ignore"):
        reach = radii[:, None] * np.array([ball.scales or (1.0,)])
        lower, upper = np.maximum(x - reach, low), np.minimum(x + reach, high)
    fixed = (reach == 0) | (False if ball.schema is None else ball.schema.fixed(x))
    lower, upper = np.where(fixed, x, lower), np.where(fixed, x, upper)
    groups = [each for each in ball.free if len(each.columns) > 1]
    for group in groups:
        lower[:, group.columns], upper[:, [int(at) for at in group.values]] = 0, 1
    return forests.Regions(
        x,
        boxes=(lower, upper),
        one_hot=tuple(group.columns for group in groups),
        categories={each.columns[0]: each.values for each in ball.free if each not in groups},
    )


def _replay(forest: Forest, regions: forests.Regions, points: Rows) -> None:
    lower, upper = regions.ends()
    inside = ((lower <= points) & (points <= upper)) | (np.isnan(points) & np.isnan(regions.x))
    for column, values in regions.categories.items():
        inside[:, column] = np.isin(points[:, column], values) | inside[:, column]
    before, after = (forest.trees.rule.top(forest.sums(each)) for each in (regions.x, points))
    if not (inside.all() and (before != after).any(axis=1).all()):
        raise SoundnessError(
            "A counterexample lies outside the allowed changes, or does not change the label. "
            "This is a bug in jaxtrust: please report it."
        )


def _changes(row: np.ndarray, point: np.ndarray, schema: Schema) -> tuple[Change, ...]:
    return tuple(
        Change(column.name, column.shown(row[at]), column.shown(point[at]))
        for at in np.flatnonzero((row != point) & ~np.isnan(row))
        for column in [schema.columns[at]]
    )
