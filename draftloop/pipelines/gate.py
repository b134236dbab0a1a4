"""Does a new version deserve to serve? Judged on held-out traces, by the engine's own steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from draftloop.config import LearnConfig
from draftloop.engine.replay import Acceptance, tokens_per_step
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
class Scores:
    recent: Sequence[Acceptance]
    older: Sequence[Acceptance]
    step_cost: float  # of drafting, in passes of the target


def gate(
    candidate: Sequence[Acceptance],
    champion: Sequence[Acceptance] | None,
    costs: tuple[float, float] = (0.0, 0.0),
) -> Decision:
    """For `distill`, which somebody asked for: any gain will do. A tie keeps the champion.

    `costs` are those of each one's drafting, in passes of the target.
    """
    if champion is None:
        return Decision("passed", "the route had no usable champion")
    new, old = tokens_per_step(candidate), tokens_per_step(champion)
    reason = f"{new:.3f} tokens per step against the champion's {old:.3f}"
    if abs(costs[0] - costs[1]) >= 0.005:
        reason += f", drafting for {costs[0]:.2f} of a pass against {costs[1]:.2f}"
    return Decision("passed" if new / (1 + costs[0]) > old / (1 + costs[1]) else "rejected", reason)


def prove(candidate: Scores, rival: Scores, config: LearnConfig) -> Decision:
    """For the unattended loop: a gain that is sure and worth having, and little forgotten."""
    if len(candidate.recent) < config.least_answers:
        return Decision("waiting", f"only {len(candidate.recent)} recent answers are held out")
    costs = candidate.step_cost, rival.step_cost
    recent = _expected_speed(candidate.recent, rival.recent, *costs)
    reason = f"expected speed is {recent} times its rival's on recent traffic"
    if len(candidate.older) >= config.least_answers // 2:
        older = _expected_speed(candidate.older, rival.older, *costs)
        reason += f", and {older} on older"
        if older.value < 1 - config.most_forgetting:
            return Decision("rejected", f"it forgets: {reason}")
    if recent.value >= 1 + config.least_gain and recent.bound(1 - _CONFIDENCE) > 1:
        return Decision("passed", reason)
    possible = recent.bound(_CONFIDENCE) > 1 + config.least_gain
    return Decision("waiting" if possible else "rejected", reason)


def _expected_speed(
    new: Sequence[Acceptance], old: Sequence[Acceptance], new_cost: float, old_cost: float
) -> Ratio:
    ours = [(answer.tokens, len(answer.accepted) * (1 + new_cost)) for answer in new]
    return paired(ours, [(answer.tokens, len(answer.accepted) * (1 + old_cost)) for answer in old])
