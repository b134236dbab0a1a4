"""Two kinds in one tree, as RASD (Quan et al., 2025) and Graft merge a model with retrieval.

Ours ranks both by one scale. A logistic fit, which goes on through each request, turns what either
or both claim for a token into its chance.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from draftloop.drafters.base import Drafter, Loss, Narrowed, Origin, Sample, Verified
from draftloop.drafters.parts.tree_policy import best_first
from draftloop.drafters.training_free.routes import ByRoute
from draftloop.drafters.tree import ROOT, Budget, Tree
from draftloop.errors import UserError
from draftloop.models.layers.shape import Shape
from draftloop.models.target import Target

# A row for a token that the first proposes, the second, or both: weights on their log-odds, a bias.
_PRIOR = np.array([[1.0, 0.0, -0.2], [0.0, 1.0, -0.5], [0.7, 0.4, 0.7]])
_RATE = 0.01

Claims = dict[tuple[int, ...], dict[int, list[float]]]  # by path and token: each part's share


@dataclass
class State:
    parts: list[Any]
    fit: np.ndarray
    length: int = 0  # of the text, when `claims` were made
    claims: Claims = field(default_factory=dict)


class Hybrid(Drafter):
    class Config(Drafter.Config):
        first: dict[str, Any] = field(default_factory=dict)  # each part's options
        second: dict[str, Any] = field(default_factory=dict)

    kinds: ClassVar[tuple[type[Drafter], type[Drafter]]]

    def __init__(
        self, target: Target, config: Config | None = None, parts: Sequence[Drafter] = ()
    ) -> None:
        config = config or self.Config()
        parts = parts or [kind(target, own) for kind, own in self._options(config)]
        first, second = (asdict(part.config) for part in parts)
        super().__init__(target, self.Config(first=first, second=second))
        self.parts, self._parts = nn.ModuleList(parts), list(parts)
        self.taps = tuple(sorted({tap for part in self._parts for tap in part.taps}))
        self.top_tokens = max(part.top_tokens for part in self._parts)
        self.reads_kv = any(part.reads_kv for part in self._parts)
        if all(part.prompt_embeddings is not None for part in self._parts):
            raise UserError(f"{self.kind}: only one of the two may have prompt tokens.")
        self.context = min(part.context for part in self._parts)
        self.pace = min(part.pace for part in self._parts)
        self._fits = ByRoute(_PRIOR.copy)

    @classmethod
    def _options(cls, config: Config) -> list[tuple[type[Drafter], Any]]:
        named = {"first": config.first, "second": config.second}.items()
        return [
            (kind, kind.Config.checked(values, f"training.options.{name}."))
            for kind, (name, values) in zip(cls.kinds, named, strict=True)
        ]

    @classmethod
    def taps_for(cls, shape: Shape, config: Config) -> tuple[int, ...]:
        return tuple(
            sorted({t for kind, own in cls._options(config) for t in kind.taps_for(shape, own)})
        )

    @classmethod
    def settled(cls, target: Target, config: Config) -> Config:
        first, second = (asdict(kind.settled(target, own)) for kind, own in cls._options(config))
        return cls.Config(first=first, second=second)

    # Drafting

    @property
    def lookback(self) -> int:
        needs = [part.lookback for part in self._parts if part.taps]
        return max(needs, default=0) if all(needs) else 0

    @property
    def prompt_embeddings(self) -> Tensor | None:
        first, second = (part.prompt_embeddings for part in self._parts)
        return second if first is None else first

    def new_state(self, origin: Origin) -> State:
        states = [part.new_state(origin) for part in self._parts]
        return State(states, self._fits.read(origin.route).copy())

    def release(self, state: State) -> None:
        for part, own in zip(self._parts, state.parts, strict=True):
            part.release(own)

    def remember(self, origin: Origin, answer: list[int], state: State | None) -> None:
        for at, part in enumerate(self._parts):
            part.remember(origin, answer, state and state.parts[at])
        if state:
            self._fits.write(origin.route, origin.known_route)[:] = state.fit

    def forget(self, selected: Callable[[Origin], bool]) -> None:
        for part in self._parts:
            part.forget(selected)

    def observe(self, states: Sequence[State], verified: Sequence[Verified]) -> None:
        for at, part in enumerate(self._parts):
            columns = [self.taps.index(tap) for tap in part.taps]
            own = [replace(news, taps=news.taps[:, columns]) for news in verified]
            part.observe([state.parts[at] for state in states], own)
        for state, news in zip(states, verified, strict=True):
            _learn(state.fit, state.claims, news.text[state.length :])
            state.length, state.claims = len(news.text), {}

    def propose(self, states: Sequence[State], budgets: Sequence[Budget]) -> list[Tree]:
        # Drawn drafts could not be re-ranked without bias. Either part can lift the other's token.
        asked = [budget._replace(draw=None, floor=budget.floor / 2) for budget in budgets]
        offers = [
            p.propose([s.parts[at] for s in states], asked) for at, p in enumerate(self._parts)
        ]
        trees = []
        for state, budget, *pair in zip(states, budgets, *offers, strict=True):
            state.claims = _claims(pair)
            trees.append(_merged(state, budget, pair))
        return trees

    def draft_ahead(self, states: Sequence[State]) -> Iterator[None]:
        for at, part in enumerate(self._parts):
            yield from part.draft_ahead([state.parts[at] for state in states])

    # Training

    @classmethod
    def untrained(cls, target: Target, config: Config, samples: Iterable[Sample]) -> Self:
        held = cls.taps_for(target.shape, config)
        parts = [
            kind.untrained(target, own, Narrowed(samples, kind.taps_for(target.shape, own), held))
            for kind, own in cls._options(config)
        ]
        return cls(target, None, parts)

    def continued(self, config: Config, samples: Iterable[Sample]) -> Self:
        parts = [
            part.continued(own, Narrowed(samples, part.taps, self.taps))
            for part, (_, own) in zip(self._parts, self._options(config), strict=True)
        ]
        return type(self)(self.target, None, parts)

    def as_published(self) -> Self | None:
        published = [part.as_published() for part in self._parts]
        parts = [old or part for old, part in zip(published, self._parts, strict=True)]
        return type(self)(self.target, None, parts) if any(published) else None

    def prepare(self, samples: Sequence[Sample]) -> tuple[Any, ...]:
        """A batch for each trained part."""
        trained = (part for part in self._parts if part.trainable)
        return tuple(x.prepare(list(Narrowed(samples, x.taps, self.taps))) for x in trained)

    def forward(self, batch: tuple[Any, ...], focus: float = 0.0) -> Loss:
        """The sum of the trained parts' losses, and the first one's metrics."""
        trained = (part for part in self._parts if part.trainable)
        results = [part(own, focus) for part, own in zip(trained, batch, strict=True)]
        return torch.stack([loss for loss, _ in results]).sum(), results[0][1]

    def tensors(self) -> dict[str, Tensor]:
        named = enumerate(part.tensors() for part in self._parts)
        return {f"{at}.{name}": x for at, own in named for name, x in own.items()}

    def load_tensors(self, tensors: dict[str, Tensor]) -> None:
        for at, part in enumerate(self._parts):
            part.load_tensors({k[2:]: x for k, x in tensors.items() if k.startswith(f"{at}.")})


def hybrid_of(first: type[Drafter], second: type[Drafter]) -> type[Hybrid]:
    class Pair(Hybrid):
        kind, kinds = f"{first.kind}+{second.kind}", (first, second)
        trainable = first.trainable or second.trainable

    return Pair


def _claims(trees: Sequence[Tree]) -> Claims:
    claims: Claims = {}
    for part, tree in enumerate(trees):
        paths: dict[int, tuple[int, ...]] = {ROOT: ()}
        for node, (token, parent) in enumerate(zip(tree.tokens, tree.parents, strict=True)):
            paths[node] = (*paths[parent], token)
            above = 1.0 if parent == ROOT else tree.chances[parent]
            if node not in tree.probes and tree.chances[node] > 0:
                shares = claims.setdefault(paths[parent], {}).setdefault(token, [0.0, 0.0])
                shares[part] = tree.chances[node] / above
    return claims


def _merged(state: State, budget: Budget, offers: Sequence[Tree]) -> Tree:
    def children(path: list[int]) -> dict[int, float]:
        claims = state.claims.get(tuple(path), {})
        chances = {token: _chance(state.fit, shares) for token, shares in claims.items()}
        total = max(1.0, sum(chances.values()))
        return {token: chance / total for token, chance in chances.items()}

    probes = [(offer, node) for offer in offers for node in sorted(offer.probes)]
    tree = best_first(budget._replace(nodes=budget.nodes - len(probes)), children)
    for offer, probe in probes:
        path = [offer.tokens[node] for node in offer.path(probe)]
        if len(known := tree.follow(path)) == len(path) - 1 and len(tree) < budget.nodes:
            parent = known[-1] if known else ROOT
            worth = min(offer.chances[probe], tree.chances[parent] if known else 1.0)
            tree.probes.add(tree.add(parent, path[-1], worth))
    return tree


def _terms(shares: list[float]) -> tuple[int, list[float]]:
    """The fit's row for a token, and what that multiplies."""
    inside = (min(max(share, 1e-3), 1 - 1e-3) if share else 0.5 for share in shares)
    return bool(shares[0]) + 2 * bool(shares[1]) - 1, [*(math.log(x / (1 - x)) for x in inside), 1]


def _chance(fit: np.ndarray, shares: list[float]) -> float:
    row, terms = _terms(shares)
    return (1 + math.tanh(float(fit[row] @ terms) / 2)) / 2


def _learn(fit: np.ndarray, claims: Claims, truth: list[int]) -> None:
    """A gradient step for each claim whose path came true, whether or not it was verified."""
    for depth, token in enumerate(truth):
        if (own := claims.get(tuple(truth[:depth]))) is None:
            return
        for draft, shares in own.items():
            row, terms = _terms(shares)
            fit[row] += _RATE * ((draft == token) - _chance(fit, shares)) * np.array(terms)
