"""The logits that training computes, which the product never holds all at once."""

import torch

from draftloop.drafters.parts.head_loss import ChunkHead
from draftloop.drafters.parts.vocabulary import IMPOSSIBLE


@torch.no_grad()
def outputs_of(drafter, *samples):
    """By depth, the last sample's outputs, without those for which its answer has no token."""
    rows = len(samples[-1].hidden) - 1
    outputs = drafter.outputs(drafter.prepare(samples))
    return [x[-rows:][: rows - depth] for depth, x in enumerate(outputs)]


@torch.no_grad()
def logits_of(drafter, *samples):
    """By depth, the logits of `outputs_of`, with a column for each of the target's tokens."""
    batch, rows = drafter.prepare(samples), len(samples[-1].hidden) - 1
    outputs = torch.stack([x.roll(depth, 0) for depth, x in enumerate(drafter.outputs(batch))])
    hidden, weights, bonuses, table = drafter.head.inputs(outputs)
    logits = torch.full((*hidden.shape[:2], drafter.target.shape.vocab), IMPOSSIBLE)
    for chunk in batch.chunks:
        head = ChunkHead(chunk, len(drafter.vocabulary), table, torch.float32)
        for depth in range(len(hidden)):
            at, weight = (depth, chunk.rows), weights[depth % len(weights)]
            own = None if bonuses is None else bonuses[at]
            found = head.logits(hidden[at] @ weight.T, hidden[at], own)
            logits[at].scatter_reduce_(1, chunk.tokens.expand_as(found), found, "amax")
    return [x[-rows:][depth:] for depth, x in enumerate(logits)]
