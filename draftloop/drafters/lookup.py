"""Prompt lookup (Saxena, 2023): guess that the request repeats its own text.

Ours follows every earlier occurrence at once, as a tree, instead of only the longest match.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

import numba
import numpy as np
from pydantic import PositiveInt

from draftloop.drafters.base import Drafter, Verified
from draftloop.drafters.tree import ROOT, Tree


@numba.njit(nogil=True, cache=True)
def match_lengths(text: np.ndarray, longest: int) -> np.ndarray:
    """For each token of `text`, how many tokens before it repeat the end of `text`."""
    lengths = np.zeros(len(text), np.int64)
    for at in range(len(text)):
        n = 0
        while n < min(at, longest) and text[at - 1 - n] == text[len(text) - 1 - n]:
            n += 1
        lengths[at] = n
    return lengths


@dataclass
class State:
    text: list[int] = field(default_factory=list)


class Lookup(Drafter):
    class Config(Drafter.Config):
        longest_match: PositiveInt = 6

    kind = "lookup"

    def new_state(self) -> State:
        return State()

    def observe(self, states: Sequence[State], verified: Sequence[Verified]) -> None:
        for state, news in zip(states, verified, strict=True):
            state.text = news.text

    def propose(self, states: Sequence[State], budgets: Sequence[int]) -> list[Tree]:
        return [self._grow(s.text, budget) for s, budget in zip(states, budgets, strict=True)]

    def _grow(self, text: list[int], budget: int) -> Tree:
        tree, node, chance = Tree(), ROOT, 1.0
        known = np.array(text, np.int64)
        frontier: list[tuple[float, int, int]] = []  # -chance, parent, token
        while len(tree) < budget:
            path = np.array([tree.tokens[n] for n in tree.path(node)], np.int64)
            for token, share in self._continuations(np.concatenate([known, path])).items():
                heapq.heappush(frontier, (-chance * share, node, token))
            if not frontier:
                break
            negated, parent, token = heapq.heappop(frontier)
            chance = -negated
            node = tree.add(parent, token, chance)
        return tree

    def _continuations(self, text: np.ndarray) -> dict[int, float]:
        """Each occurrence votes for what followed it, with a weight that doubles per token matched.

        A fixed weight stands for "something new", so a lone match of one token gives 1 in 3.
        """
        lengths = match_lengths(text, self.config.longest_match)
        found = lengths > 0
        tokens, voters = np.unique(text[found], return_inverse=True)
        votes = np.bincount(voters, 2.0 ** lengths[found])
        return dict(zip(tokens.tolist(), (votes / (votes.sum() + 4)).tolist(), strict=True))
