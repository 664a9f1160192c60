"""What `attribute_inference` returns."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int
from scipy import stats

from jaxtrust.core import COLOURS, Result, new_axes
from jaxtrust.core.data import quote_all
from jaxtrust.privacy._attributes._guessing import MATCHING, METHODS, Codes, balanced_accuracy

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ALPHA = 0.05
_Z = 1.959964


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class AttributeAttack:
    """One way to guess the hidden value. Accuracies are balanced: each value counts alike.

    Attributes:
        name: Of the attack, or `"baseline"`.
        guesses: For each record that was judged, members first, an index into `values`.
        accuracy: On the members.
        non_member_accuracy: On the others.
        excess: Its accuracy on the members, less the baseline's.
        excess_interval: At 95%.
        member_excess: How much greater that excess is than on the non-members.
        member_excess_interval: At 95%.
        excess_p_value: Of so large an `excess` if the model were of no help.
        p_value: Of both being so large if either were truly 0. Both are corrected for the other
            attacks.
    """

    name: str
    guesses: Int[np.ndarray, " records"]
    accuracy: float
    non_member_accuracy: float
    excess: float
    excess_interval: tuple[float, float]
    member_excess: float
    member_excess_interval: tuple[float, float]
    excess_p_value: float
    p_value: float


def judge(
    name: str, guesses: Codes, baseline: Codes, codes: Codes, num_members: int, num_attacks: int
) -> AttributeAttack:
    """Compares guesses with the baseline's, record by record."""
    groups = slice(num_members), slice(num_members, None)
    gains = (guesses == codes).astype(float) - (baseline == codes)
    (excess, variance), (other, other_variance) = (
        _balanced(gains[own], codes[own]) for own in groups
    )
    means, errors = (
        np.array([excess, excess - other]),
        np.sqrt([variance, variance + other_variance]),
    )
    p_values = np.minimum(num_attacks * stats.norm.sf(means / errors), 1).tolist()
    first, second = zip((means - _Z * errors).tolist(), (means + _Z * errors).tolist(), strict=True)
    accuracies = [balanced_accuracy(guesses[own], codes[own]) for own in groups]
    return AttributeAttack(
        name=name,
        guesses=guesses,
        accuracy=accuracies[0],
        non_member_accuracy=accuracies[1],
        excess=excess,
        excess_interval=first,
        member_excess=excess - other,
        member_excess_interval=second,
        excess_p_value=p_values[0],
        p_value=max(p_values),
    )


