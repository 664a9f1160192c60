"""What an attack under a threat model returns."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxtrust.core import Result, describe_share, plot_counts
from jaxtrust.core.data import Label

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ThreatResult(Result):
    """What an attack found. `robust_accuracy` is an upper bound on the truth, never a proof.

    Attributes:
        threat: The name of the threat model.
        strength: In its own units.
        clip: The model's values for black and white.
        classes: The label that each class index stands for, if known.
        labels: The index of each image's true class.
        predictions: The model's class for each image as given.
        adversarial: The images in the model's layout, changed only where the attack succeeded.
        adversarial_predictions: The model's class for each of those.
        num_gradients: The gradients of the model that were spent.
    """

    kind = "threat"
    figure_names = ("clean_accuracy", "robust_accuracy")

    threat: str
    strength: float
    clip: tuple[float, float]
    classes: tuple[Label, ...] | None = None
    labels: Int[np.ndarray, " rows"]
    predictions: Int[np.ndarray, " rows"]
    adversarial: Float[np.ndarray, " rows *shape"]
    adversarial_predictions: Int[np.ndarray, " rows"]
    num_gradients: int

    @property
    def robust(self) -> Bool[np.ndarray, " rows"]:
        """Whether each image is classified correctly and was not broken."""
        return self.adversarial_predictions == self.labels

    @property
    def clean_accuracy(self) -> float:
        """The share of images that are classified correctly as given."""
        return float(np.mean(self.predictions == self.labels))

    @property
    def robust_accuracy(self) -> float:
        """The share of images that are `robust`."""
        return float(np.mean(self.robust))

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws how many images were not broken, were broken, and were wrong to begin with."""
        correct, robust = int(np.sum(self.predictions == self.labels)), int(self.robust.sum())
        groups = [
            ("Not broken", robust, "unknown"),
            ("Broken", correct - robust, "attack"),
            ("Wrong as given", len(self.labels) - correct, "chance"),
        ]
        return plot_counts(ax, groups)

    def _details(self) -> dict[str, object]:
        return {"robust": self.robust.tolist()}

    def _describe(self) -> str:
        correct, total = int(np.sum(self.predictions == self.labels)), len(self.labels)
        return (
            f"Attacked with {self.threat} at strength {self.strength:g}, staying within "
            f"[{self.clip[0]:g}, {self.clip[1]:g}].\n"
            f"Correct as given: {describe_share(correct, total)}.\n"
            f"Still correct under attack: {describe_share(int(self.robust.sum()), total)}.\n"
            "A stronger attack may break more: this is not a proof."
        )
