"""Tree policies: which nodes a drafter expands, and when it stops."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftloop.drafters.tree import ROOT, Budget, Draw, Proposal, Tree

TYPICAL_BEST_CHILD = 0.7  # share of its parent's chance
_SUPPORT = 32  # tokens that a draft is drawn from

Shortlisted = tuple[np.ndarray, Tensor]  # for each node of a frontier: tokens, and their shares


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
        if until := self._budget.until:
            ends = len(best) == self._budget.nodes or until(tree)
            self.frontier = [] if ends else [node for node in best if node not in self._expanded]

    def result(self) -> Tree:
        return self.tree.pruned(self._budget.nodes)

    def _drawn(
        self, parent: int, tokens: Sequence[int], shares: Sequence[float], draw: Draw
    ) -> tuple[list[int], list[float]]:
        """Sample a node's children. The k-th gets the k-th largest share, whatever its token."""
        weights = (np.array(shares) / shares[0]) ** (self._temperature / draw.temperature)
        kept = weights > 1e-9
        proposal = Proposal(np.array(tokens)[kept], weights[kept] / weights[kept].sum())
        self.tree.proposals[parent] = proposal
        arrivals = draw.noise.exponential(size=len(proposal.tokens)) / proposal.chances
        return proposal.tokens[arrivals.argsort()].tolist(), proposal.chances.tolist()

    def _promising_together(self, best: list[int]) -> list[int]:
        """The next frontier. A child gains only what it has over the node that it displaces."""
        chances, cutoff = self.tree.chances, max(self._budget.floor, self._cutoff)
        gains = {
            node: gain
            for node in best
            if node not in self._expanded
            and (gain := chances[node] * TYPICAL_BEST_CHILD - cutoff) > 0
        }
        return list(gains) if sum(gains.values()) > self._min_gain else []

    def _promising_alone(self, best: list[int]) -> list[int]:
        """The next frontier among drawn nodes, each judged alone. If a node's fate hung on less
        likely ones, their tokens could decide whether its children push them out of the budget."""
        least = (self._budget.floor + self._min_gain) / TYPICAL_BEST_CHILD
        roomy = best[: self._budget.nodes - 1]
        return [n for n in roomy if n not in self._expanded and self.tree.chances[n] > least]


@dataclass
class State:
    """What a trained drafter keeps for one request."""

    text: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    pages: list[int] = field(default_factory=list)  # of the draft KV cache, if it has one
    outputs: Tensor = field(init=False)  # [depths, width]: the root's, and any known in advance


@dataclass
class Search:
    """A request's growing tree, with the output and KV offsets of each expanded node."""

    state: State
    growth: Growth
    outputs: dict[int, Tensor]
    branches: dict[int, list[int]] = field(default_factory=lambda: {ROOT: []})

    def paths(self) -> list[list[int]]:
        """The tokens that lead to each node of the frontier."""
        tree = self.growth.tree
        return [[tree.tokens[n] for n in tree.path(node)] for node in self.growth.frontier]


@dataclass(frozen=True)
class TreePolicy:
    """Grows trees by confidence, as EAGLE-2 does (Li et al., 2024), but only while a pass pays."""

    min_gain: float  # this and `temperature` are as in `Growth`
    temperature: float
    depth: int | None

    def grow(self, drafter: Any, states: Sequence[State], budgets: Sequence[Budget]) -> list[Tree]:
        """One tree per request. Each round is one forward pass of the `TrainedDrafter`."""
        tuning = self.min_gain, self.temperature, self.depth
        searches = [
            Search(state, Growth(budget, *tuning), {ROOT: state.outputs[0]})
            for state, budget in zip(states, budgets, strict=True)
        ]
        growing = [search for search in searches if search.growth.frontier]
        while growing:
            rows = torch.stack([s.outputs[node] for s in growing for node in s.growth.frontier])
            first, shortlists = 0, drafter.head.likeliest(growing, rows)
            for search, (tokens, shares) in zip(growing, shortlists, strict=True):
                chances = drafter.confident(shares, rows[first : (first := first + len(tokens))])
                search.growth.extend(tokens.tolist(), chances.tolist())
            if growing := [search for search in growing if search.growth.frontier]:
                outputs = iter(drafter.advance(growing))
                for search in growing:
                    search.outputs.update(zip(search.growth.frontier, outputs, strict=False))
        return [search.growth.result() for search in searches]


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
