"""Continuous batching: who runs in the next pass, and on which pages. Integers only."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import count

from draftloop.engine.prefix_cache import SharedPages, page_keys
from draftloop.engine.request import Request
from draftloop.kernels.rows import PAGE_SIZE
from draftloop.models.cache.pages import pages_for

_MOST_OVERTAKEN = 8  # requests that find no pages: each costs a search of the cache, every step

Priority = tuple[int, int]  # a request's place within its call, and its arrival. Lowest first


@dataclass
class Plan:
    work: dict[Request, range] = field(default_factory=dict)  # the positions that each reads
    evicted: list[Request] = field(default_factory=list)


class Scheduler:
    """Fair between API calls: every call's first request ranks above any call's second, and so on.

    Among equals, the oldest ranks highest. A request that needs a place or pages takes them from
    the lowest in rank, which waits, and later goes on from whatever of it is still cached.
    """

    def __init__(
        self, pool: SharedPages, context: int, max_requests: int, prefill_rows: int
    ) -> None:
        self.pool = pool
        self.context = context
        self.max_requests = max_requests
        self.prefill_rows = prefill_rows
        self.waiting: list[Request] = []  # each call's in their order of arrival
        self.running: list[Request] = []
        self._arrivals = count()

    def add(self, request: Request) -> None:
        request.arrival = next(self._arrivals)
        self.waiting.append(request)

    def plan(self) -> Plan:
        """A row for each decoding request, and a chunk of the prompts that are still unread."""
        plan = Plan()
        self._grow(plan)
        if self.waiting and not plan.evicted:
            self._admit_waiting(plan)
        chunks = self._share_prefill()
        for request in self.running:
            if size := chunks.get(request, 1):
                plan.work[request] = range(request.cached, request.cached + size)
        return plan

    def reserve(self, request: Request, nodes: int) -> int:
        """Pages for up to `nodes` drafts, if any are free. Returns how many there is room for."""
        length, room = len(request.text), (len(request.pages) + self.pool.free) * PAGE_SIZE
        nodes = min(nodes, request.draft_room, min(room, self.context) - length)
        self.pool.extend(request.pages, length + nodes)
        return nodes

    def advance(self, request: Request, cached: int) -> None:
        """After a pass: offer the pages that it filled, and give back those of rejected drafts."""
        before, full = request.cached // PAGE_SIZE, cached // PAGE_SIZE
        if full > before:
            for page, key in enumerate(page_keys(request, full)[before:], before):
                self.pool.publish(key, request.pages[page], request.origin)
        request.cached = cached
        self.pool.release(request.pages, len(request.text))

    def remove(self, request: Request) -> None:
        for queue in (self.running, self.waiting):
            if request in queue:
                queue.remove(request)
                break
        self.pool.release(request.pages)
        request.cached = 0

    def _priorities(self) -> dict[Request, Priority]:
        """Those of the running requests, and of each call's next one."""
        places, priorities = Counter[Hashable](), {}
        for request in self.running:
            priorities[request] = places[request.call], request.arrival
            places[request.call] += 1
        for request in {request.call: request for request in reversed(self.waiting)}.values():
            priorities[request] = places[request.call], request.arrival
        return priorities

    def _grow(self, plan: Plan) -> None:
        """Give each running request a slot for its newest token."""
        for request in list(self.running):
            while request.pages and not self.pool.extend(request.pages, len(request.text)):
                self._evict(max(self.running, key=self._priorities().__getitem__), plan)

    def _evict(self, request: Request, plan: Plan) -> None:
        self.remove(request)
        self.waiting.insert(0, request)
        plan.evicted.append(request)

    def _admit_waiting(self, plan: Plan) -> None:
        """One that does not fit is overtaken. It evicts those who overtook it, once that helps."""
        passed_over = set[Hashable]()
        while len(passed_over) < _MOST_OVERTAKEN:
            priorities, running = self._priorities(), set(self.running)
            ranked = sorted(priorities, key=priorities.__getitem__)
            request = next(
                (r for r in ranked if r not in running and r.call not in passed_over), None
            )
            if request is None:
                return
            lower = [r for r in ranked[ranked.index(request) :] if r in running]
            if len(running) == self.max_requests and not lower:
                return
            if not self._admit(request, lower, plan):
                passed_over.add(request.call)
            passed_over.update(evicted.call for evicted in plan.evicted)

    def _admit(self, request: Request, lower: list[Request], plan: Plan) -> bool:
        """`lower` are the running requests that it may evict, from the last on."""
        # The last token is always read, for its logits, and so is any whose logprob is wanted.
        reusable = request.unscored.start if request.unscored else len(request.text) - 1
        keys = page_keys(request, reusable // PAGE_SIZE)
        found = self.pool.find(keys)
        if self._better_later(request, keys[len(found) : len(found) + 1], len(found)):
            return False
        if (victims := self._victims(request, found, lower)) is None:
            return False
        self.pool.share(found)
        for victim in victims:
            self._evict(victim, plan)
        request.pages, request.cached = found, len(found) * PAGE_SIZE
        if not request.answer:
            request.reused = request.cached
        self.pool.extend(request.pages, len(request.text))
        self.waiting.remove(request)
        self.running.append(request)
        return True

    def _better_later(self, request: Request, missing: list[bytes], page: int) -> bool:
        """Whether its call has a pass's rows to read already, or another is about to fill the
        first page that it lacks."""
        reading = [other for other in self.running if not other.decoding]
        if sum(_unread(r) for r in reading if r.call == request.call) >= self.prefill_rows:
            return True
        end = (page + 1) * PAGE_SIZE
        return bool(missing and self.pool.most_idle) and any(
            other.cached < end <= len(other.text) and page_keys(other, page + 1)[-1:] == missing
            for other in reading
        )

    def _victims(
        self, request: Request, found: list[int], lower: list[Request]
    ) -> list[Request] | None:
        """The fewest of `lower` that must go for it to fit, or None if all would not do."""
        needed = pages_for(len(request.text)) - self.pool.in_use(found)
        released = Counter[int]()
        for gone in range(len(lower) + 1):
            staying, victims = len(self.running) - gone, lower[len(lower) - gone :]
            if victims:
                released.update(set(victims[0].pages).difference(found))
                needed -= self.pool.freed_by(released, victims[0].pages)
            # Leave each running request a page to grow into, or the newcomer is evicted at once.
            if staying < self.max_requests and needed + staying <= self.pool.free:
                return victims[::-1]
        return None

    def _share_prefill(self) -> dict[Request, int]:
        """The oldest call is sure of half of the rows. The rest go to the least unread first, so
        that a short prompt does not wait for a long one."""
        reading = [request for request in self.running if not request.decoding]
        unread = Counter[Hashable]()
        for request in reading:
            unread[request.call] += _unread(request)
        chunks, rows = dict.fromkeys(reading, 0), self.prefill_rows
        if len(unread) > 1:
            oldest = min(reading, key=lambda request: request.arrival)
            chunks[oldest] = min(_unread(oldest), (rows + 1) // 2)
            rows -= chunks[oldest]
        for request in sorted(reading, key=lambda request: unread[request.call]):
            more = min(rows, _unread(request) - chunks[request])
            chunks[request] += more
            rows -= more
        return chunks


def _unread(request: Request) -> int:
    return len(request.text) - request.cached
