"""The HTTP paths. None of them can change a drafter."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import fastapi
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from draftloop.backends.native import EngineFailed
from draftloop.errors import RequestError
from draftloop.serve import limits
from draftloop.serve.access import client_of, key_of
from draftloop.serve.access_log import note_refusal, request_id
from draftloop.serve.endpoint import Endpoint, UnknownModel
from draftloop.serve.metrics import Snapshot, exposition
from draftloop.serve.protocols.openai import ChatCompletion, Completion, error_body
from draftloop.serve.protocols.tokenize import Detokenize, Tokenize

_SMALL_BODY = 1 << 16  # a larger one is parsed on a thread
_MOST_LARGE = 16  # bodies that /tokenize and /detokenize hold at once


class Fleet(Protocol):
    """What one replica can ask of all the replicas together."""

    async def drafters(self, route: str | None) -> list[Any]: ...

    async def metrics(self) -> Snapshot: ...


def build_api(endpoint: Endpoint, fleet: Fleet) -> fastapi.FastAPI:
    keys, default_route = endpoint.config.serve.keys, endpoint.config.route
    source, context = endpoint.source, endpoint.engine.context
    most_tokens = max(context, limits.TOKENIZED)
    one_thread, places = ThreadPoolExecutor(1, "tokenize"), asyncio.Semaphore(_MOST_LARGE)

    async def tokenizing(http: fastapi.Request, work: Callable[[bytes], Any]) -> Response:
        """Large bodies take turns on one thread, so that they hold up only each other."""
        if len(raw := await _read(http)) < _SMALL_BODY:
            return JSONResponse(await asyncio.to_thread(work, raw))
        if places.locked():
            raise HTTPException(429, "Too many long texts are waiting.", {"Retry-After": "1"})
        async with places:
            return await asyncio.wrap_future(one_thread.submit(lambda: JSONResponse(work(raw))))

    async def authorise(http: fastapi.Request) -> None:
        key_of(http.headers, keys)

    api = fastapi.FastAPI(title="draftloop", openapi_url=None, redirect_slashes=False)
    guarded = fastapi.APIRouter(dependencies=[fastapi.Depends(authorise)])

    def completing(kind: type[ChatCompletion | Completion]) -> Callable[..., Awaitable[Response]]:
        async def complete(http: fastapi.Request) -> Response:
            client = client_of(http.headers, keys, default_route)
            endpoint.check_room()
            small = len(raw := await _read(http)) < _SMALL_BODY
            body = kind.parse(raw) if small else await asyncio.to_thread(kind.parse, raw)
            return await endpoint.complete(body, client, request_id(http.headers))

        return complete

    guarded.post("/v1/chat/completions")(completing(ChatCompletion))
    guarded.post("/v1/completions")(completing(Completion))

    @guarded.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [endpoint.model()]}

    @guarded.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        endpoint.check_name(name)
        return endpoint.model()

    @guarded.post("/tokenize")
    async def tokenize(http: fastapi.Request) -> Response:
        def work(raw: bytes) -> dict[str, Any]:
            endpoint.check_name((body := Tokenize.parse(raw)).model)
            body.check(source.tokenizer.chat_template)
            tokens = body.encode(source, most_tokens)
            return {"count": len(tokens), "max_model_len": context, "tokens": tokens}

        return await tokenizing(http, work)

    @guarded.post("/detokenize")
    async def detokenize(http: fastapi.Request) -> Response:
        def work(raw: bytes) -> dict[str, Any]:
            endpoint.check_name((body := Detokenize.parse(raw)).model)
            return {"prompt": body.decode(source, most_tokens)}

        return await tokenizing(http, work)

    @guarded.get("/drafters")
    async def drafters(http: fastapi.Request) -> dict[str, Any]:
        key = key_of(http.headers, keys)
        return {"replicas": await fleet.drafters(key.route if key else None)}

    @guarded.get("/metrics")
    async def metrics(http: fastapi.Request) -> Response:
        key = key_of(http.headers, keys)
        text = exposition(await fleet.metrics(), key.route if key else None)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @api.get("/health")
    async def health() -> dict[str, str]:
        if failure := endpoint.engine_thread.failure:
            raise HTTPException(503, str(failure))
        return {"status": "ok"}

    async def refuse(http: fastapi.Request, error: Exception) -> Response:
        if isinstance(error, HTTPException) and error.status_code in (404, 405):
            try:
                await authorise(http)
            except HTTPException as stranger:
                error = stranger
        status, message, headers = 500, str(error), None
        if isinstance(error, HTTPException):
            status, message, headers = error.status_code, error.detail, error.headers
        elif isinstance(error, RequestError | ClientDisconnect):
            status = 404 if isinstance(error, UnknownModel) else 400
        elif not isinstance(error, EngineFailed):
            message = "The server failed. Its log has the cause."
        field = getattr(error, "field", None)
        endpoint.metrics.refused(status)
        note_refusal(request_id(http.headers), status, field)
        return JSONResponse(error_body(message, status, field), status, headers)

    api.include_router(guarded)
    for kind in (HTTPException, RequestError, ClientDisconnect, EngineFailed, Exception):
        api.add_exception_handler(kind, refuse)
    return api


async def _read(http: fastapi.Request) -> bytes:
    raw = bytearray()
    async for part in http.stream():
        raw += part
        if len(raw) > limits.BODY_BYTES:
            raise HTTPException(413, f"The body is larger than {limits.BODY_BYTES} bytes.")
    return bytes(raw)
