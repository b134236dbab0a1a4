"""Draft from a route's past answers, as Lookahead's trie (Zhao et al., 2023), ADED and STAND do.

Ours indexes positions, not n-grams, so memory is a few words a token. Matches of every length, in
past answers and in the request's own text, are blended as in Witten-Bell smoothing.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from draftloop.drafters.base import Origin
from draftloop.drafters.settings import limited
from draftloop.drafters.training_free.lookup import Lookup, State, match_lengths
from draftloop.drafters.training_free.routes import ByRoute
from draftloop.models.target import Target

_GAP = -1  # between two answers
_NEWEST = 128  # occurrences that are looked at
_OWN_WEIGHT = 4  # of an occurrence in the request's own text
_NOVELTY = 2  # the weight of "something new", per different token that has followed


class AnswerIndex:
    """Answers end to end, and the positions that follow each token and each pair of tokens."""

    def __init__(self) -> None:
        self.answers: list[tuple[Origin, range]] = []
        self.tokens = array("i", [_GAP])
        self._after: dict[int | tuple[int, int], array[int]] = defaultdict(lambda: array("i"))

    def add(self, origin: Origin, answer: list[int]) -> None:
        span = range(len(self.tokens), len(self.tokens) + len(answer))
        self.answers.append((origin, span))
        self.tokens.extend([*answer, _GAP])
        for at in span[1:]:
            self._after[self.tokens[at - 1]].append(at)
            self._after[self.tokens[at - 2], self.tokens[at - 1]].append(at)

    def without(self, selected: Callable[[Origin], bool]) -> "AnswerIndex":
        index = AnswerIndex()
        for origin, span in self.answers:
            if not selected(origin):
                index.add(origin, self.tokens[span.start : span.stop].tolist())
        return index

    def matches(self, tail: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that followed the end of `tail`, and how much of it each matched."""
        pair = self._after.get((tail[-2], tail[-1]), ()) if len(tail) > 1 else ()
        positions = np.array((pair or self._after.get(tail[-1], ()))[-_NEWEST:], np.int64)
        tokens = np.frombuffer(self.tokens, np.int32)
        before = tokens.take(positions[:, None] - np.arange(1, len(tail) + 1), mode="clip")
        return tokens[positions], (before == tail[::-1]).cumprod(1).sum(1)


class Suffix(Lookup):
    class Config(Lookup.Config):
        max_tokens: int = limited(default=200_000, ge=2)  # per route

    kind = "suffix"

    def __init__(self, target: Target, config: Config | None = None) -> None:
        super().__init__(target, config)
        self.remembered = ByRoute(lambda: [AnswerIndex(), AnswerIndex()])  # older half, newer half

    def remember(self, origin: Origin, answer: list[int], state: State | None) -> None:
        indexes = self.remembered.write(origin.route, origin.known_route)
        half = self.config.max_tokens // 2
        if len(indexes[1].tokens) + len(answer) > half:
            indexes[:] = indexes[1], AnswerIndex()
        indexes[1].add(origin, answer[:half])

    def forget(self, selected: Callable[[Origin], bool]) -> None:
        for indexes in self.remembered.routes.values():
            for at, index in enumerate(indexes):
                if any(selected(origin) for origin, _ in index.answers):
                    indexes[at] = index.without(selected)

    def shares(self, text: np.ndarray, origin: Origin) -> dict[int, float]:
        longest = self.config.longest_match
        own = match_lengths(text, longest)
        found = [(text[own > 0], own[own > 0])]
        found += [s.matches(text[-longest:].tolist()) for s in self.remembered.read(origin.route)]
        followers, lengths = (np.concatenate(part) for part in zip(*found, strict=True))
        tokens, voters = np.unique(followers, return_inverse=True)
        weights = np.ones(len(voters))
        weights[: len(found[0][0])] = _OWN_WEIGHT if len(voters) > len(found[0][0]) else 1
        votes = np.zeros((longest + 1, len(tokens)))
        np.add.at(votes, (lengths, voters), weights)
        shares = np.zeros(len(tokens))
        for level in votes[::-1].cumsum(0)[::-1][1 : lengths.max(initial=0) + 1]:
            novelty = _NOVELTY * np.count_nonzero(level)
            shares = (level + novelty * shares) / (level.sum() + novelty)
        return dict(zip(tokens.tolist(), shares.tolist(), strict=True))
