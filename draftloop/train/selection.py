"""The weights that a run ends with, when they are not simply the last ones."""

import math

import torch
from torch import Tensor

from draftloop.drafters.base import Drafter, Sample
from draftloop.drafters.parts.losses import pooled
from draftloop.drafters.tree import Budget
from draftloop.engine.replay import replay, tokens_per_step

_BUDGET = Budget(11)


class Selection:
    """Keeps a moving average of the weights, and the best weights by tokens per step.

    The average spans about `horizon` steps, and at 1 it is the newest weights (Izmailov et al.,
    2018). Acceptance decides which are best, since it can fall while the loss still does.
    """

    def __init__(self, drafter: Drafter, horizon: float, validation: list[Sample]) -> None:
        self._drafter, self._horizon, self._validation = drafter, max(1.0, horizon), validation
        self._weights = [x.detach() for x in drafter.parameters() if x.requires_grad]
        self._average = [x.clone() for x in self._weights]
        self._best = [x.clone() for x in self._weights]
        self._score = torch.tensor(-math.inf)

    def update(self, step: int) -> None:
        """Take in the weights after that step, counted from 1."""
        torch._foreach_lerp_(self._average, self._weights, 1 / min(step, self._horizon))

    def improved(self) -> bool:
        """Whether the average now beats every earlier one. With no validation it always does."""
        score = self._validate() if self._validation else torch.tensor(math.inf)
        if better := bool(score > self._score):
            torch._foreach_copy_(self._best, self._average)
            self._score = score
        return better

    def finish(self) -> None:
        """Give the drafter the best weights."""
        torch._foreach_copy_(self._weights, self._best)

    def state(self) -> dict[str, Tensor]:
        """The tensors to save. To restore them, copy into these."""
        kept = {"average": self._average, "best": self._best, "score": [self._score]}
        return {f"{name}/{at}": x for name, own in kept.items() for at, x in enumerate(own)}

    def _validate(self) -> Tensor:
        drafter, target = self._drafter, self._drafter.target
        copy = type(drafter)(target, drafter.config)  # since packing ends a drafter's training
        copy.load_tensors(drafter.tensors())
        own = (x.detach() for x in copy.parameters() if x.requires_grad)
        for weight, average in zip(own, self._average, strict=True):
            weight.copy_(average)
        copy.pack(target.kernels)
        score = tokens_per_step([replay(copy, sample, _BUDGET) for sample in self._validation])
        return pooled(torch.tensor(score, device=target.device)).cpu()  # so that all workers agree
