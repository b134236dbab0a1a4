"""How much faster one drafter is than another, and how sure that is.

The unit is a request, or an interval of a server's counters where requests cannot be seen.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from draftloop.data.traffic import Entry

Speeds = Sequence[tuple[float, float]]  # per request: tokens, and the time that they took

_STRETCH_TOKENS = 64  # per arm, so that one probe in a short answer does not look like drafting
_DRAFTING = 0.2  # of an arm's steps. The probes of a drafter that rests come to less


@dataclass(frozen=True)
class Interval:
    """What one server did between two readings of its counters, with one drafter throughout."""

    created: float  # when it began
    arm: str
    version: int | None
    tokens: int
    steps: int
    requests: int  # that finished in it

    @property
    def passes(self) -> int:
        """A server drafts a chain of one length in every step, so each step costs the same."""
        return self.steps

    @property
    def drafted_steps(self) -> int:
        return self.steps


Evidence = Entry | Interval


def requests_in(evidence: Iterable[Evidence]) -> int:
    return sum(x.requests if isinstance(x, Interval) else 1 for x in evidence)


@dataclass(frozen=True)
class Ratio:
    value: float
    error: float  # the standard error of its logarithm
    requests: int
    unit: str = "requests"  # what `requests` counts

    def bound(self, confidence: float) -> float:
        """The true ratio is below this, with that confidence. Below 0.5 gives a lower bound."""
        return self.value * math.exp(stdtrit(self.requests - 1, confidence) * self.error)

    def __str__(self) -> str:
        low, high = self.bound(0.025), self.bound(0.975)
        return f"{self.value:.3f} ({low:.3f} to {high:.3f}, {self.requests} {self.unit})"


def _speed(speeds: Speeds) -> tuple[float, np.ndarray]:
    """Total tokens over total time, and each request's pull on its logarithm (the delta method)."""
    tokens, times = np.array(speeds, float).T
    return tokens.sum() / times.sum(), tokens / tokens.mean() - times / times.mean()


def paired(new: Speeds, old: Speeds) -> Ratio:
    """The ratio of two speeds on the same requests, of which there are at least two."""
    (ours, our_pulls), (theirs, their_pulls) = _speed(new), _speed(old)
    error = (our_pulls - their_pulls).std(ddof=1) / math.sqrt(len(new))
    return Ratio(ours / theirs, float(error), len(new))


def unpaired(new: Speeds, old: Speeds) -> Ratio:
    """The ratio of two speeds on randomly assigned requests, with at least two on each side."""
    (ours, our_pulls), (theirs, their_pulls) = _speed(new), _speed(old)
    variance = sum(pulls.var(ddof=1) / len(pulls) for pulls in (our_pulls, their_pulls))
    return Ratio(ours / theirs, math.sqrt(variance), min(len(new), len(old)))


def while_drafting(
    one: Sequence[Evidence], other: Sequence[Evidence]
) -> tuple[list[Evidence], list[Evidence]]:
    """Two arms' requests, without the stretches of time in which neither arm drafted much.

    Such a stretch, as under heavy load, says nothing of either drafter. An arm that rests while the
    other drafts does count: the budget has found its drafter useless.
    """
    kept: tuple[list[Evidence], list[Evidence]] = [], []
    for stretch in _stretches(one, other):
        if any(map(_drafted_much, stretch)):
            kept[0].extend(stretch[0])
            kept[1].extend(stretch[1])
    return kept


def _stretches(*arms: Sequence[Evidence]) -> list[list[list[Evidence]]]:
    """The shortest stretches of time that hold enough of every arm. The rest joins the last."""
    left = [sum(entry.tokens for entry in arm) for arm in arms]
    stretches: list[list[list[Evidence]]] = []
    tokens: list[int] = []
    merged = [(at, entry) for at, arm in enumerate(arms) for entry in arm]
    for at, entry in sorted(merged, key=lambda pair: pair[1].created):
        if not stretches or min(*tokens, *left) >= _STRETCH_TOKENS:
            stretches.append([[] for _ in arms])
            tokens = [0] * len(arms)
        stretches[-1][at].append(entry)
        tokens[at] += entry.tokens
        left[at] -= entry.tokens
    return stretches


def _drafted_much(arm: Sequence[Evidence]) -> bool:
    """Whether an arm drafted in many steps, or had many draft tokens accepted.

    A lookup drafts seldom but far, and older traces record only the accepted tokens.
    """
    steps = sum(entry.steps for entry in arm)
    drafted = sum(entry.drafted_steps or 0 for entry in arm)
    return max(drafted, sum(entry.tokens for entry in arm) - steps) > _DRAFTING * steps
