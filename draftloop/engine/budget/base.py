"""What the engine asks of a budget, and the fixed one."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from draftloop.drafters.base import Drafter
from draftloop.drafters.tree import Budget, Tree
from draftloop.engine.request import Request
from draftloop.engine.verify import Walk

Mode = Literal["greedy", "match", "rejection"]
Work = Mapping[Request, range]


class Group(NamedTuple):
    """Requests that are drafted for in one call, and whose drafts fare alike."""

    drafter: Drafter
    mode: Mode


@dataclass
class Timing:
    """One step, in seconds."""

    target: float = 0.0  # the pass, and the walks
    drafting: dict[Group, float] = field(default_factory=dict)
    catching_up: dict[Group, float] = field(default_factory=dict)  # after a prefill or a rest


def groups(requests: Iterable[Request], rejection: bool) -> dict[Group, list[Request]]:
    """Those that can be drafted for."""
    found = defaultdict(list)
    for request in requests:
        if request.drafter is not None and request.decoding and request.draft_room:
            drawn = rejection and request.sampling.seed is None
            mode: Mode = "greedy" if request.sampling.greedy else "rejection" if drawn else "match"
            found[Group(request.drafter, mode)].append(request)
    return found


class FixedBudget:
    """Asks for the same number of nodes every step, and verifies all that come."""

    def __init__(self, nodes: int) -> None:
        self._nodes = nodes

    def ask(self, work: Work, groups: Mapping[Group, list[Request]]) -> dict[Request, Budget]:
        return {request: Budget(self._nodes) for group in groups.values() for request in group}

    def choose(self, trees: dict[Request, Tree]) -> dict[Request, Tree]:
        return trees

    def learn(self, walks: Mapping[Request, Walk], timing: Timing) -> None:
        pass
