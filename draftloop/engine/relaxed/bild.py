"""Fallback and rollback thresholds, as in the Big Little Decoder (Kim et al., 2023).

The drafter hands over at the first token that it is unsure of. The target then rolls back to the
first draft that it finds too unlikely. Ours keeps a draft that matches, whatever its likelihood.
"""

import torch

from draftloop.drafters.settings import limited
from draftloop.drafters.tree import Tree
from draftloop.engine.relaxed.base import RelaxedRule, drafts_of, shares_of
from draftloop.engine.walk import Walk


class BigLittle(RelaxedRule):
    class Config(RelaxedRule.Config):
        fallback: float = limited(default=0.3, ge=0, le=1)  # the drafter's least confidence
        rollback: float = limited(default=2.0, ge=0)  # of the target's -log p. 0 is exact

    name = "bild"

    def ends(self, chain: Tree) -> bool:
        return shares_of(chain)[-1] < self.config.fallback

    def approves(self, walk: Walk) -> list[bool]:
        assert walk.logits is not None
        drafts = torch.tensor(drafts_of(walk), device=walk.logits.device)
        logprobs = walk.logits[: len(drafts)].float().log_softmax(1).gather(1, drafts[:, None])
        return [
            share >= self.config.fallback and -logprob < self.config.rollback
            for share, logprob in zip(shares_of(walk.tree), logprobs[:, 0].tolist(), strict=True)
        ]
