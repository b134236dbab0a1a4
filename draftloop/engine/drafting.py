"""The calls into drafters on the host: batched per drafter, and unable to fail a request."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from draftloop.drafters.base import Checked, Drafter, TargetKV, Verified
from draftloop.drafters.tree import Budget, Tree
from draftloop.engine.request import Request
from draftloop.engine.taps import TapStore
from draftloop.engine.walk import Walk
from draftloop.errors import describe
from draftloop.models.vision.spans import past_span, text_positions

log = logging.getLogger(__name__)

_MOST_ROWS = 1024  # per call to `observe`, which bounds the memory that catching up takes


def catch_up(drafter: Drafter, requests: Sequence[Request], store: TapStore, cache: Tensor) -> None:
    """Give the drafter the accepted tokens and hidden states that it has not yet observed."""
    with guarded(drafter, requests):
        for request in requests:
            if request.draft_state is None:
                request.draft_state = drafter.new_state(request.origin)
            if drafter.lookback and not request.images:  # whose positions a drafter does not count
                request.observed = max(request.observed, request.cached - drafter.lookback)
        while behind := [request for request in requests if request.observed < request.cached]:
            verified = []
            for request in behind:
                start = request.observed
                end = min(request.cached, start + max(16, _MOST_ROWS // len(behind)))
                end = past_span(request.images, end)
                taps = store.read(request, range(start, end), drafter.taps)
                kv = TargetKV(cache, request.pages, end)
                news = Verified(request.text[: end + 1], taps, kv=kv)
                if end == request.cached:
                    news = replace(news, checked=request.checked, prompted=request.prompted)
                verified.append(_without_images(news, request) if request.images else news)
                request.observed = end
            drafter.observe([request.draft_state for request in behind], verified)


def _without_images(news: Verified, request: Request) -> Verified:
    """A drafter skips image positions: the hidden states of later text tell it what they show."""
    kept, first = text_positions(request.images, len(news.text)), request.observed
    rows = torch.from_numpy(kept[kept.searchsorted(first) : -1] - first).to(news.taps.device)
    skipped = len(news.text) - len(kept)
    checked = news.checked and news.checked._replace(root=news.checked.root - skipped)
    text = [news.text[at] for at in kept.tolist()]
    return replace(news, text=text, taps=news.taps[rows], checked=checked)


def propose(drafter: Drafter, budgets: Mapping[Request, Budget]) -> dict[Request, Tree]:
    """Ask for a draft tree per request. Returns none if the drafter has failed."""
    if not any(request.drafter_failed for request in budgets):
        with guarded(drafter, list(budgets)):
            states = [request.draft_state for request in budgets]
            trees = dict(zip(budgets, drafter.propose(states, list(budgets.values())), strict=True))
            prompts = 0 if drafter.prompt_embeddings is None else len(drafter.prompt_embeddings)
            for request, tree in trees.items():
                tree.check(budgets[request], drafter.target.shape.vocab, prompts)
            return trees
    return {}


def keep_top_tokens(walk: Walk) -> None:
    """Keep the target's likeliest tokens at every node, for a drafter that asks for them."""
    request, logits = walk.request, walk.logits
    request.checked = None
    if request.drafter is not None and request.drafter.top_tokens and request.draft_state:
        assert logits is not None
        values, tokens = logits.topk(min(request.drafter.top_tokens, logits.shape[1]))
        shares = values.float().softmax(1).tolist()
        request.checked = Checked(walk.root, walk.tree, tokens.tolist(), shares)


def remember(request: Request) -> None:
    shareable = request.origin.store and not request.origin.salted
    if request.drafter is not None and shareable and request.answer:
        with guarded(request.drafter, []):
            request.drafter.remember(request.origin, request.answer, request.draft_state)


def stop(request: Request) -> None:
    state, request.draft_state, request.observed = request.draft_state, None, 0
    if request.drafter is not None and state is not None:
        with guarded(request.drafter, []):
            request.drafter.release(state)


@contextmanager
def guarded(drafter: Drafter, requests: Sequence[Request]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = "The %s drafter failed, so decoding goes on plain: %s"
        log.warning(message, drafter.kind, describe(error), exc_info=True)
        for request in requests:
            request.drafter_failed = True
            stop(request)
