"""The tasks of the multi-attack benchmark."""

from jaxtrust.tasks._task import Task

TASKS: dict[str, type[Task]] = {}
