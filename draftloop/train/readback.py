"""Numbers on their way from the device, so that the host can launch more before it reads them."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import torch
from torch import Tensor


class Readback(Mapping[str, float]):
    """Reading waits only for the work that was launched before this was made."""

    def __init__(
        self, scalars: Mapping[str, Tensor], known: Mapping[str, float] | None = None
    ) -> None:
        stacked = torch.stack([x.detach().float() for x in scalars.values()])
        self._names, self._known = list(scalars), dict(known or {})
        self._copy = stacked.to("cpu", non_blocking=stacked.is_cuda)
        self._copied = torch.cuda.current_stream().record_event() if stacked.is_cuda else None

    @cached_property
    def _values(self) -> dict[str, float]:
        if self._copied is not None:
            self._copied.synchronize()
        return dict(zip(self._names, self._copy.tolist(), strict=True)) | self._known

    def __getitem__(self, name: str) -> float:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter((*self._names, *self._known))

    def __len__(self) -> int:
        return len(self._names) + len(self._known)
