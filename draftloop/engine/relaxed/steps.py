"""The base of the rules that judge a reasoning step whole. A step is a line of the answer.

The drafter writes the step, and a scorer keeps or refuses it. The target rewrites a refused step
from its first mismatch, with exact speculation. Unlike in the papers, the target often writes a
step's first token, since the pass that verified the last step gives it for nothing.
"""

from abc import abstractmethod
from collections.abc import Sequence

from draftloop.drafters.settings import limited
from draftloop.drafters.tree import Budget, Tree
from draftloop.engine.relaxed.base import RelaxedRule, drafts_of
from draftloop.engine.request import Request
from draftloop.engine.walk import Walk


class StepRule(RelaxedRule):
    class Config(RelaxedRule.Config):
        drafts: int = limited(default=48, gt=0, le=128)  # the longest step
        rewrite_drafts: int = limited(default=4, gt=0, le=128)  # the chain within a refused step

    @abstractmethod
    def keeps(self, walk: Walk) -> bool:
        """Whether the step that was drafted may stand."""

    @property
    def most_nodes(self) -> int:
        return int(max(self.config.drafts, self.config.rewrite_drafts))

    def budget(self, request: Request) -> Budget:
        budget, opens = super().budget(request), self.opens_step(request)
        return budget if opens else budget._replace(nodes=self.config.rewrite_drafts)

    def ends(self, chain: Tree) -> bool:
        return self._breaks(chain.tokens[-1:])

    def approves(self, walk: Walk) -> list[bool]:
        return [self.opens_step(walk.request, walk.root) and self.keeps(walk)] * len(
            drafts_of(walk)
        )

    def opens_step(self, request: Request, root: int | None = None) -> bool:
        """Whether at most one token of a step is written, at the text's end or at that position."""
        root = len(request.text) - 1 if root is None else root
        return root == request.prompt_length or self._breaks(request.text[root - 1 : root + 1])

    def _breaks(self, tokens: Sequence[int]) -> bool:
        return "\n" in self.source.decode(tokens)
