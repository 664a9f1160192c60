"""Conditions on a result's figures, such as `robust_accuracy<0.9`, that fail a CI job."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence

from jaxtrust.core import COMPARISONS, InputError, check_choice

_PATTERN = re.compile(rf"\s*(\w+)\s*(?:({'|'.join(COMPARISONS)})\s*(\S+?)\s*(%?))?\s*")
_TRUTHS = {"true": 1.0, "false": 0.0}


@dataclasses.dataclass(frozen=True)
class Gate:
    """One figure compared with one number."""

    figure: str
    comparison: str
    threshold: float

    @classmethod
    def parse(cls, text: str, figure_names: Sequence[str]) -> "Gate":
        """Reads `figure<number`, with any comparison and an optional `%`, or a bare `figure`.

        >>> Gate.parse("robust_accuracy < 90%", ["robust_accuracy"])
        Gate(figure='robust_accuracy', comparison='<', threshold=0.9)
        """
        match = _PATTERN.fullmatch(text)
        figure, comparison, number, percent = match.groups() if match else ("", "<", "", "")
        threshold = _number(number) / (100 if percent else 1) if comparison else 0.0
        if not math.isfinite(threshold):
            raise InputError(
                f'--fail-if takes one comparison, such as "{figure_names[0]}<0.9"; got {text!r}. '
                "Repeat the option for several."
            )
        figure = check_choice("--fail-if", figure, figure_names)
        if figure.endswith("accuracy") and not 0 <= threshold <= 1:
            raise InputError(f"{figure} is a share from 0 to 1, so {text!r} is moot. Add a %?")
        return cls(figure, comparison or "!=", threshold)

    def failure(self, figures: Mapping[str, float | None]) -> str | None:
        """Says why the gate fails, or gives None. A figure that was not measured never passes."""
        value = figures[self.figure]
        if value is None or math.isnan(value):
            return f"{self.figure} was not measured"
        if COMPARISONS[self.comparison](value, self.threshold):
            return f"{self.figure} is {value:g}, which is {self.comparison} {self.threshold:g}"
        return None


def _number(text: str) -> float:
    try:
        return _TRUTHS[text.lower()] if text.lower() in _TRUTHS else float(text)
    except ValueError:
        return math.nan
