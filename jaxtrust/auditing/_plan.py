"""How an audit spends its time, and how it records what it leaves out."""

import dataclasses

import numpy as np

ATTACK_ENDS = 0.3
ROBUSTNESS_ENDS = 0.7
"""The shares of the budget by which the main attack, and all work on robustness, must be over.

The membership test gets the rest.
"""

MULTIPLY_ADDS_A_SECOND = 2e10
"""About two CPU cores. Sizes are planned from this, not from a clock, so that runs repeat."""

FORWARD_PASSES_A_STEP = 6


@dataclasses.dataclass(frozen=True)
class Gap:
    """Something that the audit did not check, and why."""

    subject: str
    reason: str


MULTIPLES = np.array([0, 0.25, 0.5, 1, 1.5, 2, 3, 4])
"""The radii of the chart, in units of the main one."""
MAIN = 3
OUTWARDS = (4, 2, 5, 1, 6, 7)
"""The places of the other radii, from the main one outwards."""
