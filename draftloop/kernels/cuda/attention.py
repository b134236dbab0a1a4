"""Paged tree attention in which a row's bits do not depend on its batch, its chunk or its tree.

A row's keys are numbered along its own path, as they would be in plain decoding, and those numbers
alone divide the work:

- The last `NEAR` keys are *near*. One program gathers them for each row and KV head.
- The others are *far*. They come in blocks, and runs of blocks are dealt to a fixed number of
  splits, as in Flash-Decoding (Dao et al., 2023). A *tile* is a few rows of one sequence, with the
  query heads of one KV head. Far keys are text, so a tile reads them once for all its rows. Only a
  node that is deeper than `NEAR` has ancestors among them, and then each row gathers its own.

A block that a row cannot see multiplies its sums by one and adds zero, which changes no bit.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftloop.kernels.cuda.launch import follow, kernel, options, strided
from draftloop.kernels.cuda.plan import AttentionTile, Plan
from draftloop.kernels.cuda.rotary import HeadNorms, place
from draftloop.kernels.rows import PAGE_SIZE, Rows

NEAR, SPLITS, RUN = 32, 8, 4  # these define the bits
_SPARE_PROGRAMS = 32  # for the part-filled tiles at the ends of sequences. More than that queue up
_PAGE = tl.constexpr(PAGE_SIZE)
_VARYING = "positions prefix owner rank branch branch_stride pages pages_stride count window"


@triton.jit
def _blocks_below(
    block: tl.tensor, split: tl.tensor, SPLITS: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """How many of a split's blocks come before `block`."""
    into_run = block % (RUN * SPLITS) - RUN * split
    return block // (RUN * SPLITS) * RUN + tl.minimum(tl.maximum(into_run, 0), RUN)


@triton.jit
def _oldest(position: tl.tensor, window: tl.tensor) -> tl.tensor:
    """The number of the first key that a row sees."""
    return tl.where(window > 0, tl.maximum(position.to(tl.int32) + 1 - window, 0), 0)


@triton.jit
def _offsets(
    number: tl.tensor, wanted: tl.tensor, text_end: tl.tensor, path: tl.tensor
) -> tl.tensor:
    """Where the sequence stores the keys with these numbers on a row's path."""
    node = tl.load(path + number - text_end, wanted & (number >= text_end), 0).to(tl.int32)
    return tl.where(number < text_end, number, node)


