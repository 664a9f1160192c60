"""jaxtrust's adversarial attacks, under ART's names and arguments."""

import math
from typing import Any

import numpy as np
from art.attacks import EvasionAttack, evasion
from art.estimators.classification.classifier import ClassifierMixin
from art.estimators.estimator import BaseEstimator, LossGradientsMixin

from jaxtrust.art._labels import one_hot
from jaxtrust.attacks import apgd
from jaxtrust.core import InputError, check_count, check_number, check_seed, warn
from jaxtrust.models import convert

_NORMS: dict[Any, str | None] = {math.inf: "linf", "inf": "linf", 2: "l2", 1: "l1"}
_LOSSES: dict[Any, str] = {None: "ce", "cross_entropy": "ce", "difference_logits_ratio": "dlr"}


class AutoProjectedGradientDescent(EvasionAttack):
    """Takes the place of ART's class of this name, on any estimator that has gradients.

    The estimator is converted at each `generate`, so training it in between is seen. A targeted
    attack, the L1 norm, a `mask` and clip values by feature go to ART's own class, with a warning.

    Args:
        estimator: An ART classifier.
        norm: `np.inf`, `"inf"`, 2 or 1.
        eps: The largest change allowed.
        eps_step: No effect: as in the paper, the first step is `2 * eps` and later ones adapt.
        max_iter: The steps of each run.
        targeted: Whether `y` holds the labels to reach.
        nb_random_init: The runs on each example.
        batch_size: No effect.
        loss_type: `"cross_entropy"`, which None means too, or `"difference_logits_ratio"`.
        verbose: No effect; `JAXTRUST_PROGRESS=0` turns progress bars off.
        seed: Of the random starts.
    """

    attack_params = [*evasion.AutoProjectedGradientDescent.attack_params, "seed"]  # noqa: RUF012
    _estimator_requirements = (BaseEstimator, LossGradientsMixin, ClassifierMixin)

    def __init__(
        self,
        estimator: Any,
        norm: float | str = np.inf,
        eps: float = 0.3,
        eps_step: float = 0.1,
        max_iter: int = 100,
        targeted: bool = False,
        nb_random_init: int = 5,
        batch_size: int = 32,
        loss_type: str | None = None,
        verbose: bool = True,
        *,
        seed: int = 0,
    ) -> None:
        super().__init__(estimator=estimator)
        self.norm, self.eps, self.eps_step, self.max_iter = norm, eps, eps_step, max_iter
        self.targeted, self.nb_random_init, self.batch_size = targeted, nb_random_init, batch_size
        self.loss_type, self.verbose, self.seed = loss_type, verbose, seed
        self._check_params()

    def generate(self, x: np.ndarray, y: np.ndarray | None = None, **kwargs: Any) -> np.ndarray:
        """Gives `x` with each example that could be broken replaced by an adversarial one.

        Without `y`, the estimator's own labels are attacked.
        """
        if reason := self._beyond_jaxtrust(kwargs.get("mask")):
            warn(f"jaxtrust's APGD does not take {reason}, so ART's own runs, at its own speed.")
            return self._arts_own().generate(x, y, **kwargs)
        x = np.array(x, np.float32)
        if not len(x):
            return x
        model = convert(self.estimator, example=x[:2])
        labels = model.host_scores(x.astype(model.dtype)).argmax(axis=1) if y is None else y
        result = apgd(
            model,
            x,
            one_hot(labels, len(x), model.num_classes),
            norm=_NORMS[self.norm] or "",
            eps=self.eps,
            clip=model.clip,
            loss=_LOSSES[self.loss_type],
            num_steps=self.max_iter,
            num_restarts=max(1, self.nb_random_init),
            seed=self.seed,
        )
        return np.array(result.adversarial)

    def _beyond_jaxtrust(self, mask: Any) -> str | None:
        clip = self.estimator.clip_values
        reasons = {
            "a target": self.targeted,
            "a mask": mask is not None,
            "clip values by feature": clip is not None and any(map(np.ptp, clip)),
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    def _arts_own(self) -> Any:
        names = evasion.AutoProjectedGradientDescent.attack_params
        options = {name: getattr(self, name) for name in names if hasattr(self, name)}
        # ART takes a named loss only on its own estimators, and ours has this one anyway.
        if type(self.estimator).__module__.startswith("jaxtrust") and self.loss_type in _LOSSES:
            options["loss_type"] = None if _LOSSES[self.loss_type] == "ce" else self.loss_type
        return evasion.AutoProjectedGradientDescent(self.estimator, **options)

    def _check_params(self) -> None:
        for name, known in {"norm": list(_NORMS), "loss_type": list(_LOSSES)}.items():
            if getattr(self, name) not in known:
                raise InputError(f"`{name}` must be one of {known}, got {getattr(self, name)!r}.")
        check_number("eps", self.eps, positive=True)
        check_count("max_iter", self.max_iter)
        check_count("nb_random_init", self.nb_random_init, minimum=0)
        check_seed(self.seed)
