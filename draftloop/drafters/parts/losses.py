"""How far a drafter's distribution is from the target's, row by row.

Each loss takes the drafter's log-probabilities and the target's, both [rows, tokens].
"""

from collections.abc import Callable
from typing import Literal

import torch.distributed as dist
from torch import Tensor

LossName = Literal["ce", "kl", "reverse_kl", "tvd++", "lk"]


def cross_entropy(draft: Tensor, target: Tensor) -> Tensor:
    """The cross-entropy to the target's likeliest token."""
    return -draft.gather(1, target.argmax(1, keepdim=True))[:, 0]


def forward_kl(draft: Tensor, target: Tensor) -> Tensor:
    return (target.exp() * (target - draft)).sum(1)


def reverse_kl(draft: Tensor, target: Tensor) -> Tensor:
    return forward_kl(target, draft)


def total_variation(draft: Tensor, target: Tensor) -> Tensor:
    """One minus the chance that rejection sampling accepts a draft."""
    return (draft.exp() - target.exp()).abs().sum(1) / 2


def tvd_plus_plus(draft: Tensor, target: Tensor) -> Tensor:
    """Goel et al. (2024): total variation, with its policy gradient's reward standardised.

    The expectation is taken over all tokens, where the paper samples.
    """
    chances, reward = draft.exp(), (target > draft).float()
    mean = (chances.detach() * reward).sum(1).mean()
    advantage = (reward - mean) / (mean * (1 - mean)).clamp(min=1e-4).sqrt()
    slope = -(chances * advantage).sum(1)
    return total_variation(draft, target).detach() + slope - slope.detach()


def lk(draft: Tensor, target: Tensor) -> Tensor:
    """The hybrid LK loss: KL while few drafts are accepted, and total variation once many are."""
    variation = total_variation(draft, target)
    weight = (-3 * (1 - variation.detach())).exp()
    return weight * forward_kl(draft, target) + (1 - weight) * variation


LOSSES: dict[LossName, Callable[[Tensor, Tensor], Tensor]] = {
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
