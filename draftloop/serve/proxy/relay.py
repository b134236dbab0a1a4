"""The data path: one request to one server, and its reply to the client as it arrives."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Any

import aiohttp
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Receive, Send

from draftloop.serve.access import HEADER
from draftloop.serve.protocols import anthropic, openai
from draftloop.serve.proxy.exchange import END, Exchange

_CONNECT_SECONDS = 5
_IDLE_SECONDS = 2  # of a pooled connection. The servers close theirs after 5
_KEEPALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade content-length".split()
)
_NOT_SENT = _HOP_BY_HOP | {b"host", b"accept-encoding", b"expect", HEADER.lower().encode()}
_CREDENTIALS = frozenset({b"authorization", b"x-api-key", b"api-key"})
_NOT_RETURNED = _HOP_BY_HOP | {b"date", b"server", b"content-encoding", b"x-request-id"}
_BROKEN = aiohttp.ClientError, TimeoutError


class NoReply(Exception):
    """The server failed before the client was sent anything, so another can be asked."""

    def __init__(self, delivered: bool) -> None:
        self.delivered = delivered  # the server may have read the request


class BrokenOff(Exception):
    """The server failed in mid-stream, and the client has been sent an error event."""


class Relay:
    """Contacts only the URL that it is given: it uses no proxy, and follows no redirect."""

    def __init__(self, own_keys: bool) -> None:
        """With `own_keys`, a client's credentials are for this proxy, and are not passed on."""
        self._own_keys = own_keys
        self._not_sent = _NOT_SENT | _CREDENTIALS if own_keys else _NOT_SENT

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """Made at its first use, since it belongs to the event loop that serves."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=_IDLE_SECONDS, socket_factory=_kept_alive
            ),
            # An answer may take any time. TCP's keep-alive notices a host that has vanished.
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),  # or one client's would go with all requests
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            trust_env=False,
        )

    async def close(self) -> None:
        await self._session.close()

    async def forward(
        self,
        http: Request,
        send: Send,
        url: str,
        key: str | None,
        body: bytes,
        exchange: Exchange | None,
    ) -> int:
        """Pass the request on, and the reply back. Returns the reply's status."""
        headers = [
            (name.decode("latin-1"), value.decode("utf-8", "replace"))
            for name, value in http.headers.raw
            if name not in self._not_sent
        ]
        if key and self._own_keys:
            headers.append(("Authorization", f"Bearer {key}"))
        query = http.query_params.multi_items()
        try:
            async with self._session.request(
                http.method, url, params=query, headers=headers, data=body, allow_redirects=False
            ) as reply:
                if 300 <= reply.status < 400:
                    raise HTTPException(502, "The upstream server answered with a redirect.")
                exchange = exchange if reply.status == 200 else None
                if reply.content_type == "text/event-stream":
                    await _stream(reply, send, exchange)
                    return reply.status
                content = await reply.read()
        except _BROKEN as error:
            unsent = aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError
            raise NoReply(delivered=not isinstance(error, unsent)) from None
        content = exchange.whole(content) if exchange else content
        await _start(reply, send, [(b"content-length", b"%d" % len(content))])
        await send({"type": "http.response.body", "body": content})
        return reply.status


async def _stream(reply: aiohttp.ClientResponse, send: Send, exchange: Exchange | None) -> None:
    """Send whole events only, so that an error event can follow any of them."""
    await _start(reply, send)
    partial = b""
    try:
        async for data in reply.content.iter_any():
            *events, partial = (partial + data).split(END)
            kept = map(exchange.event, events) if exchange else events
            if body := b"".join(event + END for event in kept if event is not None):
                await send({"type": "http.response.body", "body": body, "more_body": True})
    except _BROKEN:
        broken = True
    else:  # an ingress may end the body properly when the server behind it fails
        broken = exchange is not None and not (exchange.complete or b"[DONE]" in partial)
    last = _error_event(reply.url.path) if broken else partial
    body = (exchange.withheld() if exchange else b"") + last
    await send({"type": "http.response.body", "body": body})
    if broken:
        raise BrokenOff


def _error_event(path: str) -> bytes:
    api = anthropic if path.endswith(anthropic.PATH) else openai
    return api.error_event("The upstream server failed in mid-answer.", 502).encode()


async def _start(
    reply: aiohttp.ClientResponse, send: Send, own: Iterable[tuple[bytes, bytes]] = ()
) -> None:
    theirs = ((name.lower(), value) for name, value in reply.raw_headers)
    headers = [*(header for header in theirs if header[0] not in _NOT_RETURNED), *own]
    await send({"type": "http.response.start", "status": reply.status, "headers": headers})


@asynccontextmanager
async def until_hang_up(receive: Receive) -> AsyncIterator[None]:
    """Cancel the block if the client hangs up. That closes its connection to the server too."""

    async def listen() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        hung_up.reschedule(0)

    try:
        async with asyncio.timeout(None) as hung_up:
            listener = asyncio.create_task(listen())
            try:
                yield
            finally:
                listener.cancel()
    except TimeoutError:
        if not hung_up.expired():
            raise


def _kept_alive(address: tuple[Any, ...]) -> socket.socket:
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):  # macOS lacks the first
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made
