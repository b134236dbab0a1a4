"""How the acceptance length grows with the training data, fitted to a few short trainings.

Scylla (Yan et al., 2025) finds that acceptance rises with the logarithm of the data.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from draftloop.engine.replay import Acceptance

_RESAMPLES = 400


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
        """The forecast for a drafter that trains on that many prompts."""
        sizes = sorted(self.scores)
        counts = np.array([[(x.tokens, len(x.accepted)) for x in self.scores[n]] for n in sizes])
        answers = counts.shape[1]
        draws = np.random.default_rng(0).integers(answers, size=(_RESAMPLES, answers))
        draws[0] = np.arange(answers)  # the answers as they are
        totals = counts[:, draws].sum(2)  # [sizes, resamples, tokens and steps]
        lengths = totals[..., 0] / totals[..., 1]
        slope, intercept = np.polyfit(np.log(sizes), lengths, 1)
        expected = intercept + slope * np.log(prompts)
        found = np.clip([expected[0], *np.quantile(expected, [0.05, 0.95])], 1, self.most)
        return Forecast(*found.tolist())
