"""The tasks of the multi-attack benchmark."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import jaxtrust as jt
from jaxtrust.tasks._data import DataTask
from jaxtrust.tasks._options import FORMATS
from jaxtrust.tasks._parsing import (
    parse_shape,
)
from jaxtrust.tasks._task import Option, Task

if TYPE_CHECKING:
    from jaxtrust.core import Result

Ata = Annotated[
    Path | None,
    Option("The accuracies that scores are relative to; by default CIFAR-10's.", "FILE"),
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class MultiRobust(DataTask):
    """Run MultiRobustBench: many attacks on images, each at many strengths.

    Run the same command again to resume after an interruption.
    """

    kind = "multirobust"
    splits = True

    data: Annotated[Path, Option(f"CIFAR-10's binary download, {FORMATS}.", "DATA", True)]
    out: Annotated[
        str,
        Option(
            "Write PREFIX_accs.json and .yml, PREFIX_result.json and PREFIX_state.json.",
            "PREFIX",
            writes=True,
        ),
    ]
    config: Annotated[
        str, Option("A YAML file of attacks and strengths, or leaderboard, quick or all.", "FILE")
    ] = "leaderboard"
    ata: Ata = None
    lpips_network: Annotated[
        Path | None,
        Option("LPIPS's feature network; by default ResNet-18 from the Hugging Face hub.", "FILE"),
    ] = None
    clip: Annotated[
        tuple[float, float] | None,
        Option("The model's values for black and white; 0 1 by default.", "LOW HIGH"),
    ] = None
    image_shape: Annotated[
        str | None, Option("For a model that takes flattened images, their shape.", "3,32,32")
    ] = None
    batch_size: Annotated[int, Option("The most images a PyTorch attack gets at once.", "N")] = 100

    def outputs(self) -> list[Path]:
        return [Path(f"{self.out}_result.json")]

    @contextlib.contextmanager
    def superseding(self) -> Iterator[None]:
        from jaxtrust.core import superseding

        # The benchmark's own code writes files of these names too. Ours lie beside a state.
        is_ours = Path(f"{self.out}_state.json").exists()
        tables = [Path(f"{self.out}_accs.{ending}") for ending in ("json", "yml") if is_ours]
        read = {each.resolve() for each in self.inputs()}
        with super().superseding(), superseding(e for e in tables if e.resolve() not in read):
            yield

    def check(self) -> None:
        super().check()
        self._config.check()

    @functools.cached_property
    def _config(self) -> Any:
        return jt.robustness.ConfigFile.read(self.config)

    def _run(self) -> "Result":
        model = self._load_for(self.data)
        return jt.robustness.evaluate_bin(
            model,
            self.out,
            self._read(self.data, model, "test", self.labels_file),
            self.batch_size,
            config=self._config,
            lpips_network=self.lpips_network,
            ata=self.ata,
            clip=self.clip or "auto",
            image_shape=parse_shape(self.image_shape, "--image-shape"),
            seed=self.seed,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Leaderboard(Task):
    """Write a page that ranks your multirobust results among the published models."""

    kind = "leaderboard"

    results: Annotated[
        list[Path] | None,
        Option("Each a PREFIX of multirobust, or its _accs or _result file.", "RESULTS", True),
    ] = None
    ata: Ata = None
    out: Annotated[Path, Option("The page, or a .json for the figures.", "FILE", writes=True)] = (
        Path("leaderboard.html")
    )

    def outputs(self) -> list[Path]:
        return [self._out_or_spare()]

    def inputs(self) -> list[Path]:
        read = (path for each in self.results or () for path in jt.robustness.files_of(each))
        return [*super().inputs(), *read]

    def _run(self) -> "Result":
        return jt.robustness.leaderboard(self.results or (), ata=self.ata)


TASKS: dict[str, type[Task]] = {"multirobust": MultiRobust, "leaderboard": Leaderboard}
