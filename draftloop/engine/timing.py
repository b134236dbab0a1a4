"""How long a pass of the target, and drafting for it, take on this device."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from draftloop.drafters.base import Drafter
from draftloop.drafters.tree import Budget
from draftloop.engine.capacity import page_bytes
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.graphs import CudaGraphs, Eager, Recorder
from draftloop.engine.options import Sampling
from draftloop.kernels.reference import Kernels
from draftloop.kernels.rows import Rows, Segment
from draftloop.models.cache.pages import new_cache, pages_for
from draftloop.models.target import Target

_REPEATS = 5
_PROMPT, _ANSWER = 256, 48  # tokens, at most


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
    times, record = {}, CudaGraphs() if target.graphable else Eager()
    for rows in sizes:
        segment = Segment(pages, range(context - 1, context), paths[: rows - 1])
        scored = torch.arange(rows, device=target.device)
        forward = record(
            partial(runner.run, scored % shape.vocab, Rows.of([segment], target.device), scored)
        )
        times[rows] = statistics.median(seconds(forward, kernels))
    return times


def graph_seconds(
    target: Target,
    drafters: Sequence[Drafter],
    budget: Budget,
    prompt: list[int],
    recorder: type[Recorder] = CudaGraphs,
) -> tuple[list[float], float]:
    """Each drafter's time per step and the target's, in an engine that runs them as graphs."""
    prompt = prompt[-min(_PROMPT, target.shape.context - _ANSWER) :]
    pages = pages_for(len(prompt) + _ANSWER + 2 * budget.nodes) + 2
    kv_gib = pages * page_bytes(target) / 2**30
    config = EngineConfig(
        budget=budget.nodes, branches=budget.branches, max_requests=1, kv_gib=kv_gib
    )
    engine, drafting, passes = Engine(target, config, recorder=recorder), [], []
    for drafter in drafters:
        engine.add(engine.request(prompt, Sampling(max_tokens=_ANSWER, ignore_eos=True), drafter))
        steps = []
        while engine.busy:
            if engine.step():
                steps.append(engine.step_seconds)
        drafting.append(statistics.median(step["drafting"] for step in steps))
        passes += [step["verifying"] for step in steps]
    return drafting, statistics.median(passes)


def seconds(work: Callable[[], object], kernels: Kernels) -> list[float]:
    times = []
    for _ in range(1 + _REPEATS):
        start = time.perf_counter()
        work()
        kernels.wait()
        times.append(time.perf_counter() - start)
    return times[1:]