@triton.jit
def _gather(
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    offset: tl.tensor,
    wanted: tl.tensor,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    i = tl.arange(0, PADDED)[None, :]
    slot = tl.load(table + offset // _PAGE, wanted, 0).to(tl.int64) * _PAGE + offset % _PAGE
    entry, stored = slot[:, None] * DIM + i, wanted[:, None] & (i < DIM)
    return tl.load(keys + entry, stored, 0.0), tl.load(values + entry, stored, 0.0)


@triton.jit
def _absorb(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    visible: tl.tensor,
    scale: tl.tensor,
    highest: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add a block of keys to a running softmax."""
    scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
    scores = tl.where(visible, scores, float("-inf"))
    higher = tl.maximum(highest, tl.max(scores, 1))
    weights = tl.exp2(scores - higher[:, None]).to(value.dtype)
    fade = tl.exp2(highest - higher)[:, None]
    # A product with ones adds up the weights: the order of `tl.sum` would depend on the tile.
    ones = tl.full([key.shape[0], 16], 1.0, tl.float32).to(value.dtype)
    total = tl.dot(weights, ones, total * fade, input_precision="ieee")
    return higher, total, tl.dot(weights, value, mixed * fade, input_precision="ieee")


@kernel(_VARYING)
def _far(
    queries: tl.tensor,
    lengths: tl.tensor,
    tiles: tl.tensor,
    cache: tl.tensor,
    parts: tl.tensor,  # [rows, heads, splits, dim]
    masses: tl.tensor,  # [rows, heads, splits]: the log of each part's total weight, in base 2
    positions: tl.tensor,
    prefix: tl.tensor,
    owner: tl.tensor,
    branch: tl.tensor,
    branch_stride: tl.tensor,
    pages: tl.tensor,
    pages_stride: tl.tensor,
    slot_count: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    rank: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    NEAR: tl.constexpr,
    SPLITS: tl.constexpr,
    RUN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    follow(EARLY)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, split = tl.program_id(1), tl.program_id(2)
    keys = cache + kv_head.to(tl.int64) * slot_count * DIM
    values = cache + (KV_HEADS + kv_head).to(tl.int64) * slot_count * DIM
    lane, i, k = tl.arange(0, QUERIES), tl.arange(0, PADDED)[None, :], tl.arange(0, KEYS)
    for tile in range(tl.program_id(0), tl.load(tiles), tl.num_programs(0)):
        first = tl.load(tiles + 1 + tile)
        row, table = first + lane // GROUP, pages + tl.load(owner + first) * pages_stride
        listed = (lane < QUERIES // GROUP * GROUP) & (row < count)
        live = listed & (tl.load(rank + row, listed, -1) == tl.load(rank + first) + lane // GROUP)
        at = row.to(tl.int64) * HEADS + kv_head * GROUP + lane % GROUP

        # A row's far keys are those from `oldest` up to `stop`.
        stop = tl.where(live, tl.load(lengths + row, listed, 0) - NEAR, 0)
        oldest = _oldest(tl.load(positions + row, listed, 0), window)
        end = tl.maximum(tl.max(stop), 0)
        start = tl.min(tl.where(oldest < stop, oldest, end))
        low = _blocks_below(start // KEYS, split, SPLITS, RUN)
        high = _blocks_below((end + KEYS - 1) // KEYS, split, SPLITS, RUN)
        if low >= high:
            tl.store(masses + at * SPLITS + split, float("-inf"), live)
        else:
            text_end = tl.load(prefix + row, listed, 0).to(tl.int32)
            fork = tl.min(tl.where(stop > text_end, text_end, end + KEYS - 1))  # paths differ here
            shared = tl.maximum(_blocks_below(fork // KEYS, split, SPLITS, RUN), low)
            filled = live[:, None] & (i < DIM)
            query = tl.load(queries + at[:, None] * DIM + i, filled, 0.0)
            highest = tl.full([QUERIES], -1e30, tl.float32)
            total = tl.full([QUERIES, 16], 0.0, tl.float32)
            mixed = tl.full([QUERIES, PADDED], 0.0, tl.float32)
            for nth in range(low, shared):
                number = ((nth // RUN * SPLITS + split) * RUN + nth % RUN) * KEYS + k
                wanted = (number >= start) & (number < end)
                key, value = _gather(keys, values, table, number, wanted, DIM, PADDED)
                visible = (number[None, :] >= oldest[:, None]) & (number[None, :] < stop[:, None])
                highest, total, mixed = _absorb(
                    query, key, value, visible, scale, highest, total, mixed
                )
            height = tl.sum(live.to(tl.int32)) // GROUP
            for turn in tl.range(shared * height, high * height, num_stages=1):
                own, block = first + turn % height, turn // height
                number = ((block // RUN * SPLITS + split) * RUN + block % RUN) * KEYS + k
                wanted = (number >= start) & (number < tl.load(lengths + own) - NEAR)
                path = branch + own.to(tl.int64) * branch_stride
                offset = _offsets(number, wanted, tl.load(prefix + own).to(tl.int32), path)
                key, value = _gather(keys, values, table, offset, wanted, DIM, PADDED)
                visible = (number[None, :] >= oldest[:, None]) & (number[None, :] < stop[:, None])
                highest, total, mixed = _absorb(
                    query, key, value, visible & (row == own)[:, None], scale, highest, total, mixed
                )
            mass = tl.max(total, 1)
            divisor, part = tl.maximum(mass, 1e-30), at * SPLITS + split
            tl.store(parts + part[:, None] * DIM + i, mixed / divisor[:, None], filled)
            logarithm = tl.where(mass > 0, highest + tl.log2(divisor), float("-inf"))
            tl.store(masses + part, logarithm, live)


@kernel(_VARYING)
def _near(
    queries: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    parts: tl.tensor,
    masses: tl.tensor,
    positions: tl.tensor,
    prefix: tl.tensor,
    owner: tl.tensor,
    branch: tl.tensor,
    branch_stride: tl.tensor,
    pages: tl.tensor,
    pages_stride: tl.tensor,
    slot_count: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    QUERIES: tl.constexpr,
    NEAR: tl.constexpr,
    SPLITS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Attend to one row's near keys, and add its far parts in order."""
    follow(EARLY)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    number = tl.load(lengths + row) - NEAR + tl.arange(0, NEAR)
    visible = number >= _oldest(tl.load(positions + row), window)
    text_end, path = tl.load(prefix + row).to(tl.int32), branch + row * branch_stride
    offset = _offsets(number, visible, text_end, path)
    keys = cache + kv_head * slot_count * DIM
    values = cache + (KV_HEADS + kv_head) * slot_count * DIM
    table = pages + tl.load(owner + row) * pages_stride
    key, value = _gather(keys, values, table, offset, visible, DIM, PADDED)

    lane, i = tl.arange(0, QUERIES), tl.arange(0, PADDED)[None, :]
    at, live = row * HEADS + kv_head * GROUP + lane, lane < GROUP
    filled = live[:, None] & (i < DIM)
    query = tl.load(queries + at[:, None] * DIM + i, filled, 0.0)
    scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
    scores = tl.where(visible[None, :], scores, float("-inf"))
    highest = tl.maximum(tl.max(scores, 1), -1e30)
    for split in tl.static_range(SPLITS):
        highest = tl.maximum(highest, tl.load(masses + at * SPLITS + split, live, float("-inf")))
    weights = tl.exp2(scores - highest[:, None]).to(value.dtype)
    total = tl.sum(weights.to(tl.float32), 1)
    mixed = tl.dot(weights, value, input_precision="ieee")
    for split in tl.static_range(SPLITS):
        part = at * SPLITS + split
        share = tl.exp2(tl.load(masses + part, live, float("-inf")) - highest)
        far = tl.load(parts + part[:, None] * DIM + i, filled & (share > 0)[:, None], 0.0)
        total, mixed = total + share, mixed + share[:, None] * far.to(tl.float32)
    tl.store(out + at[:, None] * DIM + i, mixed / tl.maximum(total, 1e-30)[:, None], filled)


def block_keys(dim: int, dtype: torch.dtype) -> int:
    """How many far keys are read at a time. Wide heads have fewer, for shared memory."""
    return max(16, min(64, 2**14 // (triton.next_power_of_2(dim) * dtype.itemsize)))


def usual_tile(dim: int, dtype: torch.dtype) -> AttentionTile:
    """The tile that defines the bits. It fits the shared memory of any GPU."""
    return AttentionTile(block_keys(dim, dtype), 4, 2)


def attend(
    qkv: Tensor,
    rotations: Tensor,
    cache: Tensor,
    rows: Rows,
    window: int,
    plan: Plan,
    norms: HeadNorms | None = None,
) -> Tensor:
    if not cache.is_contiguous():
        raise ValueError(f"a KV cache must be contiguous, and this has strides {cache.stride()}")
    count, (_, kv_heads, slot_count, dim) = len(qkv), cache.shape
    heads = qkv.shape[1] // dim - 2 * kv_heads
    tile = plan.attention_tile(count, heads, kv_heads, dim) or usual_tile(dim, qkv.dtype)
    one_row = max(16, triton.next_power_of_2(heads // kv_heads))
    lanes = max(tile.queries, one_row)
    tile_rows = lanes // (heads // kv_heads)
    queries, lengths, tiles = place(qkv, rotations, cache, rows, norms, tile_rows, plan.early)

    out, parts = qkv.new_empty(count, heads * dim), qkv.new_empty(count, heads, SPLITS, dim)
    masses = qkv.new_empty(count, heads, SPLITS, dtype=torch.float32)
    arguments = (
        *(cache, parts, masses),
        *(x.contiguous() for x in (rows.positions, rows.prefix, rows.owner)),
        *(*strided(rows.branch), *strided(rows.pages)),
        *(slot_count, window, dim**-0.5 * math.log2(math.e)),
    )
    constants = {"HEADS": heads, "KV_HEADS": kv_heads, "DIM": dim, "NEAR": NEAR, "SPLITS": SPLITS}
    constants |= {"PADDED": max(16, triton.next_power_of_2(dim)), "EARLY": plan.early}
    constants |= options(plan.early)
    _far[min(count, count // tile_rows + _SPARE_PROGRAMS), kv_heads, SPLITS](
        *(queries, lengths, tiles, *arguments, rows.rank.contiguous(), count),
        QUERIES=lanes,
        KEYS=block_keys(dim, qkv.dtype),
        RUN=RUN,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **constants,
    )
    _near[count, kv_heads](queries, lengths, out, *arguments, QUERIES=one_row, **constants)
    return out
