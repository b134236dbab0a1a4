"""A backbone of decoder layers, run over a draft KV cache or unrolled for training."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftloop.drafters.base import Sample, rows_at
from draftloop.drafters.parts.tree_policy import Search, State
from draftloop.kernels.reference import rotate
from draftloop.kernels.rows import Rows, Segment
from draftloop.models.cache.pages import PagePool, new_cache
from draftloop.models.layers.block import Block
from draftloop.models.layers.shape import Shape

_LONG = 16  # new rows per request


class DraftKVCache(Block):
    """The keys and values of a drafter's own layers, in pages, and attention over them.

    It doubles when it is full, since a drafter's few layers cost little.
    """

    rotations: Tensor

    def __init__(self, shape: Shape, layers: int, positions: int) -> None:
        super().__init__()
        self._shape, self.pool = shape, PagePool()
        self.tensor = torch.empty(layers, 2, shape.kv_heads, 0, shape.head_dim)
        self.register_buffer("rotations", shape.rotary.table(positions), persistent=False)

    def _extend(self, pages: list[int], tokens: int) -> None:
        while not self.pool.extend(pages, tokens):
            size = max(32, 2 * self.pool.size)
            larger = new_cache(self._shape, len(self.tensor), size, self.kernels)
            larger[:, :, :, : self.tensor.shape[3]] = self.tensor
            self.tensor = larger
            self.pool.enlarge(size)  # last, so that no page lies beyond a failed allocation

    def text(self, state: State, rows: range) -> Segment:
        """Rows for those positions of the request's text."""
        self._extend(state.pages, rows.stop)
        return Segment(state.pages, rows)

    def frontier(self, search: Search, end: int) -> Segment:
        """Rows for the nodes that grow next, after `end` rows of text."""
        tree, nodes, branches = search.growth.tree, search.growth.frontier, search.branches
        for node in nodes:
            branches[node] = [*branches[tree.parents[node]], end + len(branches) - 1]
        self._extend(search.state.pages, branches[nodes[-1]][-1] + 1)
        return Segment(search.state.pages, range(end, end), [branches[node] for node in nodes])

    def attend(self, qkv: Tensor, layer: int, rows: Rows, window: int = 0) -> Tensor:
        return self.kernels.attend(qkv, self.rotations, self.tensor[layer], rows, window)

    def attend_each(
        self, qkv: Tensor, layer: int, rows: Rows, windows: Sequence[int], rotations: Tensor
    ) -> Tensor:
        """As `attend`, with a window for each row. The kernels take one window a call."""
        cache = self.tensor[layer]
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
            x = layer(x, self.rotations, self.tensor[at], rows)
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


class UnrolledAttention:
    """One sample's attention in training: a row sees the text up to its root, then its own path.

    A `window` ends at the row, or with `rooted` at its root, in which case it sees its whole path.
    """

    def __init__(
        self, shape: Shape, rotations: Tensor, window: int = 0, rooted: bool = False
    ) -> None:
        self._shape, self._rotations = shape, rotations
        self._window, self._rooted = window, rooted
        self._steps: list[Tensor] = []  # each [2, kv_heads, rows, dim]

    def step(self, qkv: Tensor, start: int, size: int) -> Tensor:
        """Attend from the last `size` rows of `qkv`, which holds positions from `start` on."""
        shape, device = self._shape, qkv.device
        heads = [shape.heads, shape.kv_heads, shape.kv_heads]
        q, k, v = qkv.unflatten(1, (sum(heads), shape.head_dim)).split(heads, 1)
        rotation = self._rotations[start : start + len(qkv)]
        q = rotate(q[len(q) - size :], rotation[len(q) - size :])
        self._steps.append(torch.stack([rotate(k, rotation), v]).transpose(1, 2))

        text, *paths = self._steps
        roots = start + len(qkv) - size - len(paths) + torch.arange(size, device=device)
        ages = roots[:, None] - torch.arange(text.shape[2], device=device)  # of keys, at each root
        visible = [ages >= 0] + [torch.eye(size, dtype=torch.bool, device=device)] * len(paths)
        if self._window:
            reach = self._window - (0 if self._rooted else len(paths))  # back from the root
            visible[0] &= ages < reach
            visible[1:] = [seen & (-depth < reach) for depth, seen in enumerate(visible[1:], 1)]
        keys, values = torch.cat([text, *(path[:, :, :size] for path in paths)], 2)[:, None]
        mixed = F.scaled_dot_product_attention(
            q.transpose(0, 1)[None], keys, values, torch.cat(visible, 1), enable_gqa=True
        )
        return mixed[0].transpose(0, 1).flatten(1)


