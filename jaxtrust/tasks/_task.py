"""What all tasks share: the base class, and the options for models, data and allowed changes."""

import abc
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import jaxtrust as jt

if TYPE_CHECKING:
    from jaxtrust.core import Result
    from jaxtrust.core.data import Dataset
    from jaxtrust.models import Network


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

    seed: Annotated[int, Option("The same seed gives the same result.", "N")] = 0

    def run(self) -> "Result":
        """Does the job."""
        from jaxtrust.core import size_limit

        with size_limit(getattr(self, "max_size", None)):
            return self._run()

    @abc.abstractmethod
    def _run(self) -> "Result": ...

    def outputs(self) -> list[Path]:
        """Lists the files that the result is saved to."""
        out = getattr(self, "out", None)
        return [] if out is None else [out]

    def inputs(self) -> list[Path]:
        """Lists the files that the job reads."""
        values = (
            getattr(self, field.name) for field in dataclasses.fields(self) if field.name != "out"
        )
        return [value for value in values if isinstance(value, Path)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelTask(Task):
    """A job on a model file."""

    model: Annotated[Path, Option("An ONNX file, gzipped or not.", "MODEL", positional=True)]
    max_size: Annotated[
        str | None, Option("The most that a file may unpack to or declare; 1G by default.", "SIZE")
    ] = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataTask(ModelTask):
    """A job on a model and data."""

    limit: Annotated[int | None, Option("Use only the first N rows of each data set.", "N")] = None
    labels_file: Annotated[
        Path | None, Option("The labels of the test data, if they are not in its file.", "FILE")
    ] = None
    label_column: Annotated[
        str | None, Option("A table's column of labels, by name or by index from 0.", "COLUMN")
    ] = None
    header: Annotated[
        bool | None, Option("Whether a table's first row names its columns; detected by default.")
    ] = None
    decimal: Annotated[str | None, Option("A table's decimal mark.", "point|comma")] = None
    scale: Annotated[
        float | None, Option("Divide inputs by this: 255 for 8-bit images by default, else 1.", "S")
    ] = None
    layout: Annotated[
        str | None, Option("How the file stores images.", "channels-first|channels-last")
    ] = None
    classes: Annotated[
        str | None, Option("The label of each of the model's outputs, in order.", "A,B,...")
    ] = None

    def _read(
        self, path: Path, model: "Network", split: Any, labels_file: Path | None
    ) -> "Dataset":
        from jaxtrust.core.data import read_dataset

        return read_dataset(
            path,
            model,
            split=split,
            labels_file=labels_file,
            label_column=self.label_column,
            header=self.header,
            decimal=self.decimal,
            scale=self.scale,
            layout=self.layout,
            classes=None if self.classes is None else [n.strip() for n in self.classes.split(",")],
            limit=self.limit,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class BallTask(DataTask):
    """A job about the changes allowed to each example."""

    norm: Annotated[str, Option("How the size of a change is measured.", "linf|l2")] = "linf"
    clip: Annotated[
        tuple[float, float] | None,
        Option("The range of valid inputs; by default 0 1 for images inside it.", "LOW HIGH"),
    ] = None
    no_clip: Annotated[bool, Option("Put no limit on the values of inputs.")] = False

    def _ball(self, eps: str | None) -> dict[str, Any]:
        if self.clip and self.no_clip:
            raise jt.InputError("--clip and --no-clip contradict each other. Give one of them.")
        clip = None if self.no_clip else self.clip or "auto"
        return {"norm": self.norm, "eps": None if eps is None else _parse_radius(eps), "clip": clip}


def _parse_radius(text: str) -> float:
    numerator, slash, denominator = text.partition("/")
    try:
        return float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise jt.InputError(
            f"--eps must be a number such as 0.03 or 8/255, got {text!r}."
        ) from None
