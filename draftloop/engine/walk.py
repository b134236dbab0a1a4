"""Accept draft tokens from the host, a tree level at a time, for requests that need it there.

A grammar's mask depends on the tokens before it. *Rejection*, where the children were themselves
drawn, judges them first, and draws from what that leaves. Tokens are drawn as on the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from draftloop.drafters.tree import ROOT, Tree
from draftloop.engine.rejection import judge
from draftloop.engine.request import Request, logprobs_of
from draftloop.engine.slots import padded
from draftloop.engine.stream import Stream
from draftloop.kernels import sampling
from draftloop.kernels.reference import Kernels
from draftloop.kernels.sampling import SampledRows, Samplers


@dataclass
class Walk:
    """One request's way down a tree that the host knows."""

    request: Request
    tree: Tree
    logits: Tensor | None = None  # [1 + nodes, vocab], if the host needs them
    path: list[int] = field(default_factory=list)  # the accepted nodes

    def __post_init__(self) -> None:
        self.root = len(self.request.text) - 1  # its position

    @property
    def node(self) -> int:
        return self.path[-1] if self.path else ROOT

    def row(self) -> Tensor:
        """The logits of the token after the last accepted one."""
        assert self.logits is not None
        return self.logits[1 + self.node]


def walk_down(walks: Sequence[Walk], kernels: Kernels, samplers: Samplers, stream: Stream) -> None:
    """Accept or reject each request's draft tokens, and emit its new tokens."""
    while walks:
        logits = torch.stack([walk.row() for walk in walks])
        tokens = _next_tokens(walks, logits, kernels, samplers, stream)
        if any(walk.request.sampling.logprobs is not None for walk in walks):
            scores = kernels.score(logits, stream.integers(tokens))
            for row, (walk, token) in enumerate(zip(walks, tokens, strict=True)):
                if (count := walk.request.sampling.logprobs) is not None and walk.request.has_room:
                    walk.request.logprobs += logprobs_of(scores, [row], [token], count)
        going_on = []
        for walk, token in zip(walks, tokens, strict=True):
            walk.request.emit(token)
            child = walk.tree.child(walk.node, token)
            if child is not None:
                walk.path.append(child)
                if walk.request.finish_reason is None:
                    going_on.append(walk)
        walks = going_on


def _next_tokens(
    walks: Sequence[Walk], logits: Tensor, kernels: Kernels, samplers: Samplers, stream: Stream
) -> list[int]:
    tokens = [0] * len(walks)
    judged = [at for at, walk in enumerate(walks) if walk.node in walk.tree.proposals]
    if matched := [at for at, walk in enumerate(walks) if walk.node not in walk.tree.proposals]:
        rows = _rows([walks[at] for at in matched], logits.shape[1], stream)
        drawn = kernels.sample(logits[matched], samplers, rows).tokens
        for at, token in zip(matched, drawn.tolist(), strict=True):
            tokens[at] = token
    if judged:
        theirs = [walks[at] for at in judged]
        options = np.stack([w.request.sampling.columns(w.request.prompt_length) for w in theirs])
        rows = _rows(theirs, logits.shape[1], stream)
        chances = sampling.weights(
            sampling.adjusted(logits[judged], samplers, rows, options), options
        )
        for walk, row in zip(theirs, chances, strict=True):
            drafts = [walk.tree.tokens[child] for child in walk.tree.children(walk.node)]
            judge(row, walk.tree.proposals[walk.node], drafts, walk.request.draft_noise)
        noise = np.array([walk.request.position_noise() for walk in theirs])
        for at, token in zip(judged, sampling.draw(chances, noise).tolist(), strict=True):
            tokens[at] = token
    return tokens


def _rows(walks: Sequence[Walk], vocab: int, stream: Stream) -> SampledRows:
    requests, allowed = [walk.request for walk in walks], None
    if any(request.grammar for request in requests):
        masked = torch.from_numpy(np.zeros((len(requests), vocab), np.float32))
        for request, row in zip(requests, masked, strict=True):
            if request.grammar:
                request.grammar.mask(row)
        allowed = stream.upload(masked.numpy() == 0)
    slots, positions = stream.integers(
        [[r.slot for r in requests], [len(r.text) for r in requests]]
    )
    drafts = padded([[*walk.request.text[walk.root + 1 :], -1] for walk in walks])
    return SampledRows(slots, positions, stream.upload(drafts), allowed)
