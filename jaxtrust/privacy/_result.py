"""`MembershipResult`: the attacks' outcome in figures, words and a plot."""

import dataclasses
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from jaxtyping import Float

from jaxtrust.core import COLOURS, Result, new_axes
from jaxtrust.privacy._attack import MembershipAttack
from jaxtrust.privacy._caveats import is_reversed
from jaxtrust.privacy._roc import chance_advantage
from jaxtrust.privacy._scores import ATTACKS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ALPHA = 0.05
_LOW_FPR = 0.01
_DOUBT = " But the two groups seem to differ in kind, which puts this verdict in doubt."
_REVERSED = (
    " But the model is clearly less sure of the members, which does tell the groups apart: unless "
    "they are swapped or differ in kind, that is a leak."
)
_LINES = {
    "rule": ("other", "o"),
    "loss": ("unknown", "-"),
    "lira": ("attack", "-"),
    "rmia": ("proof", "-."),
}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class MembershipResult(Result):
    """What membership attacks found. It shows how much a model leaks at least, never at most.

    Attributes:
        attacks: Each attack that ran, by name.
        best: The attack with the largest area under its ROC, with false positive rates from 1% on
            a log axis. It is chosen for each fifth of the records on the other four, so that the
            choice cannot flatter it. If the fifths disagree, its scores mix the chosen attacks'
            percentiles, and its name is the most frequent choice.
        p_value: At most the chance of results this strong from a model that leaks nothing,
            allowing for every attack and threshold tried.
        risk_scores: For each record, members first: the chance, from even odds, that a record
            with about its loss is a member. They describe these very records, so with few of
            them they stray from 0.5 by luck.
        train_accuracy: The model's accuracy on the members.
        test_accuracy: Its accuracy on the non-members.
        num_shadows: The shadow models that the attacks used, without any that diverged.
        groups_differ: Whether shadow models that never saw the records found one group easier, at
            a 5% error rate. That can pass for a leak or hide one. None without shadows.
    """

    kind: ClassVar[str] = "membership"
    figure_names: ClassVar[tuple[str, ...]] = (
        "auc",
        "advantage",
        "tpr_at_1_percent_fpr",
        "train_accuracy",
        "test_accuracy",
        "leak_found",
    )

    attacks: dict[str, MembershipAttack]
    best: MembershipAttack
    p_value: float
    risk_scores: Float[np.ndarray, " records"]
    train_accuracy: float
    test_accuracy: float
    num_shadows: int
    groups_differ: bool | None

    @property
    def leak_found(self) -> bool:
        """Whether any attack beat guessing, overall or on a few records, at a 5% error rate.

        False does not mean that the model is private.
        """
        return self.p_value <= _ALPHA

    @property
    def groups_reversed(self) -> bool:
        """Whether the model is clearly surer of the non-members, as if the groups were swapped."""
        loss = self.attacks.get("loss")
        return bool(loss and is_reversed(loss.scores, loss.num_members))

    @property
    def auc(self) -> float:
        """The best attack's AUC."""
        return self.best.auc

    @property
    def advantage(self) -> float:
        """The best attack's advantage."""
        return self.best.advantage

    @property
    def tpr_at_1_percent_fpr(self) -> float | None:
        """The best attack's `tpr_at(0.01)`; None with fewer than 100 non-members."""
        return self.best.tpr_at(_LOW_FPR)

    @property
    def num_members(self) -> int:
        """The number of members."""
        return self.best.num_members

    @property
    def num_non_members(self) -> int:
        """The number of non-members."""
        return len(self.best.scores) - self.best.num_members

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws each attack's ROC on logarithmic axes, where a leak of few records shows."""
        ax = new_axes(ax)
        lowest = 10.0 ** -np.ceil(np.log10(min(max(self.num_members, self.num_non_members), 1e5)))
        for name, attack in reversed(self.attacks.items()):
            colour, style = _LINES.get(name, ("chance", "-"))
            label = f"{_title(name)} (AUC {attack.auc:.2f})"
            fpr, tpr = (np.maximum(rate, lowest / 10) for rate in attack.roc)
            if style == "o":  # a yes-or-no attack has one threshold
                ax.plot(fpr[1], tpr[1], style, color=COLOURS[colour], label=label, zorder=3)
            else:
                # Steps, as `tpr_at` reads them: a slope would claim rates that no threshold gives.
                ax.step(fpr, tpr, style, where="post", color=COLOURS[colour], lw=2, label=label)
        ax.plot([lowest, 1], [lowest, 1], "--", color=COLOURS["chance"], lw=1.2, label="guessing")
        ax.set(xscale="log", yscale="log", xlim=(lowest, 1.2), ylim=(lowest, 1.2))
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
        ax.minorticks_off()
        ax.tick_params(labelsize=12)
        ax.set_xlabel("Non-members wrongly accused (FPR)", fontsize=12)
        ax.set_ylabel("Members found (TPR)", fontsize=12)
        ax.legend(loc="lower right", fontsize=11, edgecolor="none", labelspacing=0.25)
        return ax

    def _describe(self) -> str:
        each = "; ".join(map(_brief, self.attacks.values()))
        shadows = f"{self.num_shadows} shadow models" if self.num_shadows else "no shadow models"
        lines = [
            self._verdict() + (_DOUBT if self.groups_differ else ""),
            self._ranking(),
            self._at_low_fpr(),
            f"The model is right on {self.train_accuracy:.1%} of {self.num_members:,} members and "
            f"{self.test_accuracy:.1%} of {self.num_non_members:,} non-members.",
            f"Attacks run, with {shadows}: {each}.",
        ]
        return "\n".join(lines)

    def _verdict(self) -> str:
        if self.leak_found:
            return (
                "Leak found: the model's outputs help to tell the records it was trained on "
                f"(members) from others. This test gives a false alarm at most {_ALPHA:.0%} of the "
                "time, allowing for all the attacks tried, if both groups come from one source."
            )
        weaker = "" if self.num_shadows else " The strongest need shadow models and did not run."
        doubt = _REVERSED if self.groups_reversed else ""
        return (
            f"No leak found: at a {_ALPHA:.0%} error rate, no attack told the records that the "
            "model was trained on (members) from others better than guessing. That is not a proof "
            f"of privacy: other attacks or more records may show a leak.{doubt}{weaker}"
        )

    def _ranking(self) -> str:
        best, (lower, upper) = self.best, self.best.auc_interval
        alone = np.array_equal(best.scores, self.attacks.get(best.name, best).scores)
        name = _title(best.name) if alone else f"a mix led by {_title(best.name)}"
        luck = chance_advantage(self.num_members, self.num_non_members)
        return (
            f"The best attack ({name}) ranks a member above a non-member {best.auc:.1%} of the "
            f"time (AUC; 95% interval {lower:.1%} to {upper:.1%}; guessing gets 50%). Its "
            f"advantage is {best.advantage:.2f} (luck alone gives about {luck:.2f})."
        )

    def _at_low_fpr(self) -> str:
        tpr, interval = self.tpr_at_1_percent_fpr, self.best.tpr_interval(_LOW_FPR)
        if tpr is None or interval is None:
            return "Measuring it at 1% of non-members wrongly accused needs at least 100 of them."
        return (
            f"It finds {tpr:.1%} of the members while wrongly accusing at most 1% of the "
            f"non-members (95% interval {interval[0]:.1%} to {interval[1]:.1%}; guessing finds 1%)."
        )


def _title(name: str) -> str:
    return ATTACKS[name].title if name in ATTACKS else name


def _brief(attack: MembershipAttack) -> str:
    tpr = attack.tpr_at(_LOW_FPR)
    found = "" if tpr is None else f", {tpr:.1%} found at 1%"
    return f"{_title(attack.name)} (AUC {attack.auc:.3f}{found})"
