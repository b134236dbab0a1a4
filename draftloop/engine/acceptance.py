"""Accept draft tokens, a tree level at a time, so penalties and stops see the accepted prefix.

*Match*: draw the target's own token, and go on if a child holds it. The drafts never influence
what is drawn. *Rejection*, where the children were themselves drawn: judge them first, and draw
from what that leaves.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from draftloop.drafters.tree import ROOT, Tree
from draftloop.engine.rejection import judge
from draftloop.engine.request import Request
from draftloop.engine.sampling import adjust, draw, likeliest, score, weights


@dataclass
class Walk:
    request: Request
    tree: Tree
    root_row: int  # in the logits; node n follows at root_row + 1 + n
    path: list[int] = field(default_factory=list)  # the accepted nodes

    def __post_init__(self) -> None:
        self.root = len(self.request.text) - 1  # its position

    @property
    def node(self) -> int:
        return self.path[-1] if self.path else ROOT

    @property
    def row(self) -> int:
        return self.root_row + 1 + self.node


def verify(walks: Sequence[Walk], logits: Tensor) -> None:
    """Accept or reject each request's draft tokens, and emit its new tokens."""
    while walks:
        tokens = _next_tokens(walks, torch.stack([logits[walk.row] for walk in walks]).float())
        _add_logprobs(walks, logits, tokens)
        going_on = []
        for walk, token in zip(walks, tokens, strict=True):
            walk.request.emit(token)
            child = walk.tree.child(walk.node, token)
            if child is not None:
                walk.path.append(child)
                if walk.request.finish_reason is None:
                    going_on.append(walk)
        walks = going_on


def _next_tokens(walks: Sequence[Walk], logits: Tensor) -> list[int]:
    for walk, row in zip(walks, logits, strict=True):
        adjust(row, walk.request)
    sampled = {row: walk for row, walk in enumerate(walks) if not walk.request.sampling.greedy}
    tokens = likeliest(logits)
    if sampled:
        chances = weights(logits[list(sampled)], [w.request.sampling for w in sampled.values()])
        for walk, row in zip(sampled.values(), chances, strict=True):
            if (proposal := walk.tree.proposals.get(walk.node)) is not None:
                drafts = [walk.tree.tokens[child] for child in walk.tree.children(walk.node)]
                judge(row, proposal, drafts, walk.request.draft_noise)
        drawn = draw(chances, [walk.request.position_noise() for walk in sampled.values()])
        for at, token in zip(sampled, drawn, strict=True):
            tokens[at] = token
    return tokens


def _add_logprobs(walks: Sequence[Walk], logits: Tensor, tokens: list[int]) -> None:
    asking = [
        (walk, token, count)
        for walk, token in zip(walks, tokens, strict=True)
        if (count := walk.request.sampling.logprobs) is not None and walk.request.has_room
    ]
    if asking:
        those, theirs, counts = zip(*asking, strict=True)
        entries = score(logits[[walk.row for walk in those]], theirs, counts)
        for walk, entry in zip(those, entries, strict=True):
            walk.request.logprobs.append(entry)
