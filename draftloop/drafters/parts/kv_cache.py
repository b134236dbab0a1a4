"""The draft KV cache: pages of keys and values for a drafter's own layers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from draftloop.drafters.parts.growth import Search, State
from draftloop.kernels.reference import Kernels
from draftloop.kernels.rows import Rows, Segment
from draftloop.models.cache.pages import GrowingCache
from draftloop.models.layers.block import Block
from draftloop.models.layers.shape import Shape


class DraftKVCache(Block):
    """The pages of every request, and attention over them."""

    rotations: Tensor

    def __init__(self, shape: Shape, layers: int, positions: int) -> None:
        super().__init__()
        self.cache = GrowingCache(shape, layers)
        table = replace(shape, context=positions).rotations()
        self.register_buffer("rotations", table, persistent=False)

    def pack(self, kernels: Kernels) -> None:
        super().pack(kernels)
        self.rotations = self.rotations.to(kernels.device)

    def text(self, state: State, rows: range) -> Segment:
        """Rows for those positions of the request's text."""
        self.cache.extend(state.pages, rows.stop, self.kernels)
        return Segment(state.pages, rows)

    def frontier(self, search: Search, end: int) -> Segment:
        """Rows for the nodes that grow next, after `end` rows of text."""
        tree, nodes, branches = search.growth.tree, search.growth.frontier, search.branches
        for node in nodes:
            branches[node] = [*branches[tree.parents[node]], end + len(branches) - 1]
        self.cache.extend(search.state.pages, branches[nodes[-1]][-1] + 1, self.kernels)
        return Segment(search.state.pages, range(end, end), [branches[node] for node in nodes])

    def release(self, state: State) -> None:
        self.cache.pool.release(state.pages)

    def attend(self, qkv: Tensor, layer: int, rows: Rows, window: int = 0) -> Tensor:
        return self.kernels.attend(qkv, self.rotations, self.cache.tensor[layer], rows, window)

    def attend_each(
        self, qkv: Tensor, layer: int, rows: Rows, windows: Sequence[int], rotations: Tensor
    ) -> Tensor:
        """As `attend`, with a window for each row. The kernels take one window a call."""
        cache = self.cache.tensor[layer]
        if len(set(windows)) == 1:
            return self.kernels.attend(qkv, rotations, cache, rows, windows[0])
        mixed = self.kernels.attend(qkv, rotations, cache, rows, 1)  # stores every row's KV
        for window in set(windows):
            chosen = [row for row, own in enumerate(windows) if own == window]
            apart = _apart(rows, chosen)
            mixed[chosen] = self.kernels.attend(qkv[chosen], rotations, cache, apart, window)
        return mixed

    def run(
        self, layers: Sequence[Any], x: Tensor, segments: list[Segment], first: int = 0
    ) -> Tensor:
        """A forward pass of `layers`, the first of which has the cache's layer `first`."""
        rows = Rows.of(segments, x.device) if layers else None
        for at, layer in enumerate(layers, first):
            x = layer(x, self.rotations, self.cache.tensor[at], rows)
        return x


def _apart(rows: Rows, chosen: list[int]) -> Rows:
    """The chosen rows, each as a sequence of its own."""
    owners = rows.owner[chosen]
    return Rows(
        positions=rows.positions[chosen],
        slots=rows.slots[chosen],
        prefix=rows.prefix[chosen],
        branch=rows.branch[chosen],
        owner=torch.arange(len(chosen), device=owners.device),
        rank=torch.zeros_like(owners),
        pages=rows.pages[owners],
        spans=tuple((n, n + 1, rows.spans[owner][2]) for n, owner in enumerate(owners.tolist())),
    )
