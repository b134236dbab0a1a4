"""Sizes the batch and the KV cache from the device, its free memory and the settings."""

from typing import NamedTuple

import torch

from draftloop.engine.config import EngineConfig
from draftloop.engine.graphs import row_counts
from draftloop.engine.taps import USUAL_TAPS
from draftloop.errors import UserError
from draftloop.kernels.rows import PAGE_SIZE
from draftloop.models.cache.pages import pages_for
from draftloop.models.memory import free_bytes
from draftloop.models.target import Target

MOST_NODES = 1024  # per pass, over all requests: this bounds the memory that logits take
_GIB, _UNLIMITED = 2**30, 2**62
_IDLE_SNAPSHOTS = 64  # that a small batch may keep for prefixes


class BatchLimits(NamedTuple):
    max_requests: int
    prefill_rows: int


# By the least memory of the device, in GiB. A CPU counts as having none.
_LIMITS = {60: BatchLimits(256, 8192), 36: BatchLimits(128, 4096), 1: BatchLimits(64, 2048)}
_LIMITS[0] = BatchLimits(32, 256)


def batch_limits(config: EngineConfig, device_bytes: int) -> BatchLimits:
    """The settings, or where they are open what suits a GPU with that much memory."""
    usual = next(limits for gib, limits in _LIMITS.items() if device_bytes >= gib * _GIB)
    return BatchLimits(config.max_requests or usual[0], config.prefill_rows or usual[1])


def least_limits(config: EngineConfig, on_gpu: bool) -> BatchLimits:
    """The limits that an engine has at least, for a process that cannot see its device."""
    return batch_limits(config, on_gpu * _GIB)


