"""Float32 rows times bfloat16 weights, at the speed of memory for a few rows.

Weights are packed in panels two registers wide: `[out / PANEL, in, LANES]` 32-bit words, each
holding column c in its low half and column c + LANES in its high half. A shift and a mask widen
them to float32 exactly. Each output is one chain of multiply-adds over the inputs in order,
whatever the number of rows.
"""

import mmap
from contextlib import suppress
from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from draftloop.kernels.cpu import simd
from draftloop.kernels.cpu.simd import F32, I32, I64, LANES, REGISTERS, intrinsic

PANEL = 2 * LANES
# Rows whose two sums each stay in registers. Past 8, LLVM spills, which costs a third more.
TILE = min(8, (REGISTERS - 4) // 2)
_WORD_BYTES = 4
_COUNTER_GAP = 16  # keeps the threads' counters in different cache lines
_HUGE_PAGE = 2 << 20
UNROLL = 4  # inputs per turn of the inner loop


def _pack(weight: Tensor) -> np.ndarray:
    padded = F.pad(weight.to(torch.bfloat16), (0, 0, 0, -len(weight) % PANEL))
    halves = padded.view(torch.int16).view(-1, 2, LANES, weight.shape[1]).permute(0, 3, 2, 1)
    size = halves.nbytes + -halves.nbytes % _HUGE_PAGE
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # not every system has huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    panels = np.frombuffer(memory, np.int16, halves.numel()).reshape(halves.shape)
    torch.from_numpy(panels).copy_(halves)
    return panels.view(np.uint32)[..., 0]


def _emit_tile(builder: Any, rows: int, args: Any) -> None:
    x, panel, out, depth, out_stride, ahead, pace = args
    floats, words = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
    x = builder.inttoptr(x, F32.as_pointer())
    out = builder.inttoptr(out, F32.as_pointer())
    panel = builder.inttoptr(panel, words.as_pointer())
    inputs = [builder.gep(x, [builder.mul(depth, I64(row))]) for row in range(rows)]
    sums = [cgutils.alloca_once_value(builder, floats(None)) for _ in range(2 * rows)]

    with cgutils.for_range(builder, builder.udiv(depth, I64(UNROLL))) as loop:
        for step in range(UNROLL):
            k = builder.add(builder.mul(loop.index, I64(UNROLL)), I64(step))
            if step * LANES * _WORD_BYTES % 64 == 0:
                simd.emit_prefetch(builder, builder.add(ahead, builder.mul(k, pace)))
            word = builder.load(builder.gep(panel, [k]), align=4)
            low = builder.bitcast(builder.shl(word, words([16] * LANES)), floats)
            high = builder.bitcast(builder.and_(word, words([-65536] * LANES)), floats)
            for row in range(rows):
                value = simd.emit_splat(builder, builder.load(builder.gep(inputs[row], [k])), LANES)
                for total, weights in zip(sums[2 * row : 2 * row + 2], (low, high), strict=True):
                    updated = simd.emit_multiply_add(builder, value, weights, builder.load(total))
                    builder.store(updated, total)

    for index, total in enumerate(sums):
        offset = builder.add(builder.mul(out_stride, I64(index // 2)), I64(index % 2 * LANES))
        pointer = builder.bitcast(builder.gep(out, [offset]), floats.as_pointer())
        builder.store(builder.load(total), pointer, align=4)


@intrinsic
def _tile(
    typing: Any,
    rows: Any,
    x: Any,
    panel: Any,
    out: Any,
    depth: Any,
    out_stride: Any,
    ahead: Any,
    pace: Any,
) -> Any:
    """Multiply up to TILE rows by one panel, prefetching `pace` bytes per input from `ahead`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        done = builder.append_basic_block("done")
        switch = builder.switch(args[0], done)
        for count in range(1, TILE + 1):
            case = builder.append_basic_block(f"rows{count}")
            switch.add_case(I64(count), case)
            builder.position_at_end(case)
            _emit_tile(builder, count, args[1:])
            builder.branch(done)
        builder.position_at_end(done)

    return types.void(*[types.int64] * 8), emit


@intrinsic
def _claim(typing: Any, counters: Any, index: Any) -> Any:
    """Atomically add one to an int64 counter, and return what it held."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(counters)(context, builder, args[0]).data
        return builder.atomic_rmw("add", builder.gep(data, [args[1]]), I64(1), "monotonic")

    return types.int64(counters, types.int64), emit


@numba.njit(nogil=True, cache=True)
def _multiply_panel(x: Any, rows: int, depth: int, panel: Any, out: Any, width: int) -> None:
    """`x`, `panel` and `out` are addresses."""
    tiles, row_bytes = (rows + TILE - 1) // TILE, LANES * _WORD_BYTES
    size, pace = depth * row_bytes, (row_bytes + tiles - 1) // tiles
    for tile in range(tiles):
        first, end = tile * rows // tiles, (tile + 1) * rows // tiles
        inputs, outputs = x + _WORD_BYTES * first * depth, out + _WORD_BYTES * first * width
        # Each tile fetches its share of the next panel, so memory never waits for arithmetic.
        ahead = panel + size + tile * size // tiles
        _tile(end - first, inputs, panel, outputs, depth, width, ahead, pace)


@numba.njit(nogil=True, cache=True)
def _counters(count: int) -> np.ndarray:
    """Apart from the parallel function, where zeroing them would wake every thread."""
    return np.zeros(count * _COUNTER_GAP, np.int64)


@numba.njit(parallel=True, nogil=True, cache=True)
def _multiply(
    x: np.ndarray, panels: np.ndarray, add: np.ndarray | None, threads: int
) -> np.ndarray:
    (rows, depth), count = x.shape, len(panels)
    out = np.empty((rows, count * PANEL), np.float32)
    claimed = _counters(threads)
    for thread in numba.prange(threads):
        # A thread streams through its own share of the panels and then helps with the others',
        # so that one which the system has paused holds up nobody.
        for turn in range(threads):
            share = (np.int64(thread) + turn) % threads
            first, end = share * count // threads, (share + 1) * count // threads
            p = first + _claim(claimed, share * _COUNTER_GAP)
            while p < end:
                panel = np.int64(panels.ctypes.data) + p * panels.strides[0]
                columns = np.int64(out.ctypes.data) + p * PANEL * _WORD_BYTES
                _multiply_panel(np.int64(x.ctypes.data), rows, depth, panel, columns, count * PANEL)
                p = first + _claim(claimed, share * _COUNTER_GAP)
    if add is not None:
        for row in range(rows):
            for column in range(add.shape[1]):
                out[row, column] += add[row, column]
    return out


class PackedMatrix:
    """An [out, in] weight in panels, the last one padded with zeros."""

    def __init__(self, weight: Tensor, threads: int) -> None:
        self.threads = threads
        self.outputs, self.inputs = weight.shape
        if self.inputs % UNROLL:
            raise ValueError(f"the number of inputs must be a multiple of {UNROLL}")
        self.panels = _pack(weight)

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        rows = np.ascontiguousarray(x.numpy(), np.float32)
        if rows.shape[1] != self.inputs:
            raise ValueError(f"expected {self.inputs} inputs, got {rows.shape[1]}")
        out = _multiply(rows, self.panels, None if add is None else add.numpy(), self.threads)
        return torch.from_numpy(out if self.outputs % PANEL == 0 else out[:, : self.outputs].copy())
