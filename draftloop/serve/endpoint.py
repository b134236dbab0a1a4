"""How a replica answers a completion. It needs no Ray, so it is tested without one."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakSet

from fastapi.responses import Response, StreamingResponse
from pydantic_core import to_json
from starlette.exceptions import HTTPException

from draftloop.backends.native import EngineFailed, EngineThread, Update, answer_of
from draftloop.config import Config, ServeConfig
from draftloop.data.recorder import recorded_boundaries, sample_of
from draftloop.drafters.base import Origin
from draftloop.engine.engine import OUT_OF_MEMORY, Engine
from draftloop.engine.grammar import Grammar, Grammars
from draftloop.engine.nodes import node_room
from draftloop.engine.options import Sampling
from draftloop.engine.request import Request
from draftloop.errors import RequestError, UserError
from draftloop.models.source import Source
from draftloop.models.vision.prompts import PromptImage, images_of, with_images
from draftloop.registry.resolve import open_target
from draftloop.serve.access import Client
from draftloop.serve.access_log import note_answers
from draftloop.serve.base_api import UnknownModel
from draftloop.serve.capture import Capture, Offer
from draftloop.serve.eraser import Eraser
from draftloop.serve.generation import Generation
from draftloop.serve.image_queue import ImageQueue
from draftloop.serve.limits import bounded, queue_is_full
from draftloop.serve.metrics import KV_USAGE, REGISTRY_ERRORS, RUNNING, WAITING, Metrics
from draftloop.serve.registry_watcher import KnownRoutes, RegistryWatcher
from draftloop.serve.reply import Answers, Reply, Writer
from draftloop.serve.rule_watcher import RuleWatcher
from draftloop.serve.structured import Compiler
from draftloop.serve.thinking import Thinking
from draftloop.train.trainer import first_taps


@dataclass(frozen=True)
class Ticket:
    """The decision to capture a request, made when it arrives."""

    arm: str | None
    taps: tuple[int, ...]
    record: tuple[int, ...]
    images: tuple[PromptImage, ...]


@dataclass(eq=False)
class Job:
    """One HTTP request's answers: `n` for each of its prompts."""

    name: str
    arrived: float
    requests: list[Request]
    tickets: dict[Request, Ticket]
    unfinished: int  # as far as its client has been told


def sampling_defaults(source: Source, config: ServeConfig) -> dict[str, Any]:
    """The model's defaults for the options that a request leaves out, checked."""
    defaults = source.generation_defaults if config.generation_config else {}
    try:
        Sampling.checked(defaults)
    except RequestError as error:
        raise UserError(
            f"{source.name}: generation_config.json: {error} Mend it, or set "
            "serve.generation_config to false."
        ) from None
    return defaults


