"""Continuous batching: who runs in the next pass, and on which pages. Integers only."""

from collections import deque
from dataclasses import dataclass, field

from draftloop.engine.prefixes import SharedPages, page_keys
from draftloop.engine.request import Request
from draftloop.kernels.rows import PAGE_SIZE
from draftloop.models.pages import pages_for


@dataclass
class Plan:
    work: dict[Request, range] = field(default_factory=dict)  # the positions that each reads
    evicted: list[Request] = field(default_factory=list)


class Scheduler:
    """Oldest first. When pages run out the newest request gives its own up, and starts again."""

    def __init__(
        self, pool: SharedPages, context: int, max_requests: int, prefill_rows: int
    ) -> None:
        self.pool = pool
        self.context = context
        self.max_requests = max_requests
        self.prefill_rows = prefill_rows
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []

    def plan(self) -> Plan:
        """A row for each decoding request, and a chunk of the prompts that are still unread."""
        plan, rows = Plan(), self.prefill_rows
        for request in self.running:  # eviction shortens the list from its end
            if self._make_room(request, plan):
                rows -= self._assign(request, rows, plan)
        while rows and not plan.evicted and (newcomer := self._admit(plan)):
            rows -= self._assign(newcomer, rows, plan)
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
                self.pool.publish(key, request.pages[page])
        request.cached = cached
        self.pool.release(request.pages, len(request.text))

    def remove(self, request: Request) -> None:
        for queue in (self.running, self.waiting):
            if request in queue:
                queue.remove(request)
                break
        self.pool.release(request.pages)
        request.cached = 0

    def _assign(self, request: Request, rows: int, plan: Plan) -> int:
        """Returns the prefill rows that it takes."""
        size = 1 if request.decoding else min(rows, len(request.text) - request.cached)
        if size:
            plan.work[request] = range(request.cached, request.cached + size)
        return 0 if request.decoding else size

    def _admit(self, plan: Plan) -> Request | None:
        if not self.waiting or len(self.running) == self.max_requests:
            return None
        request = self.waiting[0]
        # The last token is always read, for its logits, and so is any whose logprob is wanted.
        reusable = request.unscored.start if request.unscored else len(request.text) - 1
        keys = page_keys(request, reusable // PAGE_SIZE)
        found = self.pool.find(keys)
        if len(found) < len(keys) and self._being_read(len(found), keys[len(found)], plan):
            return None
        # Leave each running request a page to grow into, or the newcomer is evicted at once.
        needed = pages_for(len(request.text)) - self.pool.in_use(found)
        if needed + len(self.running) > self.pool.free:
            return None
        self.pool.share(found)
        request.pages, request.cached = found, len(found) * PAGE_SIZE
        if not request.answer:
            request.reused = request.cached
        self.pool.extend(request.pages, len(request.text))
        self.running.append(self.waiting.popleft())
        return request

    def _being_read(self, page: int, key: bytes, plan: Plan) -> bool:
        """Whether this pass fills that very page, which is then worth one step's wait."""
        end = (page + 1) * PAGE_SIZE
        return bool(self.pool.most_idle) and any(
            text.start < end <= text.stop and page_keys(other, page + 1)[-1] == key
            for other, text in plan.work.items()
        )

    def _make_room(self, request: Request, plan: Plan) -> bool:
        """False if the request itself had to be evicted."""
        while not self.pool.extend(request.pages, len(request.text)):
            newest = self.running[-1]
            self.remove(newest)
            self.waiting.appendleft(newest)
            plan.evicted.append(newest)
            if newest is request:
                return False
        return True
