"""Sparse-to-Dense (Zhang et al., 2025): the target drafts, attending to a small part of its own KV.

Ours chooses whole pages, for each layer and anew in every step: the first, the recent ones, and
those whose keys can best match the newest token's queries, by Quest's bound (Tang et al., 2024).
The paper chooses single tokens of a video, by the attention that the prompt's text gives them.

A cached key is already rotated, so it may stand anywhere in a page table. The chosen pages are
listed just before the recent ones, and a sliding window hides the rest. No KV is copied.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from draftloop.drafters.base import Drafter, Origin, TargetKV, Verified
from draftloop.drafters.parts.target_layers import need_plain_attention
from draftloop.drafters.parts.tree_policy import Growth
from draftloop.drafters.settings import limited
from draftloop.drafters.tree import ROOT, Budget, Tree
from draftloop.kernels.reference import rotate
from draftloop.kernels.rows import PAGE_SIZE, Rows, Segment
from draftloop.models.target import Target

_TEMPERATURE = 0.5  # of the drafts' chances: much traffic is greedy


@dataclass
class State:
    kv: TargetKV = field(init=False)
    token: int = 0  # the newest
    # [layers, kv_heads, full pages, 2 head_dim]: the most, then the least, of each page's keys.
    bounds: Tensor | None = None


@dataclass
class Search:
    """A request's growing tree, with the KV offsets of the path to each node that has been run."""

    state: State
    growth: Growth
    slots: int  # that are free for the root and the nodes
    branches: dict[int, list[int]] = field(default_factory=dict)

    def rows(self) -> tuple[list[int], Segment]:
        """The tokens of the frontier, as far as there are slots for it, and their places."""
        tree, frontier, kv = self.growth.tree, self.growth.frontier, self.state.kv
        del frontier[self.slots - len(self.branches) :]
        for node in frontier:
            above = [] if node == ROOT else self.branches[tree.parents[node]]
            self.branches[node] = [*above, kv.length + len(self.branches)]
        tokens = [self.state.token if node == ROOT else tree.tokens[node] for node in frontier]
        paths = [self.branches[node] for node in frontier]
        return tokens, Segment(kv.pages, range(kv.length, kv.length), paths)


class Sparse(Drafter):
    class Config(Drafter.Config):
        best_pages: int = limited(default=24, gt=0)  # of 16 tokens, in each layer
        recent_pages: int = limited(default=8, gt=0)
        min_gain: float = limited(default=0.3, ge=0)  # tokens that another pass must promise

    kind = "sparse"
    reads_kv = True

    def __init__(self, target: Target, config: Config | None = None) -> None:
        super().__init__(target, self.settled(target, config or self.Config()))

    @classmethod
    def settled(cls, target: Target, config: Config) -> Config:
        need_plain_attention(target, "sparse attends to the target's own KV")
        return config

    def new_state(self, origin: Origin) -> State:
        return State()

    def observe(self, states: Sequence[State], verified: Sequence[Verified]) -> None:
        for state, news in zip(states, verified, strict=True):
            assert news.kv
            state.kv, state.token = news.kv, news.text[-1]
            known = 0 if state.bounds is None else state.bounds.shape[2]
            if pages := list(news.kv.pages[known : news.kv.length // PAGE_SIZE]):
                keys = news.kv.cache[:, 0].unflatten(2, (-1, PAGE_SIZE))[:, :, pages]
                new = torch.cat([keys.amax(3), keys.amin(3)], 3)
                state.bounds = new if state.bounds is None else torch.cat([state.bounds, new], 2)

    def propose(self, states: Sequence[State], budgets: Sequence[Budget]) -> list[Tree]:
        # Were drafts drawn, running out of slots could bias them.
        searches = [
            Search(state, Growth(own._replace(draw=None), self.config.min_gain), 1 + own.nodes)
            for state, own in zip(states, budgets, strict=True)
        ]
        asked = [search for search in searches if search.growth.frontier]
        growing, tables = list(range(len(asked))), list[Tensor]()
        while growing:
            tokens, segments = zip(*(asked[at].rows() for at in growing), strict=True)
            rows = Rows.of(segments, self.target.device)
            rows = replace(rows, owner=rows.owner.new_tensor(growing)[rows.owner])
            logits = self._run([t for own in tokens for t in own], rows, asked, tables)
            for at, own in zip(growing, logits.split([*map(len, tokens)]), strict=True):
                growth = asked[at].growth
                shares = (own.float() / _TEMPERATURE).softmax(1)
                best = shares.topk(min(growth.width, shares.shape[1]))
                growth.extend(best.indices.tolist(), best.values.tolist())
            roomy = (at for at in growing if len(asked[at].branches) < asked[at].slots)
            growing = [at for at in roomy if asked[at].growth.frontier]
        return [search.growth.result() for search in searches]

    def _run(
        self, tokens: list[int], rows: Rows, asked: list[Search], tables: list[Tensor]
    ) -> Tensor:
        """The logits of one pass. The first has each root, and fills the layers' page `tables`."""
        target, cache, config = self.target, asked[0].state.kv.cache, self.config
        window = (2 + config.best_pages + config.recent_pages) * PAGE_SIZE  # with first and newest
        x = target.embedding[tokens].to(cache.dtype) * target.source.scaling.embedding
        layers: Any = target.decoder.layers
        for at, (layer, rotations) in enumerate(zip(layers, target.decoder.rotations, strict=True)):
            qkv = layer.project(x)
            if at == len(tables):
                tables.append(rows.pages.clone())
                queries = qkv.unflatten(1, (-1, target.shape.head_dim))[:, : target.shape.heads]
                queries = rotate(queries, rotations[rows.positions])
                for search, own, table in zip(asked, queries, tables[at], strict=True):
                    self._choose(search.state, at, own, table)
            sparse = replace(rows, pages=tables[at])
            x = layer.finish(target.kernels.attend(qkv, rotations, cache[at], sparse, window), x)
        return target.head(target.head_input(x))

    def _choose(self, state: State, layer: int, queries: Tensor, table: Tensor) -> None:
        """Put a layer's best pages before the recent ones in `table`, with the weakest farthest."""
        older = state.kv.length // PAGE_SIZE - self.config.recent_pages
        if state.bounds is None or older <= self.config.best_pages:  # the window holds all
            return
        bounds = state.bounds[layer, :, 1:older]
        signed = torch.cat([queries.clamp(min=0), queries.clamp(max=0)], 1)
        scores = signed.unflatten(0, (len(bounds), -1)) @ bounds.mT * queries.shape[1] ** -0.5
        # The window begins within one more page.
        count = min(self.config.best_pages + 1, older - 1)
        best = scores.float().softmax(2).sum((0, 1)).topk(count).indices
        table[older - 1 - count : older] = torch.cat([table[1 + best.flip(0)], table[:1]])
