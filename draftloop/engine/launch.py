"""Launch a step: draft, verify, sample, accept and move KV, without waiting for the device."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftloop.drafters.tree import Budget, Draw, Tree
from draftloop.engine import drafting
from draftloop.engine.ahead import DraftAhead
from draftloop.engine.arrays import Array
from draftloop.engine.batch import Batch, Bucket, Inputs, Work
from draftloop.engine.budget.base import FixedBudget, Group, draws_drafts, groups
from draftloop.engine.budget.buckets import Ask, BucketBudget
from draftloop.engine.budget.measured import MeasuredBudget
from draftloop.engine.capacity import MOST_NODES
from draftloop.engine.config import EngineConfig
from draftloop.engine.device_drafting import DeviceDrafting
from draftloop.engine.graphs import Recorder, VerifyGraphs
from draftloop.engine.images import ImageRows, image_rows
from draftloop.engine.nodes import Downloaded, download
from draftloop.engine.request import Request
from draftloop.engine.scheduler import Scheduler
from draftloop.engine.slots import PageTable, RequestSlots
from draftloop.engine.stream import Mark, Stream
from draftloop.engine.taps import TapStore
from draftloop.engine.verify import Verified, Verifier
from draftloop.engine.walk import Walk
from draftloop.errors import UserError
from draftloop.kernels.rows import PAGE_SIZE
from draftloop.kernels.sampling import Scores
from draftloop.models.cache.pages import new_cache
from draftloop.models.cache.states import StatePass, States
from draftloop.models.target import Target

log = logging.getLogger(__name__)

_RECENT = 16  # positions: a drafter that is further behind is catching up, not keeping up


class Drafted(NamedTuple):
    """One call of a drafter."""

    group: Group
    requests: list[Request]
    marks: tuple[Mark, Mark, Mark]  # before catching up, after it, and after drafting
    ask: Ask | None = None  # if it drafted on the device
    fair: bool = True  # its time is that of a usual call


@dataclass
class Launched:
    """A step in flight. Its tensors on the host may be read once `done` has passed."""

    batch: Batch
    stays: list[int]  # each request's, at the launch
    most: list[int]  # tokens that it can add to each
    drafted: list[Drafted]
    budget_step: Any
    started: Mark
    forwarded: Mark | None = None  # if the pass was not a graph
    done: Mark = None
    walking: float = 0.0  # seconds that its commit took to accept on the host
    results: Array = field(init=False)  # [2, requests, 1 + depth]: `kept` and `emitted`
    scored: np.ndarray = field(init=False)  # the rows that `scores` has
    scores: Scores | None = None
    prompt_scores: dict[Request, tuple[range, Scores]] = field(default_factory=dict)
    walks: dict[Request, Walk] = field(default_factory=dict)
    states: StatePass | None = None
    nodes: Downloaded | None = None


class Launcher:
    """Owns the engine's state on the device, and gives the device each step's work."""

    def __init__(
        self,
        target: Target,
        config: EngineConfig,
        scheduler: Scheduler,
        stream: Stream,
        recorder: type[Recorder] | None,
    ) -> None:
        """With a `recorder`, trained drafters run on the device, and the step as graphs."""
        self._config, self._scheduler, self.stream = config, scheduler, stream
        shape, kernels, pages = target.shape, target.kernels, scheduler.pool.size
        self.kernels, requests = kernels, scheduler.max_requests
        layout, recent = target.layout, scheduler.recent.pool.size if scheduler.recent else 0
        self.windowed: Tensor | None = None
        self._states: States | None = None
        try:
            self.cache = new_cache(shape, layout.full, pages + 1, kernels)  # and a spare page
            if layout.windowed:
                self.windowed = new_cache(shape, layout.windowed, recent + 1, kernels)
            if layout.recurrent:
                sizes = layout.recurrent, layout.state_size, requests + 1, recent
                self._states = States(*sizes, kernels.device)
            self.taps = TapStore((pages + 1) * PAGE_SIZE, shape.hidden, kernels, stream)
            self.slots = RequestSlots(requests, scheduler.context, shape.vocab, pages, stream)
            if scheduler.recent:
                self.slots.recent = PageTable(requests + 1, scheduler.context, recent, stream)
        except (OSError, torch.OutOfMemoryError) as error:
            raise UserError("engine.kv_gib: the device has no room for that much KV.") from error
        self.runner = target.runner(self.cache, self.windowed, self._states)
        self._verify = Verifier(self.runner, kernels, self.cache, self.windowed, self.slots)
        self.budget: MeasuredBudget | FixedBudget = MeasuredBudget(shape, kernels.cheap_rows)
        if config.budget is not None:
            self.budget = FixedBudget(config.budget)
        self.measured = config.budget is None
        self._ahead = DraftAhead(config.draft_ahead, kernels)
        self.buckets = BucketBudget(kernels.cheap_rows)
        self.on_device: DeviceDrafting | None = None
        self.graphs: VerifyGraphs | None = None
        self.graphs_failure: str | None = None
        if recorder:
            self.on_device = DeviceDrafting(self.slots, self.taps, stream, config, pages)
            if not layout.recurrent:  # whose passes the host lays out
                self._record_graphs(self.on_device, recorder)

    def _record_graphs(self, on_device: DeviceDrafting, recorder: type[Recorder]) -> None:
        try:
            verify = partial(self._verify, trees=on_device.trees)
            graphs = VerifyGraphs(verify, self.slots, self.stream, recorder())
            graphs.compare()
            self.graphs, on_device.record = graphs, recorder()
        except Exception as error:
            self.graphs_failure = f"{type(error).__name__}: {error}"
            log.warning("CUDA graphs are off. %s", self.graphs_failure)

    def launch(self, work: Work) -> Launched:
        for request in work:
            if request.slot < 0:
                self._join(request)
        drafted: list[Drafted] = []
        nodes, depths = self._draft_on_device(work, drafted)
        trees = self._draft_on_host(work, drafted)
        started = self.stream.mark()
        self.slots.send_pages(work)
        batch = Batch(work, trees, nodes, max(depths.values(), default=0))
        most = [
            emits and 1 + depths.get(request, min(count, batch.depth))
            for request, emits, count in zip(work, batch.emitting, batch.nodes, strict=True)
        ]
        step = self.budget.launched(sum(nodes.values()))
        launched = Launched(batch, [r.stay for r in work], most, drafted, step, started)
        chunks = zip([r.images for r in work], work.values(), batch.firsts.tolist(), strict=True)
        with self._ahead.during(list(trees)):
            self._run(launched, image_rows(chunks, self.stream))
        for (request, text), tokens in zip(work.items(), most, strict=True):
            request.unobserved += len(text) + max(0, tokens - 1)
            if not request.ahead and not request.decoding:
                self._scheduler.advance(request, text.stop)
            request.ahead += tokens
        return launched

    def _join(self, request: Request) -> None:
        request.started = request.started or self.stream.clock()
        self.slots.join(request)
        if self._states and request.cached:
            self._states.restore(
                request.slot, request.recent_pages[request.cached // PAGE_SIZE - 1]
            )
        on_host = request.grammar or draws_drafts(request, self._config.rule == "rejection")
        if self.on_device and not (on_host or request.images or request.rule):
            self.on_device.join(request)
            self.slots.pages.update([request.slot], [request.pages])  # it may draft at once

    def leave(self, request: Request) -> None:
        """Free all that a request holds on the device, apart from its KV pages."""
        drafting.stop(request)
        self.slots.leave(request)
        if self.on_device:
            self.on_device.leave(request)

    def reset(self, running: list[Request]) -> None:
        """Trust nothing that a step which failed half-way has left on the device."""
        for request in running:
            self.leave(request)
        self.slots.pages.invalidate()
        if self.slots.recent:
            self.slots.recent.invalidate()
        if self.on_device:
            self.on_device.pages.invalidate()

    # Verifying

    def _run(self, launched: Launched, images: ImageRows | None) -> None:
        batch, stream = launched.batch, self.stream
        verified = self._verified(launched, images)
        self.taps.write(batch, verified)
        launched.states, launched.nodes = verified.states, download(batch, verified, stream)
        launched.results = results = verified.kept, verified.emitted
        if isinstance(verified.kept, Tensor):
            launched.results = stream.download(torch.stack(results))
        if verified.scores and any(r.sampling.logprobs is not None for r in batch.requests):
            launched.scores = Scores(*map(stream.download, verified.scores))
        for request, (positions, rows) in batch.prompts.items():
            logits = verified.logits[launched.scored.searchsorted(rows.start) :][: len(rows)]
            tokens = self.slots.text[request.slot, positions.start + 1 : positions.stop + 1]
            scores = Scores(*map(stream.download, self.kernels.score(logits, tokens)))
            launched.prompt_scores[request] = positions, scores
        self._start_walks(launched, verified)
        launched.done = stream.mark()

    def _verified(self, launched: Launched, images: ImageRows | None) -> Verified:
        batch, spare, upload = launched.batch, self.slots.spare, self.stream.upload
        rows, embeddings = batch.prompt_tokens()
        prompts = (self.stream.integers(rows), torch.stack(embeddings)) if rows else None
        graphs = None if images or prompts else self.graphs  # a graph's rows are all tokens
        if graphs and (bucket := graphs.bucket(batch.rows, batch.depth)):
            launched.scored = np.arange(bucket.rows)
            return graphs.run(bucket, upload(batch.packed(bucket, launched.scored, spare)))

        def forwarded() -> None:
            launched.forwarded = self.stream.mark()

        launched.scored = batch.scored()
        bucket = Bucket(len(batch.requests), batch.rows, batch.depth, len(launched.scored))
        packed, on_cpu = batch.packed(bucket, launched.scored, spare), self.cache.is_cpu
        inputs = Inputs.of(packed if on_cpu and not self.on_device else upload(packed), bucket)
        trees = self.on_device.trees if self.on_device and batch.on_device else None
        greedy = all(request.sampling.plain for request in batch.requests)
        lazily = on_cpu and (batch.depth > 0 or bool(batch.prompts))
        return self._verify(inputs, trees, greedy, lazily, forwarded, images, prompts)

    def _start_walks(self, launched: Launched, verified: Verified) -> None:
        """Follow each request that the host drafts or accepts for, and keep the logits it needs."""
        batch, logits = launched.batch, verified.logits
        for at, request in enumerate(batch.requests):
            drafter = None if request.weight_slot else request.drafter
            if batch.walked[at] or (drafter is not None and batch.emitting[at]):
                walk = launched.walks[request] = Walk(request, batch.trees.get(request) or Tree())
                if batch.walked[at] or (drafter is not None and drafter.top_tokens):
                    root = launched.scored.searchsorted(batch.roots[at])
                    own = logits[root : root + 1 + len(walk.tree)]
                    walk.logits = own.clone() if self.graphs else own
                prompted = min(walk.tree.tokens, default=0) < 0
                if prompted or (request.rule and request.rule.reads_hidden):
                    nodes = verified.boundaries[-1][batch.roots[at] + 1 :][: len(walk.tree)]
                    walk.hidden = nodes.to(torch.float32, copy=True)

    # Drafting

    def _draft_on_device(
        self, work: Work, drafted: list[Drafted]
    ) -> tuple[dict[Request, int], dict[Request, int]]:
        """Leave trees on the device. Returns each one's nodes, and the depth that it may have."""
        nodes: dict[Request, int] = {}
        depths: dict[Request, int] = {}
        if not self.on_device:
            return nodes, depths
        candidates = groups([r for r in work if r.weight_slot], rejection=False, on_device=True)
        counts = {group: len(requests) for group, requests in candidates.items()}
        if (fixed := self._config.budget) is None:
            asked = self.buckets.ask(counts, len(work), sum(map(len, work.values())))
        else:
            size = min(fixed, MOST_NODES // len(work))
            asked = {group: Ask(size, count) for group, count in counts.items() if size}
        for group, ask in asked.items():
            requests, slot = candidates[group], candidates[group][0].weight_slot
            if ask.requests < len(requests):
                requests = sorted(requests, key=lambda request: request.unobserved)[: ask.requests]
            shape = self.on_device.shape(slot, ask.nodes)
            roomy = self.on_device.reserve(requests, shape)
            room = {r: count for r in roomy if (count := self._scheduler.reserve(r, shape.nodes))}
            if requests := list(room):
                with drafting.guarded(group.drafter, requests):
                    start = self.stream.mark()
                    self.on_device.catch_up(requests, shape)
                    caught_up = self.stream.mark()
                    fair = self.on_device.draft(requests, shape)
                    marks, ask = (
                        (start, caught_up, self.stream.mark()),
                        ask._replace(requests=len(room)),
                    )
                    drafted.append(Drafted(group, requests, marks, ask, fair))
                    nodes |= room
                    depths |= dict.fromkeys(room, shape.depth)
        return nodes, depths

    def _draft_on_host(self, work: Work, drafted: list[Drafted]) -> dict[Request, Tree]:
        theirs = [request for request in work if not request.weight_slot]
        candidates = groups(theirs, rejection=self._config.rule == "rejection")
        if self.on_device and not candidates:
            return {}
        wanted = self.budget.ask(work, {g: x for g, x in candidates.items() if g.mode != "relaxed"})
        wanted |= {r: r.rule.budget(r) for r in theirs if r.rule and r.decoding}
        trees: dict[Request, Tree] = {}
        for group, requests in candidates.items():
            asked = filter(wanted.__contains__, requests)
            fitted = {r: self._fit(r, wanted[r], group, len(wanted)) for r in asked}
            if budgets := {request: budget for request, budget in fitted.items() if budget.nodes}:
                trees |= self._propose(group, budgets, drafted)
        trees = self.budget.choose(trees)
        for request in theirs:  # what a grammar forces is sure to be accepted
            if request.grammar and request.decoding and request.draft_room:
                tree = request.grammar.force(trees.get(request) or Tree())
                room = self._scheduler.reserve(request, min(len(tree), MOST_NODES // len(work)))
                trees[request] = tree.pruned(room)
            if request.rule and request in trees:
                chain = request.rule.arrange(request, trees[request])
                room = self._scheduler.reserve(request, min(len(chain), MOST_NODES // len(work)))
                trees[request] = chain if room == len(chain) else Tree()
        return trees

    def _propose(
        self, group: Group, budgets: Mapping[Request, Budget], drafted: list[Drafted]
    ) -> dict[Request, Tree]:
        start = self.stream.mark()
        if far := [r for r in budgets if not r.observed or r.cached - r.observed > _RECENT]:
            drafting.catch_up(group.drafter, far, self.taps, self.cache)
        caught_up = self.stream.mark()
        sound = [request for request in budgets if not request.drafter_failed]
        drafting.catch_up(group.drafter, sound, self.taps, self.cache)
        trees = drafting.propose(group.drafter, budgets)
        trees |= {
            r: tree.subtree(r.grammar.allowed(tree)) for r, tree in trees.items() if r.grammar
        }
        drafted.append(Drafted(group, list(budgets), (start, caught_up, self.stream.mark())))
        return trees

    def _fit(self, request: Request, budget: Budget, group: Group, sharing: int) -> Budget:
        nodes = self._scheduler.reserve(request, min(budget.nodes, MOST_NODES // sharing))
        if request.rule:  # a chain that the load cut short is not what its gate measured
            return budget if nodes == budget.nodes else Budget(0)
        sampling, draw = request.sampling, None
        if group.mode == "rejection":
            draw = Draw(sampling.temperature, sampling.top_k, request.draft_noise)
        return Budget(nodes, budget.floor, self._config.branches, draw)
