"""The target's forward pass over one KV cache: the interface, and the native decoder's runner."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from draftloop.kernels.reference import Matrix
from draftloop.kernels.rows import Rows, Segment
from draftloop.models.cache.states import StatePass, States
from draftloop.models.decoder import Decoder


class ForwardOutput(NamedTuple):
    """A forward pass's logits and hidden states, which are valid until the next one."""

    logits: Tensor  # [scored, vocab]
    boundaries: Sequence[Tensor]  # layers + 1 of [rows, hidden]
    states: StatePass | None = None  # of recurrent layers, for committing the accepted nodes


class Runner(Protocol):
    """Both methods store every row's KV, and give logits for the `scored` rows, at least one."""

    def forward(
        self, tokens: list[int], segments: Sequence[Segment], scored: list[int]
    ) -> ForwardOutput:
        """A pass that the host describes."""

    def run(self, tokens: Tensor, rows: Rows, scored: Tensor) -> ForwardOutput:
        """A pass that is described on the device. `scored` ascends."""


class NativeRunner:
    def __init__(
        self,
        embedding: Tensor,
        decoder: Decoder,
        head: Matrix,
        cache: Tensor,
        windowed: Tensor | None,
        states: States | None,
    ) -> None:
        self._embedding, self._decoder, self._head, self._cache = embedding, decoder, head, cache
        self._windowed, self._states = windowed, states

    def forward(
        self, tokens: list[int], segments: Sequence[Segment], scored: list[int]
    ) -> ForwardOutput:
        device = self._cache.device
        ids, wanted = torch.tensor(tokens, device=device), torch.tensor(scored, device=device)
        return self.run(ids, Rows.of(segments, device), wanted)

    def run(self, tokens: Tensor, rows: Rows, scored: Tensor) -> ForwardOutput:
        x = self._embedding.index_select(0, tokens).to(self._cache.dtype)
        states = self._states.begin(rows) if self._states else None
        last = (boundaries := self._decoder(x, self._cache, rows, self._windowed, states))[-1]
        if scored.shape != tokens.shape:
            last = last.index_select(0, scored)
        return ForwardOutput(self._head(self._decoder.norm(last)), boundaries, states)
