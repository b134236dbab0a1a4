"""The target rates each drafted step, as in SpecReason (Pan et al., 2025).

Ours asks for the rating in the pass that verifies the step, and takes its mean over the digits.
"""

from typing import Any

import torch

from draftloop.drafters.settings import limited
from draftloop.engine.relaxed.steps import StepRule
from draftloop.engine.request import Request
from draftloop.engine.walk import Walk
from draftloop.errors import UserError
from draftloop.models.target import Target

_PROMPT = "\nFrom 0 for wrong to 9 for right, I rate that last step: "
_BEST = 9


class SpecReason(StepRule):
    class Config(StepRule.Config):
        score: float = limited(default=7.0, ge=0, le=_BEST)  # that a step must beat. 9 is exact

    name = "specreason"

    def __init__(self, target: Target, config: Any = None) -> None:
        super().__init__(target, config)
        asked = [self.source.encode(f"{_PROMPT}{digit}", False) for digit in range(_BEST + 1)]
        self._prompt, self._digits = asked[0][:-1], [tokens[-1] for tokens in asked]
        if any(tokens[:-1] != self._prompt for tokens in asked):
            raise UserError(f"specreason: {self.source.name} does not spell each digit as a token.")

    @property
    def most_nodes(self) -> int:
        return super().most_nodes + len(self._prompt)

    def probe(self, request: Request, drafts: list[int]) -> list[int]:
        return self._prompt if self.opens_step(request) else []

    def keeps(self, walk: Walk) -> bool:
        assert walk.logits is not None
        chances = walk.logits[-1, self._digits].float().softmax(0).cpu()
        return min(float(chances @ torch.arange(_BEST + 1.0)), _BEST) > self.config.score
