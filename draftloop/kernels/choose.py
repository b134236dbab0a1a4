"""Pick the fastest kernels that are right on this machine."""

import logging
from importlib.util import find_spec

import torch
from torch import Tensor

from draftloop.kernels.reference import Kernels, Sizes
from draftloop.kernels.rows import PAGE_SIZE, Rows, Segment

log = logging.getLogger(__name__)


class Unsuited(Exception):
    """There is no fast path for this model or this installation."""


def choose_kernels(
    device: torch.device, weights: torch.dtype, sizes: Sizes, tuned: bool = True, exact: bool = True
) -> Kernels:
    """The device's fast path if it runs and agrees with the reference, or else the reference.

    On CUDA, kernels are switched off one by one, and `exact=False` leaves products to cuBLAS.
    """
    reference = Kernels(device, torch.float32 if device.type == "cpu" else weights)
    if tuned and device.type in ("cpu", "cuda"):
        try:
            if device.type == "cuda":
                return _cuda_path(device, weights, sizes, exact)
            kernels = _cpu_path(weights, sizes)
            compare(kernels, sizes)
            return kernels
        except Exception as error:  # a missing compiler, a new processor, a wrong result
            reference.fallback = error.with_traceback(None)
            if exact and not isinstance(error, Unsuited):
                reference.inexact_because = f"the tuned kernels are off: {error}"
            log.warning("The tuned %s path is off: %s", device.type.upper(), error)
    return reference


def _cuda_path(device: torch.device, weights: torch.dtype, sizes: Sizes, exact: bool) -> Kernels:
    from draftloop.kernels.cuda import CudaKernels, startup

    kernels = CudaKernels(device, weights, exact)
    startup.prepare(kernels, sizes)
    return kernels


def _cpu_path(weights: torch.dtype, sizes: Sizes) -> Kernels:
    if not find_spec("numba"):
        raise Unsuited("it needs Numba")
    from draftloop.kernels.cpu import CpuKernels

    if weights not in (torch.bfloat16, torch.float16):
        raise Unsuited(f"it needs 16-bit weights, and these are {weights}")
    if not CpuKernels.supports(sizes):
        raise Unsuited(f"it cannot take {sizes}")
    return CpuKernels()


def compare(kernels: Kernels, sizes: Sizes) -> None:
    """Raise unless every operation gives what the reference gives in float32."""
    exact = _probe(Kernels(kernels.device, torch.float32), sizes)
    for name, found in _probe(kernels, sizes).items():
        if not (error := relative_error(found, exact[name])) <= rounding(kernels.dtype):
            raise ValueError(f"its {name} differs from the reference by {error:.2%}")


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The largest relative error of any row."""
    difference = (found.float() - expected.float()).norm(dim=-1)
    return float((difference / expected.float().norm(dim=-1)).max())


def rounding(dtype: torch.dtype) -> float:
    """The relative error that a few operations in this type can add up to."""
    return max(1e-4, 4 * torch.finfo(dtype).eps)


def probe_rows(device: torch.device) -> Rows:
    """The 23 rows that fast paths are checked on: two sequences and a tree, in four pages."""
    tree = Segment([1, 0], range(18), [[18], [19], [18, 20]])
    return Rows.of([tree, Segment([3], range(2))], device)


def _probe(kernels: Kernels, sizes: Sizes) -> dict[str, Tensor]:
    """Every operation once, on fixed numbers. This also compiles them before the first request."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, device="cpu")
        return values.bfloat16().to(kernels.device, kernels.dtype)

    rows, x = probe_rows(kernels.device), random(23, sizes.hidden)
    qkv = random(23, (sizes.heads + 2 * sizes.kv_heads) * sizes.head_dim)
    rotations = random(20, sizes.head_dim).float() / 2
    cache = kernels.zeros(2, sizes.kv_heads, 4 * PAGE_SIZE, sizes.head_dim)
    matrix = kernels.pack(random(40, sizes.hidden))
    return {
        "norm": kernels.rms_norm(x, random(sizes.hidden), 1e-5),
        "matrix product": matrix(x),
        "product with a sum": matrix(x, random(23, 40)),
        "activation": kernels.swiglu(random(23, 2 * sizes.intermediate)),
        "attention": kernels.attend(qkv, rotations, cache, rows),
        "windowed attention": kernels.attend(qkv, rotations, cache, rows, window=5),
    }
