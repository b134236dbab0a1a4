"""GET and PUT /v1/draftloop/drafter. Nothing here imports vLLM."""

import asyncio
import hashlib
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, replace
from typing import Protocol

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from draftloop_vllm.checks import Refusal, Slot, check_upload

PATH = "/v1/draftloop/drafter"  # vLLM's API key guards all of /v1
PROTOCOL = 1
KEY_VARIABLE = "DRAFTLOOP_UPSTREAM_KEY"
_LONGEST_LABEL = 200
_UPLOAD_SECONDS = 600


class Drafter(Protocol):
    """The running drafter. Its methods raise a Refusal."""

    async def describe(self) -> Slot: ...

    async def swap(self, body: bytes, label: str) -> None: ...

    async def reset_prefix_cache(self) -> None: ...


@dataclass(frozen=True)
class Access:
    key: str | None  # if set, no other of the server's keys will do
    guarded: bool  # whether the server has an API key, or listens only on this machine

    def check(self, request: Request) -> None:
        if self.key:
            given = request.headers.get("authorization", "").partition(" ")[2]
            if not secrets.compare_digest(_digest(given), _digest(self.key)):
                raise Refusal(403, f"this route takes only the key in the server's {KEY_VARIABLE}")
        elif not self.guarded:
            raise Refusal(
                403,
                "the server has no key, so anyone could replace its drafter. Restart it with "
                f"--api-key, or with {KEY_VARIABLE} set, which guards this route alone",
            )


class Routes:
    def __init__(self, drafter: Drafter, access: Access) -> None:
        self._drafter, self._access = drafter, access
        self._uploading = asyncio.Lock()  # so that this process holds one body at a time

    async def answer(self, request: Request) -> JSONResponse:
        try:
            self._access.check(request)
            slot = await self._drafter.describe()
            if request.method == "PUT":
                slot = await self._put(request, slot)
        except Refusal as refusal:
            error = {"message": str(refusal), "type": "draftloop", "code": refusal.status}
            return JSONResponse({"error": error}, refusal.status)
        return JSONResponse({"protocol": PROTOCOL, **asdict(slot)})

    async def _put(self, request: Request, slot: Slot) -> Slot:
        label, sha256 = (request.query_params.get(name, "") for name in ("label", "sha256"))
        if not (sha256 and 0 < len(label) <= _LONGEST_LABEL and label.isprintable()):
            raise Refusal(
                400, f"the query needs a sha256, and a label of 1 to {_LONGEST_LABEL} characters"
            )
        async with self._uploading:
            try:
                body = await asyncio.wait_for(_read(request, slot.most_bytes), _UPLOAD_SECONDS)
            except asyncio.TimeoutError:  # noqa: UP041, since Python 3.10 tells the two apart
                raise Refusal(400, f"the body took over {_UPLOAD_SECONDS} s to arrive") from None
            await asyncio.to_thread(check_upload, slot, body, sha256)  # streams keep flowing
            await self._drafter.swap(body, label)
        if request.query_params.get("reset_prefix_cache") == "true":
            await self._drafter.reset_prefix_cache()
        return replace(slot, label=label)


def attach(app: FastAPI, answer: Callable[[Request], Awaitable[JSONResponse]]) -> None:
    app.get(PATH, summary="Describe the running drafter")(answer)
    app.put(PATH, summary="Replace the drafter's weights with a safetensors file")(answer)


async def _read(request: Request, most: int) -> bytes:
    too_large = Refusal(413, f"the body exceeds {most} bytes, the most that this drafter can be")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    chunks, size = [], 0
    async for chunk in request.stream():
        if (size := size + len(chunk)) > most:
            raise too_large
        chunks.append(chunk)
    return await asyncio.to_thread(b"".join, chunks)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
