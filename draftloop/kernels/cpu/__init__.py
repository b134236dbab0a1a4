"""The tuned CPU path: narrow weights, float32 arithmetic, compiled for this processor."""

import copy
import logging
from collections.abc import Callable
from functools import partial

import numba
import numpy as np
import torch
from torch import Tensor

from draftloop.kernels.cpu import (
    attention,
    checks,
    experts,
    linear,
    panels,
    pointwise,
    recurrence,
    tile,
)
from draftloop.kernels.cpu.stack import FusedStack
from draftloop.kernels.experts import Experts, ExpertWeights
from draftloop.kernels.quantized import Quantized, Weight, quantize
from draftloop.kernels.recurrence import Recurrence, RecurrenceWeights
from draftloop.kernels.reference import Kernels, LayerWeights, Matrix, Sizes
from draftloop.kernels.rows import Rows

log = logging.getLogger(__name__)
_SMALL = 2**18  # weights. A drafter's matrix with fewer takes too little time to gain from int8


class CpuKernels(Kernels):
    name = "cpu"
    exact = True
    _quantizes = False

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        numba.config.THREADING_LAYER = "threadsafe"  # type: ignore[attr-defined]
        # Starting Numba's OpenMP layer resets the thread count that it shares with PyTorch.
        threads = torch.get_num_threads()
        self._threads = min(threads, numba.get_num_threads())
        torch.set_num_threads(threads)
        self.stack = partial(FusedStack, threads=self._threads)
        self._verdicts: dict[object, bool] = {torch.bfloat16: True}  # `choose_kernels` checks that

    @staticmethod
    def supports(sizes: Sizes) -> bool:
        return not any(x % tile.GRAIN for x in (sizes.hidden, sizes.intermediate, sizes.head_dim))

    @property
    def cheap_rows(self) -> int:
        return tile.HEIGHT

    def move(self, cache: Tensor, sources: Tensor, destinations: Tensor) -> None:
        before, after, values = sources.numpy(), destinations.numpy(), cache.numpy()
        if (moved := before != after).any():
            values[..., after[moved], :] = values[..., before[moved], :]

    def claim_threads(self) -> None:
        numba.set_num_threads(self._threads)

    def claim_one_thread(self) -> None:
        numba.set_num_threads(1)

    def for_drafter(self) -> Kernels:
        kernels = copy.copy(self)
        kernels._quantizes = True
        return kernels

    def pack(self, weight: Tensor) -> Matrix:
        if self._quantizes and weight.numel() >= _SMALL:
            narrow = quantize(weight.detach())
            if self._multiplies(narrow):
                return self.pack_quantized(narrow)
        if not self._multiplies(weight):
            return super().pack(weight)
        return linear.PackedMatrix(weight, threads=self._threads)

    def pack_quantized(self, weight: Quantized) -> Matrix:
        if not self._multiplies(weight):
            return super().pack_quantized(weight)
        return linear.PackedMatrix(weight, threads=self._threads)

    def pack_experts(self, weights: ExpertWeights) -> Experts:
        multiplies = all(map(self._multiplies, (weights.router, *weights.gate_up, *weights.down)))
        if not (multiplies and self._passes(Experts, checks.check_experts)):
            return super().pack_experts(weights)
        return experts.PackedExperts(weights, self._threads)

    def pack_recurrence(self, weights: RecurrenceWeights) -> Recurrence:
        suited = recurrence.supports(weights.sizes)
        if not (suited and self._passes(Recurrence, checks.check_recurrence)):
            return super().pack_recurrence(weights)
        return recurrence.PackedRecurrence(weights, self._threads)

    def _multiplies(self, weight: Weight) -> bool:
        dtype = panels.stored_type(weight)
        return self._passes(dtype, partial(checks.check_product, dtype))

    def _passes(self, kernel: object, check: Callable[[int], None]) -> bool:
        """Check a kernel once. The reference stands in for one that fails, in unfused layers."""
        if kernel not in self._verdicts:
            try:
                check(self._threads)
                self._verdicts[kernel] = True
            except Exception as error:  # a failed compilation, a wrong result
                self._verdicts[kernel] = self.exact = False
                self.stack, self.fallback = None, error.with_traceback(None)
                log.warning("A part of the tuned CPU path is off: %s", error)
        return self._verdicts[kernel]

    def fuses(self, layer: LayerWeights) -> bool:
        return True

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        rows = np.ascontiguousarray(x.numpy())
        return torch.from_numpy(pointwise.rms_norm(rows, gain.numpy(), eps))

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return torch.from_numpy(pointwise.swiglu(gate_up.numpy()))

    def geglu(self, gate_up: Tensor) -> Tensor:
        return torch.from_numpy(pointwise.geglu(gate_up.numpy()))

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return x * torch.from_numpy(pointwise.sigmoid(np.ascontiguousarray(gates.numpy())))

    def attend(
        self, qkv: Tensor, rotations: Tensor, cache: Tensor, rows: Rows, window: int = 0
    ) -> Tensor:
        return self._attend(qkv, rotations, cache, rows, window, 0)

    def attend_with_sinks(
        self,
        qkv: Tensor,
        rotations: Tensor,
        cache: Tensor,
        rows: Rows,
        window: int,
        sinks: Tensor | None,
    ) -> Tensor:
        sinks = None if sinks is None else sinks.float().contiguous()
        if sinks is None or not self._passes("sinks", lambda _: checks.check_sinks(self._attend)):
            return super().attend_with_sinks(qkv, rotations, cache, rows, window, sinks)
        return self._attend(qkv, rotations, cache, rows, window, sinks.data_ptr())

    def _attend(
        self, qkv: Tensor, rotations: Tensor, cache: Tensor, rows: Rows, window: int, sinks: int
    ) -> Tensor:
        kv = cache.numpy()
        dim = kv.shape[-1]
        heads = qkv.numpy().reshape(qkv.shape[0], -1, dim)
        kv_heads, threads = kv.shape[1], self._threads
        height = attention.tile_rows(len(heads), heads.shape[1] - 2 * kv_heads, kv_heads, threads)
        arguments = rotations.numpy(), kv, window, sinks, threads, height, rows.arrays
        return torch.from_numpy(attention.attend(heads, *arguments))
