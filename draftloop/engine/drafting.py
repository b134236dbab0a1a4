"""The engine's calls into drafters: batched per drafter, and unable to fail a request."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from draftloop.drafters.base import Drafter, Verified
from draftloop.drafters.tree import Tree
from draftloop.engine.request import Request

log = logging.getLogger(__name__)


def start(request: Request) -> None:
    if request.drafter is not None:
        with _guard(request.drafter, [request]):
            request.draft_state = request.drafter.new_state()


def stop(request: Request) -> None:
    state, request.draft_state = request.draft_state, None
    if request.drafter is not None and state is not None:
        with _guard(request.drafter, []):
            request.drafter.release(state)


def taps_needed(requests: Iterable[Request]) -> set[int]:
    return {tap for drafter in _by_drafter(requests) for tap in drafter.taps}


def propose(budgets: Mapping[Request, int]) -> dict[Request, Tree]:
    trees = {request: Tree() for request in budgets}
    for drafter, requests in _by_drafter(r for r in budgets if budgets[r]).items():
        with _guard(drafter, requests):
            states = [request.draft_state for request in requests]
            proposed = drafter.propose(states, [budgets[request] for request in requests])
            for request, tree in zip(requests, proposed, strict=True):
                tree.check(budgets[request], drafter.target.shape.vocab)
                trees[request] = tree
    return trees


def observe(kept_rows: Mapping[Request, list[int]], tapped: Mapping[int, Tensor]) -> None:
    """Show each drafter the rows of the pass that became part of its requests' text."""
    for drafter, requests in _by_drafter(kept_rows).items():
        rows = [row for request in requests for row in kept_rows[request]]
        if drafter.taps:
            taps = torch.stack([tapped[tap] for tap in drafter.taps], 1)[rows]
        else:
            taps = torch.empty(len(rows), 0, 0, device=drafter.target.device)
        parts = taps.split([len(kept_rows[request]) for request in requests])
        verified = [
            Verified(request.text[: request.cached + 1], part)
            for request, part in zip(requests, parts, strict=True)
        ]
        with _guard(drafter, requests):
            drafter.observe([request.draft_state for request in requests], verified)


def _by_drafter(requests: Iterable[Request]) -> dict[Drafter, list[Request]]:
    groups = defaultdict(list)
    for request in requests:
        if request.drafter is not None and request.draft_state is not None:
            groups[request.drafter].append(request)
    return groups


@contextmanager
def _guard(drafter: Drafter, requests: list[Request]) -> Iterator[None]:
    try:
        yield
    except Exception:
        log.warning(
            "The %s drafter failed, so decoding goes on plain.", drafter.kind, exc_info=True
        )
        for request in requests:
            stop(request)
