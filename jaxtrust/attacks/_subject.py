"""A model with its data, checked and classified once, ready to be attacked or certified."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxtrust.core import (
    Ball,
    Clip,
    Holding,
    InputError,
    Provenance,
    UnsupportedError,
    provenance,
    warn,
)
from jaxtrust.core.data import Dataset, Schema, as_dataset, warn_if_near_chance
from jaxtrust.models import (
    Classifier,
    Forest,
    Function,
    Hosted,
    Judge,
    Network,
    are_probabilities,
    check_attackable,
    own_range,
    stays_in_unit_range,
)

_FEWEST_TELLING_ROWS = 3
_FIX = "Give a model that returns logits."


@dataclasses.dataclass(frozen=True)
class Subject:
    """What a question about robustness is asked of."""

    model: Classifier
    data: Dataset
    scores: Float[np.ndarray, "rows classes"]
    notes: tuple[str, ...]
    judge: Judge

    @classmethod
    def checked(cls, model: Classifier, x: Any, y: Any, *, name: str = "x") -> "Subject":
        """Adapts the user's data to `model`, and compares the model with its source on that.

        It warns if the model does no better than chance.
        """
        data = as_dataset(x, y, model, name=name)
        judge = Judge.of(model, data.form)
        if judge.model.dtype != model.dtype:
            data = as_dataset(data, None, judge.model, name=name)
        model = judge.model
        scores = model.host_scores(data.x)
        broken = np.flatnonzero(~np.isfinite(scores).all(axis=1))
        if len(broken):
            raise InputError(
                f"The model's output is NaN or infinite on example {broken[0]}, so it has no label "
                "there. Check the model's weights and the scale of the data."
            )
        judge.compare(data, scores)
        warnings = warn_if_near_chance(data, scores.argmax(axis=1), model.num_classes)
        warnings += _warn_if_probabilities(model, data.x, scores)
        return cls(model, data, scores, (*model.notes, *judge.notes, *data.notes, *warnings), judge)

    @property
    def predictions(self) -> Int[np.ndarray, " rows"]:
        """The model's own label for each example."""
        return self.scores.argmax(axis=1)

    @property
    def correct(self) -> Bool[np.ndarray, " rows"]:
        """Whether that label is the true one."""
        return self.predictions == self.data.y

    @property
    def gives_probabilities(self) -> bool:
        """Whether the scores are probabilities, because a softmax could not be split off."""
        return not _is_split(self.model) and are_probabilities(self.scores)

    def take(self, rows: Any) -> "Subject":
        """Gives the same with some of the examples."""
        return dataclasses.replace(self, data=self.data.take(rows), scores=self.scores[rows])

    def replay(
        self, points: Float[np.ndarray, " count *shape"], scores: np.ndarray | None = None
    ) -> Int[np.ndarray, " count"]:
        """Gives the source model's class of each counterexample, or without a source the model's.

        Pass the model's `host_scores` of the points if they are at hand.

        Raises:
            UnsupportedError: The source and the model differ by more than a rounding tie.
        """
        return self.judge.labels(points, scores)

    def is_undisputed(self, rows: Int[np.ndarray, " count"]) -> Bool[np.ndarray, " count"]:
        """Says whether the source gives each of `rows` the model's label, as a proof needs."""
        theirs = self.judge.labels_of(self.data.take(rows), self.scores[rows])
        return theirs == self.predictions[rows]

    def ball(self, norm: str, eps: Any, clip: Clip, holding: Holding | None = None) -> Ball:
        """Gives the checked set of allowed changes, if gradients and bounds can cover it."""
        check_attackable(self.model)
        if (ball := self.any_ball(norm, eps, clip, holding)).norm == "l1":
            raise UnsupportedError(
                'Proofs cover `norm="linf"` and `"l2"`. In L1 there are attacks only: use '
                "`jaxtrust attack` or `jaxtrust.attacks.evaluate`."
            )
        if ball.free:
            raise InputError("Only a forest's categories can be `free`. Leave that option out.")
        return ball

    def any_ball(self, norm: str, eps: Any, clip: Clip, holding: Holding | None) -> Ball:
        """Does as `ball` for a search that needs no gradients."""
        x, schema = self.data.x, self.data.schema
        if holding and isinstance(self.model, Forest) and self.model.conventions:
            holding = dataclasses.replace(holding, partly_named=self.model.conventions.partly_named)
        if (
            schema is None
            and (holding or any(hasattr(each, "items") for each in (eps, clip)))
            and x.ndim == 2
        ):
            schema = Schema.of_quantities(x.shape[1]).with_names(self.data.feature_names)
        return Ball.checked(
            norm, eps, clip, x=x, own_range=own_range(self.model, x), schema=schema, holding=holding
        )

    def provenance(self, settings: dict[str, Any], seed: int) -> Provenance:
        """Records a run on this model and data."""
        hashes = {"model_hash": self.model.fingerprint(), "data_hash": self.data.digest()}
        return provenance(**hashes, settings=settings, seed=seed)


def _is_split(model: Classifier) -> bool:
    if isinstance(model, Network):
        return model.graph.logits < len(model.graph.nodes) - 1
    return isinstance(model, Forest)


def _warn_if_probabilities(model: Classifier, x: np.ndarray, scores: np.ndarray) -> tuple[str, ...]:
    if isinstance(model, Function) and model.gives_chance:
        reading = "and is read as one, whose label changes at 0.5"
        return (warn(f"The model's one output may be a probability, {reading}. {_FIX}"),)
    if _is_split(model) or isinstance(model, Hosted) or scores.min() < 0 or scores.max() > 1:
        return ()
    is_telling = len(scores) >= _FEWEST_TELLING_ROWS
    is_single = scores.shape[1] == 2 and not scores[:, 0].any()
    if is_single and (is_telling or stays_in_unit_range(model, x)):
        effect = "is read as a logit, whose label changes at 0 and not at 0.5. If so, every"
        return (
            warn(
                f"The model's one output may be a probability, but {effect} verdict is void. {_FIX}"
            ),
        )
    if is_telling and are_probabilities(scores):
        effect = "whose gradients vanish where it is confident, so attacks may overstate robustness"
        return (warn(f"The model's outputs look like probabilities, {effect}. {_FIX}"),)
    return ()
