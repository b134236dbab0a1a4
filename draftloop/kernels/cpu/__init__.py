"""The tuned CPU path: bfloat16 weights, float32 arithmetic, compiled for this processor."""

from functools import partial

import numba
import numpy as np
import torch
from torch import Tensor

from draftloop.kernels.cpu import attention, experts, linear, pointwise, tile
from draftloop.kernels.cpu.stack import FusedStack
from draftloop.kernels.experts import Experts, ExpertWeights
from draftloop.kernels.reference import Kernels, LayerWeights, Matrix, Sizes
from draftloop.kernels.rows import Rows


class CpuKernels(Kernels):
    name = "cpu"
    exact = True

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        numba.config.THREADING_LAYER = "threadsafe"  # type: ignore[attr-defined]
        # Starting Numba's OpenMP layer resets the thread count that it shares with PyTorch.
        threads = torch.get_num_threads()
        self._threads = min(threads, numba.get_num_threads())
        torch.set_num_threads(threads)
        self.stack = partial(FusedStack, threads=self._threads)

    @staticmethod
    def supports(sizes: Sizes) -> bool:
        return not any(x % linear.GRAIN for x in (sizes.hidden, sizes.intermediate, sizes.head_dim))

    @property
    def cheap_rows(self) -> int:
        return tile.HEIGHT

    def claim_threads(self) -> None:
        numba.set_num_threads(self._threads)

    def pack(self, weight: Tensor) -> Matrix:
        return linear.PackedMatrix(weight, threads=self._threads)

    def pack_experts(self, weights: ExpertWeights) -> Experts:
        return experts.PackedExperts(weights, self._threads)

    def fuses(self, layer: LayerWeights) -> bool:
        return True

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        rows = np.ascontiguousarray(x.numpy())
        return torch.from_numpy(pointwise.rms_norm(rows, gain.numpy(), eps))

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return torch.from_numpy(pointwise.swiglu(gate_up.numpy()))

    def attend(
        self, qkv: Tensor, rotations: Tensor, cache: Tensor, rows: Rows, window: int = 0
    ) -> Tensor:
        kv = cache.numpy()
        dim = kv.shape[-1]
        heads = qkv.numpy().reshape(qkv.shape[0], -1, dim)
        mixed = attention.attend(heads, rotations.numpy(), kv, window, self._threads, rows.arrays)
        return torch.from_numpy(mixed)
