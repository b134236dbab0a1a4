"""Pages of which a request needs only the newest: a window's KV, or snapshots of a recurrent state.

They have a pool of their own. A request lists one beside each of its ordinary pages, under the same
key, and has a *hole* wherever it holds none. A prefix is reused only up to a point at which those
just behind it are cached too.
"""

from collections import Counter
from collections.abc import Sequence

from draftloop.engine.prefix_cache import PrefixCache, page_keys
from draftloop.engine.request import Request
from draftloop.errors import RequestError
from draftloop.kernels.rows import PAGE_SIZE
from draftloop.models.cache.pages import pages_for


class RecentPages:
    def __init__(self, pool: PrefixCache, reach: int) -> None:
        """A pass needs the pages of the `reach` positions before its first."""
        self.pool, self.reach = pool, reach
        self.hole = pool.size  # the spare page

    def resumable(self, keys: Sequence[bytes]) -> list[int]:
        """The pages, after holes, of the longest prefix of `keys` that can be continued."""
        longest = run = 0
        for count, key in enumerate(keys, 1):
            run = run + 1 if key in self.pool else 0
            if count - run <= self._first(count * PAGE_SIZE):
                longest = count
        first = self._first(longest * PAGE_SIZE)
        return [self.hole] * first + self.pool.find(keys[first:longest])

    def fits(
        self,
        request: Request,
        found: list[int],
        staying: list[Request],
        victims: list[Request],
        rows: int,
    ) -> bool:
        """Whether it could start from `found`, and prefill that many `rows` at a time."""
        return True

    def start(self, request: Request, found: list[int], matched: int) -> None:
        """`matched` counts its ordinary pages that were cached: an earlier text parts there."""
        request.recent_pages = found
        request.junctions = len(found), matched, (request.prompt_length - 1) // PAGE_SIZE
        self.pool.share(self._held(found, len(found) * PAGE_SIZE))

    def room(self, request: Request, tokens: int) -> int:
        """For how many of that many tokens `extend` would succeed."""
        return tokens

    def extend(self, request: Request, tokens: int) -> bool:
        """Lengthen its list to `tokens`. If too few pages are free, leave it as it is."""
        return self.pool.extend(request.recent_pages, tokens)

    def advance(self, request: Request, cached: int) -> None:
        """Cache the pages that are now full, and free those behind the reach or past the text."""
        pages, before, full = request.recent_pages, request.cached // PAGE_SIZE, cached // PAGE_SIZE
        if full > before:
            for at, key in enumerate(page_keys(request, full)[before:], before):
                if pages[at] != self.hole:
                    self.pool.publish(key, pages[at], request.origin)
        for at in range(self._first(request.cached), self._first(cached)):
            page, pages[at] = pages[at], self.hole
            if page != self.hole:
                (self.pool.release if self._at_junction(request, at) else self.pool.demote)([page])
        self.release(request, len(request.text) + request.ahead)

    def release(self, request: Request, tokens: int = 0) -> None:
        """Shorten its list to what holds `tokens`."""
        pages, kept = request.recent_pages, pages_for(tokens)
        if len(pages) > kept:
            self.pool.release([page for page in pages[kept:] if page != self.hole])
            del pages[kept:]

    def _first(self, cached: int) -> int:
        """The first page that a pass needs, after that many tokens."""
        return max(0, cached - self.reach) // PAGE_SIZE

    def _held(self, pages: list[int], cached: int) -> list[int]:
        return pages[self._first(cached) :]

    def _at_junction(self, request: Request, at: int) -> bool:
        return any(self._first(end * PAGE_SIZE) <= at < end for end in request.junctions)


class WindowPages(RecentPages):
    """The KV of the layers that have a window. A request cannot run without it."""

    def __init__(self, pool: PrefixCache, window: int) -> None:
        super().__init__(pool, window - 1)

    def check_images(self, request: Request, rows: int) -> None:
        """Refuse a request that would wait for ever, since an image makes its chunk too long."""
        if min(pages_for(request.max_length), self._chunk_pages(request, rows)) > self.pool.size:
            raise RequestError("An image takes more KV than the engine has free.", "prompt")

    def _chunk_pages(self, request: Request, rows: int) -> int:
        rows += max((x.stop - x.start for x in request.images if x.bidirectional), default=0)
        return pages_for(self.reach + rows) + 1

    def _most_held(self, request: Request, cached: int, rows: int) -> int:
        """The most pages that the rest of its prefill holds at once."""
        whole = pages_for(len(request.text)) - self._first(cached)
        return min(whole, self._chunk_pages(request, rows))

    def fits(
        self,
        request: Request,
        found: list[int],
        staying: list[Request],
        victims: list[Request],
        rows: int,
    ) -> bool:
        shared = set(self._held(found, cached := len(found) * PAGE_SIZE))
        needed = self._most_held(request, cached, rows) - self.pool.in_use(shared)
        for other in staying:  # each is left a page to grow into, or what its prefill will take
            held = len(other.recent_pages) - self._first(other.cached)
            needed += 1 if other.decoding else self._most_held(other, other.cached, rows) - held
        released = Counter(page for x in victims for page in self._held(x.recent_pages, x.cached))
        return needed <= self.pool.free + self.pool.freed_by(released, released.keys() - shared)

    def room(self, request: Request, tokens: int) -> int:
        return min(tokens, (len(request.recent_pages) + self.pool.free) * PAGE_SIZE)


class Snapshots(RecentPages):
    """Each is the recurrent state after a page's last token. A request can run without them."""

    def __init__(self, pool: PrefixCache) -> None:
        super().__init__(pool, PAGE_SIZE)

    def extend(self, request: Request, tokens: int) -> bool:
        """A state is large, so only the junctions and the newest pages get a snapshot."""
        pages, newest = request.recent_pages, min(tokens, len(request.text) + request.ahead)
        for at in range(len(pages), pages_for(tokens)):
            wanted = abs(at - newest // PAGE_SIZE) <= 1 or self._at_junction(request, at)
            if not (wanted and self.pool.extend(pages, (at + 1) * PAGE_SIZE)):
                pages.append(self.hole)
        return True
