"""Drafts on the device, for requests whose lengths the host does not know yet.

So every position here is counted back from a text's end. Taking one in twice does no harm.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from draftloop.drafters.device.copying import COPY_WINDOW
from draftloop.drafters.device.growth import TreeShape, grow
from draftloop.drafters.device.texts import LEAST_WINDOW, Positions, Texts, text_rows
from draftloop.drafters.parts.backbone import DraftKVCache
from draftloop.engine.budget.buckets import SIZES, request_bucket
from draftloop.engine.config import EngineConfig
from draftloop.engine.graphs import Recorder
from draftloop.engine.request import Request
from draftloop.engine.slots import PageTable, RequestSlots
from draftloop.engine.stream import Stream
from draftloop.engine.taps import TapStore
from draftloop.engine.verify import DEEPEST, DeviceTrees
from draftloop.engine.weight_slots import WeightSlot, WeightSlots
from draftloop.errors import describe
from draftloop.kernels.rows import PAGE_SIZE, kv_slots
from draftloop.models.cache.pages import SPARE_PAGE, pages_for

log = logging.getLogger(__name__)

_BEYOND = 512  # offsets of draft KV after the longest text, for a tree's nodes
_MOST_ROWS = 4096  # of one pass that catches up


class DeviceDrafting:
    def __init__(
        self, slots: RequestSlots, taps: TapStore, stream: Stream, config: EngineConfig, pages: int
    ) -> None:
        """`pages` is the size of the target's KV cache."""
        self._slots, self._taps, self._stream, self._branches = slots, taps, stream, config.branches
        size, reach = (slots.spare + 1, config.budget or SIZES[-1]), slots.context + _BEYOND
        table = partial(torch.zeros, dtype=torch.int64, device=stream.device)
        self.trees = DeviceTrees(table(size), table(*size, DEEPEST))
        self.pages = PageTable(slots.spare + 1, reach, SPARE_PAGE, stream)
        self.weights = WeightSlots(partial(_draft_pages, pages, slots.spare, slots.context), stream)
        self.record: Recorder | None = None
        self.failure: str | None = None  # why its graphs were switched off

    def join(self, request: Request) -> None:
        if request.drafter is not None:
            request.weight_slot = self.weights.acquire(request.drafter)
            request.unobserved = request.cached

    def leave(self, request: Request) -> None:
        if slot := request.weight_slot:
            slot.users, request.weight_slot = slot.users - 1, None
            if slot.kv:
                slot.kv.pool.release(request.draft_pages)

    def shape(self, slot: WeightSlot, nodes: int) -> TreeShape:
        deepest = min(DEEPEST, slot.drafter.tree_policy.depth or DEEPEST)
        branches = min(self._branches or nodes, len(slot.vocabulary.tokens))
        return TreeShape.of(nodes, deepest, branches)

    def reserve(self, requests: Sequence[Request], shape: TreeShape) -> list[Request]:
        """Those of one slot's requests for which there is room to draft. They keep their pages."""
        slot = requests[0].weight_slot
        beyond = max(shape.width * shape.depth, (slot.drafter.tree_policy.depth or 0) + 1)
        longest = min(slot.drafter.context - shape.depth, self._slots.context + _BEYOND - beyond)
        roomy = []
        for request in requests:
            length, pages = len(request.text) + request.ahead, request.draft_pages
            if slot.kv and slot.kv.lookback:  # the text's true end is no earlier than the host's
                oldest = len(request.text) - 1 - slot.kv.lookback
                slot.kv.pool.slide(pages, oldest, oldest)
                request.unobserved = min(request.unobserved, slot.kv.lookback)
            held = slot.kv is None or length + beyond <= len(pages) * PAGE_SIZE
            if length <= longest and (held or slot.kv.pool.extend(pages, length + beyond)):
                roomy.append(request)
        return roomy

    def catch_up(self, requests: Sequence[Request], shape: TreeShape) -> None:
        """Store the draft KV that is missing further back than `draft` goes."""
        slot = requests[0].weight_slot
        if slot.kv is None:
            return
        self.pages.update([r.slot for r in requests], [r.draft_pages for r in requests])
        span = _span(slot, shape)
        for taps in {request.taps for request in requests if request.unobserved > span}:
            behind = [r for r in requests if r.unobserved > span and r.taps == taps]
            backs = [np.arange(min(r.unobserved, len(r.text) + r.ahead), span, -1) for r in behind]
            owners = np.repeat([r.slot for r in behind], [len(back) for back in backs])
            whole = np.stack([owners, np.concatenate(backs)])
            for first in range(0, len(owners), _MOST_ROWS):
                part = whole[:, first : first + _MOST_ROWS]
                rows = np.arange(part.shape[1])
                ranks = rows - np.maximum.accumulate(rows * (part[0] != np.roll(part[0], 1)))
                columns = self._stream.upload(np.vstack([part, ranks]))
                slot.drafter.absorb(self._positions(slot, taps, *columns))

    def draft(self, requests: Sequence[Request], shape: TreeShape) -> bool:
        """Leave the requests' trees in `trees`. Returns False if that took a capture."""
        slot, replayed = requests[0].weight_slot, True
        by_taps: dict[tuple[int, ...], list[int]] = {}  # a request that records has more taps
        for request in requests:
            by_taps.setdefault(request.taps, []).append(request.slot)
            request.unobserved = 0
        for taps, numbers in by_taps.items():
            size = request_bucket(len(numbers))
            batch = self._stream.integers(numbers + [self._slots.spare] * (size - len(numbers)))
            key = size, shape, tuple(map(taps.index, slot.drafter.taps))
            if graph := slot.graphs.get(key):
                graph(batch)
            else:
                replayed = False
                run = partial(self._grow, slot, taps, shape)
                try:
                    slot.graphs[key] = self._captured(run, batch)
                except torch.OutOfMemoryError:  # the next step tries again
                    run(batch)
        return replayed

    def _captured(self, run: Callable[[Tensor], None], batch: Tensor) -> Callable[[Tensor], None]:
        """Run once. Returns a graph that gives the same trees, or else `run` itself."""
        run(batch)
        if self.record is None:
            return run
        buffer, real = batch.clone(), batch[batch != self._slots.spare]
        expected = [table[real] for table in self.trees]
        try:
            replay = self.record(partial(run, buffer))
            self.trees.tokens[real, 0] = -1
            replay()
            if not all(torch.equal(x[real], y) for x, y in zip(self.trees, expected, strict=True)):
                raise ValueError("a graph's trees differ from those of an eager pass")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.record, self.failure = None, describe(error)
            log.warning("CUDA graphs are off for drafting. %s", self.failure)
            run(batch)
            return run

        def graph(batch: Tensor) -> None:
            buffer.copy_(batch)
            replay()

        return graph

    def _grow(
        self, slot: WeightSlot, taps: tuple[int, ...], shape: TreeShape, batch: Tensor
    ) -> None:
        slots, span, device = self._slots, _span(slot, shape), batch.device
        ends, owners = slots.cached[batch], batch[:, None]
        ranks = torch.arange(span, device=device).repeat(len(batch))
        each = owners.expand(-1, span).contiguous().flatten()
        newest = self._positions(slot, taps, each, span - ranks, ranks)
        copies = slot.drafter.head.longest_match
        window = max(LEAST_WINDOW, min(COPY_WINDOW, slots.context) if copies else 0)
        at = ends[:, None] + torch.arange(1 - window, 1, device=device)
        text = slots.text[owners, at.clamp(min=0)].where(at >= 0, -1)
        texts = Texts(batch, ends, self.pages.tensor, text, newest)
        tokens, paths = grow(slot.drafter, slot.vocabulary, texts, shape)
        self.trees.tokens[batch, : shape.nodes] = tokens
        self.trees.paths[batch, : shape.nodes] = F.pad(paths, (0, DEEPEST - shape.depth), value=-1)

    def _positions(
        self, slot: WeightSlot, taps: tuple[int, ...], owners: Tensor, backs: Tensor, ranks: Tensor
    ) -> Positions:
        """The positions that far before the requests' roots, or else their texts' first."""
        slots = self._slots
        at = (slots.cached[owners] - backs).clamp(min=0)
        planes = [taps.index(tap) for tap in slot.drafter.taps]
        hidden = self._taps.gather(kv_slots(slots.pages.tensor, owners, at), planes)
        rows = text_rows(self.pages.tensor, owners, at, ranks)
        return Positions(slots.text[owners, at + 1], hidden, rows)


def _draft_pages(pages: int, requests: int, context: int, cache: DraftKVCache) -> int:
    """The target's `pages` shared among the layers, but no more than a full batch's windows."""
    shared = max(pages_for(context + _BEYOND), pages // len(cache.tensor))
    return min(shared, requests * pages_for(cache.lookback + _BEYOND)) if cache.lookback else shared


def _span(slot: WeightSlot, shape: TreeShape) -> int:
    """How many of the newest positions a graph takes in: all that its last trees could add."""
    return shape.depth + 1 if slot.kv else 1
