"""The device's queue of work: copies that do not wait for it, and marks that time it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

Mark = Any


class Stream:
    """A device that has done its work by the time that a call returns, as a CPU has."""

    asynchronous = False

    def __init__(self, device: torch.device, clock: Callable[[], float]) -> None:
        self.device, self.clock = device, clock

    def upload(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    def integers(self, values: Any) -> Tensor:
        return self.upload(np.array(values, np.int64))

    def download(self, tensor: Tensor) -> Tensor:
        """A copy on the host, which may be read after waiting for any later mark."""
        return tensor.to("cpu", copy=True)

    def mark(self) -> Mark:
        """The moment at which the device finishes what it has been given so far."""
        return self.clock()

    def wait(self, mark: Mark) -> None:
        """Block until that moment."""

    def seconds(self, start: Mark, end: Mark) -> float:
        return end - start

    def beside(self) -> AbstractContextManager[Any]:
        """A context for reading results without waiting for the step that is in flight."""
        return nullcontext()


class CudaStream(Stream):
    asynchronous = True

    def __init__(self, device: torch.device, clock: Callable[[], float]) -> None:
        super().__init__(device, clock)
        self._side = torch.cuda.Stream(device, priority=-1)

    def upload(self, values: np.ndarray) -> Tensor:
        # PyTorch reuses a pinned block only once the copy that reads it is done.
        return torch.from_numpy(values).pin_memory().to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        return pinned.copy_(tensor, non_blocking=True)

    def mark(self) -> Mark:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def wait(self, mark: Mark) -> None:
        mark.synchronize()

    def seconds(self, start: Mark, end: Mark) -> float:
        return start.elapsed_time(end) / 1e3

    def beside(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._side)


def stream_of(device: torch.device, clock: Callable[[], float]) -> Stream:
    return (CudaStream if device.type == "cuda" else Stream)(device, clock)
