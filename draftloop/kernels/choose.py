"""Pick the fastest kernels that are right on this machine."""

import logging

import torch
from torch import Tensor

from draftloop.kernels.cpu import CpuKernels
from draftloop.kernels.reference import Kernels
from draftloop.kernels.rows import PAGE_SIZE, Rows, Segment

log = logging.getLogger(__name__)


def choose_kernels(
    device: torch.device, weights: torch.dtype, sizes: tuple[int, int, int], tuned: bool = True
) -> Kernels:
    """`sizes` are the hidden, intermediate and head sizes."""
    head_dim = sizes[-1]
    if device.type != "cpu":
        return Kernels(device, weights)
    reference = Kernels(device, torch.float32)
    if not tuned:
        return reference
    try:
        if weights != torch.bfloat16:
            raise ValueError(f"it needs bfloat16 weights, and these are {weights}")
        if not CpuKernels.supports(*sizes):
            raise ValueError(f"it cannot take the hidden, intermediate and head sizes {sizes}")
        kernels = CpuKernels()
        torch.testing.assert_close(
            _probe(kernels, head_dim), _probe(reference, head_dim), atol=1e-3, rtol=1e-3
        )
    except Exception as error:
        log.warning("The tuned CPU path is off, so speculation will gain little: %s", error)
        return reference
    return kernels


def _probe(kernels: Kernels, dim: int) -> Tensor:
    """Every operation once, on fixed numbers. This also compiles them before the first request."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).bfloat16().float()

    rows = Rows.of([Segment([1, 0], range(18), [[18], [19], [18, 20]])], kernels.device)
    x = kernels.rms_norm(random(21, 64), random(64), 1e-5)
    qkv = kernels.pack(random(4 * dim, 64) / 16)(x)
    mixed = kernels.attend(qkv, random(20, dim), kernels.zeros(2, 1, 2 * PAGE_SIZE, dim), rows)
    return kernels.pack(random(64, dim) / 8)(kernels.swiglu(mixed), x)
