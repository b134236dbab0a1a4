"""The CUDA path: Triton kernels around cuBLAS, in the checkpoint's own type."""

from torch import Tensor

from draftloop.kernels.cuda import attention, pointwise
from draftloop.kernels.reference import Kernels
from draftloop.kernels.rows import Rows


class CudaKernels(Kernels):
    """Every launch depends on the number of rows alone, so a pass can be a CUDA graph."""

    name = "cuda"
    graphable = True

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        return pointwise.rms_norm(x.contiguous(), gain, eps)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return pointwise.swiglu(gate_up.contiguous())

    def attend(
        self, qkv: Tensor, rotations: Tensor, cache: Tensor, rows: Rows, window: int = 0
    ) -> Tensor:
        return attention.attend(qkv.contiguous(), rotations, cache, rows, window)
