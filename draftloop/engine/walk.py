"""Accept draft tokens from the host, a tree level at a time, for requests that need it there.

A grammar's mask depends on the tokens before it. *Rejection*, where the children were themselves
drawn, judges them first, and draws from what that leaves. Tokens are drawn as on the device.
The rules that are not exact are in `engine.relaxed`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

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
from draftloop.kernels.sampling import Option, SampledRows, Samplers


@dataclass
class Walk:
    """One request's way down a tree that the host knows."""

    request: Request
    tree: Tree
    logits: Tensor | None = None  # [1 + nodes, vocab], if the host needs them
    path: list[int] = field(default_factory=list)  # the accepted nodes
    hidden: Tensor | None = None  # [nodes, hidden]: the last layer's, for a rule or prompt tokens
    approved: Sequence[bool] | None = None  # by node, once a relaxed rule has been asked

    def __post_init__(self) -> None:
        self.root = len(self.request.text) - 1  # its position

    @property
    def node(self) -> int:
        return self.path[-1] if self.path else ROOT

    @property
    def rule(self) -> "AcceptanceRule":
        return self.request.rule or (REJECTION if self.node in self.tree.proposals else MATCH)

    def row(self) -> Tensor:
        """The logits of the token after the last accepted one."""
        assert self.logits is not None
        return self.logits[1 + self.node]

    def prompted(self) -> Tensor | None:
        """The hidden states of the prompt tokens below the last accepted node."""
        return None if self.hidden is None else self.hidden[self.tree.prompts(self.node)]


class Level(NamedTuple):
    """Walks that each need their next token, and what draws it."""

    walks: Sequence[Walk]
    logits: Tensor  # [walks, vocab]
    kernels: Kernels
    samplers: Samplers
    stream: Stream

    def part(self, chosen: list[int]) -> "Level":
        return self._replace(walks=[self.walks[at] for at in chosen], logits=self.logits[chosen])

    def rows(self) -> SampledRows:
        return _rows(self.walks, self.logits.shape[1], self.stream)

    def weights(self) -> Tensor:
        """[walks, vocab]: what each token is drawn from. Greedy counts as temperature 1."""
        requests = (walk.request for walk in self.walks)
        options = np.stack([r.sampling.columns(r.prompt_length) for r in requests])
        options[options[:, Option.TEMPERATURE] == 0, Option.TEMPERATURE] = 1
        return sampling.weights(
            sampling.adjusted(self.logits, self.samplers, self.rows(), options), options
        )


class AcceptanceRule(ABC):
    """Decides the token after each walk's node. A child that holds that token is accepted."""

    @abstractmethod
    def next_tokens(self, level: Level) -> list[int]: ...


class Match(AcceptanceRule):
    """Draws the target's own token, whatever was drafted. `accepted_rows` is its fast path."""

    def next_tokens(self, level: Level) -> list[int]:
        return level.kernels.sample(level.logits, level.samplers, level.rows()).tokens.tolist()


class Rejection(AcceptanceRule):
    """Judges children that were drawn, and draws from the weight that is left."""

    def next_tokens(self, level: Level) -> list[int]:
        chances = level.weights()
        for walk, row in zip(level.walks, chances, strict=True):
            drafts = [walk.tree.tokens[child] for child in walk.tree.children(walk.node)]
            judge(row, walk.tree.proposals[walk.node], drafts, walk.request.draft_noise)
        noise = np.array([walk.request.position_noise() for walk in level.walks])
        return sampling.draw(chances, noise).tolist()


MATCH, REJECTION = Match(), Rejection()


def walk_down(walks: Sequence[Walk], kernels: Kernels, samplers: Samplers, stream: Stream) -> None:
    """Accept or reject each request's draft tokens, and emit its new tokens."""
    while walks:
        logits = torch.stack([walk.row() for walk in walks])
        tokens = _next_tokens(Level(walks, logits, kernels, samplers, stream))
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


def _next_tokens(level: Level) -> list[int]:
    rules, tokens = [walk.rule for walk in level.walks], [0] * len(level.walks)
    for rule in dict.fromkeys(rules):
        theirs = [at for at, own in enumerate(rules) if own is rule]
        for at, token in zip(theirs, rule.next_tokens(level.part(theirs)), strict=True):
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
