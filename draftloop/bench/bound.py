"""An upper confidence bound on the mean loss of quality, from paired scores.

It is the betting bound of Waudby-Smith and Ramdas (2024), averaged over fixed stakes so that the
order of the prompts does not matter. It holds for any number of independent losses of at most 1. A
bootstrap or a t-test would pass a rule whose rare harm a small sample happened to miss.
"""

import math
import sys
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
from scipy.optimize import brentq
from scipy.special import logsumexp

_STAKES = np.array([0.02, 0.04, 0.08, 0.15, 0.3, 0.5, 0.75, 0.99])  # shares of the capital
_NEARLY_ONE = 1 - 1e-9


def loss_bound(losses: Sequence[float], confidence: float, tries: int = 1) -> float:
    """With that confidence, no mean loss among `tries` settings is above its bound (Bonferroni)."""
    values, counts = np.unique(losses, return_counts=True)

    def evidence(mean: float) -> float:
        """Above 0, a bet that the losses fall short of `mean` has won too much to be luck."""
        capitals = np.log1p(np.outer(_STAKES, (mean - values) / (1 - mean))) @ counts
        return logsumexp(capitals) - math.log(len(_STAKES) * tries / (1 - confidence))

    return brentq(evidence, -1, _NEARLY_ONE) if evidence(_NEARLY_ONE) > 0 else 1.0


def least_prompts(most_loss: float, confidence: float, tries: int) -> int:
    """The fewest prompts on which a rule that changes no score could pass."""
    gains = np.log1p(_STAKES * most_loss / (1 - most_loss))  # of each bet, from each prompt
    needed = math.log(len(_STAKES) * tries / (1 - confidence))
    return bisect_left(range(sys.maxsize), needed, key=lambda count: logsumexp(count * gains))
