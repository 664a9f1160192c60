"""What all tasks share."""

import abc
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar

if TYPE_CHECKING:
    from jaxtrust.core import Result


@dataclasses.dataclass(frozen=True)
class Option:
    """Describes a task's field.

    Attributes:
        help: One or two sentences.
        metavar: What stands for the value in the help.
        positional: Whether a command takes it without a flag.
    """

    help: str
    metavar: str | None = None
    positional: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task(abc.ABC):
    """One job."""

    kind: ClassVar[str]
    """Of its result."""
    splits: ClassVar[bool] = False
    """Whether its work goes through `in_parts`, so that a sweep can share it out."""

    seed: Annotated[int, Option("The same seed gives the same result.", "N")] = 0

    def run(self) -> "Result":
        """Does the job."""
        from jaxtrust.core import size_limit

        self.check()
        with size_limit(getattr(self, "max_size", None)):
            return self._run()

    def check(self) -> None:
        """Refuses options that are wrong whatever the model and the data. It uses no device."""
        from jaxtrust.core import check_seed

        check_seed(self.seed)

    @abc.abstractmethod
    def _run(self) -> "Result": ...

    def outputs(self) -> list[Path]:
        """Lists the files that the result is saved to."""
        out = getattr(self, "out", None)
        return [] if out is None else [out]

    def listed_inputs(self) -> list[Path]:
        """Lists the files that the job reads because one of its `inputs` names them."""
        return []

    def inputs(self) -> list[Path]:
        """Lists the files that the job reads."""
        values = (
            getattr(self, field.name) for field in dataclasses.fields(self) if field.name != "out"
        )
        return [value for value in values if isinstance(value, Path)]
