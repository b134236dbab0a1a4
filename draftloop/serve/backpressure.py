"""Back-pressure from an HTTP client to the replica that answers it, which Ray Serve lacks.

Serve forwards a reply as fast as the replica writes it, and what a slow client has not read waits
in Ray's object store, which spills to disk. Here the proxy acknowledges what it has written to the
socket, and the replica stays a fixed window ahead of that. The proxy imports this module, so its
imports are light.
"""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

log = logging.getLogger(__name__)

# Ray passes a result below these sizes inside its RPC, and not through the object store.
_INLINE_BYTES = str(256 << 20)
REPLICA_ENVIRONMENT = {
    "RAY_max_direct_call_object_size": _INLINE_BYTES,
    "RAY_task_rpc_inlined_bytes_limit": _INLINE_BYTES,
}
PROXY_ENVIRONMENT = REPLICA_ENVIRONMENT | {
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{__name__}.proxy_middleware"
}
PIECE_BYTES = 256 << 10  # each is acknowledged
WINDOW_PIECES = 4
_ACK = "draftloop.ack"  # names the ASGI extension, the request for an ack, and the ack


def proxy_middleware() -> list[Middleware]:
    """Serve calls this in each proxy whose controller was started with `PROXY_ENVIRONMENT`."""
    return [Middleware(Acknowledging)]


class Acknowledging:
    """The proxy's half. It changes nothing for applications that ask for no acks."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        inbox = asyncio.Queue[Message]()

        async def send_and_ack(message: Message) -> None:
            await send(message)  # which waits while the socket is full
            if message.get(_ACK):
                inbox.put_nowait({"type": _ACK})

        scope["extensions"] = (scope.get("extensions") or {}) | {_ACK: {}}
        with _forwarding(receive, inbox.put):
            await self._app(scope, inbox.get, send_and_ack)


class Paced:
    """The replica's half, whose `send` waits for the client.

    A waiting reply holds memory, so its connection is closed after `patience` seconds without an
    ack, or after `grace` seconds if more than `most_waiting` replies wait.
    """

    def __init__(
        self, app: ASGIApp, patience: float = 120, grace: float = 5, most_waiting: int = 16
    ) -> None:
        self._app, self._patience, self._grace = app, patience, grace
        self._most_waiting, self._waiting = most_waiting, 0
        self._warned = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if _ACK not in (scope.get("extensions") or {}):
            self._warn_once()
            return await self._app(scope, receive, send)
        inbox, window = asyncio.Queue[Message](), asyncio.Semaphore(WINDOW_PIECES)
        cut_off = asyncio.timeout(None)
        since_ack = 0  # bytes sent since the last piece that asked for one

        async def sort(message: Message) -> None:
            if message["type"] == _ACK:
                window.release()
            else:
                inbox.put_nowait(message)

        async def send_paced(message: Message) -> None:
            nonlocal since_ack
            for piece in _pieces(message):
                since_ack += len(piece.get("body", b""))
                if since_ack >= PIECE_BYTES:
                    if not await self._acquire(window):
                        cut_off.reschedule(0)  # which cancels the application, as a disconnect does
                        await asyncio.Future()
                    piece, since_ack = {**piece, _ACK: True}, 0
                await send(piece)

        try:
            with _forwarding(receive, sort):
                async with cut_off:
                    await self._app(scope, inbox.get, send_paced)
        except TimeoutError:
            if not cut_off.expired():
                raise
            log.warning("A reply was cut off, because its client had stopped reading.")

    async def _acquire(self, window: asyncio.Semaphore) -> bool:
        """Whether the client made room in time."""
        self._waiting += 1
        try:
            for _ in range(round(self._patience / self._grace)):
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._grace):
                        return await window.acquire()
                if self._waiting > self._most_waiting:
                    break
            return False
        finally:
            self._waiting -= 1

    def _warn_once(self) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "Serve's proxy holds slow clients' replies in its memory. To prevent that, start "
                "Serve with the controller_options of serving/serve.yaml."
            )


def _pieces(message: Message) -> Iterator[Message]:
    body = message.get("body", b"")
    for start in range(0, len(body) or 1, PIECE_BYTES):
        if len(body) <= PIECE_BYTES:
            yield message
        else:
            more = start + PIECE_BYTES < len(body) or message.get("more_body", False)
            yield {**message, "body": body[start : start + PIECE_BYTES], "more_body": more}


@contextmanager
def _forwarding(receive: Receive, deliver: Send) -> Iterator[None]:
    """Deliver each message as it arrives, whether or not the application is listening."""

    async def forward() -> None:
        with suppress(Exception):  # a proxy that has died is a disconnect too
            while (message := await receive())["type"] != "http.disconnect":
                await deliver(message)
        await deliver({"type": "http.disconnect"})

    task = asyncio.create_task(forward())
    try:
        yield
    finally:
        task.cancel()
