"""Prompt lookup (Saxena, 2023): draft what followed earlier in the request's own text.

Ours follows every earlier occurrence at once, as a tree, instead of only the longest match.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from draftloop.drafters.base import Drafter, Origin, Verified
from draftloop.drafters.parts.tree_policy import best_first
from draftloop.drafters.settings import limited
from draftloop.drafters.tree import Budget, Tree


def match_lengths(text: np.ndarray, longest: int) -> np.ndarray:
    """For each token of `text`, how many tokens before it repeat the end of `text`."""
    lengths = np.zeros(len(text), np.int64)
    matching, length = np.flatnonzero(text[:-1] == text[-1]) + 1, 1
    while len(matching):
        lengths[matching] = length
        if length == longest:
            break
        length += 1
        matching = matching[matching >= length]
        matching = matching[text[matching - length] == text[-length]]
    return lengths


@dataclass
class State:
    origin: Origin
    text: list[int] = field(default_factory=list)


class Lookup(Drafter):
    class Config(Drafter.Config):
        longest_match: int = limited(default=6, gt=0)

    kind = "lookup"

    def new_state(self, origin: Origin) -> State:
        return State(origin)

    def observe(self, states: Sequence[State], verified: Sequence[Verified]) -> None:
        for state, news in zip(states, verified, strict=True):
            state.text = news.text

    def propose_one(self, state: State, budget: Budget) -> Tree:
        known = np.array(state.text, np.int64)
        return best_first(
            budget, lambda path: self.shares(np.append(known, np.array(path, int)), state.origin)
        )

    def shares(self, text: np.ndarray, origin: Origin) -> dict[int, float]:
        """Each next token's share of the votes of the earlier occurrences of the text's end.

        A vote doubles per token matched. A fixed weight stands for "something new", so a lone match
        of one token gives 1 in 3.
        """
        lengths = match_lengths(text, self.config.longest_match)
        found = lengths > 0
        tokens, voters = np.unique(text[found], return_inverse=True)
        votes = np.bincount(voters, 2.0 ** lengths[found])
        return dict(zip(tokens.tolist(), (votes / (votes.sum() + 4)).tolist(), strict=True))