def device_bytes(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


class PoolSize(NamedTuple):
    pages: int = 0
    idle_pages: int = 0  # kept for their prefixes, at most


class Capacity(NamedTuple):
    limits: BatchLimits
    pool: PoolSize
    recent: PoolSize = PoolSize()  # of the windows' KV, or of recurrent states' snapshots


def memory_share(config: EngineConfig, on_cpu: bool) -> float:
    """The share of free memory to take. It is lower on a CPU, where other programs need it."""
    return config.memory_share or (0.5 if on_cpu else 0.9)


def page_bytes(target: Target) -> int:
    """What `engine.kv_gib` counts for a page: every layer's KV, or with none, what is beside it."""
    layers = target.layout.full + target.layout.windowed
    return layers * _layer_bytes(target) or _beside_bytes(target)


def context_length(target: Target, config: EngineConfig) -> int:
    """The longest text that the settings allow. Too little free memory can lower it further."""
    if config.kv_gib is None:
        return target.shape.context
    limits = batch_limits(config, device_bytes(target.device))
    pages, _ = _divided(_pages_in(config.kv_gib, target), target, limits)
    return min(target.shape.context, pages * PAGE_SIZE)


def capacity(target: Target, config: EngineConfig, limits: BatchLimits) -> Capacity:
    """How many requests and pages the engine may have. Call this once the weights are loaded."""
    layout, gib, snapshots = target.layout, config.kv_gib, PoolSize()
    # A CPU's pool takes memory as it is used, and prefixes would end up using all of it.
    on_cpu = target.device.type == "cpu"
    prefix_gib = 1.0 if config.prefix_gib is None and on_cpu else config.prefix_gib
    prefix = _UNLIMITED if prefix_gib is None else int(prefix_gib * _GIB)
    room = _room(target, config, limits) if layout.recurrent or not gib else 0
    if layout.recurrent:  # the states get up to half of each
        limits, snapshots = _states(layout.state_bytes, room // 2, prefix // 2, limits)
        room -= (limits.max_requests + 1 + snapshots.pages) * layout.state_bytes
        prefix = prefix // 2 if snapshots.pages else 0
    whole = _pages_in(gib, target) if gib else _pages_free(target, room)
    pages, windowed = _divided(whole, target, limits)
    idle = min(pages, prefix // page_bytes(target))
    running = limits.max_requests * (pages_for(target.shape.context) + 1)
    pool = PoolSize(min(pages, running + min(idle, 8 * running)), idle)
    recent = PoolSize(min(windowed, pool.pages), idle) if windowed else snapshots
    return Capacity(limits, pool, recent)


def _layer_bytes(target: Target) -> int:
    """One layer's KV in a page."""
    shape = target.shape
    return 2 * shape.kv_heads * PAGE_SIZE * shape.head_dim * target.kernels.dtype.itemsize


def _beside_bytes(target: Target) -> int:
    """A page's share of the taps, and of a drafter's own KV, which has one layer and may double."""
    taps = USUAL_TAPS * PAGE_SIZE * target.shape.hidden * target.kernels.dtype.itemsize
    return taps + 2 * _layer_bytes(target)


def _divided(whole: int, target: Target, limits: BatchLimits) -> tuple[int, int]:
    """The ordinary and the windows' pages that take the memory of `whole` pages of every layer.

    The windows get what a full batch needs and as much again for prefixes, but not over three
    quarters of `whole`. They always get what one request needs.
    """
    layout = target.layout
    if not layout.windowed:
        return whole, 0
    one = pages_for(2 * layout.window + limits.prefill_rows) + 2  # an image can lengthen a chunk
    batch = one + 2 * limits.max_requests * (pages_for(layout.window) + 2)
    windowed = min(whole, max(one, min(batch, whole * 3 // 4)))
    saved = (whole - windowed) * layout.windowed * _layer_bytes(target)
    return whole + saved // (layout.full * _layer_bytes(target) + _beside_bytes(target)), windowed


def _states(size: int, room: int, prefix: int, limits: BatchLimits) -> tuple[BatchLimits, PoolSize]:
    """The batch and the snapshots for which `room` holds recurrent states, of `size` bytes each."""
    count = room // size - 1  # the spare slot has one too
    requests = max(1, min(limits.max_requests, count // 3 if prefix else count))
    idle = prefix and max(1, min(prefix // size, max(_IDLE_SNAPSHOTS, 2 * requests)))
    # A request that is decoding holds its last page's snapshot, and its next.
    snapshots = idle and max(0, min(2 * requests + idle, count - requests))
    return limits._replace(max_requests=requests), PoolSize(snapshots, idle)


def _pages_in(kv_gib: float, target: Target) -> int:
    pages = int(kv_gib * _GIB) // page_bytes(target)
    if pages < 1:
        raise UserError(f"engine.kv_gib: {kv_gib} does not hold one page of KV.")
    return pages


def _room(target: Target, config: EngineConfig, limits: BatchLimits) -> int:
    """The bytes that the caches may take."""
    allowed = int(free_bytes(target.device) * memory_share(config, target.device.type == "cpu"))
    # The largest pass is rare, so where memory is short it does not get more than half.
    return max(
        allowed // 2, allowed - _pass_bytes(target, limits) - _resident_bytes(target, limits)
    )


def _pages_free(target: Target, room: int) -> int:
    layers = target.layout.full + target.layout.windowed
    size = layers * _layer_bytes(target) + _beside_bytes(target)
    if not target.source.native:  # each pass copies a sequence's KV, and the copy then grows
        room = max(room // 3, room - 2 * size * pages_for(target.shape.context))
    if room < size:
        raise UserError(
            f"Only {free_bytes(target.device) / _GIB:.2f} GiB are free on the {target.device.type} "
            "after loading the model, which leaves no room for KV."
        )
    return room // size


def _resident_bytes(target: Target, limits: BatchLimits) -> int:
    """Memory for what loads after the KV cache: request slots, graphs' outputs, and three
    eagle3-sized drafters, each with its weight slot if there are graphs."""
    shape, graphed = target.shape, target.graphable
    slots = limits.max_requests * (9 * shape.vocab + 9 * shape.context)
    rows = sum(row_counts(limits.max_requests)) if graphed else 0
    outputs = rows * ((shape.layers + 1) * shape.hidden + shape.vocab)
    drafter = shape.hidden * (10 * shape.hidden + min(shape.vocab, 32000))
    return slots + 2 * (outputs + (6 if graphed else 3) * drafter)


def _pass_bytes(target: Target, limits: BatchLimits) -> int:
    """Memory for the largest pass: hidden states, activations, attention's sums, and sampling."""
    shape, rows = target.shape, sum(limits) + MOST_NODES
    row = (shape.layers + 8) * shape.hidden + 3 * shape.intermediate + shape.vocab
    row += max((mixture.row_buffers for mixture in target.mixtures), default=0)
    # A recurrent layer copies its inputs as it works, and keeps the nodes' until they are judged.
    recurrent = (4 * rows + target.layout.recurrent * MOST_NODES) * target.layout.channels
    passing = (rows * row + recurrent) * target.kernels.dtype.itemsize
    if target.graphable:
        sampled = limits.max_requests + MOST_NODES
        return passing + 16 * rows * shape.heads * shape.head_dim + 4 * sampled * shape.vocab
    return passing + shape.vocab * (40 * limits.max_requests + 8 * limits.prefill_rows)
