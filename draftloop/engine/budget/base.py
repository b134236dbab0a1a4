"""The interface of a draft budget, and the budget of fixed size."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from draftloop.drafters.base import Drafter
from draftloop.drafters.tree import Budget, Tree
from draftloop.engine.batch import Work
from draftloop.engine.request import Request
from draftloop.engine.walk import Walk

Mode = Literal["greedy", "match", "rejection", "relaxed"]


class Group(NamedTuple):
    """Requests that are drafted for in one call, and whose drafts fare alike."""

    drafter: Drafter
    mode: Mode
    on_device: bool = False


@dataclass
class Timing:
    """How long the parts of one step took, in seconds."""

    target: float = 0.0  # the pass, sampling and acceptance
    sampling: float = 0.0  # the last two alone, unless they are in a graph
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


def draws_drafts(request: Request, rejection: bool) -> bool:
    """Whether its drafts are sampled, and judged by the rejection rule."""
    # A grammar prunes a draft for its own token, which would bias a drawn one.
    sampling = request.sampling
    return rejection and sampling.seed is None and not (sampling.greedy or request.grammar)


def groups(
    requests: Iterable[Request], rejection: bool, on_device: bool = False
) -> dict[Group, list[Request]]:
    """Group the requests that can be drafted for, by drafter and sampling mode."""
    found: dict[tuple[Any, Mode], list[Request]] = defaultdict(list)
    for request in requests:
        if request.drafter is not None and request.decoding and request.draft_room:
            mode: Mode = "greedy"
            if not request.sampling.greedy:
                mode = "rejection" if draws_drafts(request, rejection) else "match"
            found[request.drafter, "relaxed" if request.rule else mode].append(request)
    return {Group(*key, on_device): requests for key, requests in found.items()}


class FixedBudget:
    """Asks for the same number of nodes every step, and verifies all that come."""

    def __init__(self, nodes: int) -> None:
        self._nodes = nodes

    def ask(self, work: Work, groups: Mapping[Group, list[Request]]) -> dict[Request, Budget]:
        return {request: Budget(self._nodes) for group in groups.values() for request in group}

    def choose(self, trees: dict[Request, Tree]) -> dict[Request, Tree]:
        return trees

    def launched(self, other_nodes: int) -> Any:
        """What `learn` needs of this step, which also has that many nodes from the device."""

    def learn(self, step: Any, walks: Mapping[Request, Walk], timing: Timing) -> float:
        """Take in a step's timing. Returns its pass's time over that of a pass with no drafts."""
        return 1.0

    def forget(self, drafter: Drafter) -> None:
        """Drop what has been learned of a drafter."""


def charge(nodes: Mapping[Request, int], timing: Timing, stretch: float) -> None:
    """Add to each request what this step would have cost extra, had all been drafted as it was.

    Rollouts compare drafters on that. Under load, a request's own tokens per step say little: they
    are paid for with rows, and with the other requests' time. `nodes` has every emitting request.
    """
    plain = max(timing.target, 1e-9) / stretch
    per_node = (stretch - 1) * len(nodes) / max(1, sum(nodes.values()))
    for group, requests in timing.asked.items():
        # A drafter's time grows with about the root of its batch.
        drafting = timing.drafting[group] * (len(nodes) / len(requests)) ** 0.5 / plain
        for request in requests:
            request.drafting_passes += drafting + per_node * nodes[request]
