"""Token Recycling (Luo et al., 2024): draft what the target last expected after each token.

Every verified node teaches it, the rejected ones too. Ours also keeps the predictions by pair of
tokens, grows the tree by their shares, and shares a table only within a route.
"""

from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from draftloop.drafters.base import Checked, Drafter, Origin, Verified
from draftloop.drafters.parts.tree_policy import best_first
from draftloop.drafters.settings import limited
from draftloop.drafters.training_free.routes import ByRoute
from draftloop.drafters.tree import ROOT, Budget, Tree
from draftloop.models.target import Target

_TRUST = {1: 0.5, 2: 0.7}  # by the tokens matched: the prediction was made in another context


class Prediction(NamedTuple):
    origin: Origin
    tokens: list[int]
    shares: list[float]


Table = dict[tuple[int, ...], Prediction]


@dataclass
class State:
    origin: Origin
    tail: list[int] = field(default_factory=list)  # the newest two tokens
    table: Table = field(default_factory=dict)


class Recycle(Drafter):
    class Config(Drafter.Config):
        top_tokens: int = limited(default=8, gt=0)
        max_entries: int = limited(default=50_000, gt=0)  # per route, and per request

    kind = "recycle"

    def __init__(self, target: Target, config: Config | None = None) -> None:
        super().__init__(target, config)
        self.top_tokens = self.config.top_tokens
        self.remembered = ByRoute(Table)

    def new_state(self, origin: Origin) -> State:
        return State(origin)

    def remember(self, origin: Origin, answer: list[int], state: State | None) -> None:
        if state is not None:
            self._write(self.remembered.write(origin.route, origin.known_route), state.table)

    def forget(self, selected: Callable[[Origin], bool]) -> None:
        for table in self.remembered.routes.values():
            for key in [key for key, prediction in table.items() if selected(prediction.origin)]:
                del table[key]

    def observe(self, states: Sequence[State], verified: Sequence[Verified]) -> None:
        for state, news in zip(states, verified, strict=True):
            if news.checked:
                self._write(state.table, _entries(news.checked, news.text, state.origin))
            state.tail = news.text[-2:]

    def propose_one(self, state: State, budget: Budget) -> Tree:
        table = ChainMap(state.table, self.remembered.read(state.origin.route))

        def children(path: list[int]) -> dict[int, float]:
            for length, trust in reversed(_TRUST.items()):
                if prediction := table.get(tuple((state.tail + path)[-length:])):
                    return {t: trust * s for t, s in zip(*prediction[1:], strict=True)}
            return {}

        return best_first(budget, children)

    def _write(self, table: Table, entries: Table) -> None:
        for key, prediction in entries.items():
            table.pop(key, None)  # so that the oldest entry is always the first
            table[key] = prediction
        while len(table) > self.config.max_entries:
            del table[next(iter(table))]


def _entries(checked: Checked, text: list[int], origin: Origin) -> Table:
    """The table entries that a verified tree gives. For one key, the likeliest node wins."""
    tree = checked.tree
    entries: Table = {}
    tokens = {ROOT: text[checked.root], **dict(enumerate(tree.tokens))}
    for node in (*reversed(tree.likeliest(len(tree))), ROOT):
        before = text[max(0, checked.root - 1)] if node == ROOT else tokens[tree.parents[node]]
        prediction = Prediction(origin, checked.tokens[node + 1], checked.shares[node + 1])
        entries[(tokens[node],)] = entries[before, tokens[node]] = prediction
    return entries
