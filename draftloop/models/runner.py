"""A pass of the target over one KV cache: the interface, and our own decoder's."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from draftloop.kernels.reference import Matrix
from draftloop.kernels.rows import Rows, Segment
from draftloop.models.graphs import Graphs
from draftloop.models.llama import Llama


class Reading(NamedTuple):
    """Valid until the next pass."""

    logits: Tensor  # [scored, vocab]
    boundaries: Sequence[Tensor]  # layers + 1 of [rows, hidden]


class Runner(Protocol):
    def read(self, tokens: list[int], segments: Sequence[Segment], scored: list[int]) -> Reading:
        """Store every row's KV, and give logits for the `scored` rows, of which there are some."""


class NativeRunner:
    def __init__(self, embedding: Tensor, decoder: Llama, head: Matrix, cache: Tensor) -> None:
        self._embedding, self._decoder, self._head, self._cache = embedding, decoder, head, cache
        self.graphs: Graphs | None = None

    def layers(self, tokens: Tensor, rows: Rows) -> list[Tensor]:
        return self._decoder(self._embedding[tokens].to(self._cache.dtype), self._cache, rows)

    def read(self, tokens: list[int], segments: Sequence[Segment], scored: list[int]) -> Reading:
        device = self._cache.device
        # Copying to a GPU waits for its work to end, so every copy comes before the pass.
        wanted = torch.tensor(scored, device=device)
        if self.graphs and self.graphs.can_run(tokens, segments):
            boundaries = self.graphs.run(tokens, segments)
        else:
            boundaries = self.layers(torch.tensor(tokens, device=device), Rows.of(segments, device))
        return Reading(self._head(self._decoder.norm(boundaries[-1][wanted])), boundaries)
