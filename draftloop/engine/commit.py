"""Commit a step: read its results, emit the tokens, and learn what it cost."""

import numpy as np

from draftloop.engine import drafting
from draftloop.engine.budget.base import Timing, charge
from draftloop.engine.launch import Launched, Launcher
from draftloop.engine.request import Request, logprobs_of
from draftloop.engine.scheduler import Scheduler
from draftloop.engine.slots import padded
from draftloop.engine.walk import Walk, walk_down
from draftloop.kernels.rows import slot


def commit(launched: Launched, launcher: Launcher, scheduler: Scheduler) -> list[Request]:
    """Wait for the step, and emit its tokens. Returns the requests that advanced.

    Whatever it gave a request that has since ended, or been pre-empted, is dropped.
    """
    launcher.stream.wait(launched.done)
    batch, walks, advanced = launched.batch, launched.walks, []
    kept, emitted = map(np.asarray, launched.results)
    counts, tokens = (emitted >= 0).sum(1).tolist(), emitted.tolist()
    staying = [r.stay == stay for r, stay in zip(batch.requests, launched.stays, strict=True)]
    if launched.prompt_scores:
        _score_prompts(launched, staying)
    if walks:
        _walk(launched, launcher, staying)
    for at, request in enumerate(batch.requests):
        if not (staying[at] and batch.emitting[at]):
            continue
        walk = walks.get(request)
        if walk and batch.walked[at]:
            length, accepted = walk.root + 1, len(walk.path)
        else:
            length, own = len(request.text), tokens[at][: counts[at]]
            accepted = min(request.emit_all(own), len(own) - 1)
            if walk:
                walk.path = (kept[at, 1 : 1 + accepted] - batch.roots[at] - 1).tolist()
            if launched.scores and (wanted := request.sampling.logprobs) is not None:
                rows, new = launched.scored.searchsorted(kept[at]).tolist(), request.text[length:]
                request.logprobs += logprobs_of(launched.scores, rows[: len(new)], new, wanted)
        if launched.nodes:
            launched.nodes.keep(request, length - 1)
        request.prompted = walk.prompted() if walk else None
        if length > request.prompt_length:
            request.drafted += batch.nodes[at]
            request.drafted_steps += batch.nodes[at] > 0
            request.batched += len(batch.requests)
            request.accepted.append(accepted)
        request.ahead -= launched.most[at]
        # The newest token has no KV yet, even if it was a draft that ended the request.
        scheduler.advance(request, max(length, len(request.text) - 1))
        advanced.append(request)
    return advanced


def _score_prompts(launched: Launched, staying: list[bool]) -> None:
    for request, stays in zip(launched.batch.requests, staying, strict=True):
        if stays and request in launched.prompt_scores:
            at, scores = launched.prompt_scores[request]
            tokens, wanted = (
                request.text[at.start + 1 : at.stop + 1],
                request.sampling.prompt_logprobs,
            )
            request.prompt_logprobs += logprobs_of(scores, range(len(at)), tokens, wanted or 0)


def _walk(launched: Launched, launcher: Launcher, staying: list[bool]) -> None:
    """Do what needs the logits on the host, and tell the device what was accepted here."""
    batch, stream, walks = launched.batch, launcher.stream, launched.walks
    ours = [
        walks[request]
        for request, stays, walked in zip(batch.requests, staying, batch.walked, strict=True)
        if stays and walked
    ]
    start = stream.clock()
    with stream.beside():
        walk_down(ours, launcher.kernels, launcher.slots.samplers, stream)
        for walk in walks.values():
            drafting.keep_top_tokens(walk)
    if ours:
        _keep_accepted(ours, launcher)
        if launched.states:
            roots = dict(zip(batch.requests, batch.roots.tolist(), strict=True))
            rows = [roots[walk.request] + 1 + node for walk in ours for node in walk.path]
            launched.states.commit(np.array(rows, np.int64))
    launched.walking = stream.clock() - start


def _keep_accepted(walks: list[Walk], launcher: Launcher) -> None:
    """Move the accepted nodes' KV and hidden states to follow the text, and add their tokens."""
    stream, requests = launcher.stream, [walk.request for walk in walks]
    if any(walk.path for walk in walks):
        sources, destinations = map(stream.upload, _moves(walks, [r.pages for r in requests]))
        if len(launcher.cache):
            launcher.kernels.move(launcher.cache, sources, destinations)
        if launcher.windowed is not None:
            recent = _moves(walks, [request.recent_pages for request in requests])
            launcher.kernels.move(launcher.windowed, *map(stream.upload, recent))
        launcher.taps.move(sources, destinations, max(len(request.taps) for request in requests))
    tokens = stream.upload(padded([[*walk.request.text[walk.root + 1 :], -1] for walk in walks]))
    launcher.slots.append(stream.integers([r.slot for r in requests]), tokens, counted=True)


def _moves(walks: list[Walk], pages: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """The slots from and to which each walk's accepted nodes go, in those pages."""
    pairs = list(zip(walks, pages, strict=True))
    sources = [[slot(own, walk.root + 1 + n) for n in walk.path] for walk, own in pairs]
    places = [[slot(own, walk.root + 1 + n) for n in range(len(walk.path))] for walk, own in pairs]
    return padded(sources, 0), padded(places, 0)


def learn(launched: Launched, launcher: Launcher) -> Timing:
    """Give the budgets a committed step's times, and charge its requests for their drafts."""
    batch, seconds, timing = launched.batch, launcher.stream.seconds, Timing()
    timing.target = seconds(launched.started, launched.done) + launched.walking
    forwarded = launched.done if launched.forwarded is None else launched.forwarded
    timing.sampling = seconds(forwarded, launched.done) + launched.walking
    for group, requests, (start, caught_up, end), _, _ in launched.drafted:
        timing.catching_up[group] = seconds(start, caught_up)
        timing.drafting[group], timing.asked[group] = seconds(caught_up, end), requests
    stretch = launcher.budget.learn(launched.budget_step, launched.walks, timing)
    if launcher.on_device:
        stretch = _learn_buckets(launched, launcher, timing)
    if timing.asked:
        sizes = zip(batch.requests, batch.nodes, batch.emitting, strict=True)
        charge({request: nodes for request, nodes, emits in sizes if emits}, timing, stretch)
    return timing


def _learn_buckets(launched: Launched, launcher: Launcher, timing: Timing) -> float:
    batch, buckets, nodes = launched.batch, launcher.buckets, sum(launched.batch.nodes)
    prefills = batch.rows > len(batch.requests) + nodes
    stretch = buckets.learn_pass(batch.rows, nodes, timing.target, prefills)
    for group, requests, _, ask, fair in launched.drafted:
        if ask is not None and launcher.measured:
            theirs, seconds = set(requests), timing.drafting[group]
            rows = np.flatnonzero([request in theirs for request in batch.requests])
            ranks = np.asarray(launched.results[0])[rows, 1:] - batch.roots[rows, None] - 1
            extra = timing.catching_up[group] + seconds + timing.target * (1 - 1 / stretch)
            buckets.learn_trees(group, ask, ranks[ranks >= 0], (seconds, extra) if fair else None)
    return stretch
