"""Does a new version deserve to serve? Judged on held-out traces, by the engine's own steps."""

from collections.abc import Sequence
from dataclasses import dataclass

from draftloop.engine.replay import Acceptance, tokens_per_step


@dataclass(frozen=True)
class Decision:
    passed: bool
    reason: str

    def __str__(self) -> str:
        return f"{'passed' if self.passed else 'rejected'}: {self.reason}"


def gate(candidate: Sequence[Acceptance], champion: Sequence[Acceptance] | None) -> Decision:
    """Both are scores on the same answers. A tie keeps the champion."""
    if champion is None:
        return Decision(True, "the route had no usable champion")
    new, old = tokens_per_step(candidate), tokens_per_step(champion)
    return Decision(new > old, f"{new:.3f} tokens per step against the champion's {old:.3f}")
