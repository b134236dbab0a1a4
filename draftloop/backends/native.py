"""The native back end: a thread that drives the engine, and the bridge from asyncio to it."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from draftloop.backends.answer import Answer
from draftloop.engine.engine import Engine
from draftloop.engine.request import Request
from draftloop.errors import describe

log = logging.getLogger(__name__)

_FEW_STREAMS = 4


class EngineFailed(RuntimeError):
    """The engine thread has ended, or is stuck. The replica fails its health check."""


class Update(NamedTuple):
    choice: int  # its place among the requests that were sent together
    length: int  # of the request's text
    finish_reason: str | None


@dataclass
class Listener:
    choice: int
    loop: asyncio.AbstractEventLoop
    updates: asyncio.Queue[Update | EngineFailed]
    interval: float
    told: float | None = None


def answer_of(request: Request) -> Answer:
    facts = request.speculation()
    return Answer(
        origin=request.origin,
        finish_reason=request.finish_reason,
        prompt_length=request.prompt_length,
        length=len(request.text) - request.prompt_length,
        text=request.text,
        sampling=vars(request.sampling),
        drafter=facts["drafter"],
        version=facts["version"],
        accepted=request.accepted,
        drafted=request.drafted,
        drafted_steps=request.drafted_steps,
        passes=request.steps + request.drafting_passes,
        choice=request.choice,
        reused=request.reused,
        concurrency=request.batched / len(request.accepted) if request.accepted else None,
    )


class EngineThread:
    """Steps the engine. Other threads reach it through an inbox, emptied between two steps."""

    def __init__(self, engine: Engine, stall_seconds: float) -> None:
        self._engine, self._stall_seconds = engine, stall_seconds
        self._failure: EngineFailed | None = None
        self._stepping: float | None = None  # since when
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._listeners: dict[Request, Listener] = {}
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._inbox.put(None)
        while self._thread.is_alive() and not self.failure:
            self._thread.join(0.1)

    @property
    def failure(self) -> EngineFailed | None:
        began = self._stepping
        if began and not self._failure and time.monotonic() - began > self._stall_seconds:
            self._failure = EngineFailed(
                f"The engine is stuck: a step has taken over {self._stall_seconds:g} s."
            )
            log.error("%s", self._failure)
        return self._failure

    def call(self, action: Callable[[], None]) -> None:
        self._inbox.put(action)

    async def generate(
        self, requests: Sequence[Request], interval: float
    ) -> AsyncGenerator[Update]:
        """Runs requests until all have finished. Leaving early cancels them.

        Between a request's first update and its last, `interval` seconds pass at least: waking the
        event loop takes time from the engine.
        """
        loop, updates = asyncio.get_running_loop(), asyncio.Queue[Update | EngineFailed]()
        for choice, request in enumerate(requests):
            self.call(partial(self._add, request, Listener(choice, loop, updates, interval)))
        running = len(requests)
        try:
            while running:
                latest: dict[int, Update] = {}  # a slow reader gets fewer, larger pieces
                while not (latest and updates.empty()):
                    update = await self._next(updates)
                    latest[update.choice] = update
                for update in latest.values():
                    running -= update.finish_reason is not None
                    yield update
        finally:
            for request in requests:
                self.call(partial(self._cancel, request))

    async def _next(self, updates: asyncio.Queue[Update | EngineFailed]) -> Update:
        """Wait for an update, checking each second whether the engine is stuck."""
        while not (failure := self.failure):
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    if isinstance(update := await updates.get(), Update):
                        return update
        raise EngineFailed(str(failure))

    def _add(self, request: Request, listener: Listener) -> None:
        if not self._failure:
            self._listeners[request] = listener
            self._engine.add(request)

    def _cancel(self, request: Request) -> None:
        if self._listeners.pop(request, None):
            self._engine.cancel(request)

    def _run(self) -> None:
        try:
            while self._read_inbox():
                self._step()
        except Exception as error:
            log.exception("The engine failed.")
            self._failure = failure = EngineFailed(f"The engine failed: {describe(error)}")
            _send([(listener, failure) for listener in self._listeners.values()])

    def _read_inbox(self) -> bool:
        """Run queued actions, waiting while the engine is idle. Returns False once closed."""
        while not (self._listeners and self._inbox.empty()):
            if (action := self._inbox.get()) is None:
                return False
            action()
            del action  # or an idle engine would keep a finished request's drafter alive
        return True

    def _step(self) -> None:
        self._stepping = time.monotonic()
        advanced = self._engine.step()
        self._stepping, now = None, time.monotonic()
        news: list[tuple[Listener, Update | EngineFailed]] = []
        # On a CPU, the proxy handles each chunk on cores that the engine would use.
        on_cpu = self._engine.target.device.type == "cpu"
        crowding = max(1, len(self._listeners) / _FEW_STREAMS) if on_cpu else 1
        for request in advanced:
            own, ended = self._listeners[request], request.finish_reason
            if ended:
                del self._listeners[request]
            if ended or own.told is None or now - own.told >= crowding * own.interval:
                own.told = now
                news.append((own, Update(own.choice, len(request.text), ended)))
        _send(news)


def _send(news: Sequence[tuple[Listener, Update | EngineFailed]]) -> None:
    def deliver(loop: asyncio.AbstractEventLoop) -> None:
        for listener, update in news:
            if listener.loop is loop:
                listener.updates.put_nowait(update)

    for loop in {listener.loop for listener, _ in news}:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(deliver, loop)
