"""The decoding loop: schedule a step, launch it, and commit the one before."""

import logging
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from draftloop.drafters.base import Drafter, Origin
from draftloop.engine import drafting
from draftloop.engine.capacity import batch_limits, capacity, device_bytes
from draftloop.engine.commit import commit, learn
from draftloop.engine.config import EngineConfig
from draftloop.engine.grammar import Grammar
from draftloop.engine.graphs import CudaGraphs, Recorder
from draftloop.engine.launch import Launched, Launcher
from draftloop.engine.options import Sampling
from draftloop.engine.prefix_cache import PrefixCache
from draftloop.engine.recent_pages import RecentPages, Snapshots, WindowPages
from draftloop.engine.request import Request
from draftloop.engine.scheduler import Scheduler
from draftloop.engine.stream import stream_of
from draftloop.errors import RequestError, UserError
from draftloop.kernels.rows import PAGE_SIZE
from draftloop.models.target import Target
from draftloop.models.vision.prompts import images_of
from draftloop.models.vision.spans import ImageSpan

log = logging.getLogger(__name__)

OUT_OF_MEMORY = (
    "The device ran out of memory, even for one request. Lower engine.memory_share or "
    "engine.kv_gib, or stop what else is using the device."
)


class Engine:
    """Speculative decoding, batched. One thread at a time may drive it.

    Plain decoding is this same loop with empty trees.
    """

    def __init__(
        self,
        target: Target,
        config: EngineConfig,
        clock: Callable[[], float] = time.perf_counter,
        recorder: type[Recorder] | None = None,
    ) -> None:
        """With a `recorder`, any device runs as a GPU does: with graphs, and one step ahead."""
        self.target, self.config = target, config
        self.step_seconds: dict[str, float] = {}  # what the last committed step spent them on
        shape = target.shape
        target.load()
        wanted = batch_limits(config, device_bytes(target.device))
        self.limits, pool, recent_pool = capacity(target, config, wanted)
        if self.limits != wanted:
            log.warning(
                "Free memory holds the recurrent states of %d requests at once, not of %d.",
                self.limits.max_requests,
                wanted.max_requests,
            )
        self.context = min(shape.context, pool.pages * PAGE_SIZE)
        if self.context < shape.context and config.kv_gib is None:
            log.warning(
                "Free memory limits the context to %d of the model's %d tokens. See "
                "engine.memory_share and engine.kv_gib.",
                self.context,
                shape.context,
            )
        recent: RecentPages | None = None
        if target.layout.windowed:
            recent = WindowPages(PrefixCache(*recent_pool), target.layout.window)
        elif target.layout.recurrent:
            recent = Snapshots(PrefixCache(*recent_pool))
            if target.device.type != "cpu":
                log.warning(
                    "On a GPU, recurrent layers run a token at a time. Serve with --backend vllm, "
                    "and take hidden states from an --extractor."
                )
        self.scheduler = Scheduler(PrefixCache(*pool), self.context, *self.limits, recent)
        recorder = recorder or (CudaGraphs if target.graphable else None)
        stream = stream_of(target.device, clock)
        self.launcher = Launcher(target, config, self.scheduler, stream, recorder)
        self.overlap = recorder is not None
        self._in_flight: Launched | None = None

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def request(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        drafter: Drafter | None,
        grammar: Grammar | None = None,
        **fields: Any,
    ) -> Request:
        """Make a request, checking its prompt and options. Any thread may call this.

        `fields` are more of the `Request`'s, such as its `origin` and `call`. The prompt's images
        are encoded here, unless the caller gives their spans as `images`.
        """
        source, vocab = self.target.source, self.target.shape.vocab
        if not prompt:
            raise RequestError("The prompt is empty.", "prompt")
        if not 0 <= min(prompt) <= max(prompt) < vocab:
            raise RequestError(f"Token ids must be at least 0 and below {vocab}.", "prompt")
        room = self.context - len(prompt)
        longest = max(1, room) if sampling.max_tokens is None else sampling.max_tokens
        if room < longest:
            raise RequestError(
                f"The prompt's {len(prompt)} tokens and an answer of {longest} "
                f"exceed the context of {self.context} tokens.",
                "max_tokens" if room > 0 else "prompt",
            )
        ends = sampling.end_tokens(source.end_tokens)
        sampling.check_against(vocab, ends, longest)
        if images_of(prompt) and "images" not in fields:
            fields["images"] = self.target.encoder.spans(prompt)
        request = Request(
            text=list(prompt),
            sampling=sampling,
            drafter=drafter,
            max_length=len(prompt) + longest,
            end_tokens=ends,
            decode=source.decode,
            special_tokens=source.special_tokens,
            grammar=grammar and grammar.copy(),
            **fields,
        )
        self.set_images(request, request.images)
        return request

    def set_images(self, request: Request, spans: Sequence[ImageSpan]) -> None:
        """Give a request its images' spans, before it is added. Any thread may call this."""
        request.images = spans
        if spans and isinstance(recent := self.scheduler.recent, WindowPages):
            recent.check_images(request, self.limits.prefill_rows)

    def choices(
        self, prompt: Sequence[int], sampling: Sampling, drafter: Drafter | None, **options: Any
    ) -> list[Request]:
        """A request for each of the `n` answers. Only the first scores the prompt, and records."""
        others = replace(sampling, prompt_logprobs=None)
        first = self.request(prompt, sampling, drafter, **options)
        options["images"] = first.images
        rest = [
            self.request(prompt, others, drafter, choice=n, **options) for n in range(1, sampling.n)
        ]
        for request in rest:
            request.record = ()  # it keeps the taps that make it share the first one's pages
        return [first, *rest]

    def warm_up(self, drafter: Drafter | None) -> None:
        """Compile and touch what a request needs, so that the first one does not pay for it."""
        request = self.request([0] * 4, Sampling(max_tokens=6, ignore_eos=True), drafter)
        request.origin = Origin(store=False)
        list(self.run([request]))
        if drafter is not None:  # how it drafts on nonsense says nothing
            self.launcher.budget.forget(drafter)
            self.launcher.buckets.forget(drafter)

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def cancel(self, request: Request) -> None:
        if request.finish_reason is None:
            request.finish_reason = "cancelled"
            self._retire(request)

    def forget(self, selected: Callable[[Origin], bool], drafters: Iterable[Drafter]) -> None:
        """Drop those requests from the prefix cache and the drafters, also any still under way."""
        self.scheduler.forget(selected)
        live = [*self.scheduler.running, *self.scheduler.waiting]
        for request in live:
            if selected(request.origin):
                alone = secrets.token_hex(16)
                request.origin = replace(request.origin, store=False, cache_scope=alone)
                request.page_keys.clear()
        for drafter in {*drafters, *(r.drafter for r in live if r.drafter is not None)}:
            drafter.forget(selected)

    def run(self, requests: Iterable[Request], concurrency: int | None = None) -> Iterator[Request]:
        """Yield requests as they finish, taking new ones only as there is room."""
        requests, room = iter(requests), concurrency or self.limits.max_requests
        while True:
            for request in islice(requests, room):
                self.add(request)
                room -= 1
            if not self.busy:
                return
            for request in self.step():
                if request.finish_reason:
                    if request.out_of_memory or (request.record and request.recorded is None):
                        raise UserError(OUT_OF_MEMORY)
                    room += 1
                    yield request

    @torch.no_grad()
    def step(self) -> list[Request]:
        """Launch a forward pass of the target. Returns the requests that advanced.

        With `overlap`, those are the last step's, which is read while the device runs this one.
        """
        self.target.kernels.claim_threads()
        plan = self.scheduler.plan()
        for request in plan.evicted:
            self.launcher.leave(request)
        try:
            launched = self.launcher.launch(plan.work) if plan.work else None
        except torch.OutOfMemoryError:
            launched, self._in_flight = self._in_flight, None
            return list(dict.fromkeys([*self._commit(launched), *self._make_room()]))
        if self.overlap:
            launched, self._in_flight = self._in_flight, launched
        return self._commit(launched)

    def _commit(self, launched: Launched | None) -> list[Request]:
        if launched is None:
            return []
        try:
            advanced = commit(launched, self.launcher, self.scheduler)
            self.step_seconds = learn(launched, self.launcher).parts()
        except torch.OutOfMemoryError:  # in a walk, which comes first. Its tokens so far stand
            advanced = [request for request in launched.walks if request.slot >= 0]
            self._in_flight = None
            self._finish(advanced)
            return list(dict.fromkeys([*advanced, *self._make_room()]))
        self._finish(advanced)
        return advanced

    def _finish(self, advanced: list[Request]) -> None:
        for request in advanced:
            if request.finish_reason:
                if request.record:
                    with suppress(torch.OutOfMemoryError):
                        positions, taps = range(request.cached), self.launcher.taps
                        request.recorded = taps.read(request, positions, request.record)
                drafting.remember(request)
                self._retire(request)

    def _make_room(self) -> list[Request]:
        """Start the running requests again from their cached pages, in a smaller batch.

        Returns the request that failed, if not even one row at a time fits.
        """
        running = list(self.scheduler.running)
        log.warning("The device ran out of memory, so %d requests are pre-empted.", len(running))
        self.launcher.reset(running)
        if self.scheduler.squeeze():
            return []
        for request in running:
            request.finish_reason, request.out_of_memory = "error", True
            self._retire(request)
        return running

    def _retire(self, request: Request) -> None:
        self.launcher.leave(request)
        self.scheduler.remove(request)
        if not self.scheduler.running:
            self._in_flight = None  # nobody wants its tokens
