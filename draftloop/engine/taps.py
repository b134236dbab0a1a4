"""The target's hidden states that drafters read, kept beside the KV, slot for slot.

So a cached prefix can start any drafter with the same taps, and a drafter that is resting costs
nothing: it catches up from here when it is next asked.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from draftloop.engine.batch import Batch
from draftloop.engine.request import Request
from draftloop.engine.stream import Stream
from draftloop.engine.verify import Verified
from draftloop.kernels.reference import Kernels
from draftloop.kernels.rows import PAGE_SIZE

USUAL_TAPS = 4


class TapStore:
    def __init__(self, slots: int, hidden: int, kernels: Kernels, stream: Stream) -> None:
        self._size, self._kernels, self._stream = (USUAL_TAPS, slots, hidden), kernels, stream
        self._blocks: list[Tensor] = []
        self._planes: list[Tensor] = []  # plane k holds, for each slot, its request's k-th tap
        self.make_room(USUAL_TAPS)  # now, so that a first trained drafter does not find it gone

    def make_room(self, taps: int) -> None:
        while len(self._planes) < taps:
            self._blocks.append(self._kernels.zeros(*self._size))
            self._planes += self._blocks[-1].unbind()

    def write(self, batch: Batch, verified: Verified) -> None:
        """Store the hidden states of a pass's rows, and move them as their KV was moved."""
        kinds = {request.taps for request in batch.requests}
        for taps in filter(None, kinds):
            self.make_room(len(taps))
            rows: slice | Tensor = slice(batch.rows)
            if len(kinds) > 1:
                rows = self._stream.upload(batch.rows_of([r.taps == taps for r in batch.requests]))
            slots = verified.kv_slots[rows]
            for plane, tap in zip(self._planes, taps, strict=False):
                plane.index_copy_(0, slots, verified.boundaries[tap][rows].to(plane.dtype))
        if verified.moves:
            self.move(*verified.moves, planes=max(map(len, kinds)))

    def move(self, sources: Tensor, destinations: Tensor, planes: int) -> None:
        for first, block in zip(range(0, planes, USUAL_TAPS), self._blocks, strict=False):
            self._kernels.move(block[: planes - first], sources, destinations)

    def gather(self, kv_slots: Tensor, planes: Sequence[int]) -> Tensor:
        """[slots, planes, hidden]: the hidden states in those slots."""
        return torch.stack([self._planes[plane].index_select(0, kv_slots) for plane in planes], 1)

    def read(self, request: Request, positions: range, taps: Sequence[int]) -> Tensor:
        """A request's stored hidden states, as [positions, taps, hidden]."""
        if not taps:
            return torch.empty(len(positions), 0, 0, device=self._kernels.device)
        pages, within = np.divmod(np.arange(positions.start, positions.stop), PAGE_SIZE)
        slots = np.array(request.pages)[pages] * PAGE_SIZE + within
        return self.gather(self._stream.upload(slots), [request.taps.index(tap) for tap in taps])
