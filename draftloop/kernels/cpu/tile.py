"""The innermost loop of a matrix product: a few rows times one panel of weights.

A *tile* of rows is `[inputs / RUN, height, RUN]`, so that one pointer reads them all, in order.
Each output is one chain of multiply-adds over the inputs, whatever the number of rows.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from draftloop.kernels.cpu import simd
from draftloop.kernels.cpu.compiling import routine
from draftloop.kernels.cpu.panels import PANEL, SCALE_BYTES, emit_scales, emit_weights
from draftloop.kernels.cpu.simd import F32, I64, LANES, LINE, REGISTERS, intrinsic

GRAIN = 4  # every size but a product's outputs must be a multiple of this
# The most rows whose two sums each stay in registers. NEON keeps its inputs in registers too,
# and Winograd's products need four more.
HEIGHT = min((REGISTERS - (8 if simd.SPARE_ADDERS else 4)) // 2, 2 * LANES)
RUN = LINE // 4
_NEAR = 8 * LINE  # how far ahead weights move to the first cache
_PAGE, _PAGES = 4096, 4
FAR = (3 if simd.ZEN else _PAGES + 2) * _PAGE  # how far ahead they must leave memory


def _emit_spread(builder: Any, address: Any) -> Any:
    """Reorder the lines of every few pages, so that those are fetched in turn.

    The processor's own prefetcher follows each page, so it then runs several streams at once.
    """
    line = builder.udiv(builder.urem(address, I64(_PAGES * _PAGE)), I64(LINE))
    page = builder.mul(builder.urem(line, I64(_PAGES)), I64(_PAGE))
    within = builder.mul(builder.udiv(line, I64(_PAGES)), I64(LINE))
    return builder.add(builder.and_(address, I64(-_PAGES * _PAGE)), builder.add(page, within))


def emit_fetches(builder: Any, weights: Any, ahead: Any) -> None:
    """For each line of `weights`: fetch those that come next, and from memory those `ahead`."""
    if simd.ZEN:  # which is fastest in plain order, and straight into the first cache
        simd.emit_prefetch(builder, ahead)
    else:
        simd.emit_prefetch(builder, _emit_spread(builder, ahead), near=False)
        simd.emit_prefetch(builder, builder.add(weights, I64(_NEAR)))


def emit_for_rows(builder: Any, arguments: Any, emit_tile: Callable[[Any, int, Any], None]) -> None:
    """A copy of the loop for each number of rows, which is the first of the `arguments`."""
    rows, *others = cgutils.unpack_tuple(builder, arguments)
    done = builder.append_basic_block("done")
    switch = builder.switch(rows, done)
    for count in range(1, HEIGHT + 1):
        case = builder.append_basic_block(f"rows{count}")
        switch.add_case(I64(count), case)
        builder.position_at_end(case)
        emit_tile(builder, count, others)
        builder.branch(done)
    builder.position_at_end(done)


def _emit_tile(dtype: torch.dtype, builder: Any, rows: int, args: Any) -> None:
    x, height, panel, inputs, group, ahead, pace, out = args
    floats, row_bytes = ir.VectorType(F32, LANES), PANEL * dtype.itemsize
    turn = min(LINE // row_bytes, GRAIN)  # inputs whose weights fill a cache line
    sums = [cgutils.alloca_once(builder, floats) for _ in range(2 * rows)]
    for total in sums:
        builder.store(floats(None), total)

    at, least = partial(simd.emit_at, builder), partial(simd.emit_least, builder)

    def multiply(column: Any, halves: list[Any]) -> None:
        column = builder.inttoptr(column, F32.as_pointer())
        for row in range(rows):
            value = builder.load(builder.gep(column, [I64(row * RUN)]))
            value = simd.emit_splat(builder, value, LANES)
            for total, half in zip(sums[2 * row : 2 * row + 2], halves, strict=True):
                builder.store(
                    simd.emit_multiply_add(builder, value, half, builder.load(total)), total
                )

    def span(start: Any, end: Any, origin: Any, scales: list[Any]) -> None:
        """Inputs `start` to `end`. Input 0's weights would be at `origin`."""
        with cgutils.for_range_slice(builder, start, end, I64(RUN)) as (first, _):
            run = at(x, builder.mul(first, height), 4)
            length = least(builder.sub(end, first), I64(RUN))
            with cgutils.for_range_slice(builder, I64(0), length, I64(turn)) as (offset, index):
                k = builder.add(first, offset)
                weights = at(origin, k, row_bytes)
                emit_fetches(builder, weights, at(ahead, k, pace))
                simd.emit_prefetch(builder, at(run, builder.add(height, index), LINE))
                for step in map(I64, range(turn)):
                    halves = emit_weights(builder, dtype, at(weights, step, row_bytes), scales)
                    multiply(at(run, builder.add(offset, step), 4), halves)

    if dtype.itemsize == 1:
        with cgutils.for_range_slice(builder, I64(0), inputs, group) as (start, before):
            origin = at(panel, before, SCALE_BYTES)
            scales = emit_scales(builder, at(origin, start, row_bytes))
            end = least(builder.add(start, group), inputs)
            span(start, end, builder.add(origin, I64(SCALE_BYTES)), scales)
    else:
        span(I64(0), inputs, panel, [])

    out = builder.inttoptr(out, floats.as_pointer())
    for index, total in enumerate(sums):
        builder.store(builder.load(total), builder.gep(out, [I64(index)]), align=4)


@intrinsic(prefer_literal=True)
def _multiply_tile(typing: Any, type_name: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        dtype = getattr(torch, type_name.literal_value)
        emit_for_rows(builder, args[1], partial(_emit_tile, dtype))

    return types.void(type_name, arguments), emit


@cache
def tile_routine(dtype: torch.dtype) -> Any:
    """Multiplies into `out`, [rows, PANEL], and prefetches `pace` bytes per input from `ahead` on.

    `x`, `panel`, `ahead` and `out` are addresses. `dtype` is that of the panel's weights.
    """
    name = str(dtype).removeprefix("torch.")

    def multiply(
        rows: int,
        x: int,
        height: int,
        panel: int,
        inputs: int,
        group: int,
        ahead: int,
        pace: int,
        out: int,
    ) -> None:
        _multiply_tile(name, (rows, x, height, panel, inputs, group, ahead, pace, out))

    return routine(multiply, f"_{name}")
