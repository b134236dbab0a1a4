"""The base of the rules that are distilled: a logistic head on the target's last hidden states."""

from abc import abstractmethod
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from draftloop.drafters.settings import Settings, limited
from draftloop.engine.relaxed.base import RelaxedRule
from draftloop.engine.walk import Walk
from draftloop.models.target import Target


class Head(NamedTuple):
    """Predicts whether keeping a draft changes the final answer."""

    weight: Tensor  # [hidden]
    bias: float
    prompts: frozenset[int] = frozenset()  # hashes of those that it learned from
    digest: str | None = None  # of its stored weights

    def __call__(self, features: Tensor) -> Tensor:
        return (features @ self.weight + self.bias).sigmoid()


class Example(NamedTuple):
    """A decision that a rule faces, for the target to label."""

    drafts: list[int]  # what would follow the walk's root, if they were kept
    features: Tensor  # [hidden]


class LearnedOptions(Settings):
    threshold: float = limited(default=0.1, ge=0, le=1)  # of the head's prediction. 0 is exact
    version: int | None = limited(default=None, gt=0)  # of the head, in the registry


class LearnedRule(RelaxedRule):
    reads_hidden = True

    def __init__(self, target: Target, config: Any = None, head: Head | None = None) -> None:
        """With no `head`, it can only give examples."""
        super().__init__(target, config)
        self.head = head and head._replace(weight=head.weight.to(target.device))
        self.digest = head.digest if head else None

    @abstractmethod
    def example(self, walk: Walk) -> Example | None:
        """What it would be asked about at the walk's mismatch, if anything."""

    def harmless(self, features: Tensor) -> Tensor:
        assert self.head is not None
        return self.head(features) < self.config.threshold


def states_of(walk: Walk) -> Tensor:
    """[nodes, hidden]: the target's state after each draft, scaled as its final norm would."""
    assert walk.hidden is not None
    return F.rms_norm(walk.hidden, walk.hidden.shape[1:])
