"""What a replica does for each HTTP route. It needs no Ray, so it is tested without one."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

import fastapi
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException

from draftloop.config import Config
from draftloop.engine.engine import Engine
from draftloop.engine.request import Request
from draftloop.errors import RequestError
from draftloop.registry.resolve import open_target
from draftloop.serve.follower import Follower
from draftloop.serve.protocol import ChatCompletion, Completion, Generation, error_body
from draftloop.serve.reply import Reply
from draftloop.serve.worker import EngineFailed, Worker

MAX_BODY_BYTES = 4 << 20


class Endpoint:
    def __init__(self, config: Config) -> None:
        target, route = open_target(config)
        self.source = target.source
        self.engine = Engine(target, config.engine)
        self.follower = Follower(config.drafter, target, route)
        self.engine.warm_up(self.follower.drafter)
        self.follower.start(config.serve.poll_seconds)
        self.worker = Worker(self.engine)
        self._names = {self.source.name, config.target}
        self._created = int(time.time())

    def close(self) -> None:
        self.follower.close()
        self.worker.close()

    def models(self) -> dict[str, Any]:
        name = self.source.name
        entry = {"id": name, "root": name, "object": "model", "owned_by": "draftloop"}
        entry_limits = {"created": self._created, "max_model_len": self.engine.context}
        return {"object": "list", "data": [entry | entry_limits]}

    async def complete(self, kind: type[Generation], http: fastapi.Request) -> Response:
        body = kind.parse(await _read_body(http))
        if body.model is not None and body.model not in self._names:
            message = f"The model '{body.model}' is not served here. Use '{self.source.name}'."
            return JSONResponse(error_body(message, 404, "model"), 404)
        prompt = await asyncio.to_thread(body.encode, self.source)
        drafter = self.follower.drafter if body.speculation else None
        try:
            requests = self.engine.choices(
                prompt, body.sampling(), drafter, chat=kind is ChatCompletion
            )
        except RequestError as error:
            error.field = body.prompt_field if error.field == "prompt" else error.field
            raise
        reply = Reply(body, requests, self.source)
        if body.stream:
            events = self._events(requests, reply, body.stream_options.include_usage)
            return StreamingResponse(events, media_type="text/event-stream")
        async with aclosing(self.worker.generate(requests)) as updates:
            async for _ in updates:
                pass
        return JSONResponse(await asyncio.to_thread(reply.whole))

    async def _events(
        self, requests: list[Request], reply: Reply, usage: bool
    ) -> AsyncIterator[str]:
        try:
            async with aclosing(self.worker.generate(requests)) as updates:
                async for update in updates:
                    if requests[0].sampling.prompt_logprobs is None:
                        chunk = reply.chunk(*update)
                    else:  # a long prompt's logprobs would hold up every other stream
                        chunk = await asyncio.to_thread(reply.chunk, *update)
                    if chunk:
                        yield _event(chunk)
        except EngineFailed as error:
            yield _event(error_body(str(error), 500))
            return
        yield (_event(reply.usage_chunk()) if usage else "") + "data: [DONE]\n\n"


def build_api(endpoint: Endpoint, drafters: Callable[[], Awaitable[list[Any]]]) -> fastapi.FastAPI:
    """`drafters` gathers the status of every replica."""
    api = fastapi.FastAPI(title="draftloop", openapi_url=None)

    @api.post("/v1/chat/completions")
    async def chat(http: fastapi.Request) -> Response:
        return await endpoint.complete(ChatCompletion, http)

    @api.post("/v1/completions")
    async def text(http: fastapi.Request) -> Response:
        return await endpoint.complete(Completion, http)

    @api.get("/v1/models")
    async def models() -> dict[str, Any]:
        return endpoint.models()

    @api.get("/health")
    async def health() -> dict[str, str]:
        if endpoint.worker.failure:
            raise HTTPException(503, str(endpoint.worker.failure))
        return {"status": "ok"}

    @api.get("/drafters")
    async def replicas() -> dict[str, Any]:
        return {"replicas": await drafters()}

    async def refuse(_: fastapi.Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            return JSONResponse(error_body(error.detail, error.status_code), error.status_code)
        if isinstance(error, RequestError):
            return JSONResponse(error_body(str(error), 400, error.field), 400)
        return JSONResponse(error_body(str(error), 500), 500)

    for kind in (HTTPException, RequestError, EngineFailed):
        api.add_exception_handler(kind, refuse)
    return api


async def _read_body(http: fastapi.Request) -> bytes:
    body = bytearray()
    async for part in http.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"The body is larger than {MAX_BODY_BYTES} bytes.")
    return bytes(body)


def _event(value: dict[str, Any]) -> str:
    return f"data: {json.dumps(value)}\n\n"
