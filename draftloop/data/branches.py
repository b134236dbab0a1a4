"""From verified draft trees to the branches of a training sample."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch

from draftloop.drafters.base import Branches, Drafter, Nodes, Sample
from draftloop.drafters.tree import Budget, Tree
from draftloop.engine.replay import replayed
from draftloop.kernels.rows import Segment
from draftloop.models.cache.pages import new_cache, pages_for
from draftloop.models.target import Target

_ROWS = 512  # of one forward pass


def branches_of(target: Target, answer: Sequence[int], trees: Sequence[Nodes]) -> Branches | None:
    """The nodes of those trees that left the answer, or None if none did."""
    places: dict[tuple[int, ...], int] = {}  # by a node's fork, and its tokens from there
    columns, rows = [], list[int]()
    paths = ((tree.root, path) for tree in trees for path in tree.paths)
    for row, (fork, padded) in enumerate(paths):
        path = [token for token in padded if token >= 0]
        while path and fork + 1 < len(answer) and path[0] == answer[fork + 1]:
            fork, path = fork + 1, path[1:]
        parent = places.get((fork, *path[:-1])) if len(path) > 1 else -1
        new = path and (fork, *path) not in places and 0 <= fork < len(answer) - 1
        if new and parent is not None:
            places[fork, *path] = len(rows)
            columns.append((path[-1], parent, fork))
            rows.append(row)
    if not rows:
        return None
    states = torch.cat([tree.states for tree in trees])[rows]
    hidden = target.head_input(states.to(target.device, target.kernels.dtype))
    tokens, parents, forks = map(torch.tensor, zip(*columns, strict=True))
    return Branches(tokens, parents, forks, hidden.to("cpu", torch.bfloat16))


def why_unverifiable(target: Target) -> str | None:
    """Why `with_own_drafts` cannot verify trees along a finished text, or None if it can."""
    if obstacle := target.obstacle():
        return f"our engine cannot run the target: {obstacle}"
    if not target.source.native:
        return "the target runs on the transformers fallback"
    return "the target has recurrent layers" if target.layout.recurrent else None


def with_own_drafts(
    drafter: Drafter, samples: Iterable[Sample], budget: Budget
) -> Iterator[Sample]:
    """The samples, each with the nodes that the packed `drafter` would have had rejected."""
    for sample in samples:
        steps = replayed(drafter, sample, budget)
        trees = [(length, drafts) for length, tree, _ in steps if (drafts := tree.drafts())]
        answer = sample.text[sample.prompt_length :]
        nodes = _verified(drafter.target, sample, trees) if trees else []
        yield replace(sample, branches=branches_of(drafter.target, answer, nodes))


@torch.no_grad()
def _verified(target: Target, sample: Sample, trees: list[tuple[int, Tree]]) -> list[Nodes]:
    """Run the text, and then the trees, each after that many of its tokens."""
    end = trees[-1][0]
    pages = list(range(pages_for(end + sum(len(tree) for _, tree in trees))))
    runner = target.runner(new_cache(target.shape, target.shape.layers, len(pages), target.kernels))
    for start in range(0, end, _ROWS):
        text = range(start, min(end, start + _ROWS))
        runner.forward(sample.text[text.start : text.stop], [Segment(pages, text)], [0])
    nodes, at_once = [], max(1, _ROWS // max(len(tree) for _, tree in trees))
    for start in range(0, len(trees), at_once):
        group, segments = trees[start : start + at_once], []
        for length, tree in group:  # their KV lies after the whole text's
            offsets = [[end + n for n in tree.path(node)] for node in range(len(tree))]
            segments.append(Segment(pages, range(length, length), offsets))
            end += len(tree)
        tokens = [token for _, tree in group for token in tree.tokens]
        last = runner.forward(tokens, segments, [0]).boundaries[-1].to("cpu", torch.bfloat16)
        states = last.split([len(tree) for _, tree in group])
        for (length, tree), own in zip(group, states, strict=True):
            paths = [[tree.tokens[n] for n in tree.path(node)] for node in range(len(tree))]
            nodes.append(Nodes(length - 1 - sample.prompt_length, paths, own.clone()))
    return nodes
