"""The task that tests a claim of differential privacy."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import jaxtrust as jt
from jaxtrust.tasks._options import Out
from jaxtrust.tasks._task import Option, Task

if TYPE_CHECKING:
    from jaxtrust.core import Result

_NEIGHBOURS = (
    "add_remove or replace for one record. For a vector of query answers, one_query if one of them "
    "moves by 1, and all_queries if all may."
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DP(Task):
    """Search for evidence against a claim of differential privacy. Exits with 1 if it is found."""

    kind = "dp"

    mechanism: Annotated[
        str,
        Option(
            "A JAX or Python function of (key, records), or of records.", "MODULE:FUNCTION", True
        ),
    ]
    epsilon: Annotated[float, Option("The claimed epsilon.", "E")]
    delta: Annotated[float, Option("The claimed delta.", "D")] = 0.0
    bounds: Annotated[
        tuple[float, float] | None,
        Option("The range of a record. Needed unless queries or pairs are given.", "LOW HIGH"),
    ] = None
    neighbours: Annotated[str, Option(_NEIGHBOURS, "KIND")] = "add_remove"
    max_records: Annotated[int, Option("The size of the largest data set.", "N")] = 4
    num_queries: Annotated[int | None, Option("The length of the query vector.", "N")] = None
    pairs: Annotated[
        str | None,
        Option("A list of your own neighbours, or a function that gives it.", "MODULE:NAME"),
    ] = None
    nan_records: Annotated[bool, Option("Try records that are NaN too.")] = False
    bit_patterns: Annotated[bool, Option("Look at the low-order bits of floats too.")] = False
    alpha: Annotated[float, Option("The most often that a true claim is refuted.", "A")] = 0.05
    num_samples: Annotated[
        int | None,
        Option("The number of draws. By default up to 20 million, or 2 million for Python.", "N"),
    ] = None
    out: Out = None

    def check(self) -> None:
        from jaxtrust.core import check_choice
        from jaxtrust.dp._neighbours import KINDS

        super().check()
        kind = check_choice("neighbours", self.neighbours.replace("-", "_"), KINDS)
        if not (self.bounds or self.pairs or self.num_queries is not None or "quer" in kind):
            raise jt.InputError("Give the range of a record, as in --bounds 0 1.")

    def _run(self) -> "Result":
        from jaxtrust.dp._audit import why_untested
        from jaxtrust.tasks._importing import import_function

        options = dataclasses.asdict(self)
        del options["out"]
        if self.bounds is None:
            del options["bounds"]
        mechanism = _Imported(options.pop("mechanism"))
        if self.pairs is not None:
            pairs = import_function(self.pairs)
            options["pairs"] = pairs() if callable(pairs) else pairs
        result = jt.dp.audit(mechanism, **options)
        if reason := why_untested(result):
            raise jt.InputError(reason)
        return result


class _Imported:
    """A function that worker processes import for themselves, so it need not be picklable."""

    def __init__(self, reference: str) -> None:
        from jaxtrust.core import InputError
        from jaxtrust.tasks._importing import import_function

        self.reference = reference
        self.function: Callable[..., Any] = import_function(reference)
        if not callable(self.function):
            raise InputError(f"{reference} is not a function. Name the mechanism itself.")
        functools.update_wrapper(self, self.function, ("__name__", "__qualname__"), ())

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        from jaxtrust.tasks._importing import import_function

        return import_function, (self.reference,)


TASKS: dict[str, type[Task]] = {"dp": DP}
