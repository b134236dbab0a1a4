"""Drafting for a model whose output at a node depends only on the tokens of its path.

Such a model can run a node before its search asks for it, and keep the result for later steps. A
search expands the *known* nodes first, and takes a forward pass only when it has none left.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftloop.drafters.parts.tree_policy import Growth, Search, State
from draftloop.drafters.tree import Budget, Tree

_RECENT = 16  # new tokens that can wait for the first pass of the next search
_AHEAD = Budget(64, floor=0.01)  # the search that runs while the target verifies
_AHEAD_ROWS = 8  # of one of its passes, which the next step may have to wait for

Path = tuple[int, ...]  # the tokens from the text's end to a node


class Known(NamedTuple):
    output: Tensor
    branch: list[int]  # the offsets of the draft KV of its ancestors and itself


@dataclass
class PathState(State):
    stored: int = 0  # positions of the text that have their draft KV
    known: dict[Path, Known] = field(default_factory=dict)  # parents first, from the root's `()`


@dataclass
class PathSearch(Search):
    state: PathState


def observe(model: Any, states: Sequence[PathState], texts: Sequence[list[int]]) -> None:
    """Move on to longer texts. Only those that are far ahead of their draft KV take a pass."""
    cache = model.kv_cache
    for state, text in zip(states, texts, strict=True):
        _move_root(cache, state, tuple(text[len(state.text) :]))
        state.text = np.array(text)
    if far := [state for state in states if len(state.text) - state.stored > _RECENT]:
        segments = [cache.text(state, range(state.stored, len(state.text))) for state in far]
        rows = model.embed([token for s in far for token in s.text[s.stored :].tolist()])
        for state, output in zip(far, model.backbone.prefill(rows, segments), strict=True):
            state.stored, state.known = len(state.text), {(): Known(output, [])}


def _move_root(cache: Any, state: PathState, accepted: Path) -> None:
    """Keep the draft KV of the accepted nodes, and all that is known below the last of them."""
    known, end = state.known, len(state.text)
    if not known:
        return
    reached = next(accepted[:n] for n in range(len(accepted), -1, -1) if accepted[:n] in known)
    depth = len(reached)
    below = [path for path in known if reached == accepted == path[:depth]]
    sources = known[reached].branch + [known[path].branch[-1] for path in below[1:]]
    cache.move(state, sources, range(end, end + len(sources)))
    moved = dict(zip(sources, count(end)))
    state.stored, state.known = end + depth, {}
    for path in below:
        output, branch = known[path]
        state.known[path[depth:]] = Known(output, [moved[at] for at in branch[depth:]])


def run(model: Any, wanted: Iterable[tuple[PathState, Iterable[Path]]]) -> None:
    """One pass over the new tokens, and those of the paths that are not known. Parents go first."""
    tokens, segments, rows = list[int](), [], []
    for state, paths in wanted:
        text, free = range(state.stored, len(state.text)), len(state.text)
        branches: dict[Path, list[int]] = {(): []}
        branches |= {path: known.branch for path, known in state.known.items()}
        if not (new := [path for path in paths if path not in branches]) and not text:
            continue
        for path in new:
            branches[path] = [*branches[path[:-1]], free + len(branches) - 1]
        segments.append(model.kv_cache.nodes(state, text, [branches[path] for path in new]))
        tokens += state.text[state.stored :].tolist() + [path[-1] for path in new]
        ran = [(), *new] if text else new  # the text's last row is the root
        for at, path in enumerate(ran, len(tokens) - len(ran)):
            rows.append((state, path, branches[path], at))
    if segments:
        outputs = model.backbone(model.embed(tokens), segments)
        for state, path, branch, at in rows:
            state.stored, state.known[path] = len(state.text), Known(outputs[at], branch)


def grow(
    model: Any, states: Sequence[PathState], budgets: Sequence[Budget], hints: Sequence[Tree] = ()
) -> list[Tree]:
    """One tree per request. The nodes of its tree in `hints` join the first pass."""
    policy = model.tree_policy
    searches = [
        PathSearch(state, Growth(budget, policy.min_gain, policy.temperature, policy.depth), {})
        for state, budget in zip(states, budgets, strict=True)
    ]
    hinted = [_paths(tree, range(len(tree))) for tree in hints] or [[]] * len(states)
    run(model, [(s, paths) for s, paths in zip(states, hinted, strict=True) if not s.known])
    drawn = any(budget.draw for budget in budgets)
    while stuck := _expand_known(model, searches, drawn):
        run(model, [(search.state, _frontier(search)) for search in stuck])
    return [search.growth.result() for search in searches]


def grow_ahead(model: Any, states: Sequence[PathState]) -> Iterator[None]:
    """Run the likeliest nodes beyond the last trees, and pause before each pass."""
    searches = [
        PathSearch(state, Growth(_AHEAD, 0.0, depth=model.context - len(state.text)), {})
        for state in states
        if len(state.text) + 1 < model.context
    ]
    while stuck := _expand_known(model, searches, drawn=False):
        yield
        rows = max(1, _AHEAD_ROWS // len(stuck))
        run(model, [(search.state, _frontier(search)[:rows]) for search in stuck[:_AHEAD_ROWS]])
        yield


def _expand_known(model: Any, searches: Sequence[PathSearch], drawn: bool) -> list[PathSearch]:
    """Expand nodes while any are known. Returns the searches that need a pass to go on.

    A `drawn` frontier goes whole or not at all: a node's fate must not depend on its token.
    """
    while True:
        ready, outputs = [], []
        for search in searches:
            known, nodes = search.state.known, search.growth.frontier
            found = {
                n: known[p] for n, p in zip(nodes, _frontier(search), strict=True) if p in known
            }
            if found and (not drawn or len(found) == len(nodes)):
                search.growth.frontier = list(found)
                ready.append(search)
                outputs += [each.output for each in found.values()]
        if not ready:
            return [search for search in searches if search.growth.frontier]
        shortlists = list(model.head.likeliest(ready, torch.stack(outputs)))
        for search, (tokens, shares) in zip(ready, shortlists, strict=True):
            search.growth.extend(tokens.tolist(), shares.tolist())


def _frontier(search: Search) -> list[Path]:
    return _paths(search.growth.tree, search.growth.frontier)


def _paths(tree: Tree, nodes: Iterable[int]) -> list[Path]:
    return [tuple(tree.tokens[n] for n in tree.path(node)) for node in nodes]
