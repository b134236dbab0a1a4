"""The interface of a draft budget, and the budget of fixed size."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from draftloop.drafters.base import Drafter
from draftloop.drafters.tree import Budget, Tree
from draftloop.engine.acceptance import Walk
from draftloop.engine.request import Request

Mode = Literal["greedy", "match", "rejection"]
Work = Mapping[Request, range]


class Group(NamedTuple):
    """Requests that are drafted for in one call, and whose drafts fare alike."""

    drafter: Drafter
    mode: Mode


@dataclass
class Timing:
    """How long the parts of one step took, in seconds."""

    target: float = 0.0  # the pass, and the walks
    sampling: float = 0.0  # the walks alone
    asked: dict[Group, list[Request]] = field(default_factory=dict)
    drafting: dict[Group, float] = field(default_factory=dict)
    catching_up: dict[Group, float] = field(default_factory=dict)  # after a prefill or a rest

    def parts(self) -> dict[str, float]:
        drafting = sum(self.drafting.values()) + sum(self.catching_up.values())
        return {
            "drafting": drafting,
            "verifying": self.target - self.sampling,
            "sampling": self.sampling,
        }


def groups(requests: Iterable[Request], rejection: bool) -> dict[Group, list[Request]]:
    """Group the requests that can be drafted for, by drafter and sampling mode."""
    found = defaultdict(list)
    for request in requests:
        if request.drafter is not None and request.decoding and request.draft_room:
            # A grammar prunes a draft for its own token, which would bias a drawn one.
            drawn = rejection and request.sampling.seed is None and not request.grammar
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

    def learn(self, walks: Mapping[Request, Walk], timing: Timing) -> float:
        """Take in a step's timing. Returns its pass's time over that of a pass with no drafts."""
        return 1.0


def charge(walks: Mapping[Request, Walk], timing: Timing, stretch: float) -> None:
    """Add to each request what this step would have cost extra, had all been drafted as it was.

    Rollouts compare drafters on that. Under load, a request's own tokens per step say little: they
    are paid for with rows, and with the other requests' time.
    """
    nodes, plain = sum(len(walk.tree) for walk in walks.values()), timing.target / stretch
    for group, requests in timing.asked.items():
        # A drafter's time grows with about the root of its batch.
        drafting = timing.drafting[group] * (len(walks) / len(requests)) ** 0.5 / plain
        for request in requests:
            rows = (stretch - 1) * len(walks) * len(walks[request].tree) / max(1, nodes)
            request.drafting_passes += drafting + rows
