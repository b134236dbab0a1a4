"""Fetch and prepare the next batches while a step runs."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from draftloop.drafters.base import Drafter, Narrowed, Sample

AHEAD = 4  # batches

Fetch = Callable[[], list[Sample]]


def ask_for(samples: Any, indices: Sequence[int]) -> Fetch:
    """A call that returns those samples. A source that has `ask_for` starts making them now."""
    if isinstance(samples, Narrowed):
        fetch = ask_for(samples.samples, indices)
        return lambda: list(Narrowed(fetch(), samples.wanted, samples.held))
    if hasattr(samples, "ask_for"):
        return samples.ask_for(indices)
    return lambda: [samples[index] for index in indices]


def prefetched(
    drafter: Drafter, samples: Any, batches: Iterable[Sequence[int]]
) -> Generator[Any, None, None]:
    """Each batch, as `Drafter.prepare` gives it, on the target's device.

    Data workers are threads, since their work is in NumPy and PyTorch. Training on a CPU has none,
    for the step needs every core.
    """
    device = drafter.target.device
    upload = _uploader(device)

    def prepare(fetch: Fetch) -> Any:
        return upload(drafter.prepare(fetch()))

    def start(fetch: Fetch) -> Callable[[], Any]:
        if device.type == "cpu":
            return partial(prepare, fetch)
        return workers.submit(prepare, fetch).result

    workers, coming = ThreadPoolExecutor(AHEAD, "data"), deque[Callable[[], Any]]()
    try:
        for indices in batches:
            coming.append(start(ask_for(samples, indices)))
            if len(coming) > AHEAD:
                yield coming.popleft()()
        while coming:
            yield coming.popleft()()
    finally:
        workers.shutdown(wait=False)


def _uploader(device: torch.device) -> Callable[[Any], Any]:
    """What copies a batch to the device. On CUDA it has a stream, so that no step waits for it."""
    if device.type != "cuda":
        return partial(tree_map_only, Tensor, lambda x: x.to(device))
    steps, copies = torch.cuda.current_stream(), torch.cuda.Stream()

    def copy(x: Tensor) -> Tensor:
        x = x.pin_memory().to(device, non_blocking=True)
        x.record_stream(steps)  # or its memory could be reused while a step still reads it
        return x

    def upload(batch: Any) -> Any:
        with torch.cuda.stream(copies):
            batch = tree_map_only(Tensor, copy, batch)
        copies.synchronize()
        return batch

    return upload
