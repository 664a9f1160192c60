"""How much a trained model gives away about the records that it was trained on."""

from jaxtrust.privacy._attack import MembershipAttack
from jaxtrust.privacy._files import read_output_arrays as read_output_arrays
from jaxtrust.privacy._files import read_output_files as read_output_files
from jaxtrust.privacy._files import read_unlabelled as read_unlabelled
from jaxtrust.privacy._fitted import FittedAttack, fit_attack
from jaxtrust.privacy._label_only import LabelOnly
from jaxtrust.privacy._learned import fit_attack_network as fit_attack_network
from jaxtrust.privacy._membership import membership
from jaxtrust.privacy._methods import check_name as check_name
from jaxtrust.privacy._methods import check_names as check_names
from jaxtrust.privacy._outputs import membership_from_outputs
from jaxtrust.privacy._plots import save_plots as save_plots
from jaxtrust.privacy._result import MembershipResult
from jaxtrust.privacy._shadow_training import train_shadows
from jaxtrust.privacy._shadows import Shadows, load_shadows
from jaxtrust.privacy._signals import Answers as Answers
from jaxtrust.privacy._signals import are_probabilities as are_probabilities
from jaxtrust.privacy._slices import Slice
from jaxtrust.privacy._thresholds import best_threshold as best_threshold

__all__ = [
    "FittedAttack",
    "LabelOnly",
    "MembershipAttack",
    "MembershipResult",
    "Shadows",
    "Slice",
    "fit_attack",
    "load_shadows",
    "membership",
    "membership_from_outputs",
    "train_shadows",
]
