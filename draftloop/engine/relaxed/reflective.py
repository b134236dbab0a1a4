"""The target's second look in the same pass, as in Reflective Verification (Wang et al., 2025).

The drafts are followed by a prompt to reflect, the text that led to them, and the drafts again.
The logits of the two readings are mixed. Ours keeps a draft only where the second reading makes it
the likeliest token, so that a sampled answer is not drawn towards the greedy one.
"""

from typing import Any

import torch

from draftloop.drafters.settings import limited
from draftloop.engine.relaxed.base import RelaxedRule, drafts_of
from draftloop.engine.request import Request
from draftloop.engine.walk import Walk
from draftloop.models.target import Target

_PROMPT = "\nLet me check that, and write it again:\n"


class Reflective(RelaxedRule):
    class Config(RelaxedRule.Config):
        weight: float = limited(default=0.3, ge=0, le=1)  # of the second reading. 0 is exact
        lead: int = limited(default=4, gt=0, le=64)  # tokens of the text that are repeated

    name = "reflective"

    def __init__(self, target: Target, config: Any = None) -> None:
        super().__init__(target, config)
        self._prompt = self.source.encode(_PROMPT, add_special_tokens=False)

    @property
    def most_nodes(self) -> int:
        return int(2 * self.config.drafts + len(self._prompt) + self.config.lead)

    def probe(self, request: Request, drafts: list[int]) -> list[int]:
        return [*self._prompt, *request.answer[-self.config.lead :], *drafts[:-1]]

    def approves(self, walk: Walk) -> list[bool]:
        assert walk.logits is not None
        drafts = torch.tensor(drafts_of(walk), device=walk.logits.device)
        first, second = walk.logits[: len(drafts)].float(), walk.logits[-len(drafts) :].float()
        mixed = first.lerp(second, self.config.weight)
        return ((mixed.argmax(1) == drafts) & (first.argmax(1) != drafts)).tolist()
