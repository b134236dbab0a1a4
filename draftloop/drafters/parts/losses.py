"""How far a drafter's distribution is from the target's, row by row.

Each loss takes the drafter's log-probabilities, [rows, tokens], which it may overwrite. It states
its own gradient, so that no graph has to keep the logits for a backward pass.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

LossName = Literal["ce", "kl", "reverse_kl", "tvd++", "lk"]


class Teacher(NamedTuple):
    """The target's distribution."""

    logs: Tensor  # [rows, tokens]
    chances: Tensor  # [rows, tokens]
    best: Tensor  # [rows]: its likeliest token

    @classmethod
    def of(cls, logits: Tensor) -> "Teacher":
        logs = logits.log_softmax(1)
        return cls(logs, logs.exp(), logs.max(1).indices)


class Distance(NamedTuple):
    value: Tensor  # [rows]
    slope: Tensor  # [rows, tokens]: its gradient by the drafter's logits
    reward: Tensor | None = None  # [rows]: if set, `slope` is yet to be standardised by it


def cross_entropy(draft: Tensor, target: Teacher) -> Distance:
    """The cross-entropy to the target's likeliest token."""
    own = draft.gather(1, best := target.best[:, None])
    return Distance(-own[:, 0], draft.exp_().scatter_(1, best, own.expm1()))


def forward_kl(draft: Tensor, target: Teacher) -> Distance:
    value = (target.logs - draft).mul_(target.chances).sum(1)
    return Distance(value, draft.exp_().sub_(target.chances))


def reverse_kl(draft: Tensor, target: Teacher) -> Distance:
    chances = draft.exp()
    terms = draft.sub_(target.logs).mul_(chances)
    value = terms.sum(1)
    return Distance(value, terms.addcmul_(chances, value[:, None], value=-1))


def tvd_plus_plus(draft: Tensor, target: Teacher) -> Distance:
    """Goel et al. (2024): total variation, with its policy gradient's reward standardised.

    Total variation is one minus the chance that rejection sampling accepts a draft. The expectation
    is taken over all tokens, where the paper samples. So subtracting the mean reward would change
    nothing, and standardising only divides by the deviation within an answer.
    """
    chances = draft.exp()
    rewarded = chances * (target.logs > draft)
    value, reward = (chances - target.chances).abs_().sum(1) / 2, rewarded.sum(1)
    return Distance(value, chances.mul_(reward[:, None]).sub_(rewarded), reward)


def lk(draft: Tensor, target: Teacher) -> Distance:
    """The hybrid LK loss: KL while few drafts are accepted, and total variation once many are."""
    variation, kl = tvd_plus_plus(draft, target), forward_kl(draft, target)
    weight = (-3 * (1 - variation.value)).exp()
    return Distance(
        torch.lerp(variation.value, kl.value, weight),
        variation.slope.lerp_(kl.slope, weight[:, None]),
    )


LOSSES: dict[LossName, Callable[[Tensor, Teacher], Distance]] = {
    "ce": cross_entropy,
    "kl": forward_kl,
    "reverse_kl": reverse_kl,
    "tvd++": tvd_plus_plus,
    "lk": lk,
}


def pooled(value: Tensor) -> Tensor:
    """The mean over a training run's workers, each of which must ask at the same point."""
    if not dist.is_initialized():
        return value.detach()
    total = value.detach().clone()
    dist.all_reduce(total)
    return total / dist.get_world_size()
