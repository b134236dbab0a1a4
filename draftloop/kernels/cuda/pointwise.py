"""Norm and activation, each in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 1024


@triton.jit
def _rms_norm(
    x: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    column = tl.arange(0, PADDED)
    at, inside = tl.program_id(0) * SIZE + column, column < SIZE
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / SIZE + eps)
    tl.store(out + at, values * tl.load(gain + column, inside, 0.0).to(tl.float32), inside)


@triton.jit
def _swiglu(gate_up: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    row, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < SIZE
    gate = tl.load(gate_up + 2 * row * SIZE + column, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * SIZE + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * SIZE + column, gate * tl.sigmoid(gate) * up, inside)


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    out, size = torch.empty_like(x), x.shape[1]
    _rms_norm[(len(x),)](x, gain, out, eps, SIZE=size, PADDED=triton.next_power_of_2(size))
    return out


def swiglu(gate_up: Tensor) -> Tensor:
    size = gate_up.shape[1] // 2
    out = gate_up.new_empty(len(gate_up), size)
    _swiglu[len(out), triton.cdiv(size, _COLUMNS)](gate_up, out, SIZE=size, COLUMNS=_COLUMNS)
    return out
