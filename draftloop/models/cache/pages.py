"""KV memory: the tensor, and the bookkeeping of which pages are free."""

from collections.abc import Sequence

import torch
from torch import Tensor

from draftloop.kernels.reference import Kernels
from draftloop.kernels.rows import PAGE_SIZE
from draftloop.models.blocks import Shape


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def new_cache(shape: Shape, layers: int, pages: int, kernels: Kernels) -> Tensor:
    """[layers, keys then values, kv_heads, slots, head_dim], zeroed."""
    return kernels.zeros(layers, 2, shape.kv_heads, pages * PAGE_SIZE, shape.head_dim)


def page_bytes(shape: Shape, dtype: torch.dtype) -> int:
    return shape.layers * 2 * shape.kv_heads * PAGE_SIZE * shape.head_dim * dtype.itemsize


def move_slots(cache: Tensor, moves: Sequence[tuple[int, int]]) -> None:
    """Copy each (source, destination) slot, in every layer. All reads precede all writes."""
    if moves:
        sources, destinations = torch.tensor(moves, device=cache.device).T
        cache[:, :, :, destinations] = cache[:, :, :, sources]


class PagePool:
    """Hands out page numbers, most recently freed first, so that little memory is ever touched."""

    def __init__(self) -> None:
        self.size = 0
        self._free: list[int] = []

    @property
    def free(self) -> int:
        return len(self._free)

    def enlarge(self, size: int) -> None:
        self._free[:0] = reversed(range(self.size, size))
        self.size = size

    def extend(self, pages: list[int], tokens: int) -> bool:
        """Add to `pages` until it holds `tokens`. If too few are free, add none."""
        missing = pages_for(tokens) - len(pages)
        if missing > self.free:
            return False
        pages.extend(self._free.pop() for _ in range(missing))
        return True

    def release(self, pages: list[int]) -> None:
        self._free.extend(reversed(pages))
        pages.clear()


class GrowingCache:
    """KV that doubles when it is full. For drafters, whose few layers cost little."""

    def __init__(self, shape: Shape, layers: int) -> None:
        self.pool = PagePool()
        self.tensor = torch.empty(layers, 2, shape.kv_heads, 0, shape.head_dim)
        self._shape = shape

    def extend(self, pages: list[int], tokens: int, kernels: Kernels) -> None:
        while not self.pool.extend(pages, tokens):
            size = max(32, 2 * self.pool.size)
            larger = new_cache(self._shape, len(self.tensor), size, kernels)
            larger[:, :, :, : self.tensor.shape[3]] = self.tensor
            self.tensor = larger
            self.pool.enlarge(size)  # last, so that no page lies beyond a failed allocation