class Endpoint:
    def __init__(self, config: Config) -> None:
        target, route = open_target(config)
        self.config, self.source = config, target.source
        self._defaults = sampling_defaults(self.source, config.serve)
        self.engine = Engine(target, config.engine)
        self.images = None if target.processor.refusal else ImageQueue()
        self.metrics = Metrics(self.source.name)
        self.watcher = RegistryWatcher(config.drafter, target, route, config.learn)
        self.watcher.on_swap = self.metrics.swaps.inc
        self.rules = RuleWatcher(config, target, route, self.watcher.champion)
        scheduler, pool = self.engine.scheduler, self.engine.scheduler.pool
        self.metrics.gauge(*RUNNING, lambda: len(scheduler.running))
        self.metrics.gauge(*WAITING, lambda: len(scheduler.waiting))
        self.metrics.gauge(*KV_USAGE, lambda: 1 - pool.free / pool.size)
        self.metrics.gauge(*REGISTRY_ERRORS, lambda: self.watcher.error is not None)
        self.engine.warm_up(self.watcher.champion())
        self.watcher.start(config.serve.poll_seconds)
        self.rules.start(config.serve.poll_seconds)
        self.engine_thread = EngineThread(self.engine, config.serve.stall_seconds)
        self._compiler = Compiler(grammars := Grammars(self.source))
        self._thinking = Thinking(self.source, grammars)
        kept, pause = (config.locations, config.capture), config.serve.poll_seconds
        self.eraser = Eraser(*kept, self.source.name, pause, self._forget)
        self.known_routes = KnownRoutes(config.serve, config.drafter, route, config.relaxed_routes)
        self.capture = None
        if config.serve.capture or config.serve.learn:
            self._first_taps = first_taps(config.training, target)
            on_drop, known = self.metrics.dropped_captures.inc, self.known_routes
            self.capture = Capture(*kept, self.source, on_drop, known, lambda: self.engine.busy)
        self._jobs = WeakSet[Job]()  # weak, since a stream that never starts never ends either
        self._created = int(time.time())

    def close(self) -> None:
        watchers = self.watcher, self.rules, self.known_routes, self.eraser
        for part in *watchers, self._compiler, self.images, self.engine_thread, self.capture:
            if part:
                part.close()

    @property
    def failure(self) -> str | None:
        return str(failure) if (failure := self.engine_thread.failure) else None

    outage = failure

    def status(self, route: str | None) -> dict[str, Any]:
        rules, reason = self.rules.status(route), self.engine.target.inexact_because
        if any(own["serving"] for own in rules.values()):
            reason = "a relaxed acceptance rule is serving"
        told = self.watcher.status(route) | {"exact": reason is None, "inexact_because": reason}
        return told | ({"acceptance": rules} if rules else {})

    def _forget(self, selected: Callable[[Origin], bool]) -> None:
        self._compiler.clear()
        if self.images:
            self.images.forget(selected)
            self.engine.target.encoder.forget()
        self.engine_thread.call(lambda: self.engine.forget(selected, self.watcher.memories()))

    @property
    def names(self) -> list[str]:
        """The model's names in the API. Replies give the first."""
        return self.config.serve.served_model_name or [self.source.name]

    def model(self, name: str) -> dict[str, Any]:
        name = name if name in self.names else self.names[0]
        entry = {"id": name, "root": self.source.name, "object": "model", "owned_by": "draftloop"}
        return entry | {"created": self._created, "max_model_len": self.engine.context}

    def check_name(self, name: str | None) -> None:
        if name is not None and name not in (*self.names, self.source.name, self.config.target):
            message = f"The model '{name[:200]}' is not served here. Use '{self.names[0]}'."
            raise UnknownModel(message, "model")

    def check_room(self, answers: int = 1) -> None:
        if failure := self.engine_thread.failure:
            raise HTTPException(503, str(failure), {"Retry-After": "5"})
        unfinished = (sum(not r.finish_reason for r in job.requests) for job in self._jobs)
        capacity = self.engine.limits.max_requests + self.config.serve.max_queue
        if queue_is_full(unfinished, answers, capacity):
            raise HTTPException(429, "The queue is full. Try again shortly.", {"Retry-After": "1"})

    async def complete(
        self, body: Generation, writer: Writer, client: Client, name: str
    ) -> Response:
        """Answer a request. `writer` gives the reply the shape of the API that it came through."""
        arrived = time.perf_counter()
        self.check_name(body.model)
        body.check()
        sampling, senders = body.sampling(self._defaults), (body.user, body.safety_identifier)
        origin = client.origin(body.store, *senders, body.cache_salt, self.known_routes)
        self.check_room(body.answers)
        demand, strict = body.demand(), body.strict_tools()
        demands, scope = [*filter(None, [demand]), *strict.values()], origin.cache_scope
        grammars = await self._compiler.compile(demands, scope, body.answers if demand else 1)
        grammar = grammars.pop(0) if demand else None
        judges = dict(zip(strict, grammars, strict=True))
        try:
            requests, tickets = await self._prepared(body, sampling, origin, grammar)
        except RequestError as error:
            error.field = body.prompt_field if error.field == "prompt" else error.field
            raise
        readers = self._thinking.readers(body, requests, judges, grammar is not None)
        reply = writer(Answers(requests, readers, self.source, self.names[0]))
        self.check_room(body.answers)
        self._jobs.add(job := Job(name, arrived, requests, tickets, len(requests)))
        if body.stream:
            return StreamingResponse(self._events(job, reply), media_type="text/event-stream")
        async with aclosing(self._generate(job, math.inf)) as updates:
            async for _ in updates:
                pass
        whole = await asyncio.to_thread(lambda: to_json(reply.whole()))
        return Response(whole, media_type="application/json")

    async def _prepared(
        self, body: Generation, sampling: Sampling, origin: Origin, grammar: Grammar | None
    ) -> tuple[list[Request], dict[Request, Ticket]]:
        """The requests, with their images encoded once all else about them has been checked."""
        target, context, images = self.engine.target, self.engine.context, self.images
        options = body, sampling, origin, grammar
        if images is None or not await asyncio.to_thread(body.has_images):
            return await asyncio.to_thread(
                lambda: self._requests(body.encode(target, context), *options)
            )
        with images.place(origin) as place:
            [prompt] = await images.decode(body.encode, target, context)
            requests, tickets = await asyncio.to_thread(self._requests, [prompt], *options)
            scope = origin.route, origin.cache_scope
            spans = await images.encode(target.encoder.steps(prompt, scope, place.origin.store))
        for request in requests:
            request.origin = place.origin
            self.engine.set_images(request, spans)
        return requests, tickets

    def _requests(
        self,
        prompts: list[list[int]],
        body: Generation,
        sampling: Sampling,
        origin: Origin,
        grammar: Grammar | None,
    ) -> tuple[list[Request], dict[Request, Ticket]]:
        route, context, explicit = origin.route, self.engine.context, body.token_limit is not None
        drafter, arm = self.watcher.champion(route) if body.speculation else None, None
        rule = self.rules.pick(route, drafter, sampling) if body.speculation is True else None
        # An inexact answer is not the target's own: no training or trial may have it.
        stored, capture = body.store and sampling.max_tokens != 0 and not rule, self.capture
        capture = capture if stored and capture and capture.draws(prompts) else None
        if body.speculation and not rule:
            drafter, arm = self.watcher.pick(route, bool(capture))
        samplings = bounded(sampling, [len(prompt) for prompt in prompts], context, explicit)
        grammar = self._thinking.constraint(body, prompts[0], grammar)
        options = {"origin": origin, "chat": body.opens_text, "grammar": grammar, "call": object()}
        options["rule"] = rule
        requests, tickets = [], {}
        for prompt, own in zip(prompts, samplings, strict=True):
            ticket = capture and self._ticket(capture, route, arm, prompt)
            record = ticket.record if ticket else ()
            choices = self.engine.choices(prompt, own, drafter, record=record, images=(), **options)
            requests += choices
            if ticket:  # one trace per prompt: its other choices are no independent evidence
                tickets[choices[0]] = ticket
                choices[0].node_room = node_room(drafter) if self.config.capture.branches else 0
        return requests, tickets

    def _ticket(self, capture: Capture, route: str, arm: str | None, prompt: list[int]) -> Ticket:
        champion, target = self.watcher.champion(route), self.engine.target
        taps = champion.taps if champion is not None and champion.trainable else self._first_taps
        records = capture.takes_sample(4 * len(prompt) * (len(taps) + 1) * target.shape.hidden)
        return Ticket(
            arm, taps, recorded_boundaries(target, taps) if records else (), images_of(prompt)
        )

    async def _generate(self, job: Job, interval: float) -> AsyncGenerator[Update]:
        first: dict[Request, float] = {}
        latest: dict[Request, float] = {}
        try:
            async with aclosing(self.engine_thread.generate(job.requests, interval)) as updates:
                async for update in updates:
                    request, now = job.requests[update.choice], time.perf_counter()
                    if request not in first:
                        first[request] = now
                        self.metrics.first_token.observe(now - job.arrived)
                    elif interval < math.inf:
                        self.metrics.between_chunks.observe(now - latest[request])
                    latest[request] = now
                    if update.finish_reason:
                        self._finished(job, request, first[request])
                    yield update
        except (asyncio.CancelledError, GeneratorExit):
            self.metrics.cancelled.inc(job.unfinished)
            raise
        finally:
            self._jobs.discard(job)
            answers = [answer_of(request) for request in job.requests]
            note_answers(job.name, answers, time.perf_counter() - job.arrived)

    def _finished(self, job: Job, request: Request, first_token: float) -> None:
        job.unfinished -= 1
        if request.out_of_memory:
            raise EngineFailed(OUT_OF_MEMORY)
        if request.finish_reason == "error":
            reason = request.grammar and request.grammar.error
            raise RequestError(f"The answer's format could not be enforced: {reason}.")
        answer = answer_of(request)
        self.metrics.finished(answer, job.arrived, request.started or job.arrived, first_token)
        if self.capture and (ticket := job.tickets.get(request)):
            recorded = request.recorded is not None
            sample = partial(sample_of, self.engine.target, request) if recorded else None
            answer = replace(answer, text=with_images(request.text, ticket.images))
            self.capture.offer(Offer(answer, ticket.arm, ticket.taps, sample))

    async def _events(self, job: Job, reply: Reply) -> AsyncIterator[str]:
        try:
            async with aclosing(self._generate(job, self.config.serve.chunk_seconds)) as updates:
                async for update in updates:
                    if job.requests[0].sampling.logprobs is None:
                        event = reply.events(update)
                    else:  # many logprobs at once would hold up every other stream
                        event = await asyncio.to_thread(reply.events, update)
                    if event:
                        yield event
        except (EngineFailed, RequestError) as error:
            status = 400 if isinstance(error, RequestError) else 500
            self.metrics.refused(status)
            yield reply.failure(str(error), status)
            return
        yield reply.closing()
