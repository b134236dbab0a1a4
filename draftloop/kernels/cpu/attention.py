"""Paged tree attention. A row sums over its keys in position order, wherever they are stored,
so chunking, tree shape and pre-emption change no bit.

Rows whose texts begin with the same pages form a *tile*, which reads those pages once, as in
Hydragen (Juravsky et al., 2024). Hydragen merges two softmaxes. Here each row's sums just go on
from the shared keys to its own, so sharing changes no bit either.
"""

from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np

from draftloop.kernels.cpu import simd, team
from draftloop.kernels.cpu.compiling import compiled, inner
from draftloop.kernels.cpu.linear import floats
from draftloop.kernels.cpu.simd import DOTS
from draftloop.kernels.rows import PAGE_SIZE, RowArrays

TILE_QUERIES = 48  # at most: rows, times the query heads of a KV head
_LEAST_SHARED = 128  # keys, and half of each row's, for which rows share a tile
_BLOCK = 2 * DOTS  # keys that all queries of a tile read, while those are in the first cache
_RUN = 2 * _BLOCK  # likewise, of values


class Scratch(NamedTuple):
    """A pass's tiles, and one thread's working arrays, for one tile and KV head at a time."""

    order: np.ndarray  # [rows], tile after tile
    tiles: np.ndarray  # [tiles, 3] each one's start and end in `order`, and its shared keys
    starts: np.ndarray  # [keys] where each is in the cache, in floats
    queries: np.ndarray  # [a tile's rows * group, dim]
    weights: np.ndarray  # [likewise, keys]
    totals: np.ndarray  # [likewise]
    mixed: np.ndarray  # [likewise, dim]


