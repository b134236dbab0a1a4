"""Where the rows of a flat batch live in the KV cache, and which keys each may see."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

PAGE_SIZE = 16


def slot(pages: Sequence[int], offset: int) -> int:
    return pages[offset // PAGE_SIZE] * PAGE_SIZE + offset % PAGE_SIZE


def kv_slots(pages: Tensor, owners: Tensor, offsets: Tensor) -> Tensor:
    """`slot` on the device, for those rows of a page table."""
    return pages[owners, offsets // PAGE_SIZE] * PAGE_SIZE + offsets % PAGE_SIZE


@dataclass(frozen=True)
class Segment:
    """One sequence's part of a pass: a run of text, then tree nodes that grow from its end."""

    pages: Sequence[int]
    text: range  # offsets
    branches: Sequence[Sequence[int]] = ()  # per node, the offsets of its ancestors and itself

    @property
    def size(self) -> int:
        """How many rows this sequence adds to the batch."""
        return len(self.text) + len(self.branches)


class RowArrays(NamedTuple):
    """The tensors of `Rows` as NumPy arrays, for CPU kernels."""

    positions: np.ndarray
    slots: np.ndarray
    prefix: np.ndarray
    branch: np.ndarray
    owner: np.ndarray
    pages: np.ndarray


@dataclass(frozen=True)
class Rows:
    """One pass's rows, as int64 tensors on the model's device.

    A sequence stores its keys at consecutive *offsets*, and `pages` maps those to cache slots.
    Accepted text has offset == position. Tree nodes follow it in any order, so a row sees the
    first `prefix` offsets and then its `branch`: its ancestors, oldest first, and itself.
    An image's row may have a `prefix` that ends at a later row of the pass. Its window still
    begins where its position puts it.
    """

    positions: Tensor  # [rows]
    slots: Tensor  # [rows] where the row's own key and value go
    prefix: Tensor  # [rows]
    branch: Tensor  # [rows, depth] offsets, padded with -1
    owner: Tensor  # [rows] index into `pages`
    rank: Tensor  # [rows] how many rows of the same sequence come before it
    pages: Tensor  # [sequences, pages]
    # The rows that take no token, and their inputs.
    embedded: tuple[Tensor, Tensor] | None = field(default=None, kw_only=True)
    # The same rows in other pages, if the layers with a window have their own.
    windowed: "Rows | None" = field(default=None, kw_only=True)
    # Like `pages`: the snapshot to which a recurrent state is copied as each page fills.
    snapshots: Tensor | None = field(default=None, kw_only=True)

    @classmethod
    def of(cls, segments: Sequence[Segment], device: torch.device) -> "Rows":
        table: list[tuple[int, int, int, int]] = []  # position, slot, prefix, owner
        branches: list[Sequence[int]] = []
        for owner, segment in enumerate(segments):
            pages, end = segment.pages, segment.text.stop
            table += [(at, slot(pages, at), at + 1, owner) for at in segment.text]
            table += [(end + len(b) - 1, slot(pages, b[-1]), end, owner) for b in segment.branches]
            branches += [()] * len(segment.text) + list(segment.branches)
        ranks = [rank for segment in segments for rank in range(segment.size)]
        columns = np.vstack([np.array(table).T, ranks]).astype(np.int64, order="C")
        positions, slots, prefix, owners, rank = torch.from_numpy(columns).to(device)
        branch = _padded(branches, device)
        page_table = _padded([segment.pages for segment in segments], device)
        return cls(positions, slots, prefix, branch, owners, rank, page_table)

    @cached_property
    def spans(self) -> list[tuple[int, int, int]]:
        """Each sequence's first row, end row and offsets in use. It reads them from the device."""
        firsts = np.flatnonzero(self.rank.cpu().numpy() == 0)
        used = torch.maximum(self.prefix, self.branch.amax(1) + 1).cpu().numpy()
        ends, lengths = [*firsts[1:].tolist(), len(used)], np.maximum.reduceat(used, firsts)
        return list(zip(firsts.tolist(), ends, lengths.tolist(), strict=True))

    def segments(self) -> list[Segment]:
        """The inverse of `of`, likewise read from the device."""
        positions, branches, segments = self.positions.tolist(), self.branch.tolist(), []
        for first, end, length in self.spans:
            tree = [[at for at in own if at >= 0] for own in branches[first:end] if own[0] >= 0]
            pages = self.pages[self.owner[first], : -(-length // PAGE_SIZE)].tolist()
            text = range(positions[first], positions[end - len(tree) - 1] + 1)
            segments.append(Segment(pages, text, tree))
        return segments

    def slots_of(self, sequence: int) -> Tensor:
        """[offsets]: where one sequence's keys are."""
        first, _, length = self.spans[sequence]
        offsets = torch.arange(length, device=self.pages.device)
        return kv_slots(self.pages, self.owner[first], offsets)

    def visible(self, sequence: int, window: int = 0) -> Tensor:
        """[its rows, offsets]: the keys that each row sees, the last `window` at most."""
        first, end, length = self.spans[sequence]
        offsets = torch.arange(length, device=self.pages.device)
        prefix, branch = self.prefix[first:end, None], self.branch[first:end]
        text = offsets < prefix
        if window:
            oldest = self.positions[first:end, None] + 1 - window
            levels = torch.arange(branch.shape[1], device=branch.device)
            text &= offsets >= oldest
            branch = branch.masked_fill(prefix + levels < oldest, -1)
        return text | (offsets == branch[:, :, None]).any(1)

    @cached_property
    def arrays(self) -> RowArrays:
        tensors = self.positions, self.slots, self.prefix, self.branch, self.owner, self.pages
        return RowArrays(*(tensor.numpy() for tensor in tensors))


def _padded(lists: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    table = np.full((len(lists), max(1, *map(len, lists))), -1, np.int64)
    for row, values in zip(table, lists, strict=True):
        row[: len(values)] = values
    return torch.from_numpy(table).to(device)
