"""The tasks that open, audit and certify a model."""

import dataclasses
import functools
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import jaxtrust as jt
from jaxtrust.tasks._data import HoldingTask
from jaxtrust.tasks._models import ModelTask
from jaxtrust.tasks._options import FORMATS, Data, Out, Radius, TrainLabels
from jaxtrust.tasks._task import Option, Task
from jaxtrust.tasks._verifying import Verify

if TYPE_CHECKING:
    from jaxtrust.core import Result


@dataclasses.dataclass(frozen=True, kw_only=True)
class Demo(Task):
    """Train small models, run every engine and write a report. Downloads nothing."""

    kind = "audit"

    out: Annotated[
        Path, Option("The folder for report.html and report.json.", "DIR", writes=True)
    ] = Path("jaxtrust-demo")

    def outputs(self) -> list[Path]:
        return [self.out / "report.json", self.out / "report.html"]

    def _run(self) -> "Result":
        from jaxtrust.auditing import demo

        return demo(seed=self.seed)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Doctor(Task):
    """List the devices and extras, and check every engine here. Exits with 1 if one fails."""

    kind = "doctor"

    seed: int = dataclasses.field(default=0, init=False)
    out: Out = None

    def _run(self) -> "Result":
        from jaxtrust.auditing import doctor

        return doctor()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inspect(ModelTask):
    """Show a model's layers, shapes and parameters, and which engines apply."""

    kind = "inspection"

    out: Out = None

    def _run(self) -> "Result":
        from jaxtrust.auditing import inspect_model

        return inspect_model(self._load(), seed=self.seed)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Convert(ModelTask):
    """Save a model in jaxtrust's own format, which opens without its framework.

    A forest is saved in silva's format if DESTINATION ends in .silva.
    """

    kind = "inspection"

    destination: Annotated[
        Path, Option("The file to write.", "DESTINATION", positional=True, writes=True)
    ]

    def _run(self) -> "Result":
        from jaxtrust.auditing import inspect_model

        model = self._load()
        model.save(self.destination)
        result = inspect_model(model, seed=self.seed)
        return dataclasses.replace(result, notes=(*result.notes, f"Saved as {self.destination}."))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Audit(HoldingTask):
    """Test accuracy, robustness and privacy, and write a report in plain words.

    Robustness is tested on 100 test examples, or on --limit of them.
    """

    kind = "audit"

    test: Annotated[Path, Option(f"Examples that the model never saw: {FORMATS}.", "DATA")]
    train: Annotated[
        Path | None, Option("Examples that it was trained on, for the privacy test.", "DATA")
    ] = None
    eps: Annotated[
        str | None, Option("The largest change allowed; by default, chosen from the data.", "E")
    ] = None
    out: Annotated[
        Path, Option("The report. Its JSON is written beside it.", "FILE", writes=True)
    ] = Path("report.html")
    budget: Annotated[float, Option("The most time for the whole job.", "SECONDS")] = 90.0
    train_labels_file: TrainLabels = None
    sensitive: Annotated[
        list[str] | None,
        Option("A column that the model should not give away. Can be repeated.", "COLUMN"),
    ] = None

    def outputs(self) -> list[Path]:
        if self.out.suffix.lower() == ".json" or not self.out.name:
            return [self.out]
        return [self.out.with_suffix(".json"), self.out]

    def _run(self) -> "Result":
        started = time.monotonic()
        from jaxtrust.auditing import counted_from

        ball, model = self._ball(self.eps), self._load_for(self.test)
        test = self._read(self.test, model, "test", self.labels_file)
        train = self.train and self._read(self.train, model, "train", self.train_labels_file)
        if self.limit is not None:
            ball["num_examples"] = self.limit
        ball["sensitive"] = self.sensitive or None
        ball |= {"budget": self.budget, "seed": self.seed}
        with counted_from(started):
            result = jt.audit(model, train=train, test=test, **ball)
        return dataclasses.replace(result, model=f"{result.model} ({self.model.name})")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Certify(HoldingTask):
    """Prove that no small change alters the model's answers, or find one that does."""

    kind = "certification"
    splits = True

    data: Data
    eps: Radius
    timeout: Annotated[float, Option("The time for each example.", "SECONDS")] = 10.0
    method: Annotated[str, Option("Intervals are faster and weaker.", "crown|ssip|interval")] = (
        "crown"
    )
    find_radii: Annotated[bool, Option("Also find each example's largest certified radius.")] = (
        False
    )
    find_labels: Annotated[bool, Option("For a forest, also find all labels in reach.")] = False
    out: Out = None

    def _run(self) -> "Result":
        from jaxtrust.certification import CertificationResult
        from jaxtrust.tasks._joining import by_rows

        ball, model = self._ball(self.eps), self._load_for(self.data)
        data = self._read(self.data, model, "test", self.labels_file)
        certify_fn = functools.partial(
            jt.certify,
            model,
            timeout=self.timeout,
            method=self.method,
            find_radii=self.find_radii,
            find_labels=self.find_labels,
            seed=self.seed,
            **ball,
        )
        return by_rows(certify_fn, data, CertificationResult)


TASKS: dict[str, type[Task]] = {
    cls.__name__.lower(): cls for cls in (Demo, Doctor, Inspect, Convert, Audit, Certify, Verify)
}
