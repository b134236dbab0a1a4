"""Drafting while the target verifies (PEARL, Liu et al., 2024; SpecBranch, Shen et al., 2025).

A drafter that needs no hidden states goes on down the likeliest outcomes of the pass. Where one
comes true, its next tree takes fewer passes, or none. Ours verifies no token early, and hedges by
the drafter's own confidence.
"""

import logging
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from draftloop.drafters.base import Drafter
from draftloop.engine import drafting
from draftloop.engine.request import Request
from draftloop.kernels.reference import Kernels

log = logging.getLogger(__name__)

_MOST_REQUESTS = 8  # in a larger batch, some request's outcome is nearly always a surprise


def spare_cores() -> int:
    """The cores that the engine's own threads leave."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (cores or 1) - torch.get_num_threads()


class DraftAhead:
    def __init__(self, wanted: bool, kernels: Kernels) -> None:
        self._thread: ThreadPoolExecutor | None = None
        if wanted and kernels.device.type != "cpu":
            log.warning("engine.draft_ahead is off: it needs the target on a CPU.")
        elif wanted and spare_cores() < 1:
            log.warning("engine.draft_ahead is off: no core is spare. Lower engine.threads by one.")
        elif wanted:
            self._thread = ThreadPoolExecutor(1, "ahead", kernels.claim_one_thread)

    @contextmanager
    def during(self, requests: Sequence[Request]) -> Iterator[None]:
        """Draft for those requests until the block ends, and then finish the pass that is begun."""
        if self._thread is None or not 0 < len(requests) <= _MOST_REQUESTS:
            yield
            return
        done = threading.Event()
        work = self._thread.submit(_draft, requests, done)
        try:
            yield
        finally:
            done.set()
            work.result()


@torch.no_grad()
def _draft(requests: Sequence[Request], done: threading.Event) -> None:
    by_drafter: dict[Drafter, list[Request]] = {}
    for request in requests:
        if request.drafter is not None and request.draft_state is not None:
            by_drafter.setdefault(request.drafter, []).append(request)
    for drafter, own in by_drafter.items():
        with drafting.guarded(drafter, own):
            for _ in drafter.draft_ahead([request.draft_state for request in own]):
                if done.is_set():
                    return
