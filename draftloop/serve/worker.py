"""The thread that drives the engine, and the bridge from asyncio to it."""

import asyncio
import logging
import queue
import threading
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from draftloop.engine.engine import Engine
from draftloop.engine.request import Request

log = logging.getLogger(__name__)


class EngineFailed(RuntimeError):
    """The engine thread has ended. The replica fails its health check, and is replaced."""


@dataclass(frozen=True)
class Update:
    length: int  # of the request's text
    finish_reason: str | None


Listener = Callable[[Update | EngineFailed], None]


class Worker:
    """Other threads reach the engine only through the inbox, which is read between two steps."""

    def __init__(self, engine: Engine) -> None:
        self.failure: EngineFailed | None = None
        self._engine = engine
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._listeners: dict[Request, Listener] = {}
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    async def generate(self, request: Request) -> AsyncGenerator[tuple[list[int], str | None]]:
        """Yields new tokens and the finish reason. Leaving early cancels the request."""
        loop, updates = asyncio.get_running_loop(), asyncio.Queue[Update | EngineFailed]()

        def listen(update: Update | EngineFailed) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(updates.put_nowait, update)

        self._inbox.put(partial(self._add, request, listen))
        sent, finish_reason = request.prompt_length, None
        try:
            while finish_reason is None:
                update = await updates.get()
                while not updates.empty():  # a slow reader gets fewer, larger pieces
                    update = updates.get_nowait()
                if isinstance(update, EngineFailed):
                    raise update
                finish_reason = update.finish_reason
                yield request.text[sent : update.length], finish_reason
                sent = update.length
        finally:
            self._inbox.put(partial(self._cancel, request))

    def _add(self, request: Request, listener: Listener) -> None:
        if self.failure:
            listener(self.failure)
        else:
            self._listeners[request] = listener
            self._engine.add(request)

    def _cancel(self, request: Request) -> None:
        if self._listeners.pop(request, None):
            self._engine.cancel(request)

    def _run(self) -> None:
        while self._read_inbox():
            try:
                self._step()
            except Exception as error:
                log.exception("The engine failed.")
                self.failure = EngineFailed(f"The engine failed: {error}")
                while self._listeners:
                    self._listeners.popitem()[1](self.failure)

    def _read_inbox(self) -> bool:
        """Waits while there is nothing to do. False once the worker is closed."""
        while not (self._listeners and self._inbox.empty()):
            if (action := self._inbox.get()) is None:
                return False
            action()
            del action  # or an idle engine would keep a finished request's drafter alive
        return True

    def _step(self) -> None:
        for request in self._engine.step():
            listener = self._listeners[request]
            if request.finish_reason:
                del self._listeners[request]
            listener(Update(len(request.text), request.finish_reason))
