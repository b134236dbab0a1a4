"""Compare with the reference the kernels that only some models use, when they first do."""

from collections.abc import Callable

import torch
from torch import Tensor

from draftloop.kernels.choose import probe_rows, relative_error, rounding
from draftloop.kernels.cpu.experts import PackedExperts
from draftloop.kernels.cpu.linear import PackedMatrix
from draftloop.kernels.experts import Clamped, ExpertWeights
from draftloop.kernels.quantized import Quantized, Weight, quantize
from draftloop.kernels.reference import Kernels
from draftloop.kernels.rows import PAGE_SIZE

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
    plain, x = ExpertWeights(router, gate_up.unbind(), down.unbind(), 2, True), _random(23, 32)
    biases = _random(5), _random(5, 48), _random(5, 32)
    for weights in plain, plain._replace(biases=biases, clamped=Clamped(1.0, 1.7)):
        found = PackedExperts(weights, threads)(x)
        _compare("mixture of experts", found, _REFERENCE.pack_experts(weights)(x))


def check_sinks(attend: Callable[..., Tensor]) -> None:
    """Raise unless `attend`, which takes the address of its sinks, is right."""
    rows, sinks, cache = probe_rows(_REFERENCE.device), _random(4), _random(2, 2, 4 * PAGE_SIZE, 16)
    inputs = _random(23, 8 * 16), _random(20, 16), cache, rows, 0
    found = attend(*inputs, sinks.data_ptr())
    _compare("attention with sinks", found, _REFERENCE.attend_with_sinks(*inputs, sinks))


def _random(*shape: int) -> Tensor:
    noise = torch.Generator().manual_seed(shape[0])
    return (torch.randn(shape, generator=noise, device="cpu") / 2).bfloat16().float()


def _compare(name: str, found: Tensor, expected: Tensor) -> None:
    if not (error := relative_error(found, expected)) <= rounding(torch.float32):
        raise ValueError(f"its {name} differs from the reference by {error:.2%}")
