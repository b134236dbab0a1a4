"""Matrix products in which a row's bits do not depend on the other rows.

One program sums each output over all its inputs, in order, in float32. Nothing is split, so the
tile may follow the number of rows: a tensor core takes 16 inputs at a time in a tile of any shape.
The hardware does not promise that, so `tuning` admits a tile only if it gives `usual_tile`'s bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftloop.kernels.cuda.launch import dense, follow, kernel, options, strided
from draftloop.kernels.cuda.plan import Plan, ProductTile
from draftloop.kernels.cuda.pointwise import activated
from draftloop.kernels.reference import PlainMatrix

_BAND = tl.constexpr(8)  # row tiles whose programs run together, and so share a weight in L2


@kernel("rows added biased gated")
def _product(
    x: tl.tensor,
    weight: tl.tensor,
    add: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,  # of `out`: half of `outputs` if `gated`
    add_stride: tl.tensor,
    added: tl.tensor,
    biased: tl.tensor,
    gated: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    follow(EARLY)
    in_band = _BAND * ((outputs + N - 1) // N)
    top, nth = tl.program_id(0) // in_band * _BAND, tl.program_id(0) % in_band
    height = tl.minimum((rows + M - 1) // M - top, _BAND)
    row, across = (top + nth % height) * M + tl.arange(0, M), nth // height
    column, k = across * N + tl.arange(0, N), tl.arange(0, K)
    live, row = (row < rows)[:, None], row.to(tl.int64)[:, None]

    # If gated, each gate sits beside its up, so that one thread holds both.
    source = tl.minimum(column, outputs - 1)
    source = tl.where(gated != 0, source // 2 + source % 2 * width, source)
    left = x + row * inputs + k[None, :]
    right = weight + source.to(tl.int64)[None, :] * inputs + k[:, None]
    total = tl.zeros([M, N], tl.float32)
    for start in range(0, inputs, K):
        inside = k < inputs - start
        a, b = tl.load(left, live & inside[None, :], 0.0), tl.load(right, inside[:, None], 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
        left, right = left + K, right + K

    # Each step rounds as it would in a launch of its own, so fusing changes no bit.
    filled = live & (column < width)[None, :]
    if added != 0:
        total += tl.load(add + row * add_stride + column[None, :], filled, 0.0).to(tl.float32)
    result = total.to(out.dtype.element_ty)
    if biased != 0:
        shift = tl.load(bias + source).to(tl.float32)[None, :]
        result = (result.to(tl.float32) + shift).to(out.dtype.element_ty)
    if gated != 0:
        gate, up = tl.split(tl.reshape(result, [M, N // 2, 2]))
        pair = (across * (N // 2) + tl.arange(0, N // 2))[None, :]
        tl.store(out + row * width + pair, activated(gate, up), live & (pair < width))
    else:
        tl.store(out + row * width + column[None, :], result, filled)


def usual_tile(dtype: torch.dtype) -> ProductTile:
    """The tile that defines the bits. It fits the shared memory of any GPU."""
    return ProductTile(64, 64, 64, 4, 4) if dtype.itemsize == 2 else ProductTile(32, 64, 32, 4, 3)


class ExactMatrix(PlainMatrix):
    """A matrix that gives a row the same bits in any batch. It keeps nothing but `weight`."""

    def __init__(self, weight: Tensor, plan: Plan) -> None:
        super().__init__(weight)
        self.plan = plan

    def __call__(
        self, x: Tensor, add: Tensor | None = None, bias: Tensor | None = None, gated: bool = False
    ) -> Tensor:
        """`add + x @ weight.T + bias`, or if `gated`, the SwiGLU of `x @ weight.T + bias`."""
        outputs, inputs = self.weight.shape
        if x.shape[-1] != inputs:
            raise ValueError(f"rows of {x.shape[-1]} do not fit a weight of {outputs} x {inputs}")
        rows, width = x.numel() // inputs, outputs // 2 if gated else outputs
        out = x.new_empty(*x.shape[:-1], width)
        addend, stride = out, width
        if add is not None:
            addend, stride = strided(add.expand(out.shape).reshape(rows, width))
        tile = self.plan.product_tile(rows, outputs, inputs) or usual_tile(x.dtype)
        _product[(triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.outputs),)](
            *(dense(x), dense(self.weight), addend, out if bias is None else dense(bias), out),
            *(rows, outputs, inputs, width, stride),
            *(int(add is not None), int(bias is not None), int(gated)),
            M=tile.rows,
            N=tile.outputs,
            K=tile.inputs,
            EARLY=self.plan.early,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **options(self.plan.early),
        )
        return out
