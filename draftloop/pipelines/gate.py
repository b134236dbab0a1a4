"""The gate: whether a new version is faster than its rival, as a pure function of their scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from draftloop.engine.replay import Acceptance, tokens_per_step
from draftloop.pipelines.evaluation import Scores
from draftloop.rollout.statistics import Ratio, paired

_CONFIDENCE = 0.975  # one-sided


@dataclass(frozen=True)
class Decision:
    outcome: Literal["passed", "rejected", "waiting"]
    reason: str

    @property
    def passed(self) -> bool:
        return self.outcome == "passed"

    def __str__(self) -> str:
        return f"{self.outcome}: {self.reason}"


@dataclass(frozen=True)
class Margins:
    """What a gain must clear to count as sure and worth having, with little forgotten."""

    least_answers: int
    least_gain: float
    most_forgetting: float


ANY_GAIN = None  # no margins, for a version that somebody asked for. A tie keeps the champion


def gate(candidate: Scores, rival: Scores | None, margins: Margins | None) -> Decision:
    """Compare expected speeds: tokens per step, over the cost of a forward pass and its drafts."""
    if rival is None:
        return Decision("passed", "the route had no usable champion")
    costs = candidate.drafting_cost, rival.drafting_cost
    if margins is None:
        new, old = tokens_per_step(candidate.recent), tokens_per_step(rival.recent)
        reason = f"{new:.3f} tokens per step against the champion's {old:.3f}"
        if abs(costs[0] - costs[1]) >= 0.005:
            reason += f", drafting for {costs[0]:.2f} of a pass against {costs[1]:.2f}"
        faster = new / (1 + costs[0]) > old / (1 + costs[1])
        return Decision("passed" if faster else "rejected", reason)

    if len(candidate.recent) < margins.least_answers:
        return Decision("waiting", f"only {len(candidate.recent)} recent answers are held out")
    recent = _expected_speed(candidate.recent, rival.recent, *costs)
    reason = f"expected speed is {recent} times its rival's on recent traffic"
    if len(candidate.older) >= margins.least_answers // 2:
        older = _expected_speed(candidate.older, rival.older, *costs)
        reason += f", and {older} on older"
        if older.value < 1 - margins.most_forgetting:
            return Decision("rejected", f"it forgets: {reason}")
    if recent.value >= 1 + margins.least_gain and recent.bound(1 - _CONFIDENCE) > 1:
        return Decision("passed", reason)
    possible = recent.bound(_CONFIDENCE) > 1 + margins.least_gain
    return Decision("waiting" if possible else "rejected", reason)


def _expected_speed(
    new: Sequence[Acceptance], old: Sequence[Acceptance], new_cost: float, old_cost: float
) -> Ratio:
    ours = [(answer.tokens, len(answer.accepted) * (1 + new_cost)) for answer in new]
    return paired(ours, [(answer.tokens, len(answer.accepted) * (1 + old_cost)) for answer in old])
