"""Drafters that put the engine to the test, on any target and with no training."""

import random
from collections.abc import Sequence

from draftloop.drafters.parts.tree_policy import Growth
from draftloop.drafters.training_free.lookup import Lookup, State
from draftloop.drafters.tree import ROOT, Budget, Tree
from draftloop.models.target import Target


class Knowing(Lookup):
    """Drafts known answers. Each right token comes after a wrong sibling, so KV has to move."""

    kind = "knowing"

    def __init__(self, target: Target, texts: Sequence[list[int]]) -> None:
        super().__init__(target)
        self._texts = texts

    def propose_one(self, state: State, budget: Budget) -> Tree:
        known = (text for text in self._texts if text[: len(state.text)] == state.text)
        tree, node = Tree(), ROOT
        for token in next(known, [])[len(state.text) :][: budget.nodes // 2]:
            tree.add(node, (token + 1) % self.target.shape.vocab, 0.0)
            node = tree.add(node, token, 1.0)
        return tree


class Useless(Lookup):
    """Drafts random trees, with full confidence."""

    kind = "useless"

    def propose_one(self, state: State, budget: Budget) -> Tree:
        tree, chooser = Tree(), random.Random(len(state.text))
        for node in range(budget.nodes):
            tree.add(chooser.randrange(ROOT, node), chooser.randrange(self.target.shape.vocab), 1.0)
        return tree


class Opinionated(Lookup):
    """Offers a few tokens, with shares that depend on the last one and are not the target's."""

    kind = "opinionated"

    def __init__(self, target: Target, tokens: Sequence[int]) -> None:
        super().__init__(target)
        self._tokens = list(tokens)

    def propose_one(self, state: State, budget: Budget) -> Tree:
        text, growth = state.text, Growth(budget, min_gain=0.05)
        while growth.frontier:
            lasts = [text[-1] if n == ROOT else growth.tree.tokens[n] for n in growth.frontier]
            tokens, shares = zip(*(self._opinion(last) for last in lasts), strict=True)
            growth.extend(tokens, shares)
        return growth.result()

    def _opinion(self, last: int) -> tuple[list[int], list[float]]:
        """Sure after some tokens and vague after others: a draft's worth follows its token."""
        turn = self._tokens.index(last) if last in self._tokens else 0
        weights = [(0.1, 0.9, 0.5)[turn % 3] ** rank for rank in range(len(self._tokens))]
        order = self._tokens[turn + 1 :] + self._tokens[: turn + 1]
        return order, [weight / sum(weights) for weight in weights]