class Backbone(Block):
    def __init__(self, shape: Shape, layers: Iterable[Any], positions: int, first: int = 0) -> None:
        """The cache has room for `first` more layers below these, which the caller runs."""
        super().__init__()
        self.shape, self.first = shape, first
        self.layers: Any = nn.ModuleList(layers)
        self.kv_cache = DraftKVCache(shape, first + len(self.layers), positions)

    def forward(self, x: Tensor, segments: list[Segment]) -> Tensor:
        return self.kv_cache.run(self.layers, x, segments, self.first)

    def prefill(self, x: Tensor, segments: list[Segment]) -> Tensor:
        """A forward pass over text, which gives only each segment's last output."""
        cache, last = self.kv_cache, [end - 1 for end in accumulate(s.size for s in segments)]
        if len(x) <= self.kernels.cheap_rows:
            return self(x, segments)[last]
        *lower, top = self.layers
        x, at = cache.run(lower, x, segments, self.first), self.first + len(lower)
        qkv, rows = top.project(x), Rows.of(segments, x.device)
        if len(x) <= _LONG * len(segments):
            return top.finish(cache.attend(qkv, at, rows, top.window)[last], x[last])
        cache.attend(qkv, at, rows, window=1)  # the other rows just have to store their KV
        rows = Rows.of([Segment(s.pages, s.text[-1:]) for s in segments], x.device)
        return top.finish(cache.attend(qkv[last], at, rows, top.window), x[last])

    def unroll(
        self,
        samples: Sequence[Sample],
        inputs: Sequence[Tensor],
        depths: int = 1,
        deeper: Callable[[Sample, int, Tensor], Tensor] | None = None,
        rooted: bool = False,
    ) -> list[Tensor]:
        """The outputs that `TrainedDrafter.outputs` asks for.

        `inputs` has each sample's rows of text, up to the one that predicts its last token.
        `deeper` gives a sample's inputs at a depth, from its outputs at the one before. `rooted`
        is as in `UnrolledAttention`.
        """
        layers, rotations = self.layers, self.kv_cache.rotations
        contexts = [
            [UnrolledAttention(self.shape, rotations, layer.window, rooted) for _ in samples]
            for layer in layers
        ]
        firsts = [len(x) - size for x, size in zip(inputs, rows_at(samples, 0), strict=True)]
        outputs = []
        for depth in range(depths):
            sizes = rows_at(samples, depth)
            if depth and deeper:
                shorter = (x[:size] for x, size in zip(inputs, sizes, strict=True))
                inputs = [
                    deeper(sample, depth, x) for sample, x in zip(samples, shorter, strict=True)
                ]
            starts = [first + depth if depth else 0 for first in firsts]
            for layer, own in zip(layers, contexts, strict=True):
                lengths = [len(x) for x in inputs]
                asking = sizes if layer is layers[-1] else lengths
                qkv = layer.project(torch.cat(list(inputs))).split(lengths)
                attended = list(map(UnrolledAttention.step, own, qkv, starts, asking))
                residuals = [x[len(x) - size :] for x, size in zip(inputs, asking, strict=True)]
                joined = layer.finish(torch.cat(attended), torch.cat(residuals))
                inputs = joined.split(asking)
            outputs.append(joined)
        return outputs
