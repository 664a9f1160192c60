"""Adapters for the Adversarial Robustness Toolbox. They need the `art` extra."""

from jaxtrust.models import import_extra

import_extra("art", "art")

from jaxtrust.art._classifier import Classifier  # noqa: E402
from jaxtrust.art._evasion import AutoProjectedGradientDescent  # noqa: E402
from jaxtrust.art._membership import (  # noqa: E402
    MembershipInferenceBlackBox,
    MembershipInferenceBlackBoxRuleBased,
)

__all__ = [
    "AutoProjectedGradientDescent",
    "Classifier",
    "MembershipInferenceBlackBox",
    "MembershipInferenceBlackBoxRuleBased",
]
