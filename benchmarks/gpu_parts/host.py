"""The host's work for one step, with the graphs' replays stubbed out. It needs no GPU.

That is scheduling, the budget, pages, packing the batch, the launches outside the graphs, and the
commit of 5 tokens for every stream. On a GPU it runs beside the step in flight.
"""

import statistics
import time
from functools import cache
from typing import Any

import torch
from torch import Tensor

from draftloop.engine.batch import Bucket, Inputs
from draftloop.engine.budget.buckets import BucketBudget
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.engine.verify import Verified
from draftloop.models.target import Target
from gpu_parts.decoding import decoding
from gpu_parts.model import (
    TOKENS_PER_STEP,
    engine_for,
    prompts,
    random_eagle3,
    random_target,
)

TARGETS_MS = {1: 0.5, 128: 3.0}  # by streams


def measure(toy: bool) -> dict[str, Any]:
    target, steps = random_target(toy=True, tuned=False), 10 if toy else 200
    torch.set_num_threads(1)
    figures = {}
    for streams, most in TARGETS_MS.items():
        times, rows = _step_seconds(target, streams, steps)
        figures[f"{streams} streams, mean ms per step (target {most})"] = 1e3 * statistics.fmean(
            times
        )
        figures[f"{streams} streams, median ms per step"] = 1e3 * statistics.median(times)
        figures[f"{streams} streams, rows per step"] = rows
    return figures


def _step_seconds(target: Target, streams: int, steps: int) -> tuple[list[float], float]:
    length, tokens = 500, TOKENS_PER_STEP * (steps + 120)
    engine = engine_for(target, streams, length + tokens, prefill_rows=1024 - streams)
    _stub_the_device(engine)
    drafter, sampling = random_eagle3(target), Sampling(max_tokens=tokens)
    requests = [
        engine.request(text, sampling, drafter) for text in prompts(target, streams, length)
    ]
    times = []
    with decoding(engine, requests):
        for _ in range(24):  # the budget finds its size
            engine.step()
        drafted = sum(request.drafted for request in requests)
        for _ in range(steps):
            start = time.perf_counter()
            engine.step()
            times.append(time.perf_counter() - start)
        drafted = sum(request.drafted for request in requests) - drafted
    return times, streams + drafted / steps


def _stub_the_device(engine: Engine) -> None:
    """Every tree is accepted as far as the script goes, and every pass takes the same time."""
    launcher, shape = engine.launcher, engine.target.shape
    assert launcher.graphs and launcher.on_device
    launcher.buckets = BucketBudget(cheap_rows=10**6)
    passes, vars(launcher.taps)["move"] = [0], lambda *_, **__: None  # a kernel, on a GPU

    @cache
    def outputs(rows: int) -> tuple[Tensor, list[Tensor], Tensor]:
        hidden = [torch.zeros(rows, shape.hidden)] * (shape.layers + 1)
        return torch.zeros(rows, 1), hidden, torch.zeros(rows, dtype=torch.int64)

    def verify(bucket: Bucket, packed: Tensor) -> Verified:
        inputs, passes[0] = Inputs.of(packed, bucket), passes[0] + 1
        roots, node = inputs.roots.numpy()[:, None], inputs.node.numpy()
        kept = roots + (levels := torch.arange(1 + bucket.depth).numpy())
        real = (
            (roots >= 0) & (levels < TOKENS_PER_STEP) & (node.take(kept, mode="clip") == levels - 1)
        )
        rows, tokens = (torch.from_numpy(x) for x in ((kept + 1) * real - 1, 2 * real - 1))
        return Verified(*outputs(bucket.rows), None, rows, tokens, None, tokens)

    vars(launcher.graphs).update(run=verify)
    vars(launcher.on_device).update(_grow=lambda *_: None, record=None)
    vars(launcher.stream).update(mark=lambda: float(passes[0]))
