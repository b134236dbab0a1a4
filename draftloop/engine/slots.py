"""What the device knows of each running request, so that a step needs nothing from the last one."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from draftloop.engine.arrays import Array, library, tensor_of, view_like
from draftloop.engine.request import Request
from draftloop.engine.stream import Stream
from draftloop.kernels.sampling import ENDS, IN_PROMPT, Option, Samplers
from draftloop.models.cache.pages import pages_for


class PageTable:
    """Each slot's pages, on the device. Only the entries that are new are sent."""

    def __init__(self, slots: int, tokens: int, spare_page: int, stream: Stream) -> None:
        self.tensor = torch.full((slots, pages_for(tokens)), spare_page, device=stream.device)
        self._sent: list[list[int]] = [[] for _ in range(slots)]
        self.spare_page, self._stream = spare_page, stream

    def update(self, slots: Iterable[int], lists: Iterable[list[int]]) -> None:
        width, places, values = self.tensor.shape[1], list[int](), list[int]()
        for slot, pages in zip(slots, lists, strict=True):
            if pages != (sent := self._sent[slot]):
                same = min(len(sent), len(pages))
                while pages[:same] != sent[:same]:  # rejected drafts' pages, or another request's
                    same = max(0, same - 2) if pages[0] == sent[0] else 0
                places += range(slot * width + same, slot * width + len(pages))
                values += pages[same:]
                sent[same:] = pages[same:]
        if places:
            self.tensor.view(-1).index_copy_(0, *self._stream.integers([places, values]))

    def invalidate(self) -> None:
        """Send everything again, after an update that may have failed."""
        self._sent = [[] for _ in self._sent]


class RequestSlots:
    """A row of each table for every running request. The last is `spare`: padding uses it."""

    def __init__(
        self, requests: int, context: int, vocab: int, spare_page: int, stream: Stream
    ) -> None:
        self.spare, self.context, self._stream = requests, context, stream
        self._free = list(reversed(range(requests)))

        def table(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(requests + 1, *shape, dtype=dtype, device=stream.device)

        self.cached = table()  # tokens that have their KV
        self.text = table(context + 2)  # the last column takes the writes that are not wanted
        self.pages = PageTable(requests + 1, context, spare_page, stream)
        self.recent: PageTable | None = None  # of `RecentPages`, if the model has them
        self.samplers = Samplers(
            options=table(len(Option), dtype=torch.float64),
            keys=table(),
            bias=table(vocab, dtype=torch.float32),
            counts=table(vocab, dtype=torch.int32),
            marks=table(vocab, dtype=torch.uint8),
        )

    def join(self, request: Request) -> None:
        slot = request.slot = self._free.pop()
        stream, sampling = self._stream, request.sampling
        numbers = stream.integers([request.cached, request.noise_key, *request.text])
        self.cached[slot], self.samplers.keys[slot] = numbers[0], numbers[1]
        self.text[slot, : len(request.text)] = text = numbers[2:]
        self.samplers.options[slot] = stream.upload(sampling.columns(request.prompt_length))
        if sampling.adjusts:
            bias, counts, marks = (x[slot].zero_() for x in self.samplers[2:])
            if sampling.logit_bias:
                tokens, values = sampling.bias_arrays
                bias.index_copy_(0, stream.upload(tokens), stream.upload(values))
            answer = text[request.prompt_length :]
            counts.index_add_(0, answer, torch.ones_like(answer, dtype=counts.dtype))
            marks.index_fill_(0, text[: request.prompt_length], IN_PROMPT)
            ends = stream.integers([token for token in request.end_tokens if token < len(marks)])
            marks.index_copy_(0, ends, marks[ends] | ENDS)

    def send_pages(self, requests: Collection[Request]) -> None:
        numbers = [request.slot for request in requests]
        self.pages.update(numbers, [request.pages for request in requests])
        if self.recent:
            self.recent.update(numbers, [request.recent_pages for request in requests])

    def leave(self, request: Request) -> None:
        if request.slot >= 0:
            self._free.append(request.slot)
            request.slot = -1

    def append(self, slots: Array, tokens: Array, counted: bool) -> None:
        """Write new tokens after those that have their KV, of which the last gets none yet.

        tokens: [requests, most], padded with -1. `counted` also counts them for the penalties.
        """
        xp, real, owners = library(slots), tokens >= 0, slots[:, None]
        cached, text = view_like(slots, self.cached), view_like(slots, self.text)
        at = cached[owners] + xp.arange(tokens.shape[1], device=tokens.device)
        text[owners, xp.where(real, at, text.shape[1] - 1)] = ids = tokens * real
        if tokens.shape[1] > 1:
            cached[slots] += real[:, 1:].sum(1)
        if counted:
            counts = self.samplers.counts
            places, ones = (tensor_of(x.flatten()) for x in (owners * counts.shape[1] + ids, real))
            counts.view(-1).index_add_(0, places, ones.to(counts.dtype))


def padded(lists: Sequence[Sequence[int]], filler: int = -1) -> np.ndarray:
    """The lists as the rows of one table."""
    width = max(map(len, lists))
    return np.array([[*own, *[filler] * (width - len(own))] for own in lists], np.int64)
