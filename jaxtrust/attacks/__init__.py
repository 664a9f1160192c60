"""Adversarial attacks. They can show that a model fails, and never that it cannot."""

from jaxtrust.attacks._apgd import apgd
from jaxtrust.attacks._result import AttackResult
from jaxtrust.attacks._search import QUICK as QUICK
from jaxtrust.attacks._search import Effort as Effort
from jaxtrust.attacks._search import Outcome as Outcome
from jaxtrust.attacks._search import search as search
from jaxtrust.attacks._subject import Subject as Subject

__all__ = ["AttackResult", "apgd"]
