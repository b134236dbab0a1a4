"""The innermost loop for bfloat16 weights on AMD's cores, whose adders would otherwise be idle.

Winograd ("A new algorithm for inner product", 1968) trades a multiplication for two additions:

    x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1

The last two terms are summed once for a row, and once for an output. The first two inputs of every
four go this way, so four inputs take three multiply-adds. Adding inputs to weights is accurate only
if they are of a size, so each row and each output is scaled to a root mean square of about 1.

A panel ends with its outputs' *offsets*, the sums of w0 w1, and then their scales. A scaled tile
ends with one more run, which begins with each row's offset and scale.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from draftloop.kernels.cpu import simd
from draftloop.kernels.cpu.compiling import compiled, routine
from draftloop.kernels.cpu.panels import PANEL, SCALE_BYTES, emit_scales, emit_weights
from draftloop.kernels.cpu.simd import F32, I64, LANES, LINE, emit_at, emit_least, intrinsic
from draftloop.kernels.cpu.tile import GRAIN, RUN, emit_fetches, emit_for_rows

_ROW_BYTES = 2 * PANEL
_LEAST = 2.0**-100  # of a mean square that is scaled up to 1


@compiled()
def level(panels: np.ndarray) -> None:
    """Scale each output's weights by a power of two, and fill in the ends of the panels.

    `panels` is [panels, words], as uint32.
    """
    inputs = (panels.shape[1] - 2 * PANEL) // LANES
    wide, squares = np.empty((inputs, PANEL), np.float32), np.empty(PANEL)
    bits, offsets, gains = wide.view(np.uint32), np.empty(PANEL), np.empty(PANEL, np.float32)
    for index in range(len(panels)):
        words, end = panels[index].reshape(-1, LANES), panels[index, inputs * LANES :]
        squares[:] = offsets[:] = 0
        for k in range(inputs):
            for c in range(LANES):
                bits[k, c], bits[k, LANES + c] = words[k, c] << 16, words[k, c] & 0xFFFF0000
            for c in range(PANEL):
                squares[c] += np.float64(wide[k, c]) * wide[k, c]
        for c in range(PANEL):
            gains[c] = 2 ** -np.rint(np.log2(max(squares[c] / inputs, _LEAST)) / 2)
        for k in range(inputs):
            for c in range(PANEL):
                wide[k, c] *= gains[c]
            for c in range(LANES):
                words[k, c] = bits[k, c] >> 16 | bits[k, LANES + c] & 0xFFFF0000
        for k in range(0, inputs, GRAIN):
            for c in range(PANEL):
                offsets[c] += wide[k, c] * wide[k + 1, c]
        floats = end.view(np.float32)
        for c in range(PANEL):
            floats[c], floats[PANEL + c] = offsets[c], 1 / gains[c] if squares[c] else 0


@cache
def preparing_routine() -> Any:
    """Writes the scaled copy of the tile at the address `x`, at the address `to`."""

    def scale_rows(rows: int, x: int, height: int, inputs: int, group: int, to: int) -> None:
        step = height * RUN
        size, lanes = -(-inputs // RUN) * step, simd.local_floats(RUN)
        tile, copy = simd.floats_at(x, size), simd.floats_at(to, size + step)
        for at in range(0, size, RUN):  # in order, since other threads' caches hold much of it
            simd.store(copy, at, simd.load(tile, at, RUN))
        for first in range(0, rows * RUN, RUN):
            for i in range(inputs % RUN or RUN, RUN):
                copy[first + size - step + i] = 0
            squares = pairs = simd.splat(0.0, RUN)
            for at in range(first, size, step):
                values = simd.load(copy, at, RUN)
                squares = simd.multiply_add(values, values, squares)
                pairs = simd.multiply_add(values, simd.next_lanes(values), pairs)
            mean, offset = simd.total(squares) / inputs, 0.0
            gain = np.float32(1 / np.sqrt(_LEAST if mean < _LEAST else mean))
            for at in range(first, size, step):
                simd.store(copy, at, simd.multiply(simd.load(copy, at, RUN), simd.splat(gain, RUN)))
            simd.store(lanes, 0, pairs)
            for i in range(0, RUN, GRAIN):
                offset += lanes[i]
            copy[first + size] = offset * gain * gain
            copy[first + size + 1] = 1 / gain if mean else 0

    return routine(scale_rows)


def _emit_tile(builder: Any, rows: int, args: Any) -> None:
    x, height, panel, inputs, _, ahead, pace, out = args
    floats = ir.VectorType(F32, LANES)
    lines = builder.mul(builder.udiv(builder.add(inputs, I64(RUN - 1)), I64(RUN)), height)
    sums = [cgutils.alloca_once(builder, floats) for _ in range(2 * rows)]
    for total in sums:
        builder.store(floats(None), total)

    def spread(address: Any, row: int, index: int) -> Any:
        start = builder.inttoptr(address, F32.as_pointer())
        value = builder.load(builder.gep(start, [I64(row * RUN + index)]))
        return simd.emit_splat(builder, value, LANES)

    def add(total: Any, a: Any, b: Any) -> None:
        # Left to itself, LLVM adds far ahead and moves the sums about, and runs out of registers.
        kind, operands = ir.FunctionType(floats, [floats] * 3), [a, b, builder.load(total)]
        value = builder.asm(kind, "vfmadd231ps $1, $2, $0", "=v,v,v,0", operands, side_effect=True)
        builder.store(value, total)

    def four_inputs(column: Any, k: Any) -> None:
        def weights(index: int) -> list[Any]:
            own = builder.add(k, I64(index))
            line = emit_at(builder, panel, own, _ROW_BYTES)
            emit_fetches(builder, line, emit_at(builder, ahead, own, pace))
            return emit_weights(builder, torch.bfloat16, line, [])

        w0, w1 = weights(0), weights(1)
        for row in range(rows):
            x0, x1 = spread(column, row, 0), spread(column, row, 1)
            for half in 0, 1:
                add(sums[2 * row + half], builder.fadd(x0, w1[half]), builder.fadd(x1, w0[half]))
        for index in 2, 3:
            halves = weights(index)
            for row in range(rows):
                value = spread(column, row, index)
                for half in 0, 1:
                    add(sums[2 * row + half], value, halves[half])

    with cgutils.for_range_slice(builder, I64(0), inputs, I64(RUN)) as (first, _):
        run = emit_at(builder, x, builder.mul(first, height), 4)
        length = emit_least(builder, builder.sub(inputs, first), I64(RUN))
        with cgutils.for_range_slice(builder, I64(0), length, I64(GRAIN)) as (offset, turn):
            share = -(-rows * GRAIN // RUN)  # of the next run's lines
            for line in range(share):
                index = builder.add(emit_at(builder, height, turn, share), I64(line))
                simd.emit_prefetch(builder, emit_at(builder, run, index, LINE))
            four_inputs(emit_at(builder, run, offset, 4), builder.add(first, offset))

    end, own = emit_at(builder, panel, inputs, _ROW_BYTES), emit_at(builder, x, lines, LINE)
    offsets, scales = (emit_scales(builder, builder.add(end, I64(at))) for at in (0, SCALE_BYTES))
    out = builder.inttoptr(out, floats.as_pointer())
    for index, total in enumerate(sums):
        row, half = divmod(index, 2)
        value = builder.fsub(builder.fsub(builder.load(total), offsets[half]), spread(own, row, 0))
        value = builder.fmul(builder.fmul(value, scales[half]), spread(own, row, 1))
        builder.store(value, builder.gep(out, [I64(index)]), align=4)


@intrinsic
def _multiply_tile(typing: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_for_rows(builder, args[0], _emit_tile)

    return types.void(arguments), emit


@cache
def tile_routine() -> Any:
    """As `tile.tile_routine`, for a scaled tile."""
    binding.initialize_native_asmparser()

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

    return routine(multiply, "_winograd")
