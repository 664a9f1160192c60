"""What the searches hand back."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxtrust.core import Status
from jaxtrust.verify._problem import Problem


class Outcome(NamedTuple):
    """How a search ended.

    Attributes:
        status: The verdict.
        witness: What the problem's `confirm_fn` gave, if `UNSAFE`.
        branches_explored: The domains bounded.
        max_depth: The most splits that led to one.
        bound: On the largest of a case's functions, over all that is open; above 0 if nothing is.
        ran_out_of_memory: Whether that, and not time, left it `UNDECIDED`.
    """

    status: Status
    witness: Any = None
    branches_explored: int = 0
    max_depth: int = 0
    bound: float = np.inf
    ran_out_of_memory: bool = False


class Remainder(NamedTuple):
    """What is left of a problem.

    Attributes:
        bounds: For each case, on the largest of its functions. It is proved if that is above 0.
        witness: What the problem's `confirm_fn` gave, if any.
        num_branches: The domains bounded.
        max_depth: The most splits that led to one.
    """

    bounds: Float[np.ndarray, " cases"]
    witness: Any
    num_branches: int
    max_depth: int

    def of(self, problem: Problem) -> Problem:
        """Gives the problem of the cases that are not proved."""
        cases = np.flatnonzero(~(self.bounds > 0))
        names = ("boxes", "rows", "limits", "ties")
        return problem._replace(
            **{name: getattr(problem, name)[cases] for name in names},
            confirm_fn=lambda case, x: problem.confirm_fn(int(cases[case]), x),
        )
