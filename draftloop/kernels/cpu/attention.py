"""Paged tree attention. A row sums over its keys in position order, wherever they are stored,
so chunking, tree shape and pre-emption change no bit."""

from collections.abc import Callable
from functools import cache

import numba
import numpy as np

from draftloop.kernels.cpu import simd
from draftloop.kernels.rows import PAGE_SIZE


@numba.njit(nogil=True, cache=True)
def _rotate(x: np.ndarray, rotation: np.ndarray, out: np.ndarray) -> None:
    half = len(x) // 2
    low, high, cos, sin, out_high = x[:half], x[half:], rotation[:half], rotation[half:], out[half:]
    for i in range(half):
        out[i] = low[i] * cos[i] - high[i] * sin[i]
        out_high[i] = high[i] * cos[i] + low[i] * sin[i]


@numba.njit(nogil=True, cache=True)
def _visible_slots(pages: np.ndarray, prefix: int, branch: np.ndarray, window: int) -> np.ndarray:
    length = prefix + (branch >= 0).sum()
    slots = np.empty(min(length, window) if window else length, np.int64)
    for i in range(len(slots)):
        position = length - len(slots) + i
        offset = position if position < prefix else branch[position - prefix]
        slots[i] = pages[offset // PAGE_SIZE] * PAGE_SIZE + offset % PAGE_SIZE
    return slots


@numba.njit(nogil=True, cache=True)
def _soften(scores: np.ndarray, highest: np.float32, scale: np.float32) -> None:
    for i in range(len(scores)):
        scores[i] = simd.exp((scores[i] - highest) * scale)


@cache
def attention_kernel(dim: int) -> Callable[..., np.ndarray]:
    """Compile for one head size, a power of two, so that a head is one vector."""

    def attend(
        qkv: np.ndarray,  # [rows, heads + 2 kv_heads, dim]
        rotations: np.ndarray,
        kv: np.ndarray,  # [2, kv_heads, slots, dim]
        positions: np.ndarray,
        own_slots: np.ndarray,
        prefix: np.ndarray,
        branch: np.ndarray,
        owner: np.ndarray,
        pages: np.ndarray,
        window: int,
    ) -> np.ndarray:
        rows, kv_heads = len(qkv), kv.shape[1]
        heads = qkv.shape[1] - 2 * kv_heads
        group = heads // kv_heads
        scale = np.float32(dim**-0.5)
        for row in range(rows):
            for head in range(kv_heads):
                key = kv[0, head, own_slots[row]]
                _rotate(qkv[row, heads + head], rotations[positions[row]], key)
                value = simd.load(qkv[row, heads + kv_heads + head], 0, dim)
                simd.store(kv[1, head], own_slots[row] * dim, value)

        out = np.empty((rows, heads * dim), np.float32)
        # Threads split the KV heads before the rows, so each reads only its part of the cache.
        for task in numba.prange(kv_heads * rows):
            kv_head, row = np.int64(task) // rows, np.int64(task) % rows  # type: ignore[assignment]
            keys, values = kv[0, kv_head], kv[1, kv_head]
            slots = _visible_slots(pages[owner[row]], prefix[row], branch[row], window)
            weights = np.empty(len(slots), np.float32)
            rotated = np.empty(dim, np.float32)
            for head in range(kv_head * group, (kv_head + 1) * group):
                _rotate(qkv[row, head], rotations[positions[row]], rotated)
                query, highest = simd.load(rotated, 0, dim), np.float32(-np.inf)
                cold = head == kv_head * group and (row == 0 or owner[row] != owner[row - 1])
                for i in range(len(slots)):
                    if cold:
                        simd.prefetch(keys, slots[min(i + 8, len(slots) - 1)] * dim, dim)
                        simd.prefetch(values, slots[i] * dim, dim)
                    weights[i] = simd.dot(query, simd.load(keys, slots[i] * dim, dim))
                    highest = weights[i] if weights[i] > highest else highest
                _soften(weights, highest, scale)
                zero = simd.splat(0.0, dim)
                mixed, total = zero, np.float32(0)
                for i in range(len(slots)):
                    value = simd.load(values, slots[i] * dim, dim)
                    mixed = simd.multiply_add(simd.splat(weights[i], dim), value, mixed)
                    total += weights[i]
                mixed = simd.multiply_add(mixed, simd.splat(1 / total, dim), zero)
                simd.store(out, (row * heads + head) * dim, mixed)
        return out

    # Cached code is linked by name, so two head sizes under one name could get each other's.
    attend.__qualname__ = f"attend_{dim}"
    return numba.njit(attend, nogil=True, cache=True, parallel=True, error_model="numpy")
