"""Score a drafter on texts that the target has already written, with no target pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from draftloop.drafters.base import Drafter, Origin, Sample, Verified
from draftloop.drafters.tree import Budget, Tree


@dataclass(frozen=True)
class Acceptance:
    """How many draft tokens were accepted in each step of one answer."""

    tokens: int  # emitted after the first
    accepted: list[int]  # drafts kept, per step


def tokens_per_step(answers: Sequence[Acceptance]) -> float:
    steps = sum(len(answer.accepted) for answer in answers)
    return sum(answer.tokens for answer in answers) / steps if steps else 1.0


def acceptance_by_position(answers: Sequence[Acceptance]) -> list[float]:
    """The share of steps that kept a first draft, a second, and so on."""
    runs = [run for answer in answers for run in answer.accepted]
    return [sum(run > at for run in runs) / len(runs) for at in range(max(runs, default=0))]


def replay(drafter: Drafter, sample: Sample, budget: Budget, route: str = "default") -> Acceptance:
    """Count the steps that the engine would take, with the sample's tokens as the target's.

    A kind with `top_tokens` does worse here than in the engine, since no node is verified.
    """
    accepted = [run for _, _, run in replayed(drafter, sample, budget, route)]
    return Acceptance(len(sample.text) - sample.prompt_length - 1, accepted)


@torch.no_grad()
def replayed(
    drafter: Drafter, sample: Sample, budget: Budget, route: str = "default"
) -> Iterator[tuple[int, Tree, int]]:
    """For each step: the text's length, the tree drafted after it, and how much of that is kept."""
    target, text = drafter.target, sample.text
    target.kernels.claim_threads()
    taps = sample.taps.to(target.device)
    state = drafter.new_state(Origin(route, store=False))
    observed, length = 0, sample.prompt_length + 1
    while length < len(text):
        drafter.observe([state], [Verified(text[:length], taps[observed : length - 1])])
        nodes = max(0, min(budget.nodes, drafter.context - length))
        [tree] = drafter.propose([state], [budget._replace(nodes=nodes)])
        yield length, tree, (run := len(tree.follow(text[length:])))
        observed, length = length - 1, length + run + 1
    drafter.release(state)
