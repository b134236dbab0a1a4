"""The HTTP routes and error replies that are the same on every back end."""

from typing import Any, Protocol

import fastapi
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from draftloop.backends.native import EngineFailed
from draftloop.config import Config
from draftloop.errors import RequestError
from draftloop.serve import limits
from draftloop.serve.access import key_of
from draftloop.serve.access_log import note_status, request_id
from draftloop.serve.metrics import Metrics, Snapshot, exposition
from draftloop.serve.protocols import anthropic, openai


class UnknownModel(RequestError):
    pass


class Service(Protocol):
    """What a replica runs: an `Endpoint` on our engine, or a `Proxy` for vLLM or SGLang."""

    config: Config
    metrics: Metrics

    @property
    def failure(self) -> str | None:
        """Why the replica has to be replaced, if it does."""

    @property
    def outage(self) -> str | None:
        """Why it cannot answer requests now, if it cannot."""

    def status(self, route: str | None) -> dict[str, Any]:
        """Its entry in `/drafters`. With `route`, it reveals no other route."""

    def close(self) -> None: ...


class Replicas(Protocol):
    """What one replica can ask of all the replicas together."""

    async def drafters(self, route: str | None) -> list[Any]: ...

    async def metrics(self) -> Snapshot: ...


def base_api(service: Service, fleet: Replicas, **options: Any) -> fastapi.FastAPI:
    """An application with `/health`, `/metrics` and `/drafters`. `options` are FastAPI's."""
    keys = service.config.serve.keys
    api = fastapi.FastAPI(title="draftloop", openapi_url=None, redirect_slashes=False, **options)

    @api.get("/drafters")
    async def drafters(http: fastapi.Request) -> dict[str, Any]:
        key = key_of(http.headers, keys)
        return {"replicas": await fleet.drafters(key.route if key else None)}

    @api.get("/metrics")
    async def metrics(http: fastapi.Request) -> Response:
        key = key_of(http.headers, keys)
        text = exposition(await fleet.metrics(), key.route if key else None)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @api.get("/health")
    async def health() -> dict[str, str]:
        if outage := service.outage:
            raise HTTPException(503, outage)
        return {"status": "ok"}

    async def refuse(http: fastapi.Request, error: Exception) -> Response:
        if isinstance(error, HTTPException) and error.status_code in (404, 405):
            try:
                key_of(http.headers, keys)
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
        service.metrics.refused(status)
        note_status(request_id(http.headers), status, field)
        api = anthropic if anthropic.PATH in http.scope["path"] else openai
        return JSONResponse(api.error_body(message, status, field), status, headers)

    for kind in (HTTPException, RequestError, ClientDisconnect, EngineFailed, Exception):
        api.add_exception_handler(kind, refuse)
    return api


async def read_body(http: fastapi.Request, most: int = limits.BODY_BYTES) -> bytes:
    raw = bytearray()
    async for part in http.stream():
        raw += part
        if len(raw) > most:
            raise HTTPException(413, f"The body is larger than {most} bytes.")
    return bytes(raw)
