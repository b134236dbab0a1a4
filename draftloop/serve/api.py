"""The native back end's HTTP paths. None of them can change a drafter."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import fastapi
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException

from draftloop.serve import limits
from draftloop.serve.access import client_of, key_of
from draftloop.serve.access_log import request_id
from draftloop.serve.base_api import Replicas, base_api, read_body
from draftloop.serve.endpoint import Endpoint
from draftloop.serve.generation import Generation
from draftloop.serve.protocols import anthropic, openai, responses
from draftloop.serve.protocols.tokenize import Detokenize, Tokenize
from draftloop.serve.reply import Writer
from draftloop.serve.translation import renaming

_SMALL_BODY = 1 << 16  # a larger one is parsed on a thread
_MOST_LARGE = 16  # bodies that /tokenize and /detokenize hold at once

Reader = Callable[[bytes], tuple[Generation, Writer]]


def build_api(endpoint: Endpoint, fleet: Replicas) -> fastapi.FastAPI:
    keys, default_route = endpoint.config.serve.keys, endpoint.config.route
    source, context = endpoint.source, endpoint.engine.context
    target = endpoint.engine.target
    most_bytes = limits.IMAGE_BODY_BYTES if endpoint.images else limits.BODY_BYTES
    most_tokens = max(context, limits.TOKENIZED)
    one_thread, places = ThreadPoolExecutor(1, "tokenize"), asyncio.Semaphore(_MOST_LARGE)

    async def tokenizing(http: fastapi.Request, work: Callable[[bytes], Any]) -> Response:
        """Large bodies take turns on one thread, so that they hold up only each other.

        So do all that may have images, since a small file can hold many pixels.
        """
        raw = await read_body(http, most_bytes)
        if len(raw) < _SMALL_BODY and not (endpoint.images and b"image" in raw):
            return JSONResponse(await asyncio.to_thread(work, raw))
        if places.locked():
            raise HTTPException(429, "Too many long texts are waiting.", {"Retry-After": "1"})
        async with places:
            return await asyncio.wrap_future(one_thread.submit(lambda: JSONResponse(work(raw))))

    async def authorise(http: fastapi.Request) -> None:
        key_of(http.headers, keys)

    api = base_api(endpoint, fleet)
    guarded = fastapi.APIRouter(dependencies=[fastapi.Depends(authorise)])

    def completing(read: Reader, names: Mapping[str, str]) -> Callable[..., Awaitable[Response]]:
        async def complete(http: fastapi.Request) -> Response:
            client = client_of(http.headers, keys, default_route)
            endpoint.check_room()
            small = len(raw := await read_body(http, most_bytes)) < _SMALL_BODY
            body, writer = read(raw) if small else await asyncio.to_thread(read, raw)
            with renaming(names):
                return await endpoint.complete(body, writer, client, request_id(http.headers))

        return complete

    guarded.post("/v1/chat/completions")(completing(openai.read_chat, {}))
    guarded.post("/v1/completions")(completing(openai.read_text, {}))
    guarded.post("/v1/responses")(completing(responses.read, responses.NAMES))
    guarded.post(anthropic.PATH)(completing(anthropic.read, anthropic.NAMES))

    @guarded.post(f"{anthropic.PATH}/count_tokens")
    async def count_tokens(http: fastapi.Request) -> Response:
        def work(raw: bytes) -> dict[str, Any]:
            endpoint.check_name((chat := anthropic.CountTokens.parse(raw).chat()).model)
            chat.check()
            with renaming(anthropic.NAMES):
                return {"input_tokens": len(chat.encode(target, most_tokens)[0])}

        return await tokenizing(http, work)

    @guarded.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [endpoint.model(name) for name in endpoint.names]}

    @guarded.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        endpoint.check_name(name)
        return endpoint.model(name)

    @guarded.post("/tokenize")
    async def tokenize(http: fastapi.Request) -> Response:
        def work(raw: bytes) -> dict[str, Any]:
            endpoint.check_name((body := Tokenize.parse(raw)).model)
            body.check()
            tokens = body.encode(source, most_tokens, target.processor)
            return {"count": len(tokens), "max_model_len": context, "tokens": tokens}

        return await tokenizing(http, work)

    @guarded.post("/detokenize")
    async def detokenize(http: fastapi.Request) -> Response:
        def work(raw: bytes) -> dict[str, Any]:
            endpoint.check_name((body := Detokenize.parse(raw)).model)
            return {"prompt": body.decode(source, most_tokens)}

        return await tokenizing(http, work)

    api.include_router(guarded)
    return api
