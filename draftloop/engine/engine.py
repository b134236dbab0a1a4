"""The decoding loop: schedule, draft, one forward pass of the target, accept, emit."""

import logging
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from draftloop.drafters.base import Drafter, Origin
from draftloop.drafters.tree import Budget, Draw, Tree
from draftloop.engine import drafting
from draftloop.engine.acceptance import Walk, verify
from draftloop.engine.budget.base import FixedBudget, Group, Timing, Work, charge, groups
from draftloop.engine.budget.measured import MeasuredBudget
from draftloop.engine.capacity import MOST_NODES, capacity
from draftloop.engine.config import EngineConfig
from draftloop.engine.grammar import Grammar
from draftloop.engine.options import Sampling
from draftloop.engine.prefix_cache import PrefixCache
from draftloop.engine.request import Request
from draftloop.engine.sampling import score
from draftloop.engine.scheduler import Scheduler
from draftloop.engine.taps import TapStore
from draftloop.errors import RequestError, UserError
from draftloop.kernels.rows import PAGE_SIZE, Segment, slot
from draftloop.models.cache.pages import move_slots, new_cache
from draftloop.models.runner import ForwardOutput
from draftloop.models.target import Target

log = logging.getLogger(__name__)

_RECENT = 16  # positions: a drafter that is further behind is catching up, not keeping up


class Layout:
    """The rows of one forward pass: each request's text tokens, and then its draft tree."""

    def __init__(self, work: Work, trees: dict[Request, Tree]) -> None:
        self.tokens: list[int] = []
        self.segments: list[Segment] = []
        self.text_rows: dict[Request, range] = {}
        self.scored: list[int] = []
        self.walks: dict[Request, Walk] = {}
        self._prompts: list[tuple[Request, range, int]] = []  # positions, and their first logits
        for request, text in work.items():
            self._add(request, text, trees.get(request) or Tree())

    def _add(self, request: Request, text: range, tree: Tree) -> None:
        rows = self.text_rows[request] = range(len(self.tokens), len(self.tokens) + len(text))
        self.tokens += request.text[text.start : text.stop] + tree.tokens
        branches = [[text.stop + n for n in tree.path(node)] for node in range(len(tree))]
        self.segments.append(Segment(request.pages, text, branches))
        if unscored := range(request.unscored.start, min(request.unscored.stop, text.stop)):
            self._prompts.append((request, unscored, len(self.scored)))
            self.scored += [rows[position - text.start] for position in unscored]
        if text.stop == len(request.text):
            self.walks[request] = Walk(request, tree, len(self.scored))
            self.scored += range(rows.stop - 1, len(self.tokens))

    def score_prompts(self, logits: torch.Tensor) -> None:
        for request, positions, first in self._prompts:
            tokens = request.text[positions.start + 1 : positions.stop + 1]
            alternatives = [request.sampling.prompt_logprobs or 0] * len(tokens)
            request.prompt_logprobs += score(logits[first:][: len(tokens)], tokens, alternatives)


