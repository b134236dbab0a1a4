"""How much faster one drafter is than another, and how sure that is. Requests are the samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

Sample = Sequence[tuple[float, float]]  # per request: tokens, and the time that they took


@dataclass(frozen=True)
class Ratio:
    value: float
    error: float  # the standard error of its logarithm
    requests: int

    def bound(self, confidence: float) -> float:
        """The true ratio is below this, with that confidence. Below 0.5 gives a lower bound."""
        return self.value * math.exp(stdtrit(self.requests - 1, confidence) * self.error)

    def __str__(self) -> str:
        low, high = self.bound(0.025), self.bound(0.975)
        return f"{self.value:.3f} ({low:.3f} to {high:.3f}, {self.requests} requests)"


def _speed(sample: Sample) -> tuple[float, np.ndarray]:
    """Total tokens over total time, and each request's pull on its logarithm (the delta method)."""
    tokens, times = np.array(sample, float).T
    return tokens.sum() / times.sum(), tokens / tokens.mean() - times / times.mean()


def paired(new: Sample, old: Sample) -> Ratio:
    """Both on the same requests, of which there are at least two."""
    (ours, our_pulls), (theirs, their_pulls) = _speed(new), _speed(old)
    error = (our_pulls - their_pulls).std(ddof=1) / math.sqrt(len(new))
    return Ratio(ours / theirs, float(error), len(new))


def unpaired(new: Sample, old: Sample) -> Ratio:
    """On different requests, assigned at random, with at least two on each side."""
    (ours, our_pulls), (theirs, their_pulls) = _speed(new), _speed(old)
    variance = sum(pulls.var(ddof=1) / len(pulls) for pulls in (our_pulls, their_pulls))
    return Ratio(ours / theirs, math.sqrt(variance), min(len(new), len(old)))
