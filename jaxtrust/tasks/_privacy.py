"""The tasks that measure what a model gives away."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import jaxtrust as jt
from jaxtrust.tasks._data import DataTask
from jaxtrust.tasks._options import FORMATS, Out, TrainLabels
from jaxtrust.tasks._task import Option, Task

if TYPE_CHECKING:
    from jaxtrust.core import Result


@dataclasses.dataclass(frozen=True, kw_only=True)
class Privacy(DataTask):
    """Measure how well an attacker can tell which records the model was trained on."""

    kind = "membership"

    members: Annotated[Path, Option(f"Examples that it was trained on: {FORMATS}.", "DATA")]
    non_members: Annotated[Path, Option("Examples from the same source that it never saw.", "DATA")]
    population: Annotated[
        Path | None, Option("More examples from that source, for the shadow models.", "DATA")
    ] = None
    shadows: Annotated[int, Option("How many copies of the model to train.", "N")] = 16
    train_labels_file: TrainLabels = None
    out: Out = None

    def _run(self) -> "Result":
        model = self._load_for(self.non_members)
        return jt.privacy.membership(
            model,
            members=self._read(self.members, model, "train", self.train_labels_file),
            non_members=self._read(self.non_members, model, "test", self.labels_file),
            population=self.population and self._read(self.population, model, "test", None),
            shadows=self.shadows,
            seed=self.seed,
        )


TASKS: dict[str, type[Task]] = {"privacy": Privacy}
