"""Where the rows of a flat batch live in the KV cache, and which keys each may see."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

PAGE_SIZE = 16


def slot(pages: Sequence[int], offset: int) -> int:
    return pages[offset // PAGE_SIZE] * PAGE_SIZE + offset % PAGE_SIZE


@dataclass(frozen=True)
class Segment:
    """One sequence's part of a pass: a run of text, then tree nodes that grow from its end."""

    pages: Sequence[int]
    text: range  # offsets
    branches: Sequence[Sequence[int]] = ()  # per node, the offsets of its ancestors and itself


@dataclass(frozen=True)
class Rows:
    """One pass's rows, as int64 tensors on the model's device.

    A sequence stores its keys at consecutive *offsets*, and `pages` maps those to cache slots.
    Accepted text has offset == position. Tree nodes follow it in any order, so a row sees the
    first `prefix` offsets and then its `branch`: its ancestors, oldest first, and itself.
    """

    positions: Tensor  # [rows]
    slots: Tensor  # [rows] where the row's own key and value go
    prefix: Tensor  # [rows]
    branch: Tensor  # [rows, depth] offsets, padded with -1
    owner: Tensor  # [rows] index into `pages`
    pages: Tensor  # [sequences, pages]
    spans: tuple[tuple[int, int, int], ...]  # per sequence: first row, end row, offsets in use

    @classmethod
    def of(cls, segments: Sequence[Segment], device: torch.device) -> "Rows":
        table: list[tuple[int, int, int, int]] = []  # position, slot, prefix, owner
        branches: list[Sequence[int]] = []
        spans = []
        for owner, segment in enumerate(segments):
            pages, end, first = segment.pages, segment.text.stop, len(table)
            table += [(at, slot(pages, at), at + 1, owner) for at in segment.text]
            table += [(end + len(b) - 1, slot(pages, b[-1]), end, owner) for b in segment.branches]
            branches += [()] * len(segment.text) + list(segment.branches)
            spans.append((first, len(table), max([end] + [b[-1] + 1 for b in segment.branches])))
        positions, slots, prefix, owners = torch.from_numpy(np.array(table).T.copy()).to(device)
        branch = _padded(branches, device)
        page_table = _padded([segment.pages for segment in segments], device)
        return cls(positions, slots, prefix, branch, owners, page_table, tuple(spans))

    @cached_property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """The tensors as NumPy views, for CPU kernels."""
        tensors = self.positions, self.slots, self.prefix, self.branch, self.owner, self.pages
        return tuple(tensor.numpy() for tensor in tensors)


def _padded(lists: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    table = np.full((len(lists), max(1, *map(len, lists))), -1, np.int64)
    for row, values in zip(table, lists, strict=True):
        row[: len(values)] = values
    return torch.from_numpy(table).to(device)
