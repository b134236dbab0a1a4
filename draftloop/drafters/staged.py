"""Staged speculative decoding (Spector and Ré, 2023): a small drafter drafts for a larger one.

The small one's tree joins the large one's first forward pass, which then knows its own drafts
below every node that was guessed right. Ours is asked once a step, and not before every pass.

With a copy of the target as the large drafter, and chains, this is the hierarchy for quantized
targets (Zhang et al., 2025): a tree is verified in the middle, and the target sees only a sequence.
"""

from collections.abc import Sequence

from draftloop.drafters.base import Drafter
from draftloop.drafters.hybrid import Hybrid, State
from draftloop.drafters.parts import known_paths
from draftloop.drafters.trained.lm import LanguageModel
from draftloop.drafters.tree import Budget, Tree
from draftloop.errors import UserError

_FLOOR = 0.1  # the least chance for which a hinted node is worth its row


class Staged(Hybrid):
    def __init__(self, large: Drafter, small: Drafter) -> None:
        if not isinstance(large, LanguageModel) or large.config.parallel:
            raise UserError(
                f"This {large.kind} cannot be drafted for by {small.kind}. In A@B, A must be an lm "
                "without the option parallel. To merge two drafters' trees, use A+B."
            )
        if small.prompt_embeddings is not None:
            raise UserError(f"{small.kind} cannot be a stage: its prompt tokens need the target.")
        super().__init__(large.target, None, [large, small])
        self.kind = f"{large.kind}@{small.kind}"  # type: ignore[misc]
        self.version = large.version or small.version

    def propose(self, states: Sequence[State], budgets: Sequence[Budget]) -> list[Tree]:
        large, small = self._parts
        asked = [Budget(budget.nodes, max(budget.floor, _FLOOR)) for budget in budgets]
        offers = small.propose([state.parts[1] for state in states], asked)
        hints = [x.pruned(sum(chance >= _FLOOR for chance in x.chances)) for x in offers]
        return known_paths.grow(large, [state.parts[0] for state in states], budgets, hints)
