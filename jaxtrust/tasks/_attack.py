"""The task that attacks a model."""

import dataclasses
import functools
import re
from typing import TYPE_CHECKING, Annotated, Any

import jaxtrust as jt
from jaxtrust.tasks._data import BallTask
from jaxtrust.tasks._options import Data, Out, Radius
from jaxtrust.tasks._task import Option, Task

if TYPE_CHECKING:
    from jaxtrust.core import Result

# Each method's function, its fixed options, and the one that --steps sets.
_METHODS: dict[str, tuple[str, dict[str, Any], str | None]] = {
    "evaluate": ("evaluate", {}, None),
    "autoattack": ("autoattack", {}, None),
    "autoattack-rand": ("autoattack", {"version": "rand"}, None),
    "apgd": ("apgd", {}, "num_steps"),
    "pgd": ("pgd", {}, "num_steps"),
    "fgsm": ("fgsm", {}, None),
    "fab": ("fab", {}, "num_steps"),
    "square": ("square", {}, "num_queries"),
    "hop-skip-jump": ("hop_skip_jump", {}, "num_rounds"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attack(BallTask):
    """Search for small changes that make the model answer wrongly."""

    kind = "attack"
    splits = True

    data: Data
    eps: Radius
    norm: Annotated[str, Option("How the size of a change is measured.", "linf|l2|l1")] = "linf"
    method: Annotated[str, Option(f"One of {', '.join(_METHODS)}.", "NAME")] = "evaluate"
    steps: Annotated[
        int | None, Option("The steps, queries or rounds of a single attack's run.", "N")
    ] = None
    out: Out = None

    def check(self) -> None:
        super().check()
        self._method()

    def _method(self) -> tuple[str, dict[str, Any]]:
        from jaxtrust.core import check_choice, check_count

        method = check_choice("--method", re.sub("[_ ]", "-", self.method), _METHODS)
        name, options, steps_name = _METHODS[method]
        if self.steps is not None:
            if steps_name is None:
                raise jt.InputError(f"--method {method} sets its own steps. Leave --steps out.")
            options = {steps_name: check_count("--steps", self.steps)}
        return name, options

    def _run(self) -> "Result":
        from jaxtrust.tasks._joining import by_rows

        name, options = self._method()
        ball, model = self._ball(self.eps), self._load_for(self.data)
        data = self._read(self.data, model, "test", self.labels_file)
        attack_fn = functools.partial(getattr(jt.attacks, name), model, seed=self.seed, **options)
        return by_rows(functools.partial(attack_fn, **ball), data, jt.attacks.AttackResult)


TASKS: dict[str, type[Task]] = {"attack": Attack}
