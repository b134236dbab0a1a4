"""Switching on the drafter's rolling entropy, as in Entropy Adaptive Decoding (Simonds, 2025).

While the drafter is sure, its tokens stand, whatever the target thinks of them. A drafter reports
only its best token's probability, so ours is the min-entropy. Its window starts anew in each chain.
"""

import math
from statistics import fmean

from draftloop.drafters.settings import limited
from draftloop.drafters.tree import Tree
from draftloop.engine.relaxed.base import RelaxedRule, shares_of
from draftloop.engine.walk import Walk


class Entropy(RelaxedRule):
    class Config(RelaxedRule.Config):
        threshold: float = limited(default=0.3, ge=0)  # in nats. 0 is exact
        window: int = limited(default=3, gt=0)  # tokens

    name = "entropy"

    def ends(self, chain: Tree) -> bool:
        return not self._sure(chain)[-1]

    def approves(self, walk: Walk) -> list[bool]:
        return self._sure(walk.tree)

    def _sure(self, chain: Tree) -> list[bool]:
        entropies = [-math.log(min(max(share, 1e-30), 1.0)) for share in shares_of(chain)]
        return [
            fmean(entropies[: node + 1][-self.config.window :]) < self.config.threshold
            for node in range(len(chain))
        ]
