"""Sizes the batch and the KV cache from the device, its free memory and the settings."""

from typing import NamedTuple

import torch

from draftloop.engine.config import EngineConfig
from draftloop.engine.graphs import row_counts
from draftloop.engine.taps import USUAL_TAPS
from draftloop.errors import UserError
from draftloop.kernels.rows import PAGE_SIZE
from draftloop.models.cache.pages import page_bytes, pages_for
from draftloop.models.memory import free_bytes
from draftloop.models.target import Target

MOST_NODES = 1024  # per pass, over all requests: this bounds the memory that logits take
_GIB = 2**30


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


class Capacity(NamedTuple):
    pages: int
    idle_pages: int  # kept for their prefixes, at most


def memory_share(config: EngineConfig, on_cpu: bool) -> float:
    """The share of free memory to take. It is lower on a CPU, where other programs need it."""
    return config.memory_share or (0.5 if on_cpu else 0.9)


def context_length(target: Target, config: EngineConfig) -> int:
    """The longest text that the settings allow. Too little free memory can lower it further."""
    if config.kv_gib is None:
        return target.shape.context
    return min(target.shape.context, _pages_in(config.kv_gib, target) * PAGE_SIZE)


def capacity(target: Target, config: EngineConfig, limits: BatchLimits) -> Capacity:
    """How many KV pages the engine may have. Call this once the weights are loaded."""
    on_cpu, size = target.device.type == "cpu", page_bytes(target.shape, target.kernels.dtype)
    gib = config.kv_gib
    pages = _pages_in(gib, target) if gib else _pages_free(target, config, limits)
    # A CPU's pool takes memory as it is used, and prefixes would end up using all of it.
    prefix_gib = 1.0 if config.prefix_gib is None and on_cpu else config.prefix_gib
    idle = pages if prefix_gib is None else min(pages, int(prefix_gib * _GIB) // size)
    running = limits.max_requests * (pages_for(target.shape.context) + 1)
    return Capacity(min(pages, running + min(idle, 8 * running)), idle)


def _pages_in(kv_gib: float, target: Target) -> int:
    pages = int(kv_gib * _GIB) // page_bytes(target.shape, target.kernels.dtype)
    if pages < 1:
        raise UserError(f"engine.kv_gib: {kv_gib} does not hold one page of KV.")
    return pages


def _pages_free(target: Target, config: EngineConfig, limits: BatchLimits) -> int:
    shape, dtype = target.shape, target.kernels.dtype
    free = free_bytes(target.device)
    allowed = int(free * memory_share(config, target.device.type == "cpu"))
    # A page's share of the taps, and of a drafter's own KV, which has one layer and may double.
    size = page_bytes(shape, dtype) * (shape.layers + 2) // shape.layers
    size += USUAL_TAPS * PAGE_SIZE * shape.hidden * dtype.itemsize
    # The largest pass is rare, so where memory is short it does not get more than half.
    room = max(
        allowed // 2, allowed - _pass_bytes(target, limits) - _resident_bytes(target, limits)
    )
    if not target.source.native:  # each pass copies a sequence's KV, and the copy then grows
        room = max(room // 3, room - 2 * size * pages_for(shape.context))
    pages = room // size
    if pages < 1:
        raise UserError(
            f"Only {free / _GIB:.2f} GiB are free on the {target.device.type} after loading "
            "the model, which leaves no room for KV."
        )
    return pages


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
    passing = rows * row * target.kernels.dtype.itemsize
    if target.graphable:
        sampled = limits.max_requests + MOST_NODES
        return passing + 16 * rows * shape.heads * shape.head_dim + 4 * sampled * shape.vocab
    return passing + shape.vocab * (40 * limits.max_requests + 8 * limits.prefill_rows)
