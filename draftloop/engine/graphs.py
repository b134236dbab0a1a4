"""CUDA graphs of the target's part of a step, one for each bucket of rows.

A graph reads its batch from a fixed buffer, and all else from the request slots. It holds nothing
of a drafter's, not even which taps are wanted, so a swap never makes it stale.
"""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from draftloop.drafters.tree import ROOT, Tree
from draftloop.engine.batch import Batch, Bucket, Inputs
from draftloop.engine.options import Sampling
from draftloop.engine.request import Request
from draftloop.engine.slots import RequestSlots
from draftloop.engine.stream import Stream
from draftloop.engine.verify import DEEPEST, Verified
from draftloop.kernels.choose import relative_error, rounding

ROW_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024)

T = TypeVar("T")


class Recorder(Protocol):
    """Turns a function into a replay of its launches."""

    def __call__(self, function: Callable[[], T]) -> Callable[[], T]: ...


class Eager:
    """A recorder for any device, whose replays just call the function again."""

    def __call__(self, function: Callable[[], T]) -> Callable[[], T]:
        return function


class CudaGraphs:
    """A recorder whose graphs share their scratch memory, so a replay spoils others' outputs."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()

    def __call__(self, function: Callable[[], T]) -> Callable[[], T]:
        function()  # nothing may compile during a capture
        graph = torch.cuda.CUDAGraph()
        with ExitStack() as restore:
            # A capture that fails does not give the stream back. Freeing a graph would fail one.
            restore.enter_context(torch.cuda.stream(torch.cuda.current_stream()))
            if gc.isenabled():
                gc.disable()
                restore.callback(gc.enable)
            with torch.cuda.graph(graph, self._memory, capture_error_mode="thread_local"):
                outputs = function()

        def replay() -> T:
            graph.replay()
            return outputs

        return replay


def row_counts(max_requests: int) -> list[int]:
    """The buckets that a batch of that size gets. Each keeps its logits and hidden states."""
    return [count for count in ROW_COUNTS if count <= max(256, 8 * max_requests)]


class VerifyGraphs:
    def __init__(
        self,
        verify: Callable[[Inputs], Verified],
        slots: RequestSlots,
        stream: Stream,
        record: Recorder,
    ) -> None:
        self._verify, self._slots, self._stream = verify, slots, stream
        self._buckets = [
            Bucket(min(rows, slots.spare) + 1, rows, DEEPEST, rows)
            for rows in row_counts(slots.spare)
        ]
        self._buffers: dict[Bucket, Tensor] = {}
        self._replays: dict[Bucket, Callable[[], Verified]] = {}
        # The largest goes first, so that the others fit into its scratch memory.
        for bucket in reversed(self._buckets):
            buffer = self._buffers[bucket] = self._probe(bucket, 1)
            self._replays[bucket] = record(partial(verify, Inputs.of(buffer, bucket)))

    def bucket(self, rows: int, depth: int = 0) -> Bucket | None:
        fitting = (bucket for bucket in self._buckets if bucket.rows >= rows)
        return next(fitting, None) if depth <= DEEPEST else None

    def run(self, bucket: Bucket, packed: Tensor) -> Verified:
        self._buffers[bucket].copy_(packed)
        return self._replays[bucket]()

    def compare(self) -> None:
        """Raise unless each graph gives what an eager pass gives, on a batch that it has not seen.

        No request may be running.
        """
        for bucket in self._buckets:
            found = self.run(bucket, self._probe(bucket, 2))
            logits, emitted = found.logits.clone(), found.emitted.clone()
            expected = self._verify(Inputs.of(self._probe(bucket, 2), bucket))
            close = relative_error(logits, expected.logits) <= rounding(logits.dtype)
            if not (close and torch.equal(emitted, expected.emitted)):
                raise ValueError(f"the graph of {bucket.rows} rows differs from an eager pass")

    def _probe(self, bucket: Bucket, token: int) -> Tensor:
        """A batch of one short request in the spare page. Its first token is the padding's."""
        request = Request([0] + [token] * token, Sampling(), None, 8, frozenset(), str)
        request.cached, nodes = token, min(bucket.rows - 1, token)
        tree = Tree([*range(nodes)], [*range(ROOT, nodes - 1)], [1.0] * nodes)
        self._slots.join(request)
        self._slots.pages.update([request.slot], [[self._slots.pages.spare_page]])
        batch = Batch({request: range(token, token + 1)}, {request: tree}, {}, 0)
        packed = batch.packed(bucket, np.arange(bucket.rows), self._slots.spare)
        self._slots.leave(request)
        return self._stream.upload(packed)
