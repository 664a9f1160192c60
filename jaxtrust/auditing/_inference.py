"""The audit's tests of attributes, properties and inversion, each where it applies and fits."""

import dataclasses
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtrust import privacy
from jaxtrust.auditing._plan import FORWARD_PASSES_A_STEP, MULTIPLY_ADDS_A_SECOND, Gap
from jaxtrust.core import Clip, InputError, JaxtrustWarning
from jaxtrust.core.data import Dataset, image_layout, quote
from jaxtrust.models import Forest, Network, has_gradients
from jaxtrust.train import Recipe, recorded_recipe

_RECORDS_A_SIDE = 1000
_SENSITIVE = re.compile(
    r"(sex|gender|race|ethnicity|religion|disability|marital[-_ .]?status)([-_=: .].+)?",
    re.IGNORECASE,
)
_INVERSION_SHARE, _PROPERTY_SHARE = 0.05, 0.2
"""Of the budget."""
_MOST_CLASSES = 10
_FEWEST_STEPS, _MOST_STEPS = 50, 1000
_FEWEST_RECORDS = 500
_NUM_SHADOWS, _CANDIDATES = 48, 4
_FEWEST_EPOCHS, _MOST_EPOCHS = 10, 30
_SECONDS_A_STEP = 3e-5
_QUERY_SHARE = 4


def sensitive_columns(given: Any, data: Dataset) -> list[Any]:
    """Gives the columns to hide: the user's, checked, or else those whose names suggest it."""
    if given is not None:
        listed = list(given) if np.iterable(given) and not isinstance(given, str) else [given]
        for each in listed:
            for key in each if np.ndim(each) else [each]:
                privacy.find_column(data, key, "sensitive")
        return listed
    groups: dict[str, list[str]] = {}
    for name in data.feature_names or ():
        if match := _SENSITIVE.fullmatch(name):
            groups.setdefault(match[1].lower(), []).append(name)
    return list(groups.values())


def infer_attributes(
    model: Network | Forest, train: Dataset | None, test: Dataset, columns: Sequence[Any], seed: int
) -> tuple[tuple[privacy.AttributeResult, ...], list[Gap]]:
    """Hides each of `columns` in random samples of both groups."""
    subject = "Whether the model reveals a sensitive column"
    if train is None or not columns:
        reason = "It needs records from training (--train), and the column's name (--sensitive)."
        return (), [Gap(subject, reason)] if columns or len(model.input_shape) == 1 else []
    rng, results, gaps = np.random.default_rng(seed), [], []
    members, non_members = (
        data.take(np.sort(rng.permutation(len(data))[:_RECORDS_A_SIDE])) for data in (train, test)
    )
    for column in columns:
        try:
            with warnings.catch_warnings():  # the membership test has warned of these same groups
                warnings.simplefilter("ignore", JaxtrustWarning)
                groups: Any = {"members": members, "non_members": non_members}
                results.append(
                    privacy.attribute_inference(model, **groups, column=column, seed=seed)
                )
        except InputError as error:
            gaps.append(Gap(subject, str(error)))
    return tuple(results), gaps


def invert(
    model: Network | Forest, data: Dataset, clip: Clip, budget: float
) -> tuple[privacy.InversionResult | None, list[Gap]]:
    """Inverts the commonest classes of a model of pictures."""
    subject = "Whether pictures of its classes can be rebuilt"
    if not image_layout(model.input_shape) or isinstance(model, Forest) or not has_gradients(model):
        return None, [Gap(subject, "That needs gradients.")] if image_layout(
            model.input_shape
        ) else []
    labels = np.sort(
        np.argsort(-np.bincount(data.y, minlength=model.num_classes), kind="stable")[:_MOST_CLASSES]
    )
    seconds = (
        FORWARD_PASSES_A_STEP * len(labels) * model.graph.multiply_adds / MULTIPLY_ADDS_A_SECOND
    )
    steps = int(min(_INVERSION_SHARE * budget / (seconds or 1e-9), _MOST_STEPS))
    if steps < _FEWEST_STEPS:
        return None, [Gap(subject, _too_slow("inversion"))]
    names = data.classes or model.classes or range(model.num_classes)
    try:
        return privacy.inversion(
            model, data=data, of_class=[names[at] for at in labels], num_steps=steps, clip=clip
        ), []
    except InputError as error:
        return None, [Gap(subject, str(error))]


def infer_class_share(
    model: Network | Forest,
    train: Dataset | None,
    test: Dataset,
    *,
    recipe: Recipe | None,
    budget: float,
    seed: int,
) -> tuple[privacy.PropertyResult | None, list[Gap]]:
    """Asks whether the commonest class's share can be told from a much lower and a higher one."""
    subject = "Whether the model reveals the make-up of its training data"
    if isinstance(model, Forest) or not model.num_parameters:
        return None, [Gap(subject, "That trains copies of the model, which needs a network.")]
    if train is None or min(len(train), len(test)) < _FEWEST_RECORDS:
        reason = f"It needs {_FEWEST_RECORDS} records each from training (--train) and testing."
        return None, [Gap(subject, reason)]
    size = (recipe and recipe.train_size) or len(train)
    known = recipe or (recorded_recipe(model, size) or [None])[0]
    step = FORWARD_PASSES_A_STEP * model.graph.multiply_adds / MULTIPLY_ADDS_A_SECOND
    epoch = size * (step + _SECONDS_A_STEP / (known or Recipe()).batch_size)
    epochs = _PROPERTY_SHARE * budget / (epoch * (_NUM_SHADOWS + _CANDIDATES))
    if epochs < (known.epochs if known else _FEWEST_EPOCHS):
        return None, [Gap(subject, _too_slow("property"))]
    label = int(np.bincount(train.y).argmax())
    share, name = (
        float((train.y == label).mean()),
        (train.classes or model.classes or range(model.num_classes))[label],
    )
    asked = np.random.default_rng(seed).permutation(len(test)) % _QUERY_SHARE == 0
    try:
        result = privacy.property_inference(
            model,
            population=privacy.joined(train, test.take(~asked)),
            queries=test.take(asked),
            of_class=[name],
            ratios=np.round([share / 2, share, (1 + share) / 2], 3),
            shadows=_NUM_SHADOWS,
            recipe=recipe,
            train_size=size,
            max_epochs=None if known else int(min(epochs, _MOST_EPOCHS)),
            attacks=["query", "kl"],
            seed=seed,
        )
    except InputError as error:
        return None, [Gap(subject, str(error))]
    note = f"The true share of class {quote(name)} in the training records is {share:.1%}."
    return dataclasses.replace(result, notes=(*result.notes, note)), []


def _too_slow(command: str) -> str:
    return f"That would not fit the time budget. Raise --budget, or run `jaxtrust {command}`."