def tile_rows(rows: int, heads: int, kv_heads: int, threads: int) -> int:
    """The most rows in a tile, such that each of several threads still has a few tasks."""
    spread = rows if threads == 1 else rows * kv_heads // (3 * threads)
    return max(1, min(spread, TILE_QUERIES * kv_heads // heads))


@inner()
def _shared_keys(rows: RowArrays, one: int, other: int) -> int:
    """How many first keys two rows have in the same pages, or 0 if too few to be worth it."""
    ours, theirs = rows.pages[rows.owner[one]], rows.pages[rows.owner[other]]
    most = (min(rows.prefix[one], rows.prefix[other]) - 1) // PAGE_SIZE
    least = max(_LEAST_SHARED, max(rows.prefix[one], rows.prefix[other]) // 2) // PAGE_SIZE
    if most < least or ours[least - 1] != theirs[least - 1]:
        return 0
    same = most if rows.owner[one] == rows.owner[other] else 0
    while same < most and ours[same] == theirs[same]:
        same += 1
    return same * PAGE_SIZE if same >= least else 0


@inner()
def _find_tiles(rows: RowArrays, height: int, order: np.ndarray, tiles: np.ndarray) -> int:
    """Fill `order` and `tiles`, and count the tiles. A tile takes rows that suit its first."""
    for at in range(len(order)):
        order[at] = at
    count = end = 0
    while end < len(order):
        first, shared = end, rows.prefix[order[end]]
        end += 1
        for at in range(end, len(order)):
            if end - first == height or shared < _LEAST_SHARED:
                break
            row = order[at]
            keys = _shared_keys(rows, order[first], row)
            if keys:
                for moved in range(at, end, -1):
                    order[moved] = order[moved - 1]
                order[end], shared = row, min(shared, keys)
                end += 1
        tiles[count, 0], tiles[count, 1], tiles[count, 2] = first, end, shared * (end > first + 1)
        count += 1
    return count


@inner(allocates=True)
def new_scratch(rows: RowArrays, group: int, dim: int, height: int) -> Scratch:
    """`height` is from `tile_rows`."""
    count = len(rows.slots)
    order, tiles = np.empty(count, np.int64), np.empty((count, 3), np.int64)
    tiles = tiles[: _find_tiles(rows, height, order, tiles)]
    size = group * min(height, 1 + count - len(tiles))
    keys = (max(rows.positions.max(), rows.prefix.max()) // _BLOCK + 2) * _BLOCK
    queries, mixed = floats(size * dim).reshape(size, dim), floats(size * dim).reshape(size, dim)
    weights = floats(size * keys).reshape(size, keys)
    return Scratch(order, tiles, np.empty(keys, np.int64), queries, weights, floats(size), mixed)


@inner()
def _rotate(x: np.ndarray, rotation: np.ndarray, out: np.ndarray) -> None:
    half = len(x) // 2
    low, high, cos, sin, out_high = x[:half], x[half:], rotation[:half], rotation[half:], out[half:]
    for i in range(half):
        out[i] = low[i] * cos[i] - high[i] * sin[i]
    for i in range(half):
        out_high[i] = high[i] * cos[i] + low[i] * sin[i]


@inner()
def place(
    qkv: np.ndarray, rotation: np.ndarray, slot: int, queries: np.ndarray, kv: np.ndarray
) -> None:
    """Rotate one row's queries and keys, and store its KV. qkv: [heads + 2 kv_heads, dim]."""
    heads, kv_heads = len(queries), kv.shape[1]
    for head in range(heads):
        _rotate(qkv[head], rotation, queries[head])
    for head in range(kv_heads):
        _rotate(qkv[heads + head], rotation, kv[0, head, slot])
        value, stored = qkv[heads + kv_heads + head], kv[1, head, slot]
        for i in range(len(value)):
            stored[i] = value[i]


@inner()
def _find_keys(rows: RowArrays, row: int, window: int, first: int, scratch: Scratch) -> int:
    """Fill `starts` with a row's keys from `first` on, and count all. The last fills a block."""
    starts, dim = scratch.starts, scratch.mixed.shape[1]
    pages, prefix, branch = rows.pages[rows.owner[row]], rows.prefix[row], rows.branch[row]
    oldest = max(0, rows.positions[row] + 1 - window) if window else 0
    count = max(rows.positions[row] + 1, prefix) - oldest
    i = first
    while i < count:
        position = oldest + i
        offset = position if position < prefix else branch[position - prefix]
        start = (pages[offset // PAGE_SIZE] * PAGE_SIZE + offset % PAGE_SIZE) * dim
        if offset % PAGE_SIZE == 0 and position + PAGE_SIZE <= prefix:
            page = starts[i:]
            for within in range(PAGE_SIZE):
                page[within] = start + within * dim
            i += PAGE_SIZE
        else:
            starts[i] = start
            i += 1
    for i in range(count, min(len(starts), count + 2 * _BLOCK)):
        starts[i] = starts[count - 1]
    return count


@inner()
def _soften(scores: np.ndarray, count: int, scale: np.float32, sink: int) -> np.float32:
    """Turn the first `count` into the terms of a softmax, and the rest to zero. Returns the sum.

    `sink` is 0, or the address of one more score, already scaled, whose term the sum includes.
    """
    highest = simd.load(scores, 0, DOTS)
    for i in range(DOTS, len(scores), DOTS):
        highest = simd.maximum(highest, simd.load(scores, i, DOTS))
    top = simd.largest(highest)
    for i in range(len(scores)):
        scores[i] = simd.exp((scores[i] - top) * scale)
    for i in range(count, len(scores)):
        scores[i] = 0
    total = simd.splat(0.0, DOTS)
    for i in range(0, len(scores), DOTS):
        total = simd.add(total, simd.load(scores, i, DOTS))
    if sink:
        return simd.total(total) + simd.exp(simd.floats_at(sink, 1)[0] - top * scale)
    return simd.total(total)


def _mixer(width: int) -> Callable[..., None]:
    """The kernel that sums weighted values, for heads whose size is a multiple of `width`."""
    lanes, run = min(width, simd.LANES), min(width, 4 * simd.LANES)  # 3 runs fit in registers

    @inner(width)
    def fetch(cache: np.ndarray, starts: np.ndarray, dim: int) -> None:
        for start in starts:
            for part in range(0, dim, width):
                simd.prefetch(cache, start + part, width)

    @inner(width, inline="always")
    def score(keys: np.ndarray, first: int, low: int, high: int, scratch: Scratch) -> None:
        """Score a block of keys for the queries from `low` up to `high`."""
        for query in range(low, high):
            for i in range(first, first + _BLOCK, DOTS):
                dots = simd.dots(scratch.queries[query], keys, scratch.starts, i, lanes)
                simd.store(scratch.weights[query], i, dots)

    @inner(width)
    def weigh(values: np.ndarray, first: int, end: int, low: int, high: int, work: Scratch) -> None:
        """Add the values from `first` up to `end` to those queries' sums."""
        starts, weights, mixed = work.starts, work.weights, work.mixed
        # Reading a value takes longer than weighing it, so three queries share each read.
        for query in range(low, high, 3):
            second, third = min(query + 1, high - 1), min(query + 2, high - 1)
            one, two, three = weights[query], weights[second], weights[third]
            for part in range(0, mixed.shape[1], run):
                a, b = simd.load(mixed[query], part, run), simd.load(mixed[second], part, run)
                c = simd.load(mixed[third], part, run)
                for i in range(np.uint64(first), np.uint64(end)):
                    value = simd.load(values, starts[i] + part, run)
                    a = simd.multiply_add(simd.splat(one[i], run), value, a)
                    b = simd.multiply_add(simd.splat(two[i], run), value, b)
                    c = simd.multiply_add(simd.splat(three[i], run), value, c)
                for own, total in (query, a), (second, b), (third, c):
                    simd.store(mixed[own], part, total)

    @inner(width)
    def mix(
        tile: np.ndarray,
        shared: int,
        group: int,
        keys: np.ndarray,
        values: np.ndarray,
        rows: RowArrays,
        window: int,
        sinks: int,
        scratch: Scratch,
    ) -> None:
        _, _, starts, _, weights, totals, mixed = scratch
        size, dim, none = len(tile) * group, mixed.shape[1], np.int64(0)
        count = _find_keys(rows, tile[0], window, none, scratch)
        for first in range(0, shared, _BLOCK):
            fetch(keys, starts[first + _BLOCK : first + 2 * _BLOCK], dim)
            score(keys, first, none, size, scratch)
        for at, row in enumerate(tile):
            count = _find_keys(rows, row, window, shared, scratch) if at else count
            low, padded = at * group, count + -count % _BLOCK
            cold = row == 0 or rows.owner[row] != rows.owner[row - 1]
            for first in range(shared, padded, _BLOCK):
                for i in range(first, first + _BLOCK if cold else 0):
                    for part in range(0, dim, width):
                        simd.prefetch(keys, starts[i + _BLOCK] + part, width)
                        simd.prefetch(values, starts[i] + part, width)
                score(keys, first, low, low + group, scratch)
            for head in range(group):
                sink, scale = sinks + 4 * head if sinks else sinks, np.float32(1 / np.sqrt(dim))
                totals[low + head] = _soften(weights[low + head, :padded], count, scale, sink)
        for first in range(0, shared, _RUN):
            fetch(values, starts[first + _RUN : min(first + 2 * _RUN, shared)], dim)
            weigh(values, first, min(first + _RUN, shared), none, size, scratch)
        for at, row in enumerate(tile):
            count = _find_keys(rows, row, window, shared, scratch) if len(tile) > 1 else count
            weigh(values, shared, count, at * group, (at + 1) * group, scratch)
        for query in range(size):
            share, zero = simd.splat(1 / totals[query], run), simd.splat(0.0, run)
            for part in range(0, dim, run):
                total = simd.load(mixed[query], part, run)
                simd.store(mixed[query], part, simd.multiply_add(total, share, zero))

    return mix


_mix_64, _mix_16, _mix_4 = _mixer(64), _mixer(16), _mixer(4)


@inner(inline="always")
def _part(heads: np.ndarray, at: int, group: int) -> np.ndarray:
    """One group of `heads`, which is [groups * group, dim], as a flat array."""
    return simd.floats_at(simd.address(heads[at * group]), group * heads.shape[1])


@inner(inline="always")
def mixed_of(scratch: Scratch, at: int, group: int) -> np.ndarray:
    """The result for a tile's row number `at`."""
    return _part(scratch.mixed, at, group)


@inner()
def attend_task(
    task: int,
    queries: np.ndarray,
    kv: np.ndarray,
    rows: RowArrays,
    window: int,
    sinks: int,
    scratch: Scratch,
) -> tuple[int, int, int]:
    """One KV head of one tile, into `scratch.mixed`. Returns its span of `order`, and its column.

    Tasks go by KV head and then by tile, so that each thread reads only its part of the cache.
    `sinks` is an address, or 0.
    """
    (_, heads, dim), kv_heads, tiles = queries.shape, kv.shape[1], scratch.tiles
    head, own, group = task // len(tiles), tiles[task % len(tiles)], heads // kv_heads
    tile, shared = scratch.order[own[0] : own[1]], own[2]
    for at, row in enumerate(tile):
        if window and rows.positions[row] >= window:  # its keys do not begin with the text
            shared = 0
        asked, copy = _part(queries[row], head, group), _part(scratch.queries, at, group)
        mixed = mixed_of(scratch, at, group)
        for i in range(len(mixed)):
            copy[i], mixed[i] = asked[i], 0
    sinks = sinks + 4 * head * group if sinks else sinks
    if dim % 64 == 0:
        _mix_64(tile, shared, group, kv[0, head], kv[1, head], rows, window, sinks, scratch)
    elif dim % 16 == 0:
        _mix_16(tile, shared, group, kv[0, head], kv[1, head], rows, window, sinks, scratch)
    else:
        _mix_4(tile, shared, group, kv[0, head], kv[1, head], rows, window, sinks, scratch)
    return own[0], own[1], head * group * dim


@inner(allocates=True)
def _share(
    member: team.Member,
    qkv: np.ndarray,
    rotations: np.ndarray,
    kv: np.ndarray,
    rows: RowArrays,
    window: int,
    sinks: int,
    height: int,
    queries: np.ndarray,
    out: np.ndarray,
) -> None:
    (count, heads, dim), kv_heads = queries.shape, kv.shape[1]
    group = heads // kv_heads
    scratch = new_scratch(rows, group, dim, height)
    for row in team.tasks(member, count):
        place(qkv[row], rotations[rows.positions[row]], rows.slots[row], queries[row], kv)
    for task in team.tasks(member, kv_heads * len(scratch.tiles)):
        first, end, column = attend_task(task, queries, kv, rows, window, sinks, scratch)
        for at in range(end - first):
            mixed, own = mixed_of(scratch, at, group), out[scratch.order[first + at], column:]
            for i in range(len(mixed)):
                own[i] = mixed[i]


@compiled(parallel=True)
def attend(
    qkv: np.ndarray,  # [rows, heads + 2 kv_heads, dim]
    rotations: np.ndarray,
    kv: np.ndarray,  # [2, kv_heads, slots, dim]
    window: int,
    sinks: int,
    threads: int,
    height: int,
    rows: RowArrays,
) -> np.ndarray:
    count, heads, dim = len(qkv), qkv.shape[1] - 2 * kv.shape[1], qkv.shape[2]
    queries = np.empty((count, heads, dim), np.float32)
    board, out = team.new_board(2, threads), np.empty((count, heads * dim), np.float32)
    for thread in numba.prange(threads):
        member = team.join(board, thread)
        _share(member, qkv, rotations, kv, rows, window, sinks, height, queries, out)
    return out
