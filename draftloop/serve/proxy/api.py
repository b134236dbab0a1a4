"""The proxy's HTTP routes. It passes on the paths that are listed here, and no others."""

import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

import fastapi
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from draftloop.backends.answer import Answer
from draftloop.backends.replies import Json
from draftloop.config import DEFAULT_ROUTE
from draftloop.drafters.base import Origin
from draftloop.errors import RequestError
from draftloop.serve.access import client_of
from draftloop.serve.access_log import note_answers, note_status, request_id
from draftloop.serve.base_api import Replicas, base_api, read_body
from draftloop.serve.limits import PROXIED_BODY_BYTES
from draftloop.serve.proxy.exchange import Exchange, is_plain_text, parse
from draftloop.serve.proxy.relay import BrokenOff, NoReply, Relay, until_hang_up
from draftloop.serve.proxy.servers import Server, choose
from draftloop.serve.proxy.service import NO_SERVER, Proxy

_CHAT = "/v1/chat/completions"
_COMPLETING = _CHAT, "/v1/completions"  # their replies are read, and can be captured
_GENERATING = *_COMPLETING, "/v1/responses", "/v1/messages"  # they use the prefix cache
_PATHS = {
    "POST": (*_GENERATING, "/v1/messages/count_tokens", "/tokenize", "/detokenize"),
    "GET": ("/v1/models", "/version"),
}
_DELIVERIES = 2  # so that a request that crashes a server cannot crash them all


def build_proxy_api(proxy: Proxy, fleet: Replicas) -> fastapi.FastAPI:
    relay = Relay(own_keys=bool(proxy.config.serve.keys) or proxy.config.backend.kind == "vllm")

    @asynccontextmanager
    async def lifespan(_: fastapi.FastAPI) -> AsyncIterator[None]:
        yield
        await relay.close()

    api = base_api(proxy, fleet, lifespan=lifespan)
    for method, paths in _PATHS.items():
        for path in paths:
            api.router.add_route(path, Forwarder(proxy, relay, path), [method])  # type: ignore[arg-type]
    return api


@dataclass(frozen=True)
class Call:
    """A client's request, ready for whichever server gets it."""

    http: Request
    name: str
    arrived: float
    raw: bytes
    body: Json | None  # if it asks for text to be generated
    origin: Origin
    salt: Json  # the field that keeps its prefixes from other routes and keys, if it needs one
    may_capture: bool


class Forwarder:
    """The ASGI application of one path. The server is sent this path, never a client's spelling."""

    def __init__(self, proxy: Proxy, relay: Relay, path: str) -> None:
        self._proxy, self._relay, self._path = proxy, relay, path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call, proxy = await self._read(Request(scope, receive)), self._proxy
        if failure := proxy.failure:
            raise HTTPException(503, failure, {"Retry-After": "5"})
        if proxy.outstanding >= proxy.capacity:
            raise HTTPException(429, "The queue is full. Try again shortly.", {"Retry-After": "1"})
        untried, deliveries = list(proxy.servers), 0
        spared = () if call.may_capture else proxy.on_trial()  # a trial learns nothing from it
        async with until_hang_up(receive):
            while deliveries < _DELIVERIES and (server := choose(untried, spared)):
                try:
                    return await self._ask(server, call, send)
                except NoReply as failed:
                    server.suspect()
                    untried.remove(server)
                    deliveries += failed.delivered
            if deliveries:
                raise HTTPException(502, "The upstream server failed before it answered.")
            raise HTTPException(503, NO_SERVER, {"Retry-After": "5"})

    async def _read(self, http: Request) -> Call:
        arrived, config, capture = time.perf_counter(), self._proxy.config, self._proxy.capture
        client = client_of(http.headers, config.serve.keys, config.route)
        raw = await read_body(http, PROXIED_BODY_BYTES)
        body = parse(raw) if self._path in _GENERATING else None
        salted = self._path in _GENERATING and bool(client.key or client.route != DEFAULT_ROUTE)
        if salted and body is None:  # otherwise the server says what is wrong with it
            raise RequestError("The body: it is not a JSON object.")
        field = (body or {}).get
        senders, known = (field("user"), field("safety_identifier")), self._proxy.known_routes
        origin = client.origin(field("store") in (None, True), *senders, field("cache_salt"), known)
        storable = self._path in _COMPLETING and origin.store and is_plain_text(body or {})
        return Call(
            http=http,
            name=request_id(http.headers),
            arrived=arrived,
            raw=raw,
            body=body,
            origin=origin,
            salt={"cache_salt": origin.cache_scope} if salted else {},
            may_capture=storable and capture is not None and capture.draws(),
        )

    async def _ask(self, server: Server, call: Call, send: Send) -> None:
        proxy, body, held = self._proxy, call.body, self._proxy.held(server)
        exchange, captured, fields = None, False, call.salt
        if body is not None and self._path in _COMPLETING:
            assert server.client
            captured = call.may_capture and body.get("model") in (None, *server.models)
            options = self._path == _CHAT, call.origin, server.client.dialect, captured
            exchange = Exchange(body, *options, partial(proxy.drafter_since, server, held))
            fields = fields | exchange.added
        raw = json.dumps(body | fields).encode() if body is not None and fields else call.raw

        status: int | None = None  # it stays so if the client hangs up
        server.outstanding += 1
        try:
            url = server.url + self._path
            status = await self._relay.forward(call.http, send, url, server.key, raw, exchange)
        except BrokenOff:
            status = 502
        except Exception:
            status = 0  # the request goes elsewhere, or its error is counted where it is answered
            raise
        finally:
            server.outstanding -= 1
            if exchange and status in (200, None):
                answers = exchange.answers()
                self._count(call, answers, exchange.first_token)
                if captured:
                    proxy.store(answers, held)
            elif status:
                note_status(call.name, status)
                if status >= 400:
                    proxy.metrics.refused(status)
                if status >= 500:
                    server.suspect()

    def _count(self, call: Call, answers: list[Answer], first_token: float | None) -> None:
        metrics = self._proxy.metrics
        if first_token is not None:
            metrics.first_token.observe(first_token - call.arrived)
        for answer in answers:
            if answer.finish_reason:
                metrics.finished(answer, call.arrived, None, first_token)
            else:
                metrics.cancelled.inc()
        note_answers(call.name, answers, time.perf_counter() - call.arrived)