class Engine:
    """Speculative decoding, batched. One thread at a time may drive it.

    Plain decoding is this same loop with empty trees.
    """

    def __init__(
        self, target: Target, config: EngineConfig, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.target, self.config, self._clock = target, config, clock
        self.step_seconds: dict[str, float] = {}  # what the last step spent them on
        shape, kernels = target.shape, target.kernels
        target.load()
        pages, idle_pages = capacity(target, config)
        self.context = min(shape.context, pages * PAGE_SIZE)
        if self.context < shape.context and config.kv_gib is None:
            log.warning(
                "Free memory limits the context to %d of the model's %d tokens. See "
                "engine.memory_share and engine.kv_gib.",
                self.context,
                shape.context,
            )
        try:
            self._cache = new_cache(shape, shape.layers, pages + 1, kernels)
            self._taps = TapStore(pages * PAGE_SIZE, shape.hidden, kernels)
        except (OSError, torch.OutOfMemoryError) as error:
            raise UserError("engine.kv_gib: the device has no room for that much KV.") from error
        self.runner = target.runner(self._cache)
        self.scheduler = Scheduler(
            PrefixCache(pages, idle_pages), self.context, config.max_requests, config.prefill_rows
        )
        self._budget = (
            MeasuredBudget(shape, kernels.cheap_rows)
            if config.budget is None
            else FixedBudget(config.budget)
        )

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

        `fields` are more of the `Request`'s, such as its `origin` and `call`.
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
        return Request(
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

    def choices(
        self, prompt: Sequence[int], sampling: Sampling, drafter: Drafter | None, **options: Any
    ) -> list[Request]:
        """A request for each of the `n` answers. Only the first scores the prompt, and records."""
        others = replace(sampling, prompt_logprobs=None)
        first = self.request(prompt, sampling, drafter, **options)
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
        if isinstance(self._budget, MeasuredBudget) and drafter is not None:
            self._budget.forget(drafter)  # how it drafts on nonsense says nothing

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def cancel(self, request: Request) -> None:
        if request.finish_reason is None:
            request.finish_reason = "cancelled"
            self._retire(request)

    def forget(self, selected: Callable[[Origin], bool], drafters: Iterable[Drafter]) -> None:
        """Drop those requests from the prefix cache and the drafters, also any still under way."""
        self.scheduler.pool.forget(selected)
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
        """Run one forward pass of the target. Returns the requests that advanced."""
        self.target.kernels.claim_threads()
        plan = self.scheduler.plan()
        timing = Timing()
        for request in plan.evicted:
            drafting.stop(request)
        if not plan.work:
            return []
        trees = self._with_forced(plan.work, self._budget.choose(self._propose(plan.work, timing)))

        start = self._clock()
        for request in plan.work:
            request.started = request.started or start
        layout = Layout(plan.work, trees)
        output = self.runner.forward(layout.tokens, layout.segments, layout.scored or [0])
        self.target.kernels.wait()
        read = self._clock()
        layout.score_prompts(output.logits)
        verify(list(layout.walks.values()), output.logits)
        drafting.keep_top_tokens(list(layout.walks.values()), output.logits)
        timing.sampling = self._clock() - read
        self._keep_accepted(plan.work, layout, output)
        self.target.kernels.wait()
        timing.target = self._clock() - start

        self.step_seconds = timing.parts()
        charge(layout.walks, timing, stretch=self._budget.learn(layout.walks, timing))
        for request in layout.walks:
            if request.finish_reason:
                if request.record:
                    request.recorded = self._taps.read(
                        request, range(request.cached), request.record
                    )
                drafting.remember(request)
                self._retire(request)
        return list(layout.walks)

    def _propose(self, work: Work, timing: Timing) -> dict[Request, Tree]:
        candidates = groups(work, rejection=self.config.rule == "rejection")
        wanted = self._budget.ask(work, candidates)
        trees: dict[Request, Tree] = {}
        for group, requests in candidates.items():
            asked = filter(wanted.__contains__, requests)
            fitted = {r: self._fit(r, wanted[r], group, len(wanted)) for r in asked}
            if budgets := {request: budget for request, budget in fitted.items() if budget.nodes}:
                trees |= self._draft(group, budgets, timing)
        return trees

    def _draft(
        self, group: Group, budgets: dict[Request, Budget], timing: Timing
    ) -> dict[Request, Tree]:
        start = self._clock()
        if far := [r for r in budgets if not r.observed or r.cached - r.observed > _RECENT]:
            drafting.catch_up(group.drafter, far, self._taps)
            self.target.kernels.wait()
        caught_up = self._clock()
        sound = [request for request in budgets if not request.drafter_failed]
        drafting.catch_up(group.drafter, sound, self._taps)
        trees = drafting.propose(group.drafter, budgets)
        trees |= {
            r: tree.subtree(r.grammar.allowed(tree)) for r, tree in trees.items() if r.grammar
        }
        timing.catching_up[group] = caught_up - start
        timing.drafting[group] = self._clock() - caught_up
        timing.asked[group] = list(budgets)
        return trees

    def _with_forced(self, work: Work, trees: dict[Request, Tree]) -> dict[Request, Tree]:
        """Add the tokens that a grammar forces as drafts: they are sure to be accepted."""
        for request in work:
            if request.grammar and request.decoding and request.draft_room:
                tree = request.grammar.force(trees.get(request) or Tree())
                room = self.scheduler.reserve(request, min(len(tree), MOST_NODES // len(work)))
                trees[request] = tree.pruned(room)
        return trees

    def _fit(self, request: Request, budget: Budget, group: Group, sharing: int) -> Budget:
        nodes = self.scheduler.reserve(request, min(budget.nodes, MOST_NODES // sharing))
        sampling, draw = request.sampling, None
        if group.mode == "rejection":
            draw = Draw(sampling.temperature, sampling.top_k, request.draft_noise)
        return Budget(nodes, budget.floor, self.config.branches, draw)

    def _keep_accepted(self, work: Work, layout: Layout, output: ForwardOutput) -> None:
        """Move accepted nodes' KV to follow the text, and store the kept rows' hidden states."""
        kept, moves = {}, []
        for request, text in work.items():
            path, end = [], text.stop
            if walk := layout.walks.get(request):
                if end > request.prompt_length:
                    request.drafted += len(walk.tree)
                    request.drafted_steps += bool(walk.tree)
                    request.accepted.append(len(walk.path))
                # The newest token gets no KV yet, even if it was a draft that ended the request.
                path = walk.path[: len(request.text) - 1 - end]
            moves += [
                (slot(request.pages, end + node), slot(request.pages, end + depth))
                for depth, node in enumerate(path)
                if node != depth
            ]
            rows = layout.text_rows[request]
            kept[request] = [*rows, *(rows.stop + node for node in path)]
        move_slots(self._cache, moves)
        self._taps.write(kept, output.boundaries)
        for request, surviving in kept.items():
            self.scheduler.advance(request, request.cached + len(surviving))

    def _retire(self, request: Request) -> None:
        drafting.stop(request)
        self.scheduler.remove(request)
