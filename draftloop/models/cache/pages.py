"""The KV cache's tensor, and the allocator of its pages."""

from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from draftloop.kernels.reference import Kernels
from draftloop.kernels.rows import PAGE_SIZE
from draftloop.models.layers.shape import Shape

SPARE_PAGE = 0  # of every draft KV cache


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def new_cache(shape: Shape, layers: int, pages: int, kernels: Kernels) -> Tensor:
    """[layers, keys then values, kv_heads, slots, head_dim], zeroed."""
    size = layers, 2, shape.kv_heads, pages * PAGE_SIZE, shape.head_dim
    if not layers:  # no memory can be mapped for it
        return torch.empty(size, dtype=kernels.dtype, device=kernels.device)
    return kernels.zeros(*size)


class PagePool:
    """The page allocator, for the target's KV and the drafters'. It counts each page's users."""

    def __init__(self, size: int = 0) -> None:
        self.size = size
        self._blank = list(reversed(range(size)))  # a stack, so that little memory is ever touched
        self._users: Counter[int] = Counter()

    @property
    def free(self) -> int:
        return self.size - len(self._users)

    def enlarge(self, size: int) -> None:
        self._blank[:0] = reversed(range(self.size, size))
        self.size = size

    def in_use(self, pages: Iterable[int]) -> int:
        return sum(page in self._users for page in pages)

    def freed_by(self, released: Counter[int], pages: Iterable[int]) -> int:
        """How many of `pages` would have no user left, were each released that many times."""
        return sum(released[page] == self._users[page] for page in pages)

    def extend(self, pages: list[int], tokens: int) -> bool:
        """Add to `pages` until it holds `tokens`. If too few are free, add none."""
        missing = pages_for(tokens) - len(pages)
        if missing > self.free:
            return False
        for _ in range(missing):
            pages.append(self._take())
            self._users[pages[-1]] = 1
        return True

    def release(self, pages: list[int], tokens: int = 0) -> None:
        """Shorten `pages` to what holds `tokens`, freeing the last page first."""
        while len(pages) > pages_for(tokens):
            page = pages.pop()
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                self._put_back(page)

    def _take(self) -> int:
        return self._blank.pop()

    def _put_back(self, page: int) -> None:
        self._blank.append(page)


class DraftPool(PagePool):
    """The allocator of a draft KV cache, in which a request may give up its oldest pages.

    `SPARE_PAGE` stands in its list for those, and takes writes that nothing will read. So the cache
    has a page more than the pool.
    """

    def slide(self, pages: list[int], oldest: int, start: int) -> None:
        """Free the pages before the position `oldest`, and take no new ones before `start`."""
        if behind := pages[: max(0, oldest) // PAGE_SIZE]:
            pages[: len(behind)] = [SPARE_PAGE] * len(behind)
            self.release(behind)
        pages += [SPARE_PAGE] * (start // PAGE_SIZE - len(pages))

    def release(self, pages: list[int], tokens: int = 0) -> None:
        super().release([page for page in pages[pages_for(tokens) :] if page != SPARE_PAGE])
        del pages[pages_for(tokens) :]

    def _take(self) -> int:
        return super()._take() + 1

    def _put_back(self, page: int) -> None:
        super()._put_back(page - 1)
