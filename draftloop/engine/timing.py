"""How long a pass of the target takes on this device."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from draftloop.kernels.reference import Kernels
from draftloop.kernels.rows import Segment
from draftloop.models.cache.pages import new_cache, pages_for
from draftloop.models.target import Target

_REPEATS = 5


@torch.no_grad()
def pass_seconds(target: Target, sizes: Sequence[int], context: int) -> dict[int, float]:
    """Time a pass for each row count, as one request with a draft tree of four children a node."""
    shape, kernels = target.shape, target.kernels
    kernels.claim_threads()
    pages = list(range(pages_for(context + max(sizes))))
    runner = target.runner(new_cache(shape, shape.layers, len(pages) + 1, kernels))
    paths: list[list[int]] = []
    for node in range(max(sizes) - 1):
        paths.append([*(paths[node // 4 - 1] if node >= 4 else []), context + node])
    times = {}
    for rows in sizes:
        segment = Segment(pages, range(context - 1, context), paths[: rows - 1])
        tokens = [row % shape.vocab for row in range(rows)]
        forward = partial(runner.forward, tokens, [segment], list(range(rows)))
        times[rows] = statistics.median(seconds(forward, kernels))
    return times


def seconds(work: Callable[[], object], kernels: Kernels) -> list[float]:
    times = []
    for _ in range(1 + _REPEATS):
        start = time.perf_counter()
        work()
        kernels.wait()
        times.append(time.perf_counter() - start)
    return times[1:]
