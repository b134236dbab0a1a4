"""Grow a tree by confidence, as in EAGLE-2 (Li et al., 2024), but only while a pass pays."""

from collections.abc import Sequence

from draftloop.drafters.tree import ROOT, Tree

_TYPICAL_BEST_CHILD = 0.7  # share of its parent's chance


class Growth:
    """One request's search. Each round, the drafter scores the children of `frontier`."""

    def __init__(self, budget: int, min_gain: float) -> None:
        self.budget = budget
        self.frontier = [ROOT] if budget else []
        self.tree = Tree()  # every node scored so far
        self._min_gain = min_gain
        self._expanded: set[int] = set()

    def extend(self, tokens: Sequence[Sequence[int]], shares: Sequence[Sequence[float]]) -> None:
        """Take each frontier node's likeliest children, and choose the next frontier."""
        tree = self.tree
        for parent, children, parts in zip(self.frontier, tokens, shares, strict=True):
            chance = 1.0 if parent == ROOT else tree.chances[parent]
            for token, share in zip(children, parts, strict=True):
                tree.add(parent, token, chance * share)
        self._expanded.update(self.frontier)

        # A child gains only what it has over the node that it would push out of the budget.
        best = tree.likeliest(self.budget)
        cutoff = tree.chances[best[-1]] if len(best) == self.budget else 0.0
        gains = {
            node: gain
            for node in best
            if node not in self._expanded
            and (gain := tree.chances[node] * _TYPICAL_BEST_CHILD - cutoff) > 0
        }
        self.frontier = list(gains) if sum(gains.values()) > self._min_gain else []

    def result(self) -> Tree:
        return self.tree.pruned(self.budget)
