"""How each type of weight lies in a *panel*, and how it is widened to float32, exactly.

A panel holds PANEL outputs, which fill two registers, and has their weights for each input in turn.
Eight-bit weights come in groups of inputs, and each group begins with its PANEL float32 scales.
Where int8 is multiplied as integers, each output's weights for two inputs lie side by side.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from llvmlite import ir
from torch import Tensor

from draftloop.kernels.cpu import huge_pages, simd
from draftloop.kernels.cpu.simd import F32, I32, I64, LANES
from draftloop.kernels.quantized import Quantized, Weight

PANEL = 2 * LANES
SCALE_BYTES = 4 * PANEL
_FLOAT8_GAIN = 256  # a float8's bits, read as a float16's, mean this much less
_FLOATS, _WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
_SHORTS, _BYTES = ir.VectorType(ir.IntType(16), LANES), ir.VectorType(ir.IntType(8), LANES)


def stored_type(weight: Weight) -> torch.dtype:
    """The type that its panels hold. Wider floats, such as a drafter's, are rounded."""
    kept = isinstance(weight, Quantized) or weight.dtype == torch.float16
    return weight.dtype if kept else torch.bfloat16


def in_pairs(dtype: torch.dtype) -> bool:
    """Whether weights of this type are multiplied as integers, two inputs at a time."""
    return dtype == torch.int8 and simd.HAS_PAIRS


def levelled(dtype: torch.dtype) -> bool:
    """Whether weights of this type are for `winograd_tile`, which needs room after each panel."""
    return dtype == torch.bfloat16 and simd.SPARE_ADDERS


def group_of(weight: Weight) -> int:
    return min(weight.group, weight.shape[1]) if isinstance(weight, Quantized) else weight.shape[1]


def pack(weights: Sequence[Weight]) -> Tensor:
    """[weights, panels, bytes], for weights that are alike. The last panel is padded with zeros."""
    (outputs, inputs), dtype, group = (
        weights[0].shape,
        stored_type(weights[0]),
        group_of(weights[0]),
    )
    group_bytes = group * PANEL * dtype.itemsize + (SCALE_BYTES if dtype.itemsize == 1 else 0)
    end = 2 * SCALE_BYTES if levelled(dtype) else 0
    shape = len(weights), -(-outputs // PANEL), -(-inputs // group), group_bytes + end
    packed = huge_pages.allocate(math.prod(shape)).view(shape)
    for weight, panels in zip(weights, packed, strict=True):
        if isinstance(weight, Quantized):
            gain = 1 if dtype == torch.int8 else _FLOAT8_GAIN
            scales = _by_panel(weight.scales * gain).transpose(1, 2)
            panels[..., :SCALE_BYTES].view(torch.float32).copy_(scales)
            values = _by_panel(F.pad(weight.values.view(torch.uint8), (0, -inputs % group)))
            values = values.unflatten(2, (-1, group)).permute(0, 2, 3, 1)
            if in_pairs(dtype):
                values = values.unflatten(2, (-1, 2)).transpose(3, 4)
            panels[..., SCALE_BYTES:].view(values.shape).copy_(values)
        else:
            values = _by_panel(weight.to(dtype)).transpose(1, 2)
            if dtype == torch.bfloat16:  # a 32-bit word holds outputs c and c + LANES
                values = values.unflatten(2, (2, LANES)).transpose(2, 3)
            panels[..., :group_bytes].view(dtype).view(values.shape).copy_(values)
    return packed.flatten(2)


def _by_panel(matrix: Tensor) -> Tensor:
    """[panels, PANEL, columns]."""
    return F.pad(matrix, (0, 0, 0, -len(matrix) % PANEL)).unflatten(0, (-1, PANEL))


def _emit_pair(builder: Any, address: Any, vector: Any, size: int) -> list[Any]:
    """Two vectors, of `size` bytes for each lane."""
    starts = address, builder.add(address, I64(size * LANES))
    return [builder.load(builder.inttoptr(x, vector.as_pointer()), align=size) for x in starts]


def emit_scales(builder: Any, group: Any) -> list[Any]:
    return _emit_pair(builder, group, _FLOATS, 4)


def emit_pairs(builder: Any, address: Any) -> list[Any]:
    """Two inputs' int8 weights, as int16s in two registers."""
    halves = _emit_pair(builder, address, ir.VectorType(ir.IntType(8), PANEL), 2)
    return [builder.sext(x, ir.VectorType(ir.IntType(16), PANEL)) for x in halves]


def emit_weights(builder: Any, dtype: torch.dtype, address: Any, scales: list[Any]) -> list[Any]:
    """One input's weights, in two registers. Only eight-bit ones have `scales`."""
    if dtype == torch.bfloat16:
        word = builder.load(builder.inttoptr(address, _WORDS.as_pointer()), align=4)
        low = builder.shl(word, _WORDS([16] * LANES))
        high = builder.and_(word, _WORDS([-65536] * LANES))
        return [builder.bitcast(x, _FLOATS) for x in (low, high)]
    if dtype == torch.float16:
        return [simd.emit_from_halves(builder, x) for x in _emit_pair(builder, address, _SHORTS, 2)]
    values = [_emit_from_bytes(builder, dtype, x) for x in _emit_pair(builder, address, _BYTES, 1)]
    return [builder.fmul(*pair) for pair in zip(values, scales, strict=True)]


def _emit_from_bytes(builder: Any, dtype: torch.dtype, values: Any) -> Any:
    if dtype == torch.int8:
        return builder.sitofp(values, _FLOATS)
    moved = builder.shl(builder.sext(values, _SHORTS), _SHORTS([7] * LANES))
    return simd.emit_from_halves(builder, builder.and_(moved, _SHORTS([~0x4000] * LANES)))
