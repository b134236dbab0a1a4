"""The time of a pass by its rows, beside the least that the device's memory allows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from draftloop.check.random_models import parameters
from draftloop.engine.timing import pass_seconds, seconds
from draftloop.kernels.reference import Kernels
from draftloop.models.target import Target

ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_CONTEXT = 256


@dataclass(frozen=True)
class Timings:
    model: str
    context: int
    weight_bytes: int  # that one pass reads
    bytes_per_second: float
    limit_ms: float
    pass_ms: dict[int, float]  # by rows


@torch.no_grad()
def time_passes(target: Target) -> Timings:
    shape, kernels = target.shape, target.kernels
    context = min(_CONTEXT, shape.context // 2)
    pass_ms = {rows: 1e3 * time for rows, time in pass_seconds(target, ROWS, context).items()}
    stored = 2 if kernels.name == "cpu" else kernels.dtype.itemsize
    if target.source.native:
        weight_bytes = stored * (parameters(shape) - shape.vocab * shape.hidden)
    else:
        weight_bytes = stored * target.fallback.num_parameters()
    bandwidth = _bandwidth(kernels)
    limit_ms = 1e3 * weight_bytes / bandwidth
    return Timings(target.source.name, context, weight_bytes, bandwidth, limit_ms, pass_ms)


def _bandwidth(kernels: Kernels) -> float:
    """Bytes per second from beyond any cache: the best of a sum and a matrix product."""
    block = torch.ones(2**13, 2**14, device=kernels.device)
    readers: list[Callable[[], object]] = [block.sum, partial(block.mv, block[0])]
    if kernels.name == "cpu":  # its prefetching streams faster than torch does
        matrix = kernels.pack(block.view(torch.bfloat16).view(-1, 2**10))
        readers.append(partial(matrix, block[:1, : 2**10]))
    return block.nbytes / min(min(seconds(read, kernels)) for read in readers)
