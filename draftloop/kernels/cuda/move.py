"""Copying slots within a cache, in one launch whatever is accepted."""

import math

import triton
import triton.language as tl
from torch import Tensor

from draftloop.kernels.cuda.launch import kernel, options

_ELEMENTS = 4096  # that a program copies at a time


@kernel("sources destinations depth planes slot_count")
def _move(
    cache: tl.tensor,
    sources: tl.tensor,
    destinations: tl.tensor,
    depth: tl.tensor,
    planes: tl.tensor,
    slot_count: tl.tensor,
    WIDTH: tl.constexpr,
    PLANES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    plane = tl.program_id(1) * PLANES + tl.arange(0, PLANES)[:, None]
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first_slot = cache + plane.to(tl.int64) * slot_count * WIDTH + column
    inside = (plane < planes) & (column < WIDTH)
    for at in range(tl.program_id(0) * depth, (tl.program_id(0) + 1) * depth):
        source = tl.load(sources + at).to(tl.int64)
        destination = tl.load(destinations + at).to(tl.int64)
        if source != destination:
            moved = tl.load(first_slot + source * WIDTH, inside)
            tl.store(first_slot + destination * WIDTH, moved, inside)
            tl.debug_barrier()  # the next move may overwrite this one's source


def move(cache: Tensor, sources: Tensor, destinations: Tensor) -> None:
    if not cache.is_contiguous():
        raise ValueError(f"a cache must be contiguous, and this has strides {cache.stride()}")
    (*outer, slot_count, width), (requests, depth) = cache.shape, sources.shape
    planes, columns = math.prod(outer), min(_ELEMENTS, triton.next_power_of_2(width))
    together = _ELEMENTS // columns
    _move[requests, triton.cdiv(planes, together), triton.cdiv(width, columns)](
        *(cache, sources.contiguous(), destinations.contiguous(), depth, planes, slot_count),
        WIDTH=width,
        PLANES=together,
        COLUMNS=columns,
        **options(),
    )
