"""Rejected draft tokens as more rows of a training batch.

Online Speculative Decoding (Liu et al., 2023) learns where a draft went wrong. These rows also
learn what the target says after the wrong token. A node is drafted from its *fork*, the last token
of the answer on its path, so its depth is the number of rejected tokens that lead to it.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftloop.drafters.base import Sample
from draftloop.drafters.parts.attention import Heads, Tiles, tiled
from draftloop.drafters.parts.batch import Batch, Chunk, copy_columns, mark_matches
from draftloop.drafters.parts.cpu_bfloat16 import GRAIN, cpu_bfloat16

_CHUNKS = 4


class Level(NamedTuple):
    """The nodes of one depth, in the order of their forks."""

    tokens: Tensor
    parents: Tensor  # in the level above, or among the batch's rows
    forks: Tensor  # rows of the batch
    tiles: Tiles

    def inherited(self, above: Heads) -> Heads:
        """Each node's parent's heads, out of those of the level above."""
        return Heads._make(x.index_select(0, self.parents) for x in above)


class BranchRows(NamedTuple):
    """A row for each node, level after level. The last three fields are as in `Batch`."""

    levels: tuple[Level, ...]
    hidden: Tensor
    counted: Tensor  # [1, nodes]
    chunks: tuple[Chunk, ...]

    def scored(self, batch: Batch) -> Batch:
        """The batch with these rows in place of its own, as far as a head reads it."""
        firsts = batch.firsts[torch.cat([level.forks for level in self.levels])]
        own = {"hidden": self.hidden, "counted": self.counted, "chunks": self.chunks}
        return batch._replace(firsts=firsts, **own)  # type: ignore[arg-type]


def branch_rows(
    batch: Batch,
    samples: Sequence[Sample],
    vocabulary: np.ndarray,
    longest_match: int,
    device: torch.device,
) -> BranchRows | None:
    """The nodes of the samples that `batch` was packed from, down to one past its last depth."""
    grain = GRAIN if cpu_bfloat16(device, batch.hidden.shape[1]) else 1
    counts = np.array([len(x.hidden) - 1 for x in samples])
    starts = len(batch.roots) - counts[::-1].cumsum()[::-1]  # any filler's rows come first
    found = [(x.branches, row) for x, row in zip(samples, starts, strict=True) if x.branches]
    if not found:
        return None
    sizes = np.array([len(own.tokens) for own, _ in found])
    tokens, parents = (np.concatenate([own[at].numpy() for own, _ in found]) for at in (0, 1))
    parents = np.where(parents < 0, -1, parents + (sizes.cumsum() - sizes).repeat(sizes))
    forks = np.concatenate([own.forks.numpy() + row for own, row in found])

    levels, chosen, counted, paths = [], [], [], np.full((len(tokens), len(batch.paths)), -1)
    places, nodes = np.zeros(len(tokens), np.int64), np.flatnonzero(parents < 0)
    for depth in range(len(batch.paths)):
        if not len(nodes):
            break
        paths[nodes] = paths[parents[nodes]] if depth else -1
        paths[nodes, depth] = tokens[nodes]
        fillers, nodes = -len(nodes) % grain, nodes[forks[nodes].argsort(kind="stable")]
        nodes = np.pad(nodes, (0, fillers), "edge")
        above = places[parents[nodes]] if depth else forks[nodes]
        arrays = map(torch.from_numpy, (tokens[nodes], above, forks[nodes]))
        levels.append(Level._make([*arrays, _tiles(batch, forks[nodes], grain)]))
        chosen.append(nodes)
        counted.append(np.arange(len(nodes)) < len(nodes) - fillers)
        places[nodes] = np.arange(len(nodes))
        nodes = np.flatnonzero(np.isin(parents, nodes))

    nodes, chunks = np.concatenate(chosen), []
    cuts = sorted({len(nodes) // grain * n // _CHUNKS * grain for n in range(_CHUNKS + 1)})
    for rows in (slice(*pair) for pair in pairwise(cuts)):
        scored = [vocabulary]
        if longest_match:
            texts = _texts(samples, starts, forks[nodes[rows]], paths[nodes[rows]])
            scored = _copy_candidates(texts, vocabulary, longest_match, max(8, 2 * grain))
        chunks.append(Chunk(rows, *map(torch.from_numpy, scored)))
    hidden = torch.cat([own.hidden for own, _ in found])[nodes]
    real = torch.from_numpy(np.concatenate(counted))
    return BranchRows(tuple(levels), hidden, real[None], tuple(chunks))


def _tiles(batch: Batch, forks: np.ndarray, grain: int) -> Tiles:
    """The tiles of nodes that fork at those rows, which ascend."""
    firsts, roots = batch.firsts.numpy(), batch.roots.numpy()
    ends = roots[np.flatnonzero(np.diff(firsts, append=-1))] + 1  # of each sample's text rows
    owners, lengths = ends.searchsorted(roots[forks], "right"), np.diff(ends, prepend=0)
    tiles = tiled(lengths.tolist(), np.bincount(owners, minlength=len(ends)).tolist(), 1, grain)
    positions = torch.from_numpy(roots[forks] - (ends - lengths)[owners])
    return tiles._replace(roots=positions[tiles.rows])


def _texts(
    samples: Sequence[Sample], starts: np.ndarray, forks: np.ndarray, paths: np.ndarray
) -> np.ndarray:
    """[nodes, longest]: the text that ends in each node, padded with -1."""
    owners = starts.searchsorted(forks, "right") - 1
    shared = np.array([x.prompt_length for x in samples])[owners] + forks - starts[owners] + 1
    width = shared.max() + paths.shape[1]
    whole = np.array([(x.text + [-1] * width)[:width] for x in samples], np.int32)
    texts = np.where(np.arange(width) < shared[:, None], whole[owners], -1)
    np.put_along_axis(texts, shared[:, None] + np.arange(paths.shape[1]), paths, 1)
    return texts


def _copy_candidates(
    texts: np.ndarray, vocabulary: np.ndarray, longest: int, alignment: int
) -> list[np.ndarray]:
    """A chunk's `tokens`, `columns` and `levels`, for rows that have a text each."""
    present = np.bincount(texts.ravel() + 1)[1:] > 0
    tokens, columns = copy_columns(np.flatnonzero(present), vocabulary, alignment)
    lasts, texts = (texts >= 0).sum(1) - 1, np.append(present.cumsum() - 1, -1)[texts]
    levels = np.zeros((len(texts), len(columns) + 1), np.int16)  # the padding has the last column
    np.put_along_axis(levels, texts, 1, 1)
    mark_matches(levels, texts, lasts, longest)
    return [tokens, columns, np.ascontiguousarray(levels[:, :-1])]
