"""How the acceptance length grows with the training data, fitted to a few short trainings.

Scylla (Scaling Laws for Speculative Decoding, 2025) finds it linear in the logarithm of the data.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from draftloop.engine.replay import Acceptance

_RESAMPLES = 400
# Short trainings rise more steeply than long ones. These are the shares of their slope that are
# expected to last, and that last at least and at most. See docs/performance.md for the evidence.
_LASTING, _LEAST, _MOST = 0.6, 0.3, 0.9


class Forecast(NamedTuple):
    """An expected acceptance length, and the range in which it should lie."""

    tokens_per_step: float
    low: float
    high: float


@dataclass(frozen=True)
class ScalingLaw:
    scores: Mapping[int, Sequence[Acceptance]]  # by training prompts, all on the same answers
    most: int  # tokens that one step can emit

    def at(self, prompts: int) -> Forecast:
        """The forecast for a drafter that trains on that many prompts.

        Its range allows for the luck of the scored answers, and for how much the curve may flatten.
        """
        sizes = sorted(self.scores)
        counts = np.array([[(x.tokens, len(x.accepted)) for x in self.scores[n]] for n in sizes])
        answers = counts.shape[1]
        draws = np.random.default_rng(0).integers(answers, size=(_RESAMPLES, answers))
        draws[0] = np.arange(answers)  # the answers as they are
        totals = counts[:, draws].sum(2)  # [sizes, resamples, tokens and steps]
        lengths = totals[..., 0] / totals[..., 1]
        slope, intercept = np.polyfit(np.log(sizes), lengths, 1)
        reached = intercept + slope * np.log(sizes[-1])
        rise = slope.clip(0) * np.log(prompts / sizes[-1])  # a fall is noise
        bounds = reached + np.outer([_LEAST, _MOST], rise)
        low, high = np.quantile(bounds.min(0), 0.05), np.quantile(bounds.max(0), 0.95)
        expected = reached[0] + _LASTING * rise[0]
        return Forecast(*np.clip([expected, low, high], 1, self.most).tolist())
