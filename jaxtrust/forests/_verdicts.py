"""What both methods say of each row."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float


class Verdicts(NamedTuple):
    """A row that is neither `stable` nor `unstable` is undecided.

    Attributes:
        top: The row's own labels.
        stable: Whether all of its region is proved to get those.
        unstable: Whether a point of it does not.
        doubtful: Whether it is undecided because the answer rests on the source's rounding.
        seconds: The time that it took.
        points: For an unstable row such a point, and for others NaN.
        reached: The labels that some point of the region gets.
        unsettled: Those that are neither reached nor ruled out.
    """

    top: Bool[np.ndarray, "rows classes"]
    stable: Bool[np.ndarray, " rows"]
    unstable: Bool[np.ndarray, " rows"]
    doubtful: Bool[np.ndarray, " rows"]
    seconds: Float[np.ndarray, " rows"]
    points: Float[np.ndarray, "rows columns"] | None = None
    reached: Bool[np.ndarray, "rows classes"] | None = None
    unsettled: Bool[np.ndarray, "rows classes"] | None = None
