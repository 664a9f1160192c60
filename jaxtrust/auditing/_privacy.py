"""The audit's membership test, sized to its share of the budget."""

import dataclasses

import numpy as np

from jaxtrust.auditing._plan import (
    FORWARD_PASSES_A_STEP,
    MULTIPLY_ADDS_A_SECOND,
    ROBUSTNESS_ENDS,
    Gap,
)
from jaxtrust.core.data import Dataset
from jaxtrust.models import Forest, Network
from jaxtrust.privacy import MembershipResult, membership
from jaxtrust.train import Recipe, recorded_recipe

_RECORDS_A_SIDE = 1000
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
    budget: float,
    seed: int,
) -> tuple[MembershipResult | None, list[Gap]]:
    """Attacks random samples of both groups, with shadow models if there is time to train them."""
    if train is None or min(len(train), len(test)) < 2:
        reason = "It needs two or more records both from training (--train) and from testing."
        return None, [Gap("Whether the model reveals its training data", reason)]
    rng = np.random.default_rng(seed)
    members, non_members = (
        data.take(np.sort(rng.permutation(len(data))[:_RECORDS_A_SIDE])) for data in (train, test)
    )
    if isinstance(model, Forest):
        result = membership(model, members=members, non_members=non_members, shadows=0, seed=seed)
        reason = "They train copies of the model, and jaxtrust does not train forests."
        return result, [Gap("The strongest privacy attacks", reason)]
    seconds = FORWARD_PASSES_A_STEP * model.graph.multiply_adds / MULTIPLY_ADDS_A_SECOND
    num_models = _NUM_SHADOWS + (0 if recipe else _CANDIDATES)
    epochs = int((1 - ROBUSTNESS_ENDS) * budget / (num_models * len(members) * seconds or 1))
    affordable = epochs >= (recipe.epochs if recipe else _FEWEST_EPOCHS)
    recorded = None if recipe else recorded_recipe(model, len(members))
    is_recorded = recorded is not None and epochs >= recorded[0].epochs
    result = membership(
        model,
        members=members,
        non_members=non_members,
        shadows=_NUM_SHADOWS if affordable else 0,
        recipe=recipe,
        max_epochs=None if is_recorded else int(np.clip(epochs, 1, _MOST_EPOCHS)),
        seed=seed,
    )
    if not affordable:
        reason = (
            "They train copies of the model, which would not fit the time budget. Raise --budget, "
            "or run `jaxtrust privacy`."
        )
        return result, [Gap("The strongest privacy attacks", reason)]
    if not result.num_shadows:
        reason = "They train copies of the model, and none could be trained. The notes say why."
        return result, [Gap("The strongest privacy attacks", reason)]
    if len(train) > _LARGER * len(members) and not (recipe and recipe.train_size):
        note = (
            f"Each shadow model was trained on about {len(members):,} records and the model on "
            f"{len(train):,}, which weakens the attacks that use them. `jaxtrust privacy` uses all."
        )
        result = dataclasses.replace(result, notes=(*result.notes, note))
    return result, []
