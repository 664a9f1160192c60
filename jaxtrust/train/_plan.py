"""Cuts training into compiled calls, from the size of the model and never from a clock."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxtrust.core import batch_size_for, on_accelerator
from jaxtrust.models import Network
from jaxtrust.train._recipe import Recipe

# Work is counted in multiply-adds of the forward pass.
_WORK_A_CPU_CALL = 2**30
_WORK_AN_ACCELERATOR_CALL = 2**37
_WORK_TO_UPDATE_A_WEIGHT = 16
_MOST_STEPS_A_CALL = 512
_CPU_WIDTH = 8
_MODELS_TO_GO_WIDE, _MODELS_TO_GO_WIDER = 48, 256
_COPIES_OF_THE_WEIGHTS = 8  # with gradients and two moments, going in and coming out


class Plan(NamedTuple):
    """The sizes of one training job.

    Attributes:
        batch_size: Records a step.
        num_steps: Steps a model, in all.
        steps_per_call: The most steps that a model takes before the host has its turn.
        width: The models in one compiled call.
        wide: Whether they run side by side, rather than in turn.
    """

    batch_size: int
    num_steps: int
    steps_per_call: int
    width: int
    wide: bool


def make_plan(
    model: Network, recipe: Recipe, *, train_size: int, num_models: int, num_workers: int = 1
) -> Plan:
    """Gives sizes that keep a call short and within memory.

    On a CPU they do not depend on `num_workers`, since a model's last digits depend on them.
    """
    graph, wide = model.graph, on_accelerator()
    batch_size = min(recipe.batch_size, train_size)
    num_steps = recipe.epochs * math.ceil(train_size / batch_size)
    work = batch_size * graph.multiply_adds + _WORK_TO_UPDATE_A_WEIGHT * model.num_parameters
    entries = _COPIES_OF_THE_WEIGHTS * sum(node.size for node in graph.weight_nodes)
    if wide:
        values = sum(n.size for n, flag in zip(graph.nodes, graph.computed, strict=True) if flag)
        entries += 2 * batch_size * values
    num_bytes = model.dtype.itemsize * entries + 4 * _MOST_STEPS_A_CALL * batch_size
    width = batch_size_for(num_bytes, cpu=_CPU_WIDTH, accelerator=256)
    if wide:
        width = min(width, 1 << (math.ceil(num_models / num_workers) - 1).bit_length())
        steps_per_call = _WORK_AN_ACCELERATOR_CALL // (work * width)
    else:
        # Only models that are small enough to finish within a call gain from sharing it.
        steps_per_call = _WORK_A_CPU_CALL // work
        width = max(1, min(width, steps_per_call // _MOST_STEPS_A_CALL))
        # A tiny model's step is mostly overhead, which models that run side by side share. The
        # padding of a last group is then not free, so it takes many models to pay.
        wide = width == _CPU_WIDTH and num_models >= _MODELS_TO_GO_WIDE
        width *= 2 if wide and num_models >= _MODELS_TO_GO_WIDER else 1
    return Plan(batch_size, num_steps, max(1, min(steps_per_call, _MOST_STEPS_A_CALL)), width, wide)


class Schedule:
    """The rows of each step of one model, epoch after epoch without end."""

    def __init__(
        self, rng: np.random.Generator, rows: Int[np.ndarray, " size"], batch_size: int
    ) -> None:
        self._rng, self._rows = rng, rows
        size = math.ceil(len(rows) / batch_size) * batch_size
        self._places = np.arange(size).reshape(-1, batch_size) % len(rows)
        self._ahead = np.zeros((0, batch_size), rows.dtype)

    def take(self, count: int) -> Int[np.ndarray, "steps batch"]:
        """Gives the next `count` steps."""
        num_epochs = math.ceil((count - len(self._ahead)) / len(self._places))
        drawn = (self._rng.permutation(self._rows) for _ in range(num_epochs))
        steps = np.concatenate([self._ahead, *(each[self._places] for each in drawn)])
        self._ahead = steps[count:]
        return steps[:count]
