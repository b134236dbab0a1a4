"""Continuous batching: which requests run in the next pass, on which pages. It uses no tensors."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from draftloop.drafters.base import Origin
from draftloop.engine.prefix_cache import PrefixCache, page_keys
from draftloop.engine.recent_pages import RecentPages
from draftloop.engine.request import Request
from draftloop.kernels.rows import PAGE_SIZE
from draftloop.models.cache.pages import pages_for

_MOST_OVERTAKEN = 8  # requests that find no pages: each costs a search of the cache, every step
_SQUEEZED_STEPS = 1000  # after which a batch that ran out of memory may grow again

Priority = tuple[int, int]  # a request's place within its call, and its arrival. Lowest first


@dataclass
class Plan:
    work: dict[Request, range] = field(default_factory=dict)  # the positions that each computes
    evicted: list[Request] = field(default_factory=list)


class Prefix(NamedTuple):
    """What is cached of a request's text."""

    pages: list[int]  # that it can reuse
    recent: list[int]  # beside them
    matched: int  # pages, with those that it cannot reuse for lack of recent ones


class Scheduler:
    """Fair between API calls: every call's first request ranks above any call's second, and so on.

    Among equals, the oldest ranks highest. A request that needs a place or pages takes them from
    the lowest in rank, which waits, and later goes on from whatever of it is still cached.
    """

    def __init__(
        self,
        pool: PrefixCache,
        context: int,
        max_requests: int,
        prefill_rows: int,
        recent: RecentPages | None = None,
    ) -> None:
        self.pool, self.recent = pool, recent
        self.context = context
        self.max_requests = max_requests
        self.prefill_rows = prefill_rows
        self._limits, self._squeezed = (max_requests, prefill_rows), 0
        self.waiting: list[Request] = []  # each call's in their order of arrival
        self.running: list[Request] = []
        self._arrivals = count()

    def add(self, request: Request) -> None:
        request.arrival = next(self._arrivals)
        self.waiting.append(request)

    def plan(self) -> Plan:
        """Schedule a row for each decoding request, and a chunk of each prefill.

        An `awaited` request sits a step out. If most are, the plan is empty, and all wait.
        """
        plan, awaited = Plan(), {request for request in self.running if request.awaited}
        if 2 * len(awaited) > len(self.running):
            return plan
        self._squeezed -= 1
        if not self._squeezed:
            self.max_requests, self.prefill_rows = self._limits
        self._grow(plan)
        if self.waiting and not plan.evicted:
            self._admit_waiting(plan)
        chunks = self._share_prefill()
        for request in self.running:
            if (size := chunks.get(request, 1)) and request not in awaited:
                plan.work[request] = range(request.cached, request.cached + size)
        if self.recent:
            self._grow_recent(self.recent, plan)
        return plan

    def squeeze(self) -> bool:
        """Pre-empt all, and halve the batch and the prefill rows for a while.

        Returns False, and does nothing, if both are as small as they can be.
        """
        if len(self.running) <= 1 and self.prefill_rows == 1:
            return False
        self.max_requests = max(1, self.max_requests // 2)
        self.prefill_rows, self._squeezed = max(1, self.prefill_rows // 2), _SQUEEZED_STEPS
        for request in self.running[::-1]:
            self._evict(request, Plan())
        return True

    def reserve(self, request: Request, nodes: int) -> int:
        """Reserve pages for up to `nodes` draft tokens. Returns how many there is room for."""
        length, held = len(request.text) + request.ahead, len(request.pages) * PAGE_SIZE
        nodes = min(nodes, request.draft_room, self.context - length)
        if self.recent:
            nodes = self.recent.room(request, length + nodes) - length
        if length + nodes > held:
            nodes = min(nodes, held + self.pool.free * PAGE_SIZE - length)
            self.pool.extend(request.pages, length + nodes)
        if self.recent:
            self.recent.extend(request, length + nodes)
        return nodes

    def advance(self, request: Request, cached: int) -> None:
        """Cache the pages that a pass has filled, and free those of rejected drafts.

        The device works in order, so both are safe while a pass that uses them is in flight.
        """
        before, full = request.cached // PAGE_SIZE, cached // PAGE_SIZE
        if full > before:
            for page, key in enumerate(page_keys(request, full)[before:], before):
                self.pool.publish(key, request.pages[page], request.origin)
        if self.recent:
            self.recent.advance(request, cached)
        request.cached = cached
        if (length := len(request.text) + request.ahead) <= (len(request.pages) - 1) * PAGE_SIZE:
            self.pool.release(request.pages, length)

    def forget(self, selected: Callable[[Origin], bool]) -> None:
        """Drop from the prefix cache all that requests from the selected origins put there."""
        self.pool.forget(selected)
        if self.recent:
            self.recent.pool.forget(selected)

    def remove(self, request: Request) -> None:
        for queue in (self.running, self.waiting):
            if request in queue:
                queue.remove(request)
                break
        self.pool.release(request.pages)
        if self.recent:
            self.recent.release(request)
        request.cached, request.ahead, request.stay = 0, 0, request.stay + 1
        if request.finish_reason:  # its call has had a turn, so the rest of it goes to the back
            for sibling in self.waiting:
                if sibling.call == request.call:
                    sibling.arrival = next(self._arrivals)

    def _priorities(self) -> dict[Request, Priority]:
        """The priority of each running request, and of each call's first waiting one."""
        places, priorities = Counter[Hashable](), {}
        for request in self.running:
            priorities[request] = places[request.call], request.arrival
            places[request.call] += 1
        for request in {request.call: request for request in reversed(self.waiting)}.values():
            priorities[request] = places[request.call], request.arrival
        return priorities

    def _grow(self, plan: Plan) -> None:
        """Give each running request room for its newest token, wherever that turns out to be."""
        for request in list(self.running):
            length = len(request.text) + request.ahead
            while 0 < len(request.pages) * PAGE_SIZE < length < request.max_length:
                if not self.pool.extend(request.pages, length):
                    self._evict(max(self.running, key=self._priorities().__getitem__), plan)

    def _grow_recent(self, recent: RecentPages, plan: Plan) -> None:
        """Give each request the recent pages of its rows. So a prefill takes them by the chunk."""
        for request, rows in list(plan.work.items()):
            length = len(request.text) + request.ahead if request.decoding else rows.stop
            while request in plan.work and not recent.extend(request, length):
                self._evict(lowest := max(self.running, key=self._priorities().__getitem__), plan)
                plan.work.pop(lowest, None)

    def _evict(self, request: Request, plan: Plan) -> None:
        self.remove(request)
        self.waiting.insert(0, request)
        plan.evicted.append(request)

    def _admit_waiting(self, plan: Plan) -> None:
        """Admit by priority. A request that does not fit is overtaken until it can evict."""
        deferred, misfits = set[Hashable](), set[Hashable]()
        while self._admit_one(plan, deferred, misfits):
            deferred.update(evicted.call for evicted in plan.evicted)

    def _admit_one(self, plan: Plan, deferred: set[Hashable], misfits: set[Hashable]) -> bool:
        """Start the best request that can start. The two sets collect the calls passed over."""
        priorities, running = self._priorities(), set(self.running)
        ranked = sorted(priorities, key=priorities.__getitem__)
        lower = [request for request in ranked if request in running]
        for request in ranked:
            if request in running:
                lower.remove(request)
            elif len(misfits) == _MOST_OVERTAKEN or (
                len(running) >= self.max_requests and not lower
            ):
                break
            elif request.call not in deferred:
                deferred.add(request.call)
                if (found := self._cached_prefix(request)) is None:
                    continue
                if (victims := self._victims(request, found, lower)) is not None:
                    self._start(request, found, victims, plan)
                    deferred.remove(request.call)
                    return True
                misfits.add(request.call)
        return False

    def _cached_prefix(self, request: Request) -> Prefix | None:
        """What the request can reuse, or None if it had better start in a later step."""
        # The last token is always computed, for its logits, and so is any whose logprob is wanted.
        reusable = request.unscored.start if request.unscored else len(request.text) - 1
        keys = page_keys(request, reusable // PAGE_SIZE)
        found = self.pool.find(keys)
        matched = len(found)
        if self._better_later(request, keys[matched : matched + 1], matched):
            return None
        if not self.recent:
            return Prefix(found, [], matched)
        recent = self.recent.resumable(keys[:matched])
        if len(recent) < matched and self._better_later(request, [keys[matched - 1]], matched - 1):
            return None  # another request is on its way to that junction
        return Prefix(found[: len(recent)], recent, matched)

    def _start(self, request: Request, prefix: Prefix, victims: list[Request], plan: Plan) -> None:
        self.pool.share(found := prefix.pages)
        if self.recent:
            self.recent.start(request, prefix.recent, prefix.matched)
        for victim in victims:
            self._evict(victim, plan)
        request.pages, request.cached = found, len(found) * PAGE_SIZE
        if not request.answer:
            request.reused = request.cached
        self.pool.extend(request.pages, len(request.text))
        self.waiting.remove(request)
        self.running.append(request)

    def _better_later(self, request: Request, missing: list[bytes], page: int) -> bool:
        """Whether to wait: its call has a full chunk to prefill, or its next page is coming."""
        prefilling = [other for other in self.running if not other.decoding]
        if sum(_unfilled(r) for r in prefilling if r.call == request.call) >= self.prefill_rows:
            return True
        end = (page + 1) * PAGE_SIZE
        return bool(missing and self.pool.most_idle) and any(
            other.cached < end <= len(other.text) and page_keys(other, page + 1)[-1:] == missing
            for other in prefilling
        )

    def _victims(
        self, request: Request, prefix: Prefix, lower: list[Request]
    ) -> list[Request] | None:
        """The fewest of `lower` to evict so that `request` fits, or None if all would not do."""
        needed = pages_for(len(request.text)) - self.pool.in_use(found := prefix.pages)
        released = Counter[int]()
        for gone in range(len(lower) + 1):
            staying, victims = len(self.running) - gone, lower[len(lower) - gone :]
            if victims:
                released.update(set(victims[0].pages).difference(found))
                needed -= self.pool.freed_by(released, victims[0].pages)
            # Leave each running request a page to grow into, or the newcomer is evicted at once.
            fits = staying < self.max_requests and needed + staying <= self.pool.free
            if fits and self._recent_fit(request, prefix, victims):
                return victims[::-1]
        return None

    def _recent_fit(self, request: Request, prefix: Prefix, victims: list[Request]) -> bool:
        if not self.recent:
            return True
        staying = list(set(self.running).difference(victims))
        return self.recent.fits(request, prefix.recent, staying, victims, self.prefill_rows)

    def _share_prefill(self) -> dict[Request, int]:
        """Divide the prefill rows: half to the oldest call, and the rest to the shortest first."""
        prefilling = [request for request in self.running if not request.decoding]
        unfilled = Counter[Hashable]()
        for request in prefilling:
            unfilled[request.call] += _unfilled(request)
        chunks, rows = dict.fromkeys(prefilling, 0), self.prefill_rows
        if len(unfilled) > 1:
            oldest = min(prefilling, key=lambda request: request.arrival)
            chunks[oldest] = min(_unfilled(oldest), (rows + 1) // 2)
            rows -= chunks[oldest]
        for request in sorted(prefilling, key=lambda request: unfilled[request.call]):
            more = min(rows, _unfilled(request) - chunks[request])
            chunks[request] += more
            rows -= more
        return {request: _unsplit(request, size) for request, size in chunks.items()}


def _unsplit(request: Request, size: int) -> int:
    """A chunk's size, grown so that it does not end among positions that attend to each other."""
    for span in request.images if size else ():
        if span.bidirectional and span.start < request.cached + size < span.stop:
            return span.stop - request.cached
    return size


def _unfilled(request: Request) -> int:
    return len(request.text) - request.cached
