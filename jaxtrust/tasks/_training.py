"""The options that say how a model was trained, for the tasks that train copies of it."""

import dataclasses
from typing import Annotated, Any

from jaxtrust.tasks._data import DataTask
from jaxtrust.tasks._task import Option

RECIPE_OPTIONS = ("optimizer", "learning_rate", "momentum", "weight_decay", "epochs", "batch_size")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingTask(DataTask):
    """A job that trains shadow models."""

    optimizer: Annotated[str | None, Option("That trained the model.", "adam|adamw|sgd")] = None
    learning_rate: Annotated[float | None, Option("Its learning rate.", "R")] = None
    momentum: Annotated[float | None, Option("Its momentum, for sgd.", "M")] = None
    weight_decay: Annotated[float | None, Option("Its weight decay, as in PyTorch.", "W")] = None
    epochs: Annotated[int | None, Option("The epochs of its training.", "N")] = None
    batch_size: Annotated[int | None, Option("The records in each step.", "N")] = None
    max_epochs: Annotated[
        int | None, Option("The longest training to try when choosing a recipe.", "N")
    ] = None

    def _given(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def _recipe(self) -> Any:
        from jaxtrust.train import named_recipe

        given = self._given(*RECIPE_OPTIONS)
        return named_recipe(**given) if given else None
