"""What the launches of all the Triton kernels share.

Triton compiles a kernel again for each alignment of a pointer, and for integers that are 1 or a
multiple of 16. Two such binaries may add in different orders. So whatever changes from pass to pass
is hidden from the compiler, and options are flags that are read at run time: the binary that was
checked at start-up is then the one that serves.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


def kernel(varying: str = "") -> Callable[[Callable[..., None]], Any]:
    """`triton.jit`, with one binary for all values of the arguments that `varying` names."""
    return lambda function: triton.jit(function, do_not_specialize=varying.split())


def options(early: bool = False) -> dict[str, bool]:
    """Launch options. A fused multiply-add rounds once, so it is not the compiler's to choose."""
    return {"enable_fp_fusion": False, "launch_pdl": early}


@triton.jit
def follow(EARLY: tl.constexpr) -> None:
    """Wait for the kernel before, then let the next one be launched. No memory access precedes it.

    With `EARLY` (programmatic dependent launch, from compute capability 9.0), the cost of starting
    a kernel is hidden behind the one that it follows.
    """
    if EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


def dense(x: Tensor) -> Tensor:
    """`x`, or a copy of it, that is contiguous and starts at a multiple of 16 bytes."""
    aligned = x.storage_offset() * x.element_size() % 16 == 0
    return x.contiguous() if aligned else x.clone(memory_format=torch.contiguous_format)


def strided(table: Tensor) -> tuple[Tensor, int]:
    """A table in which each row is contiguous, and the distance between its rows."""
    table = table if table.stride(1) == 1 else table.contiguous()
    return table, table.stride(0)
