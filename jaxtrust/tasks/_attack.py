"""The task that attacks a model."""

import dataclasses
from typing import TYPE_CHECKING

import jaxtrust as jt
from jaxtrust.tasks._data import BallTask
from jaxtrust.tasks._options import Data, Out, Radius
from jaxtrust.tasks._task import Task

if TYPE_CHECKING:
    from jaxtrust.core import Result


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attack(BallTask):
    """Search for small changes that make the model answer wrongly."""

    kind = "attack"

    data: Data
    eps: Radius
    out: Out = None

    def _run(self) -> "Result":
        ball, model = self._ball(self.eps), self._load_for(self.data)
        data = self._read(self.data, model, "test", self.labels_file)
        return jt.attacks.evaluate(model, data, seed=self.seed, **ball)


TASKS: dict[str, type[Task]] = {"attack": Attack}