def _balanced(gains: np.ndarray, codes: Codes) -> tuple[float, float]:
    """Gives the mean over values and its variance, with one made-up disagreement for each value."""
    parts = [gains[codes == code] for code in np.unique(codes)]
    variances = [(own.var(ddof=1) + 1 / len(own)) / len(own) for own in parts]
    return float(np.mean([own.mean() for own in parts])), float(np.mean(variances) / len(parts))


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AttributeResult(Result):
    """How much a model helps to guess a hidden column of a record whose other columns are known.

    Attributes:
        column: The hidden one, in words.
        values: Those of its values that were told apart.
        rows: The records that were judged, as indices into the members followed by the others.
        truths: Each one's index into `values`.
        num_members: How many of them, at the front, are members.
        baseline: The same learner without the model.
        attacks: Each attack, by name.
        best: For each fifth of the records, the attack that did best on another fifth; but not
            `"matching"`, unless it ran alone.
        groups_differ: Whether the members and non-members seem to differ in kind.
    """

    kind = "attribute"
    figure_names = (
        "leak_found",
        "beats_baseline",
        "output_reveals",
        "attack_accuracy",
        "baseline_accuracy",
        "excess",
        "member_excess",
    )

    column: str
    values: tuple[str, ...]
    rows: Int[np.ndarray, " records"]
    truths: Int[np.ndarray, " records"]
    num_members: int
    baseline: AttributeAttack
    attacks: dict[str, AttributeAttack]
    best: AttributeAttack
    groups_differ: bool

    @property
    def beats_baseline(self) -> bool:
        """Whether the model helps any attack but `"matching"` on members, at a 5% error rate."""
        others = (each for name, each in self.attacks.items() if name != MATCHING)
        return any(each.excess_p_value <= _ALPHA for each in others)

    @property
    def output_reveals(self) -> bool | None:
        """Whether it helps `"matching"`, which sees a record's output; None if that did not run."""
        matching = self.attacks.get(MATCHING)
        return None if matching is None else matching.excess_p_value <= _ALPHA

    @property
    def leak_found(self) -> bool:
        """Whether it helps any attack on members, and more than on others, at a 5% error rate."""
        return any(each.p_value <= _ALPHA for each in self.attacks.values())

    @property
    def attack_accuracy(self) -> float:
        """The best attack's balanced accuracy on members."""
        return self.best.accuracy

    @property
    def baseline_accuracy(self) -> float:
        """That of the same learner without the model."""
        return self.baseline.accuracy

    @property
    def excess(self) -> float:
        """Their difference."""
        return self.best.excess

    @property
    def member_excess(self) -> float:
        """How much greater that is than on non-members."""
        return self.best.member_excess

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws each attack's accuracy on both groups, below the baseline's."""
        ax, shown = new_axes(ax), [self.baseline, *self.attacks.values()]
        places = np.arange(len(shown))
        ax.barh(
            places - 0.19,
            [each.accuracy for each in shown],
            0.36,
            color=COLOURS["attack"],
            label="members",
        )
        others = [each.non_member_accuracy for each in shown]
        ax.barh(places + 0.19, others, 0.36, color=COLOURS["proof"], label="non-members")
        ax.axvline(1 / len(self.values), ls="--", color="black", lw=1, label="guessing")
        ax.axvline(self.baseline_accuracy, ls=":", color="black", lw=1, label="baseline")
        ax.set_yticks(places, [_title(each.name) for each in shown], fontsize=9)
        ax.set(xlim=(0, 1), ylim=(len(shown) - 0.5, -0.5))
        ax.set_xlabel(f"Balanced accuracy on {self.column}", parse_math=False, wrap=True)
        ax.legend(loc="lower center", bbox_to_anchor=(0.4, 1), ncols=2, frameon=False, fontsize=9)
        return ax

    def _verdict(self) -> str:
        if self.leak_found:
            caveat = (
                " But the two groups differ in kind, which may explain that." * self.groups_differ
            )
            return (
                f"The model gives away {self.column}, and more so for the records that it was "
                f"trained on.{caveat}"
            )
        if self.output_reveals and not self.beats_baseline:
            return (
                "Someone who sees the model's output for a record, and can query it, learns of "
                f"{self.column}. That was not found to hold more for the records that it was "
                "trained on."
            )
        if self.beats_baseline:
            return (
                f"The model helps to guess {self.column}, though not clearly more for the records "
                "that it was trained on than for others."
            )
        return (
            f"The model was not found to help in guessing {self.column}. That is not a proof of "
            "privacy."
        )

    def _sentences(self) -> list[str]:
        best, (lower, upper) = self.best, self.best.excess_interval
        lines = [
            self._verdict(),
            f"Telling {quote_all(self.values)} apart on {self.num_members:,} members, the best "
            f"attack has a balanced accuracy of {best.accuracy:.1%}. Without the model, the other "
            f"columns and the label give {self.baseline_accuracy:.1%}; guessing gets "
            f"{1 / len(self.values):.1%}.",
            f"So the model adds {100 * best.excess:.1f} points (95% interval {100 * lower:.1f} to "
            f"{100 * upper:.1f}), against {100 * (best.excess - best.member_excess):.1f} on "
            f"{len(self.rows) - self.num_members:,} non-members.",
        ]
        if self.output_reveals:
            lines.append(
                "Apart from that, trying each value until the record's own output is matched gets "
                f"{self.attacks[MATCHING].accuracy:.1%}."
            )
        leaking = [f'"{name}"' for name, each in self.attacks.items() if each.p_value <= _ALPHA]
        return lines + [f"Clearly more is added on members by {', '.join(leaking)}."] * bool(
            leaking
        )

    def _describe(self) -> str:
        rows = [
            f"  {_title(each.name):<30}{each.accuracy:>7.1%}{each.non_member_accuracy:>13.1%}"
            for each in (self.baseline, *self.attacks.values())
        ]
        return "\n".join([*self._sentences(), f"  {'Attack':<30}Members  Non-members", *rows])


def _title(name: str) -> str:
    return METHODS[name].title if name in METHODS else "Baseline, without the model"
