"""A backbone of decoder layers, run over a draft KV cache or unrolled for training."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from draftloop.drafters.parts.attention import Heads, attend, rotated
from draftloop.drafters.parts.batch import Batch
from draftloop.drafters.parts.tree_policy import Search, State
from draftloop.kernels.rows import Rows, Segment, slot
from draftloop.models.cache.pages import DraftPool, new_cache
from draftloop.models.layers.block import Block
from draftloop.models.layers.shape import Shape

_LONG = 16  # new rows per request


class DraftKVCache(Block):
    """The keys and values of a drafter's own layers, in pages, and attention over them.

    It doubles when it is full, since a drafter's few layers cost little. If every layer has a
    window, a request holds only the pages within it, however long its text is.
    """

    rotations: Tensor

    def __init__(self, shape: Shape, windows: Sequence[int], positions: int) -> None:
        """`windows` has one for each layer."""
        super().__init__()
        self.shape, self.pool = shape, DraftPool()
        self.window = max(windows, default=0) if all(windows) else 0
        # The newest positions of a text, on which alone its drafts depend. 0 is all.
        self.lookback = sum(windows) if self.window else 0
        self.tensor = torch.empty(len(windows), 2, shape.kv_heads, 0, shape.head_dim)
        self.register_buffer("rotations", shape.rotary.table(positions), persistent=False)

    def _extend(self, pages: list[int], tokens: int) -> None:
        while not self.pool.extend(pages, tokens):
            size = max(32, 2 * self.pool.size)
            larger = new_cache(self.shape, len(self.tensor), size + 1, self.kernels)
            larger[:, :, :, : self.tensor.shape[3]] = self.tensor
            self.tensor = larger
            self.pool.enlarge(size)  # last, so that no page lies beyond a failed allocation

    def text(self, state: State, rows: range) -> Segment:
        """Rows for those positions of the request's text."""
        if self.window:
            self.pool.slide(state.pages, rows.start - self.window, rows.start)
        self._extend(state.pages, rows.stop)
        return Segment(state.pages, rows)

    def frontier(self, search: Search, end: int) -> Segment:
        """Rows for the nodes that grow next, after `end` rows of text."""
        tree, nodes, branches = search.growth.tree, search.growth.frontier, search.branches
        for node in nodes:
            branches[node] = [*branches[tree.parents[node]], end + len(branches) - 1]
        self._extend(search.state.pages, branches[nodes[-1]][-1] + 1)
        return Segment(search.state.pages, range(end, end), [branches[node] for node in nodes])

    def nodes(self, state: State, rows: range, branches: Sequence[Sequence[int]]) -> Segment:
        """Rows for those positions of the text, and then for nodes, whose offsets ascend."""
        self.text(state, rows)
        if branches:
            self._extend(state.pages, branches[-1][-1] + 1)
        return Segment(state.pages, rows, branches)

    def move(self, state: State, sources: Sequence[int], destinations: Sequence[int]) -> None:
        """Copy the KV at some of a request's offsets to others."""
        if list(sources) != list(destinations):
            before, after = ([slot(state.pages, at) for at in x] for x in (sources, destinations))
            self.tensor[:, :, :, after] = self.tensor[:, :, :, before]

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
        self, layers: Sequence[Any], x: Tensor, segments: list[Segment] | Rows, first: int = 0
    ) -> Tensor:
        """A forward pass of `layers`, the first of which has the cache's layer `first`."""
        rows = Rows.of(segments, x.device) if layers and isinstance(segments, list) else segments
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
    )


class Backbone(Block):
    def __init__(self, shape: Shape, layers: Iterable[Any], positions: int, first: int = 0) -> None:
        """The cache has room for `first` more layers below these, which the caller runs."""
        super().__init__()
        self.shape, self.first = shape, first
        self.layers: Any = nn.ModuleList(layers)
        windows: list[Any] = [0] * first + [layer.window for layer in self.layers]
        self.kv_cache = DraftKVCache(shape, windows, positions)

    def forward(self, x: Tensor, segments: list[Segment] | Rows) -> Tensor:
        return self.kv_cache.run(self.layers, x, segments, self.first)

    def store(self, x: Tensor, rows: Rows) -> None:
        """As much of a forward pass as it takes to store the rows' KV."""
        *lower, top = self.layers
        x = self.kv_cache.run(lower, x, rows, self.first)
        self.kv_cache.attend(top.project(x), self.first + len(lower), rows, window=1)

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
        batch: Batch,
        x: Tensor,
        deeper: Callable[[int, Tensor], Tensor] | None = None,
        rooted: bool = False,
        branched: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> list[Tensor]:
        """The outputs that `TrainedDrafter.outputs` asks for, given the inputs of the text rows.

        `deeper` gives the inputs at a depth, from the outputs at the one before. With `rooted`, a
        window ends at a row's root, and so the row sees its whole path. `branched` gives the inputs
        of the batch's branches, from their tokens and their parents' outputs.
        """
        rotations, texts = self.kv_cache.rotations, []
        rotation = rotations[batch.positions]
        for layer in self.layers:
            texts.append(text := rotated(layer.project(x), self.shape, rotation))
            queries, tiles = text.queries, batch.text_tiles
            if layer is self.layers[-1]:  # no layer above needs the other rows
                queries, x = (y.index_select(0, batch.roots) for y in (queries, x))
                tiles = batch.tiles
            assert tiles
            x = layer.finish(attend(queries[:, None], text, [], tiles, layer.window), x)

        def drafted(x: Tensor, positions: Tensor, paths: list[list[Heads]], tiles: Any) -> Tensor:
            # Only a draft past the end of its text can lie past the table, and it is not scored.
            rotation = rotations[positions.clamp(max=len(rotations) - 1)]
            for layer, text, path in zip(self.layers, texts, paths, strict=True):
                path.append(rotated(layer.project(x), self.shape, rotation))
                queries = path[-1].queries[:, None]
                x = layer.finish(attend(queries, text, path, tiles, layer.window, rooted), x)
            return x

        outputs, roots = [x], batch.positions[batch.roots]
        paths: list[list[Heads]] = [[] for _ in texts]
        for depth in range(1, len(batch.paths)):
            assert deeper
            outputs.append(x := drafted(deeper(depth, x), roots + depth, paths, batch.tiles))
        if batch.branches:
            assert branched
            x, paths, nodes = outputs[0], [[] for _ in texts], []
            for depth, level in enumerate(batch.branches.levels, 1):
                paths = [list(map(level.inherited, path)) for path in paths]
                x = branched(level.tokens, x.index_select(0, level.parents))
                nodes.append(x := drafted(x, roots[level.forks] + depth, paths, level.tiles))
            outputs.append(torch.cat(nodes))
        return outputs
