"""KV pages that equal prefixes share, and that outlive their requests until the room is needed."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable

from draftloop.drafters.base import Origin
from draftloop.engine.request import Request
from draftloop.kernels.rows import PAGE_SIZE
from draftloop.models.cache.pages import pages_for


def page_keys(request: Request, count: int) -> list[bytes]:
    """A hash per full page, of all that its content depends on.

    That includes the taps stored beside the KV, so a drafter finds all that it needs in a prefix.
    It also includes who may share the page, since a hit tells that somebody has sent that text.
    """
    keys, origin = request.page_keys, request.origin
    for page in range(len(keys), count):
        before = (
            keys[-1]
            if keys
            else hashlib.sha256(
                repr((origin.route, origin.cache_scope, request.taps)).encode()
            ).digest()
        )
        tokens = array("q", request.text[page * PAGE_SIZE : (page + 1) * PAGE_SIZE])
        keys.append(hashlib.sha256(before + tokens.tobytes()).digest())
    return keys[:count]


class SharedPages:
    """Counts each page's users. A page with a key and no user is *idle*: free, but findable."""

    def __init__(self, size: int, most_idle: int) -> None:
        self.size, self.most_idle = size, most_idle
        self._blank = list(reversed(range(size)))  # a stack, so that little memory is ever touched
        self._idle: OrderedDict[int, None] = OrderedDict()  # the longest unused first
        self._users: Counter[int] = Counter()
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, tuple[bytes, Origin]] = {}  # with the request that filled the page

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest prefix that is cached."""
        pages = []
        for key in keys:
            if key not in self._pages:
                break
            pages.append(self._pages[key])
        return pages

    def in_use(self, pages: Iterable[int]) -> int:
        return sum(page in self._users for page in pages)

    def freed_by(self, released: Counter[int], pages: Iterable[int]) -> int:
        """How many of `pages` would have no user left, were each released that many times."""
        return sum(released[page] == self._users[page] for page in pages)

    def share(self, pages: list[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
        self._users.update(pages)

    def publish(self, key: bytes, page: int, origin: Origin) -> None:
        """The page is full, and will never be written again."""
        if self.most_idle and key not in self._pages:
            self._pages[key], self._keys[page] = page, (key, origin)

    def forget(self, selected: Callable[[Origin], bool]) -> None:
        """No request will find the pages that those requests filled."""
        origins = {
            origin for origin in {origin for _, origin in self._keys.values()} if selected(origin)
        }
        for page, (key, origin) in list(self._keys.items()):
            if origin in origins:
                del self._pages[key], self._keys[page]
                if page in self._idle:
                    del self._idle[page]
                    self._blank.append(page)

    def extend(self, pages: list[int], tokens: int) -> bool:
        """Add to `pages` until it holds `tokens`. If too few are free, add none."""
        missing = pages_for(tokens) - len(pages)
        if missing > self.free:
            return False
        for _ in range(missing):
            pages.append(self._blank.pop() if self._blank else self._forget_one())
            self._users[pages[-1]] = 1
        return True

    def release(self, pages: list[int], tokens: int = 0) -> None:
        """Shorten `pages` to what holds `tokens`. A prefix's last pages are forgotten first."""
        while len(pages) > pages_for(tokens):
            page = pages.pop()
            self._users[page] -= 1
            if self._users[page]:
                continue
            del self._users[page]
            if page in self._keys:
                self._idle[page] = None
            else:
                self._blank.append(page)
        while len(self._idle) > self.most_idle:
            self._blank.append(self._forget_one())

    def _forget_one(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._pages[self._keys.pop(page)[0]]
        return page
