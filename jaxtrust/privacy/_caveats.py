"""What could make a membership result mislead, each as a sentence for its notes."""

import hashlib

import numpy as np

from jaxtrust.core import warn
from jaxtrust.core.data import Dataset
from jaxtrust.models import Network
from jaxtrust.privacy._evidence import auc_p_value
from jaxtrust.privacy._shadows import Shadows
from jaxtrust.privacy._signals import Signals
from jaxtrust.train import Recipe

_FALSE_WARNINGS = 1e-3
_FALSE_NOTES = 0.05
_FEW_RECORDS = 100
_ACCURACY_GAP = 0.1
_LOG_ODDS_GAP = 2.0
_TRAINING_OPS = {"batch_norm": "batch norm", "dropout": "dropout"}


def on_groups(members: Dataset, non_members: Dataset) -> list[str]:
    """Warns of records in both groups, and notes groups too small to show much."""
    notes = []
    if shared := int(_found_in(non_members, members).sum()):
        message = (
            f"{shared:,} of the {len(non_members):,} non-members are also among the members. No "
            "attack can tell those apart, so the leak will look smaller than it is. Give "
            "non-members that the model was never trained on."
        )
        notes.append(warn(message))
    if min(len(members), len(non_members)) < _FEW_RECORDS:
        notes.append(
            f"With fewer than {_FEW_RECORDS} records in a group, only a large leak can be found. "
            "Give 1,000 or more of each."
        )
    return notes


def without_audited(
    population: Dataset | None, records: Dataset
) -> tuple[Dataset | None, list[str]]:
    """Drops the population's copies of audited records, which shadows would learn unnoticed."""
    if population is None or not (copies := _found_in(population, records)).any():
        return population, []
    note = f"Left out {copies.sum():,} records of `population` that are in one of the two groups."
    return population.take(~copies), [note]


def is_reversed(log_odds: np.ndarray, num_members: int) -> bool:
    """Whether the model is clearly surer of the non-members than of the members."""
    members, non_members = np.split(log_odds, [num_members])
    return auc_p_value(non_members, members) < _FALSE_WARNINGS


def on_order(target: Signals, num_members: int) -> list[str]:
    """Warns if the model is surer of the non-members, which plain training would not cause."""
    if not is_reversed(target.log_odds, num_members):
        return []
    message = (
        "The model is clearly more confident on the non-members than on the members, which can "
        "hide a leak. Check that the groups are not swapped, and that they come from one source "
        "with the same preprocessing."
    )
    return [warn(message)]


def on_guess(recipe: Recipe) -> str:
    """Says that the recipe is a guess."""
    return (
        f"No recipe was given, so the shadow models' training is a guess: Adam at 0.001, "
        f"{recipe.epochs} epochs, batches of {recipe.batch_size}. An attacker who knows the real "
        "recipe may find more."
    )


def on_export(model: Network) -> list[str]:
    """Says which training layers the file lacks, since exports often remove them."""
    present = {node.op for node in model.graph.nodes}
    absent = " or ".join(words for op, words in _TRAINING_OPS.items() if op not in present)
    if not absent or model.fitting:
        return []
    return [
        f"The shadow models copy the model's layers, which include no {absent}. If its export "
        "folded batch norm or dropped dropout, they train unlike the original and may find less."
    ]


def on_fit(target: Signals, shadows: Shadows, num_members: int) -> list[str]:
    """Says if the shadows fit their own records, or unseen ones, much unlike the target."""
    is_member = np.arange(len(target.correct)) < num_members
    sides = {
        "their training records": (is_member, shadows.trained_on),
        "unseen records": (~is_member, ~shadows.trained_on),
    }
    for words, (ours, theirs) in sides.items():
        if contrast := _contrast(_select(target, ours), _select(shadows.signals, theirs)):
            return [
                f"The shadow models fit {words} much {contrast}. The attacks that use them may "
                "miss a leak; a `recipe` closer to the real training would help."
            ]
    return []


def on_difficulty(shadows: Shadows, num_members: int) -> list[str]:
    """Notes, or warns if it is clear, that one group is easier for shadows that never saw it."""
    unseen = ~shadows.trained_on
    seen_by_all = ~unseen.any(axis=0)
    ease = shadows.signals.log_odds.sum(axis=0, where=unseen) / np.maximum(unseen.sum(axis=0), 1)
    ease[seen_by_all] = np.median(ease)
    groups = np.split(ease, [num_members])
    easier, harder = auc_p_value(*groups), auc_p_value(*groups[::-1])
    p_value = 2 * min(easier, harder)
    if p_value >= _FALSE_NOTES:
        return []
    words, effect = ("easier", "pass for") if easier < harder else ("harder", "hide")
    message = (
        f"The members are {words} than the non-members even for shadow models that never saw "
        f"them (p = {p_value:.1g}), so the groups may differ in kind. That can {effect} a leak. "
        "Draw both at random from one source."
    )
    return [warn(message) if p_value < _FALSE_WARNINGS else message]


def _select(signals: Signals, mask: np.ndarray) -> Signals:
    return Signals(signals.log_odds[mask], signals.correct[mask])


def _contrast(target: Signals, shadows: Signals) -> str | None:
    theirs, ours = shadows.correct.mean(), target.correct.mean()
    luck = 1.5 / np.sqrt(len(target.correct))  # three standard errors at the most
    if abs(theirs - ours) > max(_ACCURACY_GAP, luck):
        figures = f"accuracy {theirs:.0%} against {ours:.0%}"
    else:
        theirs, ours = np.median(shadows.log_odds), np.median(target.log_odds)
        if abs(theirs - ours) <= max(_LOG_ODDS_GAP, 0.4 * max(abs(theirs), abs(ours))):
            return None
        figures = f"median log-odds of the true class {theirs:.1f} against {ours:.1f}"
    return f"{'better' if theirs > ours else 'worse'} than the model does ({figures})"


def _found_in(data: Dataset, other: Dataset) -> np.ndarray:
    known = set(_fingerprints(other))
    return np.array([each in known for each in _fingerprints(data)], bool)


def _fingerprints(data: Dataset) -> list[tuple[bytes, int]]:
    # Adding zero turns -0.0 into 0.0.
    hashes = (hashlib.sha256((row + 0).tobytes()).digest() for row in data.x)
    return list(zip(hashes, data.y.tolist(), strict=True))
