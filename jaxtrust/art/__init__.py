"""Adapters for the Adversarial Robustness Toolbox. They need the `art` extra."""

from jaxtrust.models import import_extra

import_extra("art", "art")

from jaxtrust.art._classifier import Classifier  # noqa: E402
from jaxtrust.art._evasion import AutoProjectedGradientDescent  # noqa: E402
from jaxtrust.art._label_only import LabelOnlyDecisionBoundary  # noqa: E402
from jaxtrust.art._membership import (  # noqa: E402
    LabelOnlyGapAttack,
    MembershipInferenceBlackBox,
    MembershipInferenceBlackBoxRuleBased,
)
from jaxtrust.art._shadows import ShadowModels  # noqa: E402

__all__ = [
    "AutoProjectedGradientDescent",
    "Classifier",
    "LabelOnlyDecisionBoundary",
    "LabelOnlyGapAttack",
    "MembershipInferenceBlackBox",
    "MembershipInferenceBlackBoxRuleBased",
    "ShadowModels",
]
