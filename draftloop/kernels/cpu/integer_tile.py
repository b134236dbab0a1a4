"""The innermost loop for int8 weights, in integers: x86 multiplies those at twice the rate.

A row's inputs are first rounded to int16, in *spans* that each have their own scale. That moves a
product by about 2e-5 of its size. A span's sum is exact, and the spans are added up in order.
A rounded tile is `[inputs / RUN, height]` *records*: RUN int16s, and their scale.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from draftloop.kernels.cpu import simd
from draftloop.kernels.cpu.compiling import routine
from draftloop.kernels.cpu.panels import PANEL, SCALE_BYTES, emit_pairs, emit_scales
from draftloop.kernels.cpu.simd import F32, I32, I64, LANES, LINE, emit_at, emit_least, intrinsic
from draftloop.kernels.cpu.tile import RUN, emit_fetches, emit_for_rows

_SPAN = 64  # inputs, at most. A span never crosses the end of a group of weights
_LARGEST = 2**15 - 1
_SMALLEST_BITS = 0x0D800000  # of 2**-100, below which a scale's inverse could overflow
_RECORD = 2 * RUN + 4


def _typed(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


@contextmanager
def _spans(builder: Any, inputs: Any, group: Any) -> Iterator[tuple[Any, Any, Any]]:
    """A loop that gives each span's first input, its end, and the number of its group."""
    with cgutils.for_range_slice(builder, I64(0), inputs, group) as (first, number):
        last = emit_least(builder, builder.add(first, group), inputs)
        with cgutils.for_range_slice(builder, first, last, I64(_SPAN)) as (start, _):
            yield start, emit_least(builder, builder.add(start, I64(_SPAN)), last), number


def _emit_rounding(builder: Any, args: Any) -> None:
    rows, x, height, inputs, group, records = args
    floats, words, shorts = (ir.VectorType(kind, RUN) for kind in (F32, I32, ir.IntType(16)))
    top = cgutils.alloca_once(builder, words)

    def place(first: Any) -> Any:
        return emit_at(builder, row, builder.udiv(first, I64(RUN)), height)

    def run(first: Any, end: Any) -> Any:
        """A run's inputs, with zeros after the last."""
        values = builder.load(_typed(builder, emit_at(builder, x, place(first), LINE), floats))
        left = simd.emit_splat(builder, builder.trunc(builder.sub(end, first), I32), RUN)
        real = builder.icmp_signed("<", words(list(range(RUN))), left)
        return builder.select(real, values, floats(None))

    with (
        _spans(builder, inputs, group) as (start, end, _),
        cgutils.for_range_slice(builder, I64(0), rows, I64(1)) as (row, _),
    ):
        # Sizes are compared by their bits, so that a NaN becomes the scale and is not lost.
        builder.store(words([_SMALLEST_BITS] * RUN), top)
        with cgutils.for_range_slice(builder, start, end, I64(RUN)) as (first, _):
            sizes = builder.and_(builder.bitcast(run(first, end), words), words([2**31 - 1] * RUN))
            builder.store(
                simd.emit_call(builder, f"llvm.smax.v{RUN}i32", words, sizes, builder.load(top)),
                top,
            )
        bits = simd.emit_call(builder, f"llvm.vector.reduce.smax.v{RUN}i32", I32, builder.load(top))
        size = builder.bitcast(bits, F32)
        gain = simd.emit_splat(builder, builder.fdiv(F32(_LARGEST), size), RUN)
        with cgutils.for_range_slice(builder, start, end, I64(RUN)) as (first, _):
            # Adding 1.5 * 2**23 rounds to a whole number, left in the low bits.
            whole = simd.emit_multiply_add(
                builder, run(first, end), gain, floats([1.5 * 2**23] * RUN)
            )
            record = emit_at(builder, records, place(first), _RECORD)
            rounded = builder.trunc(builder.bitcast(whole, words), shorts)
            builder.store(rounded, _typed(builder, record, shorts), align=4)
            scale = _typed(builder, builder.add(record, I64(2 * RUN)), F32)
            builder.store(builder.fmul(size, F32(1 / _LARGEST)), scale)


def _emit_tile(builder: Any, rows: int, args: Any) -> None:
    records, height, panel, inputs, group, ahead, pace, out = args
    floats, words = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
    turn = LINE // PANEL
    sums = [cgutils.alloca_once(builder, words) for _ in range(2 * rows)]
    totals = [builder.gep(_typed(builder, out, floats), [I64(i)]) for i in range(2 * rows)]
    for total in totals:
        builder.store(floats(None), total, align=4)

    def each_row(first: Any, offset: Any, kind: Any) -> Iterator[tuple[int, Any]]:
        """What is at `offset` in each row's record, in every lane, for both of the row's sums."""
        place = builder.mul(builder.udiv(first, I64(RUN)), height)
        start = _typed(
            builder, emit_at(builder, builder.add(records, offset), place, _RECORD), kind
        )
        for row in range(rows):
            value = builder.load(builder.gep(start, [I64(row * _RECORD // 4)]))
            spread = simd.emit_splat(builder, value, LANES)
            yield from ((2 * row, spread), (2 * row + 1, spread))

    with _spans(builder, inputs, group) as (start, end, number):
        origin = emit_at(builder, panel, number, SCALE_BYTES)
        for own in sums:
            builder.store(words(None), own)
        with cgutils.for_range_slice(builder, start, end, I64(RUN)) as (first, _):
            length = emit_least(builder, builder.sub(end, first), I64(RUN))
            with cgutils.for_range_slice(builder, I64(0), length, I64(turn)) as (offset, _):
                k = builder.add(first, offset)
                weights = emit_at(builder, builder.add(origin, I64(SCALE_BYTES)), k, PANEL)
                emit_fetches(builder, weights, emit_at(builder, ahead, k, pace))
                for step in range(0, turn, 2):
                    halves = emit_pairs(builder, builder.add(weights, I64(step * PANEL)))
                    for i, pair in each_row(first, emit_at(builder, I64(2 * step), offset, 2), I32):
                        product = simd.emit_pair_products(builder, pair, halves[i % 2])
                        builder.store(builder.add(builder.load(sums[i]), product), sums[i])
        scales = emit_scales(builder, emit_at(builder, origin, builder.mul(number, group), PANEL))
        for i, scale in each_row(start, I64(2 * RUN), F32):
            whole = builder.fmul(builder.sitofp(builder.load(sums[i]), floats), scale)
            before = builder.load(totals[i], align=4)
            total = simd.emit_multiply_add(builder, whole, scales[i % 2], before)
            builder.store(total, totals[i], align=4)


@intrinsic
def _round_tile(typing: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _emit_rounding(builder, cgutils.unpack_tuple(builder, args[0]))

    return types.void(arguments), emit


@intrinsic
def _multiply_tile(typing: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_for_rows(builder, args[0], _emit_tile)

    return types.void(arguments), emit


@cache
def preparing_routine() -> Any:
    """Writes the rounded copy of the tile at the address `x`, at the address `to`."""

    def round_tile(rows: int, x: int, height: int, inputs: int, group: int, to: int) -> None:
        _round_tile((rows, x, height, inputs, group, to))

    return routine(round_tile)


@cache
def tile_routine() -> Any:
    """As `tile.tile_routine`, for a rounded tile."""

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
        _multiply_tile((rows, x, height, panel, inputs, group, ahead, pace, out))

    return routine(multiply, "_integers")
