"""Grows trees of a fixed shape, as EAGLE-2 does: a beam search, whose best nodes are kept."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftloop.drafters.device.copying import Vocabulary
from draftloop.drafters.device.scoring import scorer
from draftloop.drafters.device.texts import Level, Texts
from draftloop.drafters.trained.base import TrainedDrafter


class TreeShape(NamedTuple):
    nodes: int
    depth: int
    width: int  # the nodes of a level that are expanded, at most
    children: int  # of each

    @classmethod
    def of(cls, nodes: int, deepest: int, branches: int | None) -> "TreeShape":
        """The search for a tree of up to `nodes`. 7 nodes go 4 deep, and 31 go 7 deep."""
        usual = nodes if branches == 1 else nodes.bit_length() + (1 if nodes < 15 else 2)
        depth = min(nodes, usual, deepest)
        width = min(nodes, max(round(1.4 * nodes**0.5), math.ceil(nodes / depth)))
        children = min(width, branches or width)
        found = sum(min(width, children**level) * children for level in range(depth))
        return cls(min(nodes, found), depth, min(width, children ** max(1, depth - 1)), children)


def grow(
    drafter: TrainedDrafter, vocabulary: Vocabulary, texts: Texts, shape: TreeShape
) -> tuple[Tensor, Tensor]:
    """Each request's tree, likeliest node first, so that every start of it is a tree too.

    Returns the tokens, [requests, nodes], and each node's path, [requests, nodes, depth]: the nodes
    from below the root down to it, padded with -1.
    """
    requests, children, device = len(texts.slots), shape.children, texts.slots.device
    head = scorer(drafter.head, vocabulary, texts.tokens, shape.depth)
    known, each = drafter.device_roots(texts), torch.arange(requests, device=device)[:, None]
    outputs, above = known[:, 0].contiguous(), torch.ones(requests, 1, 1, device=device)
    # For each node of the level, along its path: the candidate's number, its token and its place.
    trails = torch.zeros(3, requests, 1, 0, dtype=torch.int64, device=device)
    tokens, chances, ancestors = list[Tensor](), list[Tensor](), list[Tensor]()
    found = expanded = 0
    for depth in range(1, shape.depth + 1):
        shares, columns = head.logits(outputs).softmax(1).topk(children)
        # Whatever the weights hold, no child may outrank its parent.
        shares = drafter.confident(shares, outputs).nan_to_num(0.0).clamp(0, 1)
        chances.append((above * shares.view(requests, -1, children)).flatten(1))
        columns = columns.view(requests, -1)
        tokens.append(head.tokens.gather(1, columns))
        ancestors.append(_paths(trails[0], found, children, shape.depth))
        if depth == shape.depth:
            break
        best, at = chances[-1].topk(width := min(shape.width, columns.shape[1]))
        parents, chosen, above = at // children, tokens[-1].gather(1, at), best[:, :, None]
        places = torch.arange(expanded, expanded + width, device=device).expand(requests, -1)
        steps = torch.stack([found + at, chosen, places])[..., None]
        trails = torch.cat([trails[:, each, parents], steps], 3)
        found, expanded = found + columns.shape[1], expanded + width
        head.descend(parents, chosen, columns.gather(1, at))
        inputs = outputs.unflatten(0, (requests, -1))[each, parents].flatten(0, 1)
        outputs = drafter.device_advance(texts, Level(trails[1], trails[2], inputs, known))

    order = torch.cat(chances, 1).argsort(dim=1, descending=True, stable=True)
    kept, ranks = order[:, : shape.nodes], F.pad(order.argsort(1), (0, 1), value=-1)
    paths = ranks[each[:, :, None], torch.cat(ancestors, 1)[each, kept]]
    return torch.cat(tokens, 1).gather(1, kept), paths


def _paths(above: Tensor, first: int, children: int, depth: int) -> Tensor:
    """[requests, candidates, depth]: the paths of a level's candidates, numbered from `first`."""
    requests, width, length = above.shape
    own = torch.arange(first, first + width * children, device=above.device)
    above = above[:, :, None].expand(-1, -1, children, -1).flatten(1, 2)
    paths = torch.cat([above, own.expand(requests, -1)[:, :, None]], 2)
    return F.pad(paths, (0, depth - length - 1), value=-1)
