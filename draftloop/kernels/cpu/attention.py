"""Paged tree attention. A row sums over its keys in position order, wherever they are stored,
so chunking, tree shape and pre-emption change no bit."""

from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np

from draftloop.kernels.cpu import simd, team
from draftloop.kernels.cpu.compiling import compiled, inner
from draftloop.kernels.cpu.linear import floats
from draftloop.kernels.cpu.simd import DOTS
from draftloop.kernels.rows import PAGE_SIZE, RowArrays

_BLOCK = 2 * DOTS  # keys that all heads of a group read, while those are in the first cache


class Scratch(NamedTuple):
    """One thread's working arrays, for one row and KV head at a time."""

    starts: np.ndarray  # [keys] where each is in the cache, in floats
    weights: np.ndarray  # [group, keys]
    totals: np.ndarray  # [group]
    mixed: np.ndarray  # [group * dim]


@inner(allocates=True)
def new_scratch(rows: RowArrays, group: int, dim: int) -> Scratch:
    keys = (max(rows.positions.max(), rows.prefix.max()) // _BLOCK + 2) * _BLOCK
    weights = floats(group * keys).reshape(group, keys)
    return Scratch(np.empty(keys, np.int64), weights, floats(group), floats(group * dim))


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
def _find_keys(rows: RowArrays, row: int, window: int, dim: int, starts: np.ndarray) -> int:
    """Fill `starts` with the row's keys, and count them. The last fills the next block."""
    pages, prefix, branch = rows.pages[rows.owner[row]], rows.prefix[row], rows.branch[row]
    oldest = max(0, rows.positions[row] + 1 - window) if window else 0
    count = max(rows.positions[row] + 1, prefix) - oldest
    i = 0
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
    def mix(
        queries: np.ndarray,
        keys: np.ndarray,
        values: np.ndarray,
        count: int,
        cold: bool,
        sinks: int,
        scratch: Scratch,
    ) -> None:
        (group, dim), (starts, weights, totals, mixed) = queries.shape, scratch
        padded = count + -count % _BLOCK
        for first in range(0, padded, _BLOCK):
            for i in range(first, first + _BLOCK if cold else 0):
                for part in range(0, dim, width):
                    simd.prefetch(keys, starts[i + _BLOCK] + part, width)
                    simd.prefetch(values, starts[i] + part, width)
            for head in range(group):
                for i in range(first, first + _BLOCK, DOTS):
                    simd.store(weights[head], i, simd.dots(queries[head], keys, starts, i, lanes))
        for head in range(group):
            sink = sinks + 4 * head if sinks else sinks
            totals[head] = _soften(
                weights[head, :padded], count, np.float32(1 / np.sqrt(dim)), sink
            )
        # Reading a value takes longer than weighing it, so three heads share each read.
        for head in range(0, group, 3):
            second, third = min(head + 1, group - 1), min(head + 2, group - 1)
            for part in range(0, dim, run):
                a = b = c = zero = simd.splat(0.0, run)
                for i in range(count):
                    value = simd.load(values, starts[i] + part, run)
                    a = simd.multiply_add(simd.splat(weights[head, i], run), value, a)
                    b = simd.multiply_add(simd.splat(weights[second, i], run), value, b)
                    c = simd.multiply_add(simd.splat(weights[third, i], run), value, c)
                for own, total in (head, a), (second, b), (third, c):
                    mean = simd.multiply_add(total, simd.splat(1 / totals[own], run), zero)
                    simd.store(mixed, own * dim + part, mean)

    return mix


_mix_64, _mix_16, _mix_4 = _mixer(64), _mixer(16), _mixer(4)


@inner()
def attend_task(
    task: int,
    queries: np.ndarray,
    kv: np.ndarray,
    rows: RowArrays,
    window: int,
    sinks: int,
    scratch: Scratch,
) -> tuple[int, int]:
    """One KV head of one row, into `scratch.mixed`. Returns the row, and its first column.

    Tasks go by KV head and then by row, so that each thread reads only its part of the cache.
    `sinks` is an address, or 0.
    """
    (count, heads, dim), kv_heads = queries.shape, kv.shape[1]
    head, row, group = task // count, task % count, heads // kv_heads
    seen = _find_keys(rows, row, window, dim, scratch.starts)
    cold = row == 0 or rows.owner[row] != rows.owner[row - 1]
    own = queries[row][head * group : (head + 1) * group]
    sinks = sinks + 4 * head * group if sinks else sinks
    if dim % 64 == 0:
        _mix_64(own, kv[0, head], kv[1, head], seen, cold, sinks, scratch)
    elif dim % 16 == 0:
        _mix_16(own, kv[0, head], kv[1, head], seen, cold, sinks, scratch)
    else:
        _mix_4(own, kv[0, head], kv[1, head], seen, cold, sinks, scratch)
    return row, head * group * dim


@inner(allocates=True)
def _share(
    member: team.Member,
    qkv: np.ndarray,
    rotations: np.ndarray,
    kv: np.ndarray,
    rows: RowArrays,
    window: int,
    sinks: int,
    queries: np.ndarray,
    out: np.ndarray,
) -> None:
    (count, heads, dim), kv_heads = queries.shape, kv.shape[1]
    scratch = new_scratch(rows, heads // kv_heads, dim)
    for row in team.tasks(member, count):
        place(qkv[row], rotations[rows.positions[row]], rows.slots[row], queries[row], kv)
    for task in team.tasks(member, kv_heads * count):
        row, first = attend_task(task, queries, kv, rows, window, sinks, scratch)
        for i in range(len(scratch.mixed)):
            out[row, first + i] = scratch.mixed[i]


@compiled(parallel=True)
def attend(
    qkv: np.ndarray,  # [rows, heads + 2 kv_heads, dim]
    rotations: np.ndarray,
    kv: np.ndarray,  # [2, kv_heads, slots, dim]
    window: int,
    sinks: int,
    threads: int,
    rows: RowArrays,
) -> np.ndarray:
    count, heads, dim = len(qkv), qkv.shape[1] - 2 * kv.shape[1], qkv.shape[2]
    queries = np.empty((count, heads, dim), np.float32)
    board, out = team.new_board(2, threads), np.empty((count, heads * dim), np.float32)
    for thread in numba.prange(threads):
        _share(team.join(board, thread), qkv, rotations, kv, rows, window, sinks, queries, out)
    return out
