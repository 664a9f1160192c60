"""The task that tests a claim of differential privacy."""

import dataclasses
from typing import TYPE_CHECKING, Annotated

import jaxtrust as jt
from jaxtrust.tasks._options import Out
from jaxtrust.tasks._task import Option, Task

if TYPE_CHECKING:
    from jaxtrust.core import Result


@dataclasses.dataclass(frozen=True, kw_only=True)
class DP(Task):
    """Search for evidence against a claim of differential privacy. Exits with 1 if it is found."""

    kind = "dp"

    mechanism: Annotated[
        str,
        Option("A JAX function of (key, records), which is imported.", "MODULE:FUNCTION", True),
    ]
    epsilon: Annotated[float, Option("The claimed epsilon.", "E")]
    delta: Annotated[float, Option("The claimed delta.", "D")] = 0.0
    bounds: Annotated[tuple[float, float], Option("The range of a record.", "LOW HIGH")]
    alpha: Annotated[float, Option("The most often that a true claim is refuted.", "A")] = 0.05
    num_samples: Annotated[int, Option("The number of draws.", "N")] = 20_000_000
    nan_records: Annotated[bool, Option("Try records that are NaN too.")] = False
    out: Out = None

    def _run(self) -> "Result":
        from jaxtrust.tasks._importing import import_function

        options = dataclasses.asdict(self)
        del options["out"]
        return jt.dp.audit(import_function(options.pop("mechanism")), **options)


TASKS: dict[str, type[Task]] = {"dp": DP}
