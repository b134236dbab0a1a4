"""Paged tree attention in Triton.

A *tile* is a few rows of one sequence, with all the query heads of one KV head, so they read the
keys once between them. One program is launched per row, and only a tile's first row does any work:
that keeps the grid independent of how the rows divide into sequences. With few rows, the keys are
also split between programs, as in Flash-Decoding (Dao et al., 2023), and a last kernel merges them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftloop.kernels.rows import PAGE_SIZE, Rows

_QUERIES, _KEYS = 32, 64  # per block
_MOST_SPLITS = 16
_ENOUGH_PROGRAMS = 512  # to fill a large GPU
# These change from pass to pass. Triton would compile again for each value or alignment.
_VARYING = ["positions", "slots", "prefix", "branch", "owner", "rank", "pages"]
_VARYING += ["branch_stride", "pages_stride", "window", "splits"]


def _jit(function: object) -> triton.JITFunction:
    return triton.jit(function, do_not_specialize=_VARYING)


@_jit
def _rotate_and_store(
    qkv: tl.tensor,
    rotations: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    slot_count: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, head = tl.program_id(0), tl.program_id(1)  # queries, then keys, then values
    i = tl.arange(0, PADDED // 2)
    inside = i < DIM // 2
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM + i
    low = tl.load(source, inside, 0.0).to(tl.float32)
    high = tl.load(source + DIM // 2, inside, 0.0).to(tl.float32)
    if head < HEADS + KV_HEADS:
        rotation = rotations + tl.load(positions + row) * DIM + i
        cos, sin = tl.load(rotation, inside, 0.0), tl.load(rotation + DIM // 2, inside, 0.0)
        low, high = low * cos - high * sin, high * cos + low * sin
    if head < HEADS:
        query = queries + (row * HEADS + head) * DIM + i
        tl.store(query, low, inside)
        tl.store(query + DIM // 2, high, inside)
    else:
        entry = cache + ((head - HEADS).to(tl.int64) * slot_count + tl.load(slots + row)) * DIM + i
        tl.store(entry, low, inside)
        tl.store(entry + DIM // 2, high, inside)


@_jit
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    parts: tl.tensor,  # [rows, heads, splits, dim]
    masses: tl.tensor,  # [rows, heads, splits]: the log of each part's total weight
    positions: tl.tensor,
    prefix: tl.tensor,
    branch: tl.tensor,
    owner: tl.tensor,
    rank: tl.tensor,
    pages: tl.tensor,
    branch_stride: tl.tensor,
    pages_stride: tl.tensor,
    slot_count: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TILE: tl.constexpr = QUERIES // GROUP
    first, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if tl.load(rank + first) % TILE != 0:
        return

    lane, i = tl.arange(0, QUERIES), tl.arange(0, PADDED)
    row, sequence = first + lane // GROUP, tl.load(owner + first)
    live = (lane < TILE * GROUP) & (row < tl.num_programs(0))
    live &= tl.load(owner + row, live, -1) == sequence
    position = tl.load(positions + row, live, 0).to(tl.int32)
    text_end = tl.load(prefix + row, live, 1).to(tl.int32)
    depth = position + 1 - text_end  # 0 for a row of text
    path = branch + row * branch_stride
    own = tl.maximum(position, tl.load(path + depth - 1, depth > 0, 0).to(tl.int32))
    oldest = tl.where(window > 0, tl.maximum(position + 1 - window, 0), 0)
    end = tl.max(own) + 1
    start, shared_end = tl.min(tl.where(live, oldest, end)), tl.min(tl.where(live, text_end, end))

    at = row * HEADS + kv_head * GROUP + lane % GROUP
    filled = live[:, None] & (i < DIM)[None, :]
    query = tl.load(queries + at[:, None] * DIM + i[None, :], filled, 0.0)
    keys = cache + kv_head.to(tl.int64) * slot_count * DIM
    values = cache + (KV_HEADS + kv_head).to(tl.int64) * slot_count * DIM
    highest = tl.full([QUERIES], -1e30, tl.float32)
    total, mixed = tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES, PADDED], tl.float32)
    for block in range(start // KEYS + split, tl.cdiv(end, KEYS), tl.num_programs(2)):
        offset = block * KEYS + tl.arange(0, KEYS)
        visible = (offset[None, :] < text_end[:, None]) & (offset[None, :] >= oldest[:, None])
        for level in range(tl.where((block + 1) * KEYS > shared_end, tl.max(depth), 0)):
            node = tl.load(path + level, (level < depth) & (text_end + level >= oldest), -1)
            visible |= offset[None, :] == node[:, None]

        page = tl.load(pages + sequence * pages_stride + offset // PAGE, offset < end, 0)
        entry = (page * PAGE + offset % PAGE)[:, None] * DIM + i[None, :]
        stored = (offset < end)[:, None] & (i < DIM)[None, :]
        key, value = tl.load(keys + entry, stored, 0.0), tl.load(values + entry, stored, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        total, highest = total * fade + tl.sum(weights, 1), higher
        mixed *= fade[:, None]
        mixed += tl.dot(weights.to(value.dtype), value, input_precision="ieee")

    total = tl.maximum(total, 1e-30)  # a split may hold no key that the row can see
    part = at * tl.num_programs(2) + split
    tl.store(parts + part[:, None] * DIM + i[None, :], mixed / total[:, None], filled)
    tl.store(masses + part, highest + tl.log(total), live)


@_jit
def _merge(
    parts: tl.tensor,
    masses: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    at, split, i = tl.program_id(0), tl.arange(0, MOST_SPLITS), tl.arange(0, PADDED)
    part = at * splits + split
    mass = tl.load(masses + part, split < splits, float("-inf"))
    weights = tl.exp(mass - tl.max(mass))
    filled = (split < splits)[:, None] & (i < DIM)[None, :]
    mixed = tl.load(parts + part[:, None] * DIM + i[None, :], filled, 0.0) * weights[:, None]
    tl.store(out + at * DIM + i, tl.sum(mixed, 0) / tl.sum(weights), i < DIM)


def attend(qkv: Tensor, rotations: Tensor, cache: Tensor, rows: Rows, window: int) -> Tensor:
    count, (_, kv_heads, slot_count, dim) = len(qkv), cache.shape
    heads = qkv.shape[1] // dim - 2 * kv_heads
    splits = max(1, min(_MOST_SPLITS, _ENOUGH_PROGRAMS // (count * kv_heads)))
    dims = {"DIM": dim, "PADDED": max(16, triton.next_power_of_2(dim))}
    sizes = {"HEADS": heads, "KV_HEADS": kv_heads, **dims}

    queries, out = qkv.new_empty(count, heads * dim), qkv.new_empty(count, heads * dim)
    parts = qkv.new_empty(count, heads, splits, dim, dtype=torch.float32)
    masses = qkv.new_empty(count, heads, splits, dtype=torch.float32)
    _rotate_and_store[count, heads + 2 * kv_heads](
        qkv, rotations, queries, cache, rows.positions, rows.slots, slot_count, **sizes
    )
    _attend[count, kv_heads, splits](
        *(queries, cache, parts, masses),
        *(rows.positions, rows.prefix, rows.branch, rows.owner, rows.rank, rows.pages),
        *(rows.branch.stride(0), rows.pages.stride(0), slot_count, window, dim**-0.5),
        QUERIES=max(_QUERIES, triton.next_power_of_2(heads // kv_heads)),
        KEYS=_KEYS if dim * cache.element_size() <= 256 else _KEYS // 2,  # for shared memory
        PAGE=PAGE_SIZE,
        num_stages=2,
        **sizes,
    )
    _merge[(count * heads,)](parts, masses, out, splits, MOST_SPLITS=_MOST_SPLITS, **dims)
    return out
