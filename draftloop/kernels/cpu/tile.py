"""The innermost loop of a matrix product: a few rows times one panel of weights.

A *panel* is two registers wide: `[inputs, LANES]` 32-bit words, each holding column c in its low
half and column c + LANES in its high half. A shift and a mask widen them to float32 exactly.

A *tile* of rows is `[inputs / RUN, height, RUN]`, so that one pointer reads them all, in order.
Each output is one chain of multiply-adds over the inputs, whatever the number of rows.
"""

from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from draftloop.kernels.cpu import simd
from draftloop.kernels.cpu.compiling import routine
from draftloop.kernels.cpu.simd import F32, I32, I64, LANES, LINE, REGISTERS, intrinsic

PANEL = 2 * LANES
PANEL_ROW_BYTES = 4 * LANES
# The most rows whose two sums each stay in registers. NEON keeps its inputs in registers too.
HEIGHT = min((REGISTERS - 4) // 2, 2 * LANES)
RUN = LINE // 4
_TURN = LINE // PANEL_ROW_BYTES  # inputs whose weights fill a cache line
_NEAR = 8 * LINE  # how far ahead weights move to the first cache
_PAGE, _PAGES = 4096, 4
FAR = (_PAGES + 2) * _PAGE  # how far ahead they must leave memory


def _emit_spread(builder: Any, address: Any) -> Any:
    """Reorder the lines of every few pages, so that those are fetched in turn.

    The processor's own prefetcher follows each page, so it then runs several streams at once.
    """
    line = builder.udiv(builder.urem(address, I64(_PAGES * _PAGE)), I64(LINE))
    page = builder.mul(builder.urem(line, I64(_PAGES)), I64(_PAGE))
    within = builder.mul(builder.udiv(line, I64(_PAGES)), I64(LINE))
    return builder.add(builder.and_(address, I64(-_PAGES * _PAGE)), builder.add(page, within))


def _emit_tile(builder: Any, rows: int, args: Any) -> None:
    x, height, panel, inputs, ahead, pace, out = args
    floats, words = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
    sums = [cgutils.alloca_once(builder, floats) for _ in range(2 * rows)]
    for total in sums:
        builder.store(floats(None), total)

    def at(address: Any, index: Any, stride: Any) -> Any:
        stride = I64(stride) if isinstance(stride, int) else stride
        return builder.add(address, builder.mul(index, stride))

    def multiply(column: Any, weights: Any) -> None:
        word = builder.load(builder.inttoptr(weights, words.as_pointer()), align=4)
        low = builder.bitcast(builder.shl(word, words([16] * LANES)), floats)
        high = builder.bitcast(builder.and_(word, words([-65536] * LANES)), floats)
        column = builder.inttoptr(column, F32.as_pointer())
        for row in range(rows):
            value = builder.load(builder.gep(column, [I64(row * RUN)]))
            value = simd.emit_splat(builder, value, LANES)
            for total, half in zip(sums[2 * row : 2 * row + 2], (low, high), strict=True):
                builder.store(
                    simd.emit_multiply_add(builder, value, half, builder.load(total)), total
                )

    with cgutils.for_range_slice(builder, I64(0), inputs, I64(RUN)) as (first, _):
        run, left = at(x, builder.mul(first, height), 4), builder.sub(inputs, first)
        length = builder.select(builder.icmp_signed("<", left, I64(RUN)), left, I64(RUN))
        with cgutils.for_range_slice(builder, I64(0), length, I64(_TURN)) as (offset, turn):
            k = builder.add(first, offset)
            weights = at(panel, k, PANEL_ROW_BYTES)
            simd.emit_prefetch(builder, _emit_spread(builder, at(ahead, k, pace)), near=False)
            simd.emit_prefetch(builder, builder.add(weights, I64(_NEAR)))
            simd.emit_prefetch(builder, at(run, builder.add(height, turn), LINE))
            for step in map(I64, range(_TURN)):
                multiply(at(run, builder.add(offset, step), 4), at(weights, step, PANEL_ROW_BYTES))

    out = builder.inttoptr(out, floats.as_pointer())
    for index, total in enumerate(sums):
        builder.store(builder.load(total), builder.gep(out, [I64(index)]), align=4)


@intrinsic
def _multiply_tile(
    typing: Any,
    rows: Any,
    x: Any,
    height: Any,
    panel: Any,
    inputs: Any,
    ahead: Any,
    pace: Any,
    out: Any,
) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        done = builder.append_basic_block("done")
        switch = builder.switch(args[0], done)
        for count in range(1, HEIGHT + 1):
            case = builder.append_basic_block(f"rows{count}")
            switch.add_case(I64(count), case)
            builder.position_at_end(case)
            _emit_tile(builder, count, args[1:])
            builder.branch(done)
        builder.position_at_end(done)

    return types.void(*[types.int64] * 8), emit


@cache
def tile_routine() -> Any:
    """Multiplies into `out`, [rows, PANEL], and prefetches `pace` bytes per input from `ahead` on.

    `x`, `panel`, `ahead` and `out` are addresses.
    """

    def multiply(
        rows: int, x: int, height: int, panel: int, inputs: int, ahead: int, pace: int, out: int
    ) -> None:
        _multiply_tile(rows, x, height, panel, inputs, ahead, pace, out)

    return routine(multiply)
