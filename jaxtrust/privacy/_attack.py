"""One membership attack's scores with their metrics, and the choice of the best attack."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from jaxtrust.core import InputError, check_number
from jaxtrust.privacy import _evidence, _roc

_FOLDS = 5


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class MembershipAttack:
    """How well one attack tells members from non-members.

    Attributes:
        name: `"rule"`, `"loss"`, `"lira"` or `"rmia"`.
        scores: One a record, members first and in the order given. Higher means "member".
        num_members: How many of the leading scores belong to members.
        auc: The chance that a random member scores above a random non-member; 0.5 is guessing.
        auc_interval: Its 95% interval.
        advantage: The largest gap between the true and false positive rates. It is the best of
            all thresholds, so it is above 0 by luck alone: about 0.04 with 1,000 records a side.
    """

    name: str
    scores: Float[np.ndarray, " records"]
    num_members: int
    auc: float
    auc_interval: tuple[float, float]
    advantage: float

    def __post_init__(self) -> None:
        if self.scores.ndim != 1 or not 0 < self.num_members < len(self.scores):
            raise ValueError("`scores` must be a vector with both members and non-members")

    @property
    def roc(self) -> tuple[Float[np.ndarray, " points"], Float[np.ndarray, " points"]]:
        """The false and the true positive rate at each distinct score, from (0, 0) to (1, 1)."""
        members, non_members = self._counts
        return non_members / non_members[-1], members / members[-1]

    def tpr_at(self, fpr: float) -> float | None:
        """Gives the share of members found while accusing at most `fpr` of the non-members.

        Args:
            fpr: A fraction: 0.01 is 1%.

        Returns:
            The rate, not interpolated, or None if there are fewer than `1 / fpr` non-members.
        """
        return _roc.tpr_at(self._counts, _check_rate(fpr))

    def tpr_interval(self, fpr: float) -> tuple[float, float] | None:
        """Gives the 95% interval of `tpr_at(fpr)`, allowing for luck in both groups."""
        return _roc.tpr_interval(self._counts, _check_rate(fpr))

    def __repr__(self) -> str:
        return f"MembershipAttack({self.name!r}, auc={self.auc:.3f})"

    @functools.cached_property
    def _counts(self) -> _roc.Counts:
        return _roc.count_above(self.scores[: self.num_members], self.scores[self.num_members :])


def measure(name: str, scores: _roc.Scores, num_members: int) -> MembershipAttack:
    """Gives the metrics of `scores`, of which the first `num_members` belong to members."""
    groups = scores[:num_members], scores[num_members:]
    return MembershipAttack(
        name=name,
        scores=scores,
        num_members=num_members,
        auc=_roc.auc(*groups),
        auc_interval=_roc.auc_interval(*groups),
        advantage=_roc.advantage(_roc.count_above(*groups)),
    )


def combined_p_value(attacks: Mapping[str, MembershipAttack]) -> float:
    """Bounds the chance that any of the attacks would do this well if nothing leaked."""
    each = (_evidence.p_value(*np.split(a.scores, [a.num_members])) for a in attacks.values())
    return min(1.0, len(attacks) * min(each))


def choose_best(
    attacks: Mapping[str, MembershipAttack], rng: np.random.Generator
) -> MembershipAttack:
    """Scores each fifth of the records by the attack that does best on the other four.

    Best is by `log_auc`: an attack with the highest AUC may find next to nobody with confidence.
    If the fifths agree, that is one of `attacks`. If not, the scores are a mix of the chosen
    attacks' percentiles, under the name that was chosen most often.
    """
    first = next(iter(attacks.values()))
    size, num_members = len(first.scores), first.num_members
    is_member = np.arange(size) < num_members
    dealt = np.concatenate([rng.permutation(num_members), rng.permutation(size - num_members)])
    folds = dealt % _FOLDS

    def choose(rows: np.ndarray) -> str:
        def merit_fn(name: str) -> float:
            scores = attacks[name].scores
            return _roc.log_auc(scores[rows & is_member], scores[rows & ~is_member])

        # A tie goes to the later attack, which is the finer one.
        return max(reversed(list(attacks)), key=merit_fn)

    names = [choose(folds != fold) for fold in range(folds.max() + 1)]
    if len(set(names)) == 1:
        return attacks[names[0]]
    ranks = np.stack([_roc.share_below(attacks[n].scores, attacks[n].scores) for n in names])
    return measure(max(names, key=names.count), ranks[folds, np.arange(size)], num_members)


def _check_rate(fpr: float) -> float:
    if check_number("fpr", fpr, positive=True) > 1:
        raise InputError(f"`fpr` must be a fraction of at most 1, got {fpr}. For 1%, write 0.01.")
    return float(fpr)
