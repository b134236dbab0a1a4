"""The launch before attention: head norms, the rotary embedding, and storing keys and values."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftloop.kernels.cuda.launch import dense, follow, kernel, options, strided
from draftloop.kernels.rows import Rows

_HEADS = tl.constexpr(16)  # for each program
_SCANNED = tl.constexpr(512)  # integers at a time


class HeadNorms(NamedTuple):
    """The RMS norms that Qwen3 puts on each query head and each key head."""

    q: Tensor
    k: Tensor
    eps: float


class Placed(NamedTuple):
    queries: Tensor  # [rows, heads, dim]
    lengths: Tensor  # [rows] int32: how many keys lead up to each row, with its own
    tiles: Tensor  # [1 + rows] int32: how many tiles there are, then the first row of each


@triton.jit
def _list_tiles(tiles: tl.tensor, rank: tl.tensor, count: tl.tensor, tile_rows: tl.tensor) -> None:
    found = 0
    for start in range(0, count, _SCANNED):
        row = start + tl.arange(0, _SCANNED)
        begins = (tl.load(rank + row, row < count, 0).to(tl.int32) % tile_rows == 0) & (row < count)
        tl.store(tiles + found + tl.cumsum(begins.to(tl.int32), 0), row, begins)
        found += tl.sum(begins.to(tl.int32))
    tl.store(tiles, found)


@triton.jit
def _depth(path: tl.tensor, width: tl.tensor) -> tl.tensor:
    depth = 0
    for start in range(0, width, 32):
        level = start + tl.arange(0, 32)
        depth += tl.sum((tl.load(path + level, level < width, -1) >= 0).to(tl.int32))
    return depth


@kernel("positions slots prefix rank branch branch_stride branch_width tile_rows normed")
def _place(
    qkv: tl.tensor,
    rotations: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    cache: tl.tensor,
    queries: tl.tensor,
    lengths: tl.tensor,
    tiles: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    prefix: tl.tensor,
    rank: tl.tensor,
    branch: tl.tensor,
    branch_stride: tl.tensor,
    branch_width: tl.tensor,
    slot_count: tl.tensor,
    tile_rows: tl.tensor,
    normed: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    follow(EARLY)
    row = tl.program_id(0).to(tl.int64)
    if tl.program_id(1) == tl.num_programs(1) - 1:  # one more program, for the integers
        depth = _depth(branch + row * branch_stride, branch_width)
        tl.store(lengths + row, tl.load(prefix + row).to(tl.int32) + depth)
        if row == 0:
            _list_tiles(tiles, rank, tl.num_programs(0), tile_rows)
        return

    head = tl.program_id(1) * _HEADS + tl.arange(0, _HEADS)[:, None]  # queries, keys, then values
    i = tl.arange(0, PADDED // 2)[None, :]
    half, is_query, turned = i < DIM // 2, head < HEADS, head < HEADS + KV_HEADS
    inside = (head < HEADS + 2 * KV_HEADS) & half
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM + i
    low = tl.load(source, inside, 0.0).to(tl.float32)
    high = tl.load(source + DIM // 2, inside, 0.0).to(tl.float32)
    if normed != 0:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
        q_low, q_high = tl.load(q_gain + i, half, 0.0), tl.load(q_gain + DIM // 2 + i, half, 0.0)
        k_low, k_high = tl.load(k_gain + i, half, 0.0), tl.load(k_gain + DIM // 2 + i, half, 0.0)
        low *= tl.where(turned, scale * tl.where(is_query, q_low, k_low).to(tl.float32), 1.0)
        high *= tl.where(turned, scale * tl.where(is_query, q_high, k_high).to(tl.float32), 1.0)
    rotation = rotations + tl.load(positions + row) * DIM + i
    cos = tl.where(turned, tl.load(rotation, half, 0.0).to(tl.float32), 1.0)
    sin = tl.where(turned, tl.load(rotation + DIM // 2, half, 0.0).to(tl.float32), 0.0)
    low, high = low * cos - high * sin, high * cos + low * sin

    query = queries + (row * HEADS + head) * DIM + i
    tl.store(query, low, inside & is_query)
    tl.store(query + DIM // 2, high, inside & is_query)
    entry = cache + ((head - HEADS).to(tl.int64) * slot_count + tl.load(slots + row)) * DIM + i
    tl.store(entry, low, inside & (head >= HEADS))
    tl.store(entry + DIM // 2, high, inside & (head >= HEADS))


def place(
    qkv: Tensor,
    rotations: Tensor,
    cache: Tensor,
    rows: Rows,
    norms: HeadNorms | None,
    tile_rows: int,
    early: bool,
) -> Placed:
    """Store each row's key and value, and divide each sequence into tiles of `tile_rows` rows."""
    count, (_, kv_heads, slot_count, dim) = len(qkv), cache.shape
    heads, qkv = qkv.shape[1] // dim - 2 * kv_heads, dense(qkv)
    integers = (qkv.new_empty(size, dtype=torch.int32) for size in (count, 1 + count))
    placed = Placed(qkv.new_empty(count, heads, dim), *integers)
    q_gain, k_gain, eps = norms or (qkv, qkv, 0.0)
    _place[count, triton.cdiv(heads + 2 * kv_heads, _HEADS.value) + 1](
        *(qkv, dense(rotations), dense(q_gain), dense(k_gain), cache, *placed),
        *(x.contiguous() for x in (rows.positions, rows.slots, rows.prefix, rows.rank)),
        *(*strided(rows.branch), rows.branch.shape[1]),
        *(slot_count, tile_rows, int(norms is not None), float(eps)),
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        PADDED=triton.next_power_of_2(dim),
        EARLY=early,
        **options(early),
    )
    return placed
