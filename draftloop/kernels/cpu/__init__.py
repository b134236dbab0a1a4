"""The tuned CPU path: bfloat16 weights, float32 arithmetic, compiled for this processor."""

import numba
import numpy as np
import torch
from torch import Tensor

from draftloop.kernels.cpu import linear, pointwise
from draftloop.kernels.cpu.attention import attention_kernel
from draftloop.kernels.reference import Kernels, Matrix, Sizes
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

    @staticmethod
    def supports(sizes: Sizes) -> bool:
        hidden, intermediate, _, _, head_dim = sizes
        whole_vectors = hidden % pointwise.WIDTH == 0 and head_dim.bit_count() == 1
        return whole_vectors and intermediate % linear.UNROLL == head_dim % linear.UNROLL == 0

    @property
    def cheap_rows(self) -> int:
        return linear.TILE

    def claim_threads(self) -> None:
        numba.set_num_threads(self._threads)

    def pack(self, weight: Tensor) -> Matrix:
        return linear.PackedMatrix(weight, self._threads)

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        if len(gain) % pointwise.WIDTH:  # a very small head
            return super().rms_norm(x, gain, eps)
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
        mixed = attention_kernel(dim)(heads, rotations.numpy(), kv, *rows.arrays, window)
        return torch.from_numpy(mixed)
