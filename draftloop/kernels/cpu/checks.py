"""Compare with the reference the kernels that only some models use, when they first do."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from draftloop.kernels.choose import probe_rows, relative_error, rounding
from draftloop.kernels.cpu.experts import PackedExperts
from draftloop.kernels.cpu.linear import PackedMatrix
from draftloop.kernels.cpu.recurrence import PackedRecurrence
from draftloop.kernels.experts import Clamped, ExpertWeights
from draftloop.kernels.quantized import Quantized, Weight, quantize
from draftloop.kernels.recurrence import RecurrenceWeights, RecurrentSizes, Scan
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


def check_recurrence(threads: int) -> None:
    """Raise unless both recurrences are right: for text, for a tree, and from a snapshot."""
    sizes = RecurrentSizes(heads=4, groups=2, key_dim=32, value_dim=48, kernel=4)
    rates, step_bias, skip = _random(3, sizes.heads)
    tensors = _random(sizes.channels, 4), _random(sizes.channels), rates.abs(), step_bias, skip
    text = [(row, 0, 1, row == 0, 0 if row == 3 else -1) for row in range(5)]
    tree = [(row, level, 1, 0, -1) for row, level in [(5, 1), (7, 2), (8, 3), (9, 2), (6, 1)]]
    later = [(row, 0, row % 2, 0, -1) for row in (0, 2, 4, 6, 8, 1, 3, 5, 7, 9)]
    for delta in True, False:
        weights, outputs = RecurrenceWeights(sizes, delta, *tensors, (0.5, 1.0)), []
        x = _random(10, sizes.channels + (1 + delta) * sizes.heads)
        for run in PackedRecurrence(weights, threads), _REFERENCE.pack_recurrence(weights):
            states = _random(2, sizes.state_size)
            scans = (Scan.of(np.array(steps, np.int64)) for steps in (text + tree, later))
            outputs.append(torch.cat([run(x, states, scan) for scan in scans]))
        _compare("recurrence", *outputs)


def _random(*shape: int) -> Tensor:
    noise = torch.Generator().manual_seed(shape[0])
    return (torch.randn(shape, generator=noise, device="cpu") / 2).bfloat16().float()


def _compare(name: str, found: Tensor, expected: Tensor) -> None:
    if not (error := relative_error(found, expected)) <= rounding(torch.float32):
        raise ValueError(f"its {name} differs from the reference by {error:.2%}")
