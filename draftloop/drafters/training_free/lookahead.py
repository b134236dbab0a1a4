"""Lookahead decoding (Fu et al., 2024): Jacobi iteration fills a pool of n-grams to draft from.

Each step verifies a *window* of drafts. What the target says after each one is the next step's
draft for the place behind it, so a place's drafts over time spell an n-gram. Ours has one row per
place, where the paper has one per token of each n-gram: a CPU has no rows to spare. As in the
authors' code, the request's own text joins the pool.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from draftloop.drafters.base import Checked, Drafter, Origin, Verified
from draftloop.drafters.parts.tree_policy import best_first
from draftloop.drafters.settings import limited
from draftloop.drafters.tree import ROOT, Budget, Tree

_PROBE_WORTH = 0.15
_TEXT_WEIGHT = 2  # of an n-gram that was written, beside one that was only drafted
_NOVELTY = 3  # the weight of "something new"


@dataclass
class State:
    text: list[int] = field(default_factory=list)
    # Per place of the window: its draft, after those that led to it.
    trails: list[list[int]] = field(default_factory=list)
    # The tokens that have followed each run of tokens.
    pool: dict[tuple[int, ...], Counter[int]] = field(default_factory=lambda: defaultdict(Counter))


class Lookahead(Drafter):
    class Config(Drafter.Config):
        window: int = limited(default=5, gt=0)  # at most, and a third of the budget
        ngram: int = limited(default=4, ge=2)

    kind = "lookahead"
    top_tokens = 1

    def new_state(self, origin: Origin) -> State:
        return State()

    def observe(self, states: Sequence[State], verified: Sequence[Verified]) -> None:
        for state, news in zip(states, verified, strict=True):
            for end in range(len(state.text) + 1, len(news.text) + 1):
                self._pool(state, news.text[max(0, end - self.config.ngram) : end], _TEXT_WEIGHT)
            state.text = news.text
            if news.checked:
                self._iterate(state, news.checked)

    def _iterate(self, state: State, checked: Checked) -> None:
        nodes = checked.tree.follow([trail[-1] for trail in state.trails])
        trails = [
            [*trail, checked.tokens[node + 1][0]][-self.config.ngram :]
            for trail, node in zip(state.trails, nodes, strict=False)
        ]
        for trail in trails:
            self._pool(state, trail, 1)
        settled = len(state.text) - checked.root - 2  # places that the text has passed
        state.trails = trails[settled:]

    def _pool(self, state: State, ngram: list[int], weight: int) -> None:
        for start in range(len(ngram) - 1):
            state.pool[tuple(ngram[start:-1])][ngram[-1]] += weight

    def propose_one(self, state: State, budget: Budget) -> Tree:
        places = 0 if budget.branches else min(self.config.window, budget.nodes // 3)
        tail = state.text[1 - self.config.ngram :]
        drafts = budget._replace(nodes=budget.nodes - places)
        tree = best_first(drafts, lambda path: self._shares(state, tail + path))
        while len(state.trails) < places:  # a new place starts from any token of the text
            state.trails.append(
                [state.text[(7 * len(state.pool) + len(state.trails)) % len(state.text)]]
            )
        node, worth = ROOT, _PROBE_WORTH
        for *_, token in state.trails[:places]:
            if (child := tree.child(node, token)) is None:
                tree.probes.add(child := tree.add(node, token, worth))
            node, worth = child, min(worth, tree.chances[child])
        return tree

    def _shares(self, state: State, tokens: list[int]) -> dict[int, float]:
        shares: dict[int, float] = {}
        for length in range(1, min(self.config.ngram, len(tokens) + 1)):
            if counts := state.pool.get(tuple(tokens[-length:])):
                total = counts.total() + _NOVELTY
                blend = {token: _NOVELTY * share / total for token, share in shares.items()}
                shares = blend | {t: blend.get(t, 0) + n / total for t, n in counts.items()}
        return shares
