"""Tests a claim of differential privacy by sampling, which can refute it but never prove it."""

from jaxtrust.dp._audit import audit
from jaxtrust.dp._result import DPResult

__all__ = ["DPResult", "audit"]
