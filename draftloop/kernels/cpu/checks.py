"""Compare with the reference the kernels that only some models use, when they first do."""

import torch
from torch import Tensor

from draftloop.kernels.choose import relative_error, rounding
from draftloop.kernels.cpu.experts import PackedExperts
from draftloop.kernels.cpu.linear import PackedMatrix
from draftloop.kernels.experts import ExpertWeights
from draftloop.kernels.quantized import Quantized, Weight, quantize
from draftloop.kernels.reference import Kernels

_REFERENCE = Kernels(torch.device("cpu"), torch.float32)


def check_product(dtype: torch.dtype, threads: int) -> None:
    """Raise unless a product with weights of this type is right."""
    x, floats = _random(23, 72), _random(40, 72)
    weight: Weight = floats.to(dtype)
    if dtype.itemsize == 1:
        whole = quantize(floats)
        weight = Quantized(whole.values.to(dtype), whole.scales, whole.group)
    found = PackedMatrix(weight, threads=threads)(x)
    _compare(f"product with {dtype} weights", found, _REFERENCE.pack_any(weight)(x))


def check_experts(threads: int) -> None:
    """Raise unless a mixture of experts is right."""
    router, gate_up, down = _random(5, 32), _random(5, 48, 32), _random(5, 32, 24)
    weights, x = ExpertWeights(router, gate_up.unbind(), down.unbind(), 2, True), _random(23, 32)
    found = PackedExperts(weights, threads)(x)
    _compare("mixture of experts", found, _REFERENCE.pack_experts(weights)(x))


def _random(*shape: int) -> Tensor:
    noise = torch.Generator().manual_seed(shape[0])
    return (torch.randn(shape, generator=noise, device="cpu") / 2).bfloat16().float()


def _compare(name: str, found: Tensor, expected: Tensor) -> None:
    if not (error := relative_error(found, expected)) <= rounding(torch.float32):
        raise ValueError(f"its {name} differs from the reference by {error:.2%}")
