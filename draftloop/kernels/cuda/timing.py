"""Timing short pieces of work on the device, as a CUDA graph would run them."""

import time
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

_REPLAYS = 5


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """The least time that `work` takes. It is replayed from a graph, so Python's time is left out.

    `work` runs once before, which compiles it. On a CPU, that is the run that is timed.
    """
    started = time.perf_counter()
    work()
    if device.type != "cuda":
        return time.perf_counter() - started
    graph = _capture(work, device)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    graph.replay()  # the device is then busy while the host queues the rest
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    events[-1].synchronize()
    del graph
    torch.cuda.empty_cache()  # a graph's memory is not reused until then
    return min(events[at].elapsed_time(events[at + 1]) for at in range(_REPLAYS)) / 1000


def replayed(work: Callable[[], Tensor], device: torch.device) -> Tensor:
    """What `work` returns when it runs from a graph."""
    results = [work()]
    if device.type == "cuda":
        graph = _capture(lambda: results.append(work()), device)
        graph.replay()
        torch.cuda.synchronize(device)
    return results[-1].clone()


def _capture(work: Callable[[], object], device: torch.device) -> torch.cuda.CUDAGraph:
    """`work` as a graph. `torch.cuda.graph` would also collect garbage, which is slow."""
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        work()  # cuBLAS sets up for a stream on first use, which a capture may refuse
        stream.synchronize()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
    return graph


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
