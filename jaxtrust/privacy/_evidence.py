"""Whether scores tell the groups apart better than luck would.

No attack looks at which records are members. So if the model leaks nothing, every way to deal the
scores to the two groups is equally likely, and the tests here need no other assumption.
"""

import math

import numpy as np
from scipy import special, stats

from jaxtrust.privacy._roc import Counts, Scores, auc, count_above

_FEWEST_FLAGGED = 8


def p_value(members: Scores, non_members: Scores) -> float:
    """Bounds the chance that members would stand out this much if nothing leaked.

    Half of the error rate goes to the AUC, which sees a small shift of many records. The rest goes
    to single thresholds, which see a few records that stand far out.
    """
    by_threshold = _threshold_p_value(count_above(members, non_members))
    return min(1.0, 2 * auc_p_value(members, non_members), 2 * by_threshold)


def auc_p_value(higher: Scores, lower: Scores) -> float:
    """Gives the one-sided Mann-Whitney test that the first group scores higher.

    It takes no credit for ties: with many of them, the normal approximation would be too bold.
    """
    pairs = len(higher) * len(lower)
    spread = math.sqrt((len(higher) + len(lower) + 1) / (12 * pairs))
    return float(special.ndtr((0.5 + 0.5 / pairs - auc(higher, lower)) / spread))


def _threshold_p_value(counts: Counts) -> float:
    """Fisher's exact test on the top 8, 16, 32 ... records, and on all but the last 8, 32 ..."""
    flagged = counts.members + counts.non_members
    total = int(flagged[-1])
    sizes = _FEWEST_FLAGGED << np.arange(max(1, (total // _FEWEST_FLAGGED).bit_length() - 1))
    wanted = np.concatenate([sizes, [total // 2], total - sizes[::2]])
    if len(flagged) == 2:
        return 1.0
    steps = np.unique(np.clip(np.searchsorted(flagged, wanted), 1, len(flagged) - 2))
    tails = stats.hypergeom.sf(counts.members[steps] - 1, total, counts.members[-1], flagged[steps])
    return float(tails.min()) * len(steps)
