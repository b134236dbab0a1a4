"""The one loop: schedule, propose, one target pass, walk the trees, emit."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from draftloop.config import EngineConfig
from draftloop.drafters.base import Drafter
from draftloop.drafters.tree import Tree
from draftloop.engine import drafting
from draftloop.engine.budget import nodes_per_request
from draftloop.engine.request import Request, Sampling
from draftloop.engine.scheduler import Scheduler, Work
from draftloop.engine.verify import Walk, verify
from draftloop.errors import RequestError, UserError
from draftloop.kernels.rows import PAGE_SIZE, Rows, Segment, slot
from draftloop.models.pages import PagePool, move_slots, new_cache, page_bytes, pages_for
from draftloop.models.target import Target


def context_length(target: Target, config: EngineConfig) -> int:
    """The longest text: the model's limit, or less if the KV pool cannot hold that."""
    return min(target.shape.context, _pool_size(target, config) * PAGE_SIZE)


def _pool_size(target: Target, config: EngineConfig) -> int:
    pages = int(config.kv_gib * 2**30) // page_bytes(target.shape, target.kernels.dtype)
    if pages < 1:
        raise UserError(f"engine.kv_gib: {config.kv_gib} does not hold one page of KV.")
    return min(pages, config.max_requests * (pages_for(target.shape.context) + 1))


class Engine:
    """Plain decoding is this same loop with empty trees. One thread at a time may drive it."""

    def __init__(self, target: Target, config: EngineConfig) -> None:
        self.target = target
        self.config = config
        self._decoder, self._head = target.decoder, target.head
        shape, kernels = target.shape, target.kernels
        pages, self.context = _pool_size(target, config), context_length(target, config)
        self._cache = new_cache(shape, shape.layers, pages, kernels)
        self.scheduler = Scheduler(
            PagePool(pages), self.context, config.max_requests, config.prefill_rows
        )

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def request(
        self, prompt: Sequence[int], sampling: Sampling, drafter: Drafter | None
    ) -> Request:
        """Check a prompt against the limits. Any thread may call this."""
        if not prompt:
            raise RequestError("The prompt is empty.", "prompt")
        if not all(0 <= token < self.target.shape.vocab for token in prompt):
            raise RequestError(f"Token ids must be below {self.target.shape.vocab}.", "prompt")
        room = self.context - len(prompt)
        if room < (sampling.max_tokens or 1):
            raise RequestError(
                f"The prompt's {len(prompt)} tokens and an answer of {sampling.max_tokens or 1} "
                f"exceed the context of {self.context} tokens.",
                "max_tokens" if room > 0 else "prompt",
            )
        return Request(list(prompt), sampling, drafter, len(prompt) + (sampling.max_tokens or room))

    def warm_up(self, drafter: Drafter | None) -> None:
        """Compile and touch what a request needs, so that the first one does not pay for it."""
        list(self.run([self.request([0] * 4, Sampling(max_tokens=4, ignore_eos=True), drafter)]))

    def add(self, request: Request) -> None:
        self.scheduler.waiting.append(request)

    def cancel(self, request: Request) -> None:
        if request.finish_reason is None:
            request.finish_reason = "cancelled"
            self._retire(request)

    def run(self, requests: Iterable[Request], concurrency: int | None = None) -> Iterator[Request]:
        """Yield requests as they finish, taking new ones only as there is room."""
        requests, room = iter(requests), concurrency or self.config.max_requests
        while True:
            for request in islice(requests, room):
                self.add(request)
                room -= 1
            if not self.busy:
                return
            for request in self.step():
                if request.finish_reason:
                    room += 1
                    yield request

    @torch.no_grad()
    def step(self) -> list[Request]:
        """One pass of the target. Returns the requests that gained tokens."""
        work = self._schedule()
        if not work:
            return []
        trees = drafting.propose({item.request: item.budget for item in work})
        rows, hidden, tapped = self._read(work, trees)

        walks: dict[Request, Walk] = {}
        scored: list[int] = []
        for item, (first, end, _) in zip(work, rows.spans, strict=True):
            if item.text.stop == len(item.request.text):
                walks[item.request] = Walk(item.request, trees[item.request], len(scored))
                scored += range(first + len(item.text) - 1, end)
        if walks:
            logits = self._head(self._decoder.norm(hidden[scored]))
            verify(list(walks.values()), logits, self.target.source.end_tokens)

        drafting.observe(self._keep_accepted(work, rows, walks), tapped)
        for request in walks:
            if request.finish_reason:
                self._retire(request)
        return list(walks)

    def _schedule(self) -> list[Work]:
        kernels = self.target.kernels
        kernels.claim_threads()
        decoding = sum(request.decoding for request in self.scheduler.running)
        nodes = nodes_per_request(kernels.cheap_rows, decoding, self.config.budget)
        plan = self.scheduler.plan(nodes)
        for request in plan.evicted:
            drafting.stop(request)
        for item in plan.work:
            if item.text.start == 0:
                drafting.start(item.request)
        return plan.work

    def _read(
        self, work: list[Work], trees: dict[Request, Tree]
    ) -> tuple[Rows, Tensor, dict[int, Tensor]]:
        tokens, segments = [], []
        for item in work:
            tree, end = trees[item.request], item.text.stop
            tokens += item.request.text[item.text.start : end] + tree.tokens
            branches = [[end + n for n in tree.path(node)] for node in range(len(tree))]
            segments.append(Segment(item.request.pages, item.text, branches))
        rows = Rows.of(segments, self.target.device)
        taps = drafting.taps_needed(trees)
        hidden, tapped = self._decoder(self.target.embed(tokens), self._cache, rows, taps)
        return rows, hidden, tapped

    def _keep_accepted(
        self, work: list[Work], rows: Rows, walks: dict[Request, Walk]
    ) -> dict[Request, list[int]]:
        """Move accepted nodes' KV up against the text. Returns each request's surviving rows."""
        kept, moves = {}, []
        for item, (first, _, _) in zip(work, rows.spans, strict=True):
            request, end = item.request, item.text.stop
            path = []
            if walk := walks.get(request):
                if end > request.prompt_length:
                    request.drafted += len(walk.tree)
                    request.accepted.append(len(walk.path))
                # The newest token stays unread, even if it was a draft that ended the request.
                path = walk.path[: len(request.text) - 1 - end]
            moves += [
                (slot(request.pages, end + node), slot(request.pages, end + depth))
                for depth, node in enumerate(path)
                if node != depth
            ]
            request.cached = end + len(path)
            nodes_start = first + len(item.text)
            kept[request] = [*range(first, nodes_start), *(nodes_start + node for node in path)]
        move_slots(self._cache, moves)
        return kept

    def _retire(self, request: Request) -> None:
        drafting.stop(request)
        self.scheduler.remove(request)
