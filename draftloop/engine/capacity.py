"""Sizes the KV cache from the free memory and the settings."""

from typing import NamedTuple

from draftloop.engine.config import EngineConfig
from draftloop.engine.taps import USUAL_TAPS
from draftloop.errors import UserError
from draftloop.kernels.rows import PAGE_SIZE
from draftloop.models.cache.pages import page_bytes, pages_for
from draftloop.models.graphs import ROW_COUNTS
from draftloop.models.memory import free_bytes
from draftloop.models.target import Target

MOST_NODES = 1024  # per pass, over all requests: this bounds the memory that logits take
_GIB = 2**30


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


def capacity(target: Target, config: EngineConfig) -> Capacity:
    """How many KV pages the engine may have. Call this once the weights are loaded."""
    on_cpu, size = target.device.type == "cpu", page_bytes(target.shape, target.kernels.dtype)
    pages = _pages_in(config.kv_gib, target) if config.kv_gib else _pages_free(target, config)
    # A CPU's pool takes memory as it is used, and prefixes would end up using all of it.
    prefix_gib = 1.0 if config.prefix_gib is None and on_cpu else config.prefix_gib
    idle = pages if prefix_gib is None else min(pages, int(prefix_gib * _GIB) // size)
    running = config.max_requests * (pages_for(target.shape.context) + 1)
    return Capacity(min(pages, running + min(idle, 8 * running)), idle)


def _pages_in(kv_gib: float, target: Target) -> int:
    pages = int(kv_gib * _GIB) // page_bytes(target.shape, target.kernels.dtype)
    if pages < 1:
        raise UserError(f"engine.kv_gib: {kv_gib} does not hold one page of KV.")
    return pages


def _pages_free(target: Target, config: EngineConfig) -> int:
    shape, dtype = target.shape, target.kernels.dtype
    free = free_bytes(target.device)
    allowed = int(free * memory_share(config, target.device.type == "cpu"))
    # A page's share of the taps, and of a drafter's own KV, which has one layer and may double.
    size = page_bytes(shape, dtype) * (shape.layers + 2) // shape.layers
    size += USUAL_TAPS * PAGE_SIZE * shape.hidden * dtype.itemsize
    # The largest pass is rare, so where memory is short it does not get more than half.
    room = max(allowed // 2, allowed - _pass_bytes(target, config) - _resident_bytes(target))
    if not target.source.native:  # each pass copies a sequence's KV, and the copy then grows
        room = max(room // 3, room - 2 * size * pages_for(shape.context))
    pages = room // size
    if pages < 1:
        raise UserError(
            f"Only {free / _GIB:.2f} GiB are free on the {target.device.type} after loading "
            "the model, which leaves no room for KV."
        )
    return pages


def _resident_bytes(target: Target) -> int:
    """Memory for what loads after the KV cache: graph outputs and three eagle3-sized drafters."""
    shape = target.shape
    outputs = sum(ROW_COUNTS) * (shape.layers + 1) if target.kernels.graphable else 0
    drafter = 10 * shape.hidden + min(shape.vocab, 32000)
    return 2 * shape.hidden * (outputs + 3 * drafter)


def _pass_bytes(target: Target, config: EngineConfig) -> int:
    """Memory for the largest pass: hidden states, activations, logits and float64 sampling."""
    shape, rows = target.shape, config.max_requests + config.prefill_rows + MOST_NODES
    row = (shape.layers + 8) * shape.hidden + 3 * shape.intermediate + shape.vocab
    sampling = shape.vocab * (40 * config.max_requests + 8 * config.prefill_rows)
    return rows * row * target.kernels.dtype.itemsize + sampling
