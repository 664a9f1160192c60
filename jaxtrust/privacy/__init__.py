"""How much a trained model gives away about the records that it was trained on."""

from jaxtrust.privacy._attack import MembershipAttack
from jaxtrust.privacy._membership import membership
from jaxtrust.privacy._result import MembershipResult

__all__ = ["MembershipAttack", "MembershipResult", "membership"]
