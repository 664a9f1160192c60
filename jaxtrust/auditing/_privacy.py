"""The audit's membership test, sized to its share of the budget."""

import dataclasses
from typing import Any

import numpy as np

from jaxtrust.auditing._budget import Budget
from jaxtrust.auditing._plan import MEMBERSHIP_ENDS, SHADOWS, sample_groups, seconds_a_gradient
from jaxtrust.core import UnsupportedError, check_time
from jaxtrust.core.data import Dataset
from jaxtrust.models import Forest, Network
from jaxtrust.privacy import MembershipResult, membership
from jaxtrust.train import Recipe, recorded_recipe

_ANY = "Whether the model reveals its training data"
_STRONGEST = "The strongest privacy attacks"
_COPIES = "They train copies of the model"
_NUM_SHADOWS = 8
_FEWEST_EPOCHS = 3
_MOST_EPOCHS = 30
_CANDIDATES = 4
_LARGER = 1.1


def attack_membership(
    model: Network | Forest,
    train: Dataset | None,
    test: Dataset,
    *,
    recipe: Recipe | None,
    budget: Budget,
    seed: int,
) -> MembershipResult | None:
    """Attacks random samples of both groups: with shadow models, or failing that without."""
    if train is None or min(len(train), len(test)) < 2:
        reason = "It needs two or more records both from training (--train) and from testing."
        budget.leave_out(_ANY, reason)
        return None
    groups: Any = sample_groups(model, train, test, seconds=budget.seconds, seed=seed)
    with budget.turn(_STRONGEST, SHADOWS.ends):
        size = len(groups["members"])
        training = _affordable_training(model, size, recipe, budget.for_training(SHADOWS))
        result = membership(model, **groups, shadows=_NUM_SHADOWS, **training, seed=seed)
        if not result.num_shadows:
            budget.leave_out(
                _STRONGEST, f"{_COPIES}, and none could be trained. The notes say why."
            )
        elif len(train) > _LARGER * size and not (recipe and recipe.train_size):
            note = (
                f"Each shadow model was trained on about {size:,} records and the model on "
                f"{len(train):,}, which weakens the attacks that use them. `jaxtrust privacy` "
                "uses all."
            )
            return dataclasses.replace(result, notes=(*result.notes, note))
        return result
    with budget.turn(_ANY, MEMBERSHIP_ENDS):
        check_time()
        return membership(model, **groups, shadows=0, seed=seed)
    return None


def _affordable_training(
    model: Network | Forest, size: int, recipe: Recipe | None, seconds: float
) -> dict[str, Any]:
    if isinstance(model, Forest):
        raise UnsupportedError(f"{_COPIES}, and jaxtrust does not train forests.")
    num_models = _NUM_SHADOWS + (0 if recipe else _CANDIDATES)
    epochs = seconds / (num_models * size * seconds_a_gradient(model))
    if epochs < (recipe.epochs if recipe else _FEWEST_EPOCHS):
        raise UnsupportedError(
            f"{_COPIES}, which would not fit the time budget. Raise --budget, or run "
            "`jaxtrust privacy`."
        )
    recorded = None if recipe else recorded_recipe(model, size)
    is_recorded = recorded is not None and epochs >= recorded[0].epochs
    most = None if is_recorded else int(np.clip(epochs, 1, _MOST_EPOCHS))
    return {"recipe": recipe, "max_epochs": most}
