"""The target's hidden states that drafters read, kept beside the KV, slot for slot.

So a cached prefix can start any drafter with the same taps, and a drafter that is resting costs
nothing: it catches up from here when it is next asked.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from draftloop.engine.request import Request
from draftloop.kernels.reference import Kernels
from draftloop.kernels.rows import slot

USUAL_TAPS = 4


class TapStore:
    def __init__(self, slots: int, hidden: int, kernels: Kernels) -> None:
        self._size, self._kernels = (slots, hidden), kernels
        # Plane k holds, for each slot, its request's k-th tap. The usual ones are taken now, so
        # that a first trained drafter does not find the memory gone.
        self._planes = [kernels.zeros(slots, hidden) for _ in range(USUAL_TAPS)]

    def write(self, rows: Mapping[Request, list[int]], boundaries: Sequence[Tensor]) -> None:
        """Store hidden states from the `rows` of a pass that continue each request's text."""
        moves: dict[tuple[int, ...], list[tuple[int, int]]] = defaultdict(list)
        for request, own in rows.items():
            if request.taps:
                positions = enumerate(own, request.cached)
                moves[request.taps] += [(row, slot(request.pages, at)) for at, row in positions]
        for taps, pairs in moves.items():
            while len(self._planes) < len(taps):
                self._planes.append(self._kernels.zeros(*self._size))
            sources, slots = torch.tensor(pairs, device=self._kernels.device).T
            for plane, tap in zip(self._planes, taps, strict=False):
                plane[slots] = boundaries[tap][sources]

    def read(self, request: Request, positions: range, taps: Sequence[int]) -> Tensor:
        """A request's stored hidden states, as [positions, taps, hidden]."""
        device = self._kernels.device
        if not taps:
            return torch.empty(len(positions), 0, 0, device=device)
        slots = torch.tensor([slot(request.pages, at) for at in positions], device=device)
        return torch.stack([self._planes[request.taps.index(tap)][slots] for tap in taps], 1)
