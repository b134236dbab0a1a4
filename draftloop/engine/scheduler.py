"""Continuous batching: who runs in the next pass, and on which pages. Integers only."""

from collections import deque
from dataclasses import dataclass, field

from draftloop.engine.budget import nodes_that_fit
from draftloop.engine.request import Request
from draftloop.models.pages import PagePool, pages_for


@dataclass(frozen=True)
class Work:
    request: Request
    text: range  # the positions to read
    budget: int = 0  # draft nodes that it has pages for


@dataclass
class Plan:
    work: list[Work] = field(default_factory=list)
    evicted: list[Request] = field(default_factory=list)


class Scheduler:
    """Oldest first. When pages run out the newest request gives its own up, and starts again."""

    def __init__(self, pool: PagePool, context: int, max_requests: int, prefill_rows: int) -> None:
        self.pool = pool
        self.context = context
        self.max_requests = max_requests
        self.prefill_rows = prefill_rows
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []

    def plan(self, nodes: int) -> Plan:
        """Give each decoding request room for `nodes` drafts, and prefill a chunk of the rest."""
        self._admit()
        plan, prefill_rows = Plan(), self.prefill_rows
        for request in self.running:  # eviction shortens the list from its end
            length, budget = len(request.text), 0
            if not self._make_room(request, plan):
                break
            if request.decoding:
                end = length
                wanted = 0 if request.draft_state is None else nodes
                wanted = nodes_that_fit(wanted, length, self.context)
                if self.pool.extend(request.pages, length + wanted):
                    budget = wanted
            else:
                end = min(length, request.cached + prefill_rows)
                prefill_rows -= end - request.cached
            if end > request.cached:
                plan.work.append(Work(request, range(request.cached, end), budget))
        return plan

    def remove(self, request: Request) -> None:
        (self.running if request in self.running else self.waiting).remove(request)
        self.pool.release(request.pages)
        request.cached = 0

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.max_requests:
            request = self.waiting[0]
            # Leave each running request a page to grow into, or the newcomer is evicted at once.
            if pages_for(len(request.text)) + len(self.running) > self.pool.free:
                return
            self.pool.extend(request.pages, len(request.text))
            self.running.append(self.waiting.popleft())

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
