"""The target's last hidden states at draft nodes, for requests that become training samples."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftloop.drafters.base import Drafter, Nodes
from draftloop.engine.arrays import tensor_of
from draftloop.engine.batch import Batch
from draftloop.engine.request import Request
from draftloop.engine.stream import Stream
from draftloop.engine.verify import Verified

_PER_STEP, _PER_REQUEST = 16, 2048  # nodes. A tree's first ones are connected


class Downloaded(NamedTuple):
    """One pass's nodes, on their way to the host."""

    rows: dict[Request, slice]
    paths: Tensor
    states: Tensor

    def keep(self, request: Request, root: int) -> None:
        """Give a request its own, whose tree grew from that position of its text."""
        if rows := self.rows.get(request):
            paths, states = self.paths[rows].tolist(), self.states[rows].clone()
            request.nodes.append(Nodes(root - request.prompt_length, paths, states))
            request.node_room -= len(paths)


def node_room(drafter: Drafter | None) -> int:
    """How many nodes a request may keep. None, if its drafts can spell other requests' text.

    Such a drafter drafts what it remembers, and forgetting those requests could not reach this
    one's sample.
    """
    return _PER_REQUEST if drafter and not drafter.remembers else 0


def download(batch: Batch, verified: Verified, stream: Stream) -> Downloaded | None:
    own, rows = {}, list[int]()
    for request, root, count in zip(batch.requests, batch.roots, batch.nodes, strict=True):
        if request.record and (count := min(count, _PER_STEP, request.node_room)) > 0:
            own[request] = slice(len(rows), len(rows) + count)
            rows += range(root + 1, root + 1 + count)
    if not rows:
        return None
    chosen = stream.upload(np.array(rows, np.int64))
    paths = tensor_of(verified.drafts).index_select(0, chosen)
    states = verified.boundaries[-1].index_select(0, chosen).to(torch.bfloat16)
    return Downloaded(own, stream.download(paths), stream.download(states))
