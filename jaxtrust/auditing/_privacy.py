"""The audit's membership test, sized to its share of the budget."""

import dataclasses

import numpy as np
import optax

from jaxtrust.auditing._plan import MULTIPLY_ADDS_A_SECOND, ROBUSTNESS_ENDS, Gap
from jaxtrust.core.data import Dataset
from jaxtrust.models import Forest, Network
from jaxtrust.privacy import MembershipResult, membership
from jaxtrust.train import Recipe, recorded_recipe

_RECORDS_A_SIDE = 1000
_NUM_SHADOWS = 8
_FEWEST_EPOCHS = 3
_GUESS = Recipe(optimizer=optax.adam(3e-3), epochs=15, batch_size=32)
_FORWARD_PASSES_A_STEP = 6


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
    seconds = _FORWARD_PASSES_A_STEP * model.graph.multiply_adds / MULTIPLY_ADDS_A_SECOND
    epochs = int((1 - ROBUSTNESS_ENDS) * budget / (_NUM_SHADOWS * len(members) * seconds or 1))
    recorded = None if recipe else recorded_recipe(model, len(members))
    is_recorded = recorded is not None and epochs >= recorded[0].epochs
    affordable = is_recorded or epochs >= (recipe.epochs if recipe else _FEWEST_EPOCHS)
    guess = dataclasses.replace(_GUESS, epochs=int(np.clip(epochs, 1, _GUESS.epochs)))
    result = membership(
        model,
        members=members,
        non_members=non_members,
        shadows=_NUM_SHADOWS if affordable else 0,
        recipe=None if is_recorded else recipe or guess,
        seed=seed,
    )
    if not affordable:
        reason = (
            "They train copies of the model, which would not fit the time budget. Raise --budget, "
            "or run `jaxtrust privacy`."
        )
        return result, [Gap("The strongest privacy attacks", reason)]
    if recipe is None and not is_recorded and result.num_shadows:
        why = "would not fit the time budget" if recorded else "is unknown"
        note = (
            f"How the model was trained {why}, so its copies for the privacy attacks were "
            f"trained by a guess ({guess.epochs} epochs of Adam on {len(members):,} records). An "
            "attacker who knows more may find more."
        )
        result = dataclasses.replace(result, notes=(*result.notes, note))
    return result, []
