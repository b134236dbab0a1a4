"""The rows of one forward pass, as integers: each request's text tokens, then its draft tree.

Nothing here depends on how long a text has become, so it is made before the last step is read.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from draftloop.drafters.tree import Tree
from draftloop.engine.arrays import Array
from draftloop.engine.request import Request

Work = Mapping[Request, range]


class Bucket(NamedTuple):
    """The sizes of a pass's tensors."""

    requests: int
    rows: int
    depth: int
    scored: int  # the rows that get logits

    @property
    def size(self) -> int:
        return 3 * self.requests + (8 + self.depth) * self.rows + self.scored


class Inputs(NamedTuple):
    """A batch on the device. A request's *root* is its last text row, from which its tree grows."""

    slots: Array  # [requests]
    texts: Array  # [requests] how many text rows it has
    roots: Array  # [requests] a row, or -1 if the device accepts no token for it
    owner: Array  # [rows] index into the requests
    slot: Array  # [rows]
    sampler: Array  # [rows] the slot whose options it draws with: the spare, if it need not draw
    rank: Array  # [rows] how many rows of its request come before it
    step: Array  # [rows] its offset, beyond the request's cached tokens
    root: Array  # [rows] a node's root, and a text row itself
    draft: Array  # [rows] the token of a node from the host, or -1 for a prompt token
    node: Array  # [rows] its index in a tree that was drafted on the device, or -1
    path: Array  # [rows, depth] the rows from below the root to a host's node, padded with -1
    scored: Array  # [scored] rows

    @classmethod
    def of(cls, flat: Array, bucket: Bucket) -> "Inputs":
        """Views of what `Batch.packed` gave."""
        requests, rows, depth, scored = bucket
        first, last = 3 * requests, bucket.size - scored
        columns = flat[first : first + 8 * rows].reshape(8, rows)
        path = flat[first + 8 * rows : last].reshape(rows, depth)
        return cls._make([*flat[:first].reshape(3, requests), *columns, path, flat[last:]])


class Batch:
    def __init__(
        self, work: Work, trees: Mapping[Request, Tree], nodes: Mapping[Request, int], depth: int
    ) -> None:
        """`trees` come from the host. `nodes` counts those on the device, `depth` deep."""
        self.requests, self.trees, self.on_device = list(work), trees, bool(nodes)
        self.emitting = [r.decoding or text.stop == len(r.text) for r, text in work.items()]
        self.nodes = [nodes.get(r) or len(trees.get(r, ())) for r in work]
        # These need the host between two tokens, so the device accepts nothing for them.
        self.walked = [
            emits and (r.grammar is not None or (r in trees and bool(r.rule or trees[r].proposals)))
            for r, emits in zip(work, self.emitting, strict=True)
        ]
        self._texts = np.array([len(text) for text in work.values()])
        self._sizes = self._texts + self.nodes
        self.firsts = self._sizes.cumsum() - self._sizes  # each request's first row
        self.roots = self.firsts + self._texts - 1
        self.rows = int(self._sizes.sum())
        self._paths = {r: [tree.path(n) for n in range(len(tree))] for r, tree in trees.items()}
        self.depth = max([depth, *(len(p) for paths in self._paths.values() for p in paths)])
        self.prompts: dict[Request, tuple[range, range]] = {}  # positions to score, and their rows
        if self.rows > len(work) + sum(self.nodes) or not all(self.emitting):
            self._find_prompts(work)

    def _find_prompts(self, work: Work) -> None:
        for (request, text), first in zip(work.items(), self.firsts.tolist(), strict=True):
            wanted = request.unscored
            if at := range(max(wanted.start, text.start), min(wanted.stop, text.stop)):
                shift = first - text.start
                self.prompts[request] = at, range(at.start + shift, at.stop + shift)

    def scored(self) -> np.ndarray:
        """The rows that need logits. There is at least one."""
        if self.rows == sum(self.emitting) + sum(self.nodes):
            return np.arange(self.rows)
        wanted = np.arange(self.rows) >= np.where(self.emitting, self.roots, self.rows).repeat(
            self._sizes
        )
        for _, rows in self.prompts.values():
            wanted[rows.start : rows.stop] = True
        return np.flatnonzero(wanted) if wanted.any() else np.zeros(1, np.int64)

    def rows_of(self, chosen: list[bool]) -> np.ndarray:
        """The rows of the chosen requests."""
        return np.flatnonzero(np.repeat(chosen, self._sizes))

    def prompt_tokens(self) -> tuple[list[int], list[Tensor]]:
        """The rows that are drafters' prompt tokens, and the embedding of each."""
        rows, embeddings = [], []
        for request, root in zip(self.requests, self.roots.tolist(), strict=True):
            drafter = request.drafter if request in self.trees else None
            if drafter is not None and (table := drafter.prompt_embeddings) is not None:
                for row, token in enumerate(self.trees[request].tokens, root + 1):
                    if token < 0:
                        rows.append(row)
                        embeddings.append(table[~token])
        return rows, embeddings

    def packed(self, bucket: Bucket, scored: np.ndarray, spare: int) -> np.ndarray:
        """`Inputs` as one array, padded to the bucket with rows of the `spare` slot."""
        flat, count, used = np.empty(bucket.size, np.int64), len(self.requests), self.rows
        first, last = 3 * bucket.requests, bucket.size - bucket.scored
        middle, flat[last:] = first + 8 * bucket.rows, scored
        requests, rows = flat[:first].reshape(3, -1), flat[first:middle].reshape(8, -1)
        path = flat[middle:last].reshape(bucket.rows, bucket.depth)
        if bucket.requests > count:
            requests[:], rows[:], rows[5] = [[spare], [0], [-1]], spare, np.arange(bucket.rows)
            rows[0], rows[3], rows[4], rows[6:] = count, rows[5] - used, 0, -1

        slots = np.array([request.slot for request in self.requests])
        accepts = np.greater(self.emitting, self.walked)
        requests[:, :count] = slots, self._texts, np.where(accepts, self.roots, -1)
        owner, slot, sampler, rank, step, root, draft, node = rows[:, :used]
        row, owner[:] = np.arange(used), np.arange(count).repeat(self._sizes)
        slot[:], below = slots[owner], row - self.roots[owner]
        sampler[:] = np.where(accepts[owner] & (below >= 0), slot, spare)
        rank[:] = step[:] = row - self.firsts[owner]
        node[:] = np.maximum(below, 0) - 1
        root[:] = row - node - 1
        draft[:], path[:] = 0, -1
        if self.trees:
            self._add_trees(draft, node, path)
            sampler[draft < 0], draft[draft < 0] = spare, -1
        return flat

    def _add_trees(self, draft: np.ndarray, node: np.ndarray, path: np.ndarray) -> None:
        for request, root in zip(self.requests, self.roots.tolist(), strict=True):
            if paths := self._paths.get(request):
                rows, depth = slice(root + 1, root + 1 + len(paths)), path.shape[1]
                draft[rows], node[rows] = self.trees[request].tokens, -1
                path[rows] = [[root + 1 + n for n in p] + [-1] * (depth - len(p)) for p in paths]
