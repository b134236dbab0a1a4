"""The target's forward pass over one KV cache: the interface, and the native decoder's runner."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from draftloop.kernels.reference import Matrix
from draftloop.kernels.rows import Rows, Segment
from draftloop.models.decoder import Decoder
from draftloop.models.graphs import Graphs


class ForwardOutput(NamedTuple):
    """A forward pass's logits and hidden states, which are valid until the next one."""

    logits: Tensor  # [scored, vocab]
    boundaries: Sequence[Tensor]  # layers + 1 of [rows, hidden]


class Runner(Protocol):
    def forward(
        self, tokens: list[int], segments: Sequence[Segment], scored: list[int]
    ) -> ForwardOutput:
        """Store every row's KV, and give logits for the `scored` rows, of which there are some."""


class NativeRunner:
    def __init__(self, embedding: Tensor, decoder: Decoder, head: Matrix, cache: Tensor) -> None:
        self._embedding, self._decoder, self._head, self._cache = embedding, decoder, head, cache
        self.graphs: Graphs | None = None

    def layers(self, tokens: Tensor, rows: Rows) -> list[Tensor]:
        return self._decoder(self._embedding[tokens].to(self._cache.dtype), self._cache, rows)

    def forward(
        self, tokens: list[int], segments: Sequence[Segment], scored: list[int]
    ) -> ForwardOutput:
        device = self._cache.device
        # Copying to a GPU waits for its work to end, so every copy comes before the pass.
        wanted = torch.tensor(scored, device=device)
        if self.graphs and self.graphs.can_run(tokens, segments):
            boundaries = self.graphs.run(tokens, segments)
        else:
            boundaries = self.layers(torch.tensor(tokens, device=device), Rows.of(segments, device))
        return ForwardOutput(self._head(self._decoder.norm(boundaries[-1][wanted])), boundaries)
