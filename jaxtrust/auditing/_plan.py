"""How an audit shares out its time, and how it records what it leaves out.

Sizes are planned from the model's arithmetic and not from a clock, so that runs repeat. The clock
only ends work that has overrun its turn.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxtrust.core.data import Dataset
from jaxtrust.models import Classifier, Network

MULTIPLY_ADDS_A_SECOND = 2e10
"""About two CPU cores."""
_FORWARD_PASSES_A_STEP = 6
_MOST_RECORDS, _FEWEST_RECORDS = 1000, 100
_SHARE_FOR_QUERIES = 0.05


class Turn(NamedTuple):
    """The share of the budget that some work is sized for, and that by which it must be over."""

    planned: float
    ends: float


ATTACK_ENDS, BOUNDS_END = 0.25, 0.45
SHADOWS = Turn(0.25, 0.72)
MEMBERSHIP_ENDS = 1.0
"""Without shadow models. It is one of the three main questions, so all that follows gives way."""
THREATS = Turn(0.1, 0.85)
ATTRIBUTES_END = 0.88
INVERSION = Turn(0.03, 0.88)
PROPERTY = Turn(0.15, 0.9)

MULTIPLES = np.array([0, 0.25, 0.5, 1, 1.5, 2, 3, 4])
"""The radii of the chart, in units of the main one."""
MAIN = 3
OUTWARDS = (4, 2, 5, 1, 6, 7)
"""The places of the other radii, from the main one outwards."""


@dataclasses.dataclass(frozen=True)
class Gap:
    """Something that the audit did not check, and why."""

    subject: str
    reason: str


def seconds_a_query(model: Classifier) -> float:
    """Guesses the time of one example's forward pass."""
    work = model.graph.multiply_adds if isinstance(model, Network) else 0
    return max(work, 1) / MULTIPLY_ADDS_A_SECOND


def seconds_a_gradient(model: Classifier) -> float:
    """Guesses the time of one step of an attack, or of training, on one example."""
    return _FORWARD_PASSES_A_STEP * seconds_a_query(model)


def sample_rows(
    model: Classifier, train: Dataset, test: Dataset, *, seconds: float, seed: int
) -> list[np.ndarray]:
    """Gives random rows of `train` and of `test`, as many as a budget of `seconds` can query."""
    affordable = _SHARE_FOR_QUERIES * seconds / (2 * seconds_a_query(model))
    count = int(np.clip(affordable, _FEWEST_RECORDS, _MOST_RECORDS))
    rng = np.random.default_rng(seed)
    return [np.sort(rng.permutation(len(data))[:count]) for data in (train, test)]


def sample_groups(
    model: Classifier, train: Dataset, test: Dataset, *, seconds: float, seed: int
) -> dict[str, Dataset]:
    """Gives those rows as `members` and `non_members`."""
    seen, unseen = sample_rows(model, train, test, seconds=seconds, seed=seed)
    return {"members": train.take(seen), "non_members": test.take(unseen)}


def choose_rows(labels: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Gives the leading rows, which papers compare on, unless they would misrepresent the rest."""
    shares = np.bincount(labels) / len(labels)
    changes_if_shuffled = (len(labels) - 1) * (1 - shares @ shares)
    if np.count_nonzero(np.diff(labels)) >= changes_if_shuffled / 2:
        return np.arange(min(count, len(labels)))
    return np.sort(np.random.default_rng(seed).permutation(len(labels))[:count])


def too_slow(command: str) -> str:
    """Words the reason for leaving out what `jaxtrust command` does."""
    return f"That would not fit the time budget. Raise --budget, or run `jaxtrust {command}`."
