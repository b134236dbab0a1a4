"""Norm and activation, each in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from draftloop.kernels.cuda.launch import dense, follow, kernel, options

_COLUMNS = 1024


@kernel("parts")
def _rms_norm(
    x: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    parts: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    follow(EARLY)
    column = tl.arange(0, PADDED)
    at, inside = tl.program_id(0).to(tl.int64) * SIZE + column, column < SIZE
    gains = tl.load(gain + tl.program_id(0) % parts * SIZE + column, inside, 0.0).to(tl.float32)
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    tl.store(out + at, values * tl.rsqrt(tl.sum(values * values) / SIZE + eps) * gains, inside)


@triton.jit
def activated(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    gate = gate.to(tl.float32)
    return gate / (1 + tl.exp(-gate)) * up.to(tl.float32)


@kernel()
def _swiglu(
    gate_up: tl.tensor, out: tl.tensor, size: tl.tensor, COLUMNS: tl.constexpr, EARLY: tl.constexpr
) -> None:
    follow(EARLY)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < size
    gate = tl.load(gate_up + 2 * row * size + column, inside, 0.0)
    up = tl.load(gate_up + (2 * row + 1) * size + column, inside, 0.0)
    tl.store(out + row * size + column, activated(gate, up), inside)


def rms_norm(x: Tensor, gain: Tensor, eps: float, early: bool, parts: int = 1) -> Tensor:
    """Each row is `parts` vectors side by side, which are normed on their own."""
    out, size = x.new_empty(x.shape), x.shape[-1] // parts
    _rms_norm[(x.numel() // size,)](
        *(dense(x), dense(gain), out, float(eps), parts),
        SIZE=size,
        PADDED=triton.next_power_of_2(size),
        EARLY=early,
        num_warps=8 if size > 2048 else 4,
        **options(early),
    )
    return out


def swiglu(gate_up: Tensor, early: bool) -> Tensor:
    size = gate_up.shape[-1] // 2
    out = gate_up.new_empty(*gate_up.shape[:-1], size)
    _swiglu[out.numel() // size, triton.cdiv(size, _COLUMNS)](
        dense(gate_up), out, size, COLUMNS=_COLUMNS, EARLY=early, **options(early)
    )
    return out
