"""Memory for weights. Matrices share huge pages, so that small ones get them too and waste none."""

import mmap
import threading
from contextlib import suppress

import torch
from torch import Tensor

from draftloop.kernels.cpu.simd import LINE

_HUGE_PAGE = 2 << 20
_BLOCK = 16 * _HUGE_PAGE  # goes back to the system with the last matrix in it
_lock = threading.Lock()
_spare = torch.empty(0, dtype=torch.uint8, device="cpu")  # the rest of the newest block


def allocate(size: int) -> Tensor:
    """`size` bytes, which start on a cache line."""
    global _spare
    if size >= _BLOCK // 2:
        return _block(size + -size % _HUGE_PAGE)[:size]
    with _lock:
        if size > len(_spare):
            _spare = _block(_BLOCK)
        taken, _spare = _spare[:size], _spare[size + -size % LINE :]
    return taken


@torch.inference_mode(False)  # or a later matrix in it could be written only in that mode
def _block(size: int) -> Tensor:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # not every system has huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
