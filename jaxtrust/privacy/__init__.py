"""How much a trained model gives away about the records that it was trained on."""

from jaxtrust.privacy._attack import MembershipAttack
from jaxtrust.privacy._learned import fit_attack_network as fit_attack_network
from jaxtrust.privacy._membership import membership
from jaxtrust.privacy._result import MembershipResult
from jaxtrust.privacy._signals import log_odds_of as log_odds_of

__all__ = ["MembershipAttack", "MembershipResult", "membership"]
