"""What `certify` returns."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxtrust.core import Ball, Examples, Result, Status, describe_share, plot_counts
from jaxtrust.core.data import Label

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CertificationResult(Result):
    """For each example, whether the model's own label is stable under every allowed change.

    The true robust accuracy lies between `certified_accuracy` and `robust_accuracy`.

    Attributes:
        ball: The changes that were allowed: `norm`, `eps` and `clip`.
        classes: The label that each class index stands for, if known.
        labels: The index of each example's true class.
        predictions: The model's class for each example as given.
        margins: A lower bound on that class's lead over all others. Above 0, it is the proof.
        counterexamples: An allowed input with another label, in the model's layout, or a row of
            NaN. A table that the model matches by its columns comes back as a DataFrame.
        certified_radii: With `find_radii`, a radius below which each label is proved stable. If
            `eps` gave a radius for each column, it is a multiple of those.
        breaking_radii: Likewise, one at which a counterexample is known, or infinity.
    """

    kind = "certification"
    figure_names = (
        "clean_accuracy",
        "certified_accuracy",
        "robust_accuracy",
        "num_safe",
        "num_unsafe",
        "num_undecided",
    )

    ball: Ball
    classes: tuple[Label, ...] | None = None
    labels: Int[np.ndarray, " rows"]
    predictions: Int[np.ndarray, " rows"]
    margins: Float[np.ndarray, " rows"]
    counterexamples: Examples
    certified_radii: Float[np.ndarray, " rows"] | None = None
    breaking_radii: Float[np.ndarray, " rows"] | None = None

    @property
    def status(self) -> np.ndarray:
        """The `Status` of each example: `SAFE`, `UNSAFE` or `UNDECIDED`."""
        verdicts = np.array([Status.UNDECIDED, Status.SAFE, Status.UNSAFE], dtype=object)
        return verdicts[np.select([self._broken, self._proved], [2, 1])]

    @property
    def clean_accuracy(self) -> float:
        """The share of examples that are classified correctly as given."""
        return float(np.mean(self._correct))

    @property
    def certified_accuracy(self) -> float:
        """The share that is correct and proved stable."""
        return float(np.mean(self._correct & self._proved))

    @property
    def robust_accuracy(self) -> float:
        """The share that is correct and was not broken. It includes undecided examples."""
        return float(np.mean(self._correct & ~self._broken))

    @property
    def num_safe(self) -> int:
        """How many examples are proved stable, whether or not their label is the true one."""
        return int(self._proved.sum())

    @property
    def num_unsafe(self) -> int:
        """How many have a counterexample."""
        return int(self._broken.sum())

    @property
    def num_undecided(self) -> int:
        """How many have neither."""
        return len(self.labels) - self.num_safe - self.num_unsafe

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws how many examples are proved stable, undecided and broken."""
        groups = [
            ("Proved stable", self.num_safe, "proof"),
            ("Undecided", self.num_undecided, "unknown"),
            ("Broken", self.num_unsafe, "attack"),
        ]
        return plot_counts(ax, groups)

    def _details(self) -> dict[str, object]:
        radii = {"certified_radii": self.certified_radii, "breaking_radii": self.breaking_radii}
        found = {name: each.tolist() for name, each in radii.items() if each is not None}
        return {"status": self.status.tolist(), **found}

    @property
    def _correct(self) -> Bool[np.ndarray, " rows"]:
        return self.predictions == self.labels

    @property
    def _proved(self) -> Bool[np.ndarray, " rows"]:
        return self.margins > 0

    @property
    def _broken(self) -> Bool[np.ndarray, " rows"]:
        found = self.counterexamples
        empty = found.isna().to_numpy() if hasattr(found, "isna") else np.isnan(found)
        return ~empty.reshape(len(self.labels), -1).all(axis=1)

    def _describe(self) -> str:
        def share(flags: np.ndarray) -> str:
            return describe_share(int(flags.sum()), len(flags))

        radii = ""
        if self.certified_radii is not None:
            radii = f"\nThe median radius proved is {np.median(self.certified_radii):.4g}."
        held = f"\n{self.ball.held}" if self.ball.held else ""
        return (
            f"Under changes of {self.ball.describe()}, the model's answer is proved stable on "
            f"{self.num_safe:,} examples, can be changed on {self.num_unsafe:,}, and is undecided "
            f"on {self.num_undecided:,}.{held}\n"
            f"Correct as given: {share(self._correct)}.\n"
            f"Correct and not broken: {share(self._correct & ~self._broken)}.\n"
            f"Correct and proved stable: {share(self._correct & self._proved)}.{radii}"
        )
