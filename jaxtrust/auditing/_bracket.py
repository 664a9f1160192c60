"""The bracket: at each radius, which examples are proved stable and which are broken."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxtrust.attacks import Subject
from jaxtrust.core import COLOURS, Ball, clopper_pearson, internal, new_axes
from jaxtrust.models import Forest

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NUM_EXHIBITS = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Exhibit:
    """One example, and the allowed change that fools the model."""

    place: str
    original: Float[np.ndarray, " *shape"]
    adversarial: Float[np.ndarray, " *shape"]
    label: str
    adversarial_label: str


def exhibits(
    subject: Subject,
    points: Float[np.ndarray, " examples *shape"],
    broken: Bool[np.ndarray, " examples"],
    rows: Int[np.ndarray, " examples"],
    place_fn: Callable[[int], str],
) -> tuple[Exhibit, ...]:
    """Gives the first few `broken` examples, which are the test data's `rows`."""
    data, model, shown = subject.data, subject.model, np.flatnonzero(broken)[:_NUM_EXHIBITS]
    if not len(shown):
        return ()
    names = [str(label) for label in data.classes or range(model.num_classes)]
    scores_fn = model.top_classes if isinstance(model, Forest) else model.host_scores
    # Of labels that tie, the one that is news.
    is_own = np.arange(model.num_classes) == data.y[shown, None]
    answers = np.where(is_own, -np.inf, scores_fn(points[shown])).argmax(axis=1)
    return tuple(
        Exhibit(place_fn(int(rows[i])), data.x[i], points[i], names[data.y[i]], names[answer])
        for i, answer in zip(shown, answers, strict=True)
    )


@internal("exhibits", "feature_names", "is_attacked")
@dataclasses.dataclass(frozen=True, eq=False)
class Bracket:
    """Accuracy against radius. The truth lies between what is proved and what is unbroken.

    Attributes:
        ball: The allowed changes at the radius that the verdict is about.
        radii: Increasing from 0, with that radius among them. If each column has its own, these
            are multiples of it.
        rows: The index of each example in the test data.
        correct: Whether each is classified correctly as given.
        proved: For each radius, whether each is correct and proved stable.
        unbroken: For each radius, whether each is correct and no attack changed that.
        exhibits: A few of the broken examples.
        feature_names: The name of each input value, if known.
        fully_attacked: False if the attack at the main radius failed or ran out of time, and some
            examples are undecided.
    """

    ball: Ball
    radii: Float[np.ndarray, " radii"]
    rows: Int[np.ndarray, " examples"]
    correct: Bool[np.ndarray, " examples"]
    proved: Bool[np.ndarray, "radii examples"]
    unbroken: Bool[np.ndarray, "radii examples"]
    exhibits: tuple[Exhibit, ...]
    feature_names: tuple[str, ...] | None
    fully_attacked: bool = True

    @property
    def num_proved(self) -> int:
        """How many examples are `proved` at the main radius."""
        return int(self.proved[self.radii == self.ball.eps].sum())

    @property
    def num_unbroken(self) -> int:
        """How many are `unbroken` there."""
        return int(self.unbroken[self.radii == self.ball.eps].sum())

    @property
    def is_attacked(self) -> bool:
        """Whether the attack finished or at least broke something, so that surviving it counts."""
        return self.fully_attacked or self.num_unbroken < int(self.correct.sum())

    def curve(self) -> list[dict[str, float]]:
        """Gives both ends of the bracket at each radius, and the 95% interval around them."""
        proved, unbroken = self.proved.sum(axis=1), self.unbroken.sum(axis=1)
        total = len(self.rows)
        columns = {
            "eps": self.radii,
            "certified_accuracy": proved / total,
            "robust_accuracy": unbroken / total,
            "lower": clopper_pearson(proved, total)[0],
            "upper": clopper_pearson(unbroken, total)[1],
        }
        table = np.stack(list(columns.values()), axis=1).tolist()
        return [dict(zip(columns, row, strict=True)) for row in table]

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws the band between certified accuracy and accuracy under attack."""
        ax = new_axes(ax)
        radii, proved, unbroken, lower, upper = np.array(
            [[*row.values()] for row in self.curve()]
        ).T
        ax.plot(
            radii, unbroken, "s--", color=COLOURS["attack"], lw=2, ms=7, label="survived attack"
        )
        ax.plot(radii, proved, "o-", color=COLOURS["proof"], lw=2, ms=4, label="proved")
        band = {"color": COLOURS["unknown"], "alpha": 0.3, "linewidth": 0}
        ax.fill_between(radii, proved, unbroken, label="undecided", **band)  # type: ignore[arg-type]
        ax.vlines(
            radii, lower, upper, color=COLOURS["chance"], lw=1.2, label="95% interval", zorder=1
        )
        ax.axvline(self.ball.eps, color="black", lw=0.8, ls=":", zorder=0)
        ax.set_ylim(-0.03, 1.03)
        ax.yaxis.set_major_formatter(lambda share, _: f"{share:.0%}")
        ax.locator_params(axis="x", nbins=5)
        ax.tick_params(labelsize=12)
        unit = "multiple of each radius" if self.ball.by_column else "radius"
        ax.set_xlabel(f"Size of the allowed change ({unit})", fontsize=12)
        ax.set_ylabel("Examples answered correctly", fontsize=12)
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, fontsize=11, frameon=False)
        return ax
