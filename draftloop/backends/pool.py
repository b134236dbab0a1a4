"""Many calls to servers of one model: several at once, spread over them, and tried again."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Self, TypeVar

from draftloop.backends.upstream import Served, Unreachable, Upstream, connect

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")
REST_SECONDS = 1, 2, 4, 8, 15, 30, 60  # after each failure in a row


@dataclass(eq=False)
class _Member:
    client: Upstream
    served: Served
    running: int = 0
    failures: int = 0  # in a row
    rests_until: float = 0.0


class Pool:
    """Gives each call to the least busy server. Any thread may call."""

    def __init__(self, urls: Sequence[str], target: str) -> None:
        """Check that each serves `target`. One that is down is left out, unless all are."""
        self._members: list[_Member] = []
        self._lock, down = threading.Lock(), []
        with ExitStack() as clients:
            for url in dict.fromkeys(urls):
                try:
                    client = clients.enter_context(connect(url))
                    self._members.append(_Member(client, client.check(target)))
                except Unreachable as error:
                    down.append(error)
            if not self._members:
                raise down[0]
            self._clients = clients.pop_all()
        for absent in down:
            log.warning("%s It is left out.", absent)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._clients.close()

    @property
    def clients(self) -> list[Upstream]:
        return [member.client for member in self._members]

    def context(self, most: int) -> int:
        """The longest text that every server takes, up to `most`."""
        return min(most, *(member.served.context or most for member in self._members))

    def call(self, request: Callable[[Upstream], R]) -> R:
        """Make a request. A server that is down or overloaded rests, and another is asked."""
        tries = (len(REST_SECONDS) + 1) * len(self._members)
        while True:
            with self._lock:
                now = time.monotonic()
                member = min(self._members, key=lambda x: (max(x.rests_until, now), x.running))
                member.running += 1
            try:
                time.sleep(max(0, member.rests_until - now))
                result = request(member.client)
            except Unreachable as error:
                if not (tries := tries - 1):
                    raise
                self._rest(member, error)
            else:
                member.failures = 0
                return result
            finally:
                with self._lock:
                    member.running -= 1

    def _rest(self, member: _Member, error: Unreachable) -> None:
        with self._lock:
            if (now := time.monotonic()) < member.rests_until:  # calls that fail together are one
                return
            if not member.failures:
                log.warning("%s It will be tried again.", error)
            member.rests_until = now + REST_SECONDS[min(member.failures, len(REST_SECONDS) - 1)]
            member.failures += 1


def concurrently(
    function: Callable[[T], R], items: Iterable[T], at_once: int, ahead: int = 0
) -> Generator[R, None, None]:
    """`map`, with `at_once` calls under way. A slow one lets `ahead` more finish before it."""
    # These threads, unlike an executor's, do not keep an interrupted program waiting for replies.
    with ThreadPool(at_once) as threads:
        started: deque[AsyncResult[R]] = deque()
        for item in items:
            started.append(threads.apply_async(function, (item,)))
            if len(started) >= at_once + ahead:
                yield started.popleft().get()
        while started:
            yield started.popleft().get()
