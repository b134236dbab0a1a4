"""The threads on which images are decoded and encoded, apart from all that text requests use."""

import asyncio
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from starlette.exceptions import HTTPException

from draftloop.cluster.threads import apart
from draftloop.drafters.base import Origin
from draftloop.models.vision.spans import ImageSpan
from draftloop.serve import limits

T = TypeVar("T")

_ENCODING = 4  # requests that take turns at the encoder. Each holds the pixels of one image


@dataclass(eq=False)
class Place:
    origin: Origin  # of the request that holds it


class ImageQueue:
    """A bad image is found by a decoding thread, so it never waits for the encoder."""

    def __init__(self) -> None:
        self._decoders = ThreadPoolExecutor(2, "decode-images")
        self._encoder = ThreadPoolExecutor(1, "encode-images")
        self._turns, self._places = asyncio.Semaphore(_ENCODING), set[Place]()

    def close(self) -> None:
        for threads in self._decoders, self._encoder:
            threads.shutdown(cancel_futures=True)

    @contextmanager
    def place(self, origin: Origin) -> Iterator[Place]:
        if len(self._places) >= limits.IMAGE_REQUESTS:
            raise HTTPException(429, "Too many images are waiting.", {"Retry-After": "1"})
        self._places.add(place := Place(origin))
        try:
            yield place
        finally:
            self._places.remove(place)

    def forget(self, selected: Callable[[Origin], bool]) -> None:
        """Do for the waiting requests what `Engine.forget` does for those that have reached it."""
        for place in self._places.copy():
            if selected(place.origin):
                place.origin = replace(place.origin, store=False, cache_scope=secrets.token_hex(16))

    async def decode(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._decoders.submit(apart, work, *arguments))

    async def encode(self, steps: Iterator[list[ImageSpan]]) -> list[ImageSpan]:
        """Take turns by tile, so that a small image does not wait for all of a large one."""
        spans: list[ImageSpan] = []
        async with self._turns:
            while True:
                step = await asyncio.wrap_future(self._encoder.submit(apart, next, steps, None))
                if step is None:
                    return spans
                spans += step
