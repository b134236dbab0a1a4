"""Plain and speculative decoding, side by side, timed by the clock over whole steps.

A random drafter is never right. So it drafts for real, and a script then overwrites its trees.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch.profiler import ProfilerActivity, profile

from draftloop.check.report import memory_bandwidth
from draftloop.drafters.base import Drafter
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.engine.request import Request
from gpu_parts.model import (
    TOKENS_PER_STEP,
    engine_for,
    graphs_switched_off,
    prompts,
    random_eagle3,
    random_target,
    script_acceptance,
)

_WARMING, _PROFILED, _TOP = 4, 3, 14


class Case(NamedTuple):
    engine: Engine
    prompts: list[list[int]]
    sampling: Sampling
    drafter: Drafter | None

    def requests(self) -> list[Request]:
        return [self.engine.request(text, self.sampling, self.drafter) for text in self.prompts]


class Pace(NamedTuple):
    seconds: float  # per step
    tokens: float  # per step and stream
    parts: dict[str, float]


def measure(toy: bool) -> dict[str, Any]:
    target, (length, steps) = random_target(toy), (16, 2) if toy else (256, 30)
    bandwidth, drafter = memory_bandwidth(target.kernels), random_eagle3(target)
    tokens, many = TOKENS_PER_STEP * (_WARMING + steps + _PROFILED + 4), 4 if toy else 32

    def cases(streams: int, nodes: int) -> list[Case]:
        engine = engine_for(target, streams, length + tokens, budget=nodes)
        sampling, texts = Sampling(max_tokens=tokens), prompts(target, streams, length)
        plain = [engine.request(text, sampling, None) for text in texts]
        list(engine.run(plain))
        script_acceptance(engine, [request.text for request in plain])
        return [Case(engine, texts, sampling, own) for own in (None, drafter)]

    alone, batched = cases(1, 31), cases(many, 7)
    # The profiler leaves an overhead behind, so all timing comes first.
    plain, drafted, plain_batch, drafted_batch = (_pace(case, steps) for case in alone + batched)
    failures = {graphs_switched_off(case.engine) for case in alone + batched}
    stretch = drafted.seconds / plain.seconds
    share = target.pass_bytes / plain.seconds / bandwidth
    gain = drafted_batch.tokens / drafted_batch.seconds * plain_batch.seconds
    return {
        "model": target.source.name,
        "graphs switched off": "; ".join(failures),
        "acceptance": f"scripted at {TOKENS_PER_STEP} tokens per step, after real eagle3 drafting",
        "tokens per step, one stream": drafted.tokens,
        f"tokens per step, {many} streams": drafted_batch.tokens,
        "measured memory bandwidth, GB/s": bandwidth / 1e9,
        "plain, one stream, tokens per second": 1 / plain.seconds,
        "plain, one stream, share of the bandwidth (target 0.85)": share,
        "a step of 32 rows, 7 deep, in plain steps (target at most 1.45)": stretch,
        "its drafting, ms": 1e3 * drafted.parts["drafting"],
        "its verifying, ms": 1e3 * drafted.parts["verifying"],
        f"plain, {many} streams, tokens per second": many / plain_batch.seconds,
        f"{many} streams with 8 rows each, times plain (target 1.8)": gain,
        "profile of a plain step": _profile(alone[0]),
        "profile of a speculative step": _profile(alone[1]),
        f"profile of a speculative step of {many} streams": _profile(batched[1]),
    }


@contextmanager
def decoding(engine: Engine, requests: list[Request]) -> Iterator[None]:
    """Within this, all the requests are past their prefill, and their graphs are captured."""
    for request in requests:
        engine.add(request)
    while not all(request.answer for request in requests):
        engine.step()
    for _ in range(_WARMING):
        engine.step()
    yield
    if any(request.finish_reason or request.drafter_failed for request in requests):
        raise RuntimeError("a request ended, or its drafter failed, while it was timed")
    for request in requests:
        engine.cancel(request)


def _pace(case: Case, steps: int) -> Pace:
    with decoding(engine := case.engine, requests := case.requests()):
        # Each step returns when the one before it is done, so one is in flight at both ends.
        before, start = sum(len(request.text) for request in requests), time.perf_counter()
        for _ in range(steps):
            engine.step()
        seconds = time.perf_counter() - start
        tokens = sum(len(request.text) for request in requests) - before
    return Pace(seconds / steps, tokens / steps / len(requests), engine.step_seconds)


def _profile(case: Case) -> list[str]:
    """The kernels that take the most time in a step."""
    kernels = case.engine.target.kernels
    on_gpu = kernels.device.type == "cuda"
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    try:
        with decoding(case.engine, case.requests()):
            kernels.wait()
            with profile(activities=[activity]) as seen:
                for _ in range(_PROFILED):
                    case.engine.step()
                kernels.wait()
    except RuntimeError as error:  # a container may not be allowed to profile
        return [f"The profiler failed: {error}"]
    times = [
        (x.self_device_time_total if on_gpu else x.self_cpu_time_total, x.count, x.key[:70])
        for x in seen.key_averages()
    ]
    return [
        f"{micros / _PROFILED / 1e3:7.3f} ms {calls / _PROFILED:6.0f} calls  {name}"
        for micros, calls, name in sorted(times, reverse=True)[:_TOP]
    ]
