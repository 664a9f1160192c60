"""One worker's fixed batch of lanes, each refilled as soon as its run ends."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxtrust.attacks._subject import Subject
from jaxtrust.attacks.threats import _kernels
from jaxtrust.attacks.threats._canvas import Canvas
from jaxtrust.attacks.threats._optimizers import Optimizer
from jaxtrust.attacks.threats._schedule import Case, Outcome, Plan, Run
from jaxtrust.core import pad_rows, precision_scope

# A lead below this share of the logits might not survive another runtime's rounding.
_CLEAR_LEAD = 1e-4
# Logits that spread less are scaled up to this, or a penalty would outweigh them.
_LEAST_SPREAD = 2.0
# Gradients are believed if they foretold this share of a run's changes in loss to a factor of 2.
_LEAST_FORETOLD = 0.25
_ROUNDING = 1e-4


@dataclasses.dataclass(frozen=True)
class Setting:
    """What all runs of a search share.

    Attributes:
        held: The threat model, as a pytree.
        first_row: The place of the subject's first image in the user's data.
        probabilities: Whether the model's outputs are.
    """

    subject: Subject
    canvas: Canvas
    held: Any
    strengths: Float[np.ndarray, " strengths"]
    seed: int
    first_row: int
    probabilities: bool

    def logits(self, row: int) -> Float[np.ndarray, " classes"]:
        """Gives those of an image as given."""
        return _kernels.as_logits(np.float64(self.subject.scores[row]), self.probabilities)


class Lanes:
    """Runs the plans that `next_fn` hands out, until it gives None."""

    def __init__(
        self,
        setting: Setting,
        optimizer: Optimizer,
        next_fn: Callable[[], tuple[Case, Plan] | None],
    ) -> None:
        self.num_gradients = 0
        self._setting, self._optimizer, self._next_fn = setting, optimizer, next_fn
        size = self._size = setting.subject.model.batch_size(cpu=8, accelerator=256)
        self._work: list[Any] = [None] * size
        self._witnesses: list[Any] = [None] * size
        self._steps, self._num_steps = np.zeros(size, np.int32), np.ones(size, np.int32)
        goal: Any = *np.zeros((2, size), np.int32), np.ones(size, np.float32)
        self._goals: Any = _kernels.Goal(*goal)
        self._leads = np.zeros((size, setting.subject.model.num_classes))
        self._num_changes, self._num_foretold = np.zeros((2, size), int)
        self._had_gradient, self._had_nan, self._busy = np.zeros((3, size), bool)
        self._lanes: Any = None
        self._losses: Any = np.zeros(size, np.float32)
        self._slopes: Any = np.zeros((size, *setting.canvas.shape), np.float32)
        self._images: Any = self._slopes

    def run(self, should_stop: Callable[[], bool]) -> None:
        """Works until no plan is left."""
        ended = list(range(self._size))
        with jax.enable_x64(False):
            while not should_stop():
                self._start([(lane, run) for lane in ended if (run := self._next_run(lane))])
                if not self._busy.any():
                    return
                ended = np.flatnonzero(self._step()).tolist()

    def _next_run(self, lane: int) -> Run | None:
        """Tells the lane's plan how its run went, and moves on to another once it has ended."""
        outcome: Any = self._outcome(lane) if self._busy[lane] else None
        self._busy[lane] = False
        while work := self._work[lane] or self._next_fn():
            try:
                run = work[1].send(outcome)
            except StopIteration:
                self._work[lane] = outcome = None
            else:
                self._work[lane], self._busy[lane] = work, True
                return run
        return None

    def _outcome(self, lane: int) -> Outcome:
        was_misled = self._num_foretold < _LEAST_FORETOLD * self._num_changes
        flags = (bool(each[lane]) for each in (self._had_gradient, self._had_nan, was_misled))
        return Outcome(self._witnesses[lane], self._leads[lane].copy(), *flags)

    def _start(self, runs: list[tuple[int, Run]]) -> None:
        group = max(self._size // 8, 1)
        for first in range(0, len(runs), group):
            some = runs[first : first + group]
            columns = zip(*(self._reset(lane, run) for lane, run in some), strict=True)
            jobs: Any = [pad_rows(np.stack(column), group) for column in columns]
            fresh = _kernels.start(self._setting.held, self._optimizer, _kernels.Job(*jobs))
            if self._lanes is None:
                filled = jax.tree.map(lambda leaf: pad_rows(np.array(leaf), self._size), fresh)
                self._lanes = jax.device_put(filled)
            places = [lane for lane, _ in some] + [self._size] * (group - len(some))
            self._lanes = _kernels.place(self._lanes, fresh, np.array(places, np.int32))

    def _reset(self, lane: int, run: Run) -> tuple[Any, ...]:
        setting, case = self._setting, self._work[lane][0]
        data = setting.subject.data
        self._steps[lane], self._num_steps[lane], self._witnesses[lane] = -1, run.num_steps, None
        self._goals.label[lane], self._goals.target[lane] = data.y[case.row], run.target
        self._goals.gain[lane] = max(1, _LEAST_SPREAD / (case.clean_leads.std() + 1e-30))
        self._leads[lane] = -np.inf
        self._had_gradient[lane] = self._had_nan[lane] = False
        self._num_changes[lane] = self._num_foretold[lane] = 0
        # The scene's key leaves the run out, so that all runs on an image search the same set.
        streams = ([setting.seed, setting.first_row + case.row, n] for n in (0, case.num_runs + 1))
        keys = np.stack([np.random.SeedSequence(each).generate_state(2) for each in streams])
        image = setting.canvas.to_images(data.x[case.row][None])[0]
        return image, np.float32(setting.strengths[run.level]), keys

    def _step(self) -> Bool[np.ndarray, " lanes"]:
        """Shows the model one more image in each lane, and says whose runs have ended."""
        setting, model = self._setting, self._setting.subject.model
        readings = self._losses, self._slopes, self._steps.copy(), self._num_steps.copy()
        self._lanes, proposal = _kernels.advance(
            setting.held, self._optimizer, self._lanes, *readings
        )
        losses, before, self._images = self._losses, (self._images, self._slopes), proposal.image
        with precision_scope(model.dtype):
            logits, self._losses, self._slopes = _kernels.read(
                model,
                proposal.image,
                jax.tree.map(np.copy, self._goals),
                canvas=setting.canvas,
                probabilities=setting.probabilities,
                with_gradient=self._optimizer.uses_gradients,
            )
        if self._optimizer.uses_gradients:
            self.num_gradients += int(self._busy.sum())
            self._tally(losses, _kernels.foretell(before, (self._images, self._slopes)))
        self._had_gradient |= np.asarray(proposal.had_gradient) & (self._steps >= 0)
        self._had_nan |= np.asarray(proposal.had_nan)
        self._steps += 1
        is_broken = self._record(np.asarray(logits), proposal)
        return self._busy & (is_broken | (self._steps >= self._num_steps))

    def _tally(self, old_losses: Any, foretold: Any) -> None:
        """Counts the steps that changed the loss or should have, and those where the two agree."""
        old, new, foretold = (np.asarray(each) for each in (old_losses, self._losses, foretold))
        with np.errstate(invalid="ignore", over="ignore"):
            sizes = np.maximum(np.abs(new - old), np.abs(foretold))
            counts = (self._steps >= 0) & (sizes > _ROUNDING * (1 + np.abs(new)))
            self._num_changes += counts
            self._num_foretold += counts & (np.abs(new - old - foretold) < sizes / 2)

    def _record(
        self, logits: np.ndarray, proposal: _kernels.Proposal
    ) -> Bool[np.ndarray, " lanes"]:
        """Keeps the most clearly misclassified image of each lane, and says whose is clear."""
        labels, is_number = self._goals.label, ~np.isnan(logits).any(axis=1)
        self._had_nan |= ~is_number
        counts = self._busy & is_number & np.asarray(proposal.allowed)
        logits = np.float64(logits).clip(-1e38, 1e38)
        leads = logits - np.take_along_axis(logits, labels[:, None], axis=1)
        is_wrong = counts & (logits.argmax(axis=1) != labels)
        for lane in np.flatnonzero(is_wrong & (leads.max(axis=1) >= self._leads.max(axis=1))):
            self._witnesses[lane] = np.asarray(proposal.image)[lane].copy()
        self._leads[counts] = np.maximum(self._leads, leads)[counts]
        return is_wrong & (leads.max(axis=1) > _CLEAR_LEAD * np.abs(logits).max(axis=1))
