"""Grow a tree by confidence, as in EAGLE-2 (Li et al., 2024), but only while a pass pays."""

import heapq
from collections.abc import Callable, Sequence

import numpy as np

from draftloop.drafters.tree import ROOT, Budget, Draw, Proposal, Tree

_TYPICAL_BEST_CHILD = 0.7  # share of its parent's chance
_SUPPORT = 32  # tokens that a draft is drawn from


class Growth:
    """One request's search. Each round, the drafter scores the children of `frontier`.

    `min_gain` is the tokens that another round must promise, and `temperature` is that of the
    target's distribution which the drafter's shares imitate.
    """

    def __init__(
        self, budget: Budget, min_gain: float, temperature: float = 1.0, depth: int | None = None
    ) -> None:
        self.frontier = [ROOT] if budget.nodes else []
        self.tree = Tree()  # every node that was within the budget when it was scored
        self._budget, self._min_gain, self._temperature = budget, min_gain, temperature
        self._children = budget.children
        self._depth = depth
        self._expanded: set[int] = set()  # or too deep for it
        self._cutoff = -1.0  # the chance of the last node within the budget, once that is full

    @property
    def width(self) -> int:
        """How many of each node's likeliest children `extend` wants."""
        draw = self._budget.draw
        return self._children if draw is None else min(_SUPPORT, draw.top_k or _SUPPORT)

    def extend(self, tokens: Sequence[Sequence[int]], shares: Sequence[Sequence[float]]) -> None:
        """Take each frontier node's candidates, likeliest first, and choose the next frontier."""
        tree, draw = self.tree, self._budget.draw
        for parent, children, parts in zip(self.frontier, tokens, shares, strict=True):
            if draw:
                children, parts = self._drawn(parent, children, parts, draw)
            chance = 1.0 if parent == ROOT else tree.chances[parent]
            first = len(tree)
            for token, share in zip(children[: self._children], parts, strict=False):
                if chance * share <= self._cutoff:
                    break
                tree.add(parent, token, chance * share)
            if len(tree.path(parent)) + 1 == self._depth:
                self._expanded.update(range(first, len(tree)))
        self._expanded.update(self.frontier)
        best = tree.likeliest(self._budget.nodes)
        if len(best) == self._budget.nodes:
            self._cutoff = tree.chances[best[-1]]
        self.frontier = self._promising_alone(best) if draw else self._promising_together(best)

    def result(self) -> Tree:
        return self.tree.pruned(self._budget.nodes)

    def _drawn(
        self, parent: int, tokens: Sequence[int], shares: Sequence[float], draw: Draw
    ) -> tuple[list[int], list[float]]:
        """The k-th draw gets the k-th largest share, which is known before it is drawn."""
        weights = (np.array(shares) / shares[0]) ** (self._temperature / draw.temperature)
        kept = weights > 1e-9
        proposal = Proposal(np.array(tokens)[kept], weights[kept] / weights[kept].sum())
        self.tree.proposals[parent] = proposal
        arrivals = draw.noise.exponential(size=len(proposal.tokens)) / proposal.chances
        return proposal.tokens[arrivals.argsort()].tolist(), proposal.chances.tolist()

    def _promising_together(self, best: list[int]) -> list[int]:
        """A child gains only what it has over the node that it would push out of the budget."""
        chances, cutoff = self.tree.chances, max(self._budget.floor, self._cutoff)
        gains = {
            node: gain
            for node in best
            if node not in self._expanded
            and (gain := chances[node] * _TYPICAL_BEST_CHILD - cutoff) > 0
        }
        return list(gains) if sum(gains.values()) > self._min_gain else []

    def _promising_alone(self, best: list[int]) -> list[int]:
        """For drawn nodes. If a node's fate hung on less likely ones, their tokens could decide
        whether its children push them out of the budget."""
        least = (self._budget.floor + self._min_gain) / _TYPICAL_BEST_CHILD
        roomy = best[: self._budget.nodes - 1]
        return [n for n in roomy if n not in self._expanded and self.tree.chances[n] > least]


def best_first(budget: Budget, children: Callable[[list[int]], dict[int, float]]) -> Tree:
    """The likeliest nodes. `children` gives the shares of the tokens that may follow a path."""
    tree, node, chance = Tree(), ROOT, 1.0
    frontier: list[tuple[float, int, int]] = []  # -chance, parent, token
    while len(tree) < budget.nodes:
        shares = children([tree.tokens[n] for n in tree.path(node)])
        count = budget.children
        for token in sorted(shares, key=shares.__getitem__, reverse=True)[:count]:
            heapq.heappush(frontier, (-chance * shares[token], node, token))
        if not frontier or -frontier[0][0] < budget.floor:
            break
        negated, parent, token = heapq.heappop(frontier)
        chance = -negated
        node = tree.add(parent, token, chance)
    return tree
