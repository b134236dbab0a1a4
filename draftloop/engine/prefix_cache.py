"""KV pages that equal prefixes share, and that outlive their requests until the room is needed."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable

from draftloop.drafters.base import Origin
from draftloop.engine.request import Request
from draftloop.kernels.rows import PAGE_SIZE
from draftloop.models.cache.pages import PagePool


def page_keys(request: Request, count: int) -> list[bytes]:
    """A hash per full page, of all that its content depends on.

    All images have the same placeholder tokens, so the page in which one begins adds its key.
    The hash includes the taps stored beside the KV, so a drafter finds all that it needs.
    It also includes who may share the page, since a hit tells that somebody has sent that text.
    """
    keys = request.page_keys
    scope = request.origin.route, request.origin.cache_scope, request.taps
    for page in range(len(keys), count):
        before = keys[-1] if keys else hashlib.sha256(repr(scope).encode()).digest()
        tokens = array("q", request.text[page * PAGE_SIZE : (page + 1) * PAGE_SIZE])
        images = b"".join(x.key for x in request.images if x.start // PAGE_SIZE == page)
        keys.append(hashlib.sha256(before + tokens.tobytes() + images).digest())
    return keys[:count]


class PrefixCache(PagePool):
    """Finds full pages by key. A page with a key and no user is *idle*: free, but findable."""

    def __init__(self, size: int, most_idle: int) -> None:
        super().__init__(size)
        self.most_idle = most_idle
        self._idle: OrderedDict[int, None] = OrderedDict()  # the longest unused first
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, tuple[bytes, Origin]] = {}  # with the request that filled the page

    def __contains__(self, key: bytes) -> bool:
        return key in self._pages

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest prefix that is cached."""
        pages = []
        for key in keys:
            if key not in self._pages:
                break
            pages.append(self._pages[key])
        return pages

    def share(self, pages: list[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
        self._users.update(pages)

    def publish(self, key: bytes, page: int, origin: Origin) -> None:
        """Let later requests find a page that is full, and will never be written again."""
        if self.most_idle and key not in self._pages:
            self._pages[key], self._keys[page] = page, (key, origin)

    def demote(self, pages: list[int]) -> None:
        """Release pages that are unlikely to be wanted again, so that they are evicted first."""
        for page in pages:
            if self._users[page] == 1 and page in self._keys:
                self._idle[page] = None
                self._idle.move_to_end(page, last=False)
        self.release(pages)

    def forget(self, selected: Callable[[Origin], bool]) -> None:
        """Drop the keys of the pages that requests from the selected origins filled."""
        origins = set(filter(selected, {origin for _, origin in self._keys.values()}))
        for page, (key, origin) in list(self._keys.items()):
            if origin in origins:
                del self._pages[key], self._keys[page]
                if page in self._idle:
                    del self._idle[page]
                    self._blank.append(page)

    def _take(self) -> int:
        return super()._take() if self._blank else self._evict()

    def _put_back(self, page: int) -> None:
        if page not in self._keys:
            return super()._put_back(page)
        self._idle[page] = None
        if len(self._idle) > self.most_idle:
            self._blank.append(self._evict())

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._pages[self._keys.pop(page)[0]]
        return page
