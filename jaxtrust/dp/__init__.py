"""Tests a claim of differential privacy by sampling, which can refute it but never prove it."""

from jaxtrust.dp import mechanisms
from jaxtrust.dp._audit import assert_private, audit
from jaxtrust.dp._halton import HaltonSequence
from jaxtrust.dp._result import DPResult
from jaxtrust.dp._stochastic import StochasticTester
from jaxtrust.dp._stochastic_result import StochasticResult

__all__ = [
    "DPResult",
    "HaltonSequence",
    "StochasticResult",
    "StochasticTester",
    "assert_private",
    "audit",
    "mechanisms",
]
