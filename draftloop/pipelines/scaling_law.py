"""How the acceptance length grows with the training data, fitted to a few short trainings.

Scylla (Scaling Laws for Speculative Decoding, 2025) finds it linear in the logarithm of the data.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from draftloop.engine.replay import Acceptance

_RESAMPLES = 400
_DOUBT = 0.25  # the share of the forecast rise by which the curve may bend, either way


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

        Its range allows for the luck of the scored answers, and for a curve that is not straight.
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
        low = np.quantile(reached + rise - _DOUBT * abs(rise), 0.05)
        high = np.quantile(reached + rise + _DOUBT * abs(rise), 0.95)
        return Forecast(*np.clip([reached[0] + rise[0], low, high], 1, self.most).tolist())
