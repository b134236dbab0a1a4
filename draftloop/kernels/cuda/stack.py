"""Decoder layers in nine launches each.

Biases, residual sums and the activation are part of the products, and the head norms are part of
the rotary embedding.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from draftloop.kernels.cuda import attention, pointwise
from draftloop.kernels.cuda.product import ExactMatrix
from draftloop.kernels.cuda.rotary import HeadNorms
from draftloop.kernels.reference import LayerWeights, Matrix
from draftloop.kernels.rows import Rows

if TYPE_CHECKING:
    from draftloop.kernels.cuda import CudaKernels


class FusedStack:
    """It reads the layers' weights at each call, so they may be overwritten or replaced."""

    def __init__(self, kernels: "CudaKernels", layers: Sequence[LayerWeights], eps: float) -> None:
        self.kernels, self.layers, self.eps = kernels, layers, eps

    def __call__(self, x: Tensor, rotations: Tensor, cache: Tensor, rows: Rows) -> Sequence[Tensor]:
        streams = [x]
        for layer, kv in zip(self.layers, cache, strict=True):
            streams.append(self._layer(layer, streams[-1], rotations, kv, rows))
        return streams[1:]

    def _layer(
        self, layer: LayerWeights, x: Tensor, rotations: Tensor, cache: Tensor, rows: Rows
    ) -> Tensor:
        assert layer.gate_up and layer.down
        plan, hidden, norms = self.kernels.plan, len(layer.middle_norm), None
        if layer.q_norm is not None and layer.k_norm is not None:
            norms = HeadNorms(layer.q_norm, layer.k_norm, self.eps)
        normed = pointwise.rms_norm(x, layer.input_norm, self.eps, plan.early, x.shape[1] // hidden)
        qkv = _project(layer.qkv, normed, layer.qkv_bias)
        attended = attention.attend(qkv, rotations, cache, rows, layer.window, plan, norms)
        x = _project(layer.out, attended, layer.out_bias, x.narrow(1, -hidden, hidden))
        normed = pointwise.rms_norm(x, layer.middle_norm, self.eps, plan.early)
        if isinstance(layer.gate_up, ExactMatrix):
            activated = layer.gate_up(normed, None, layer.gate_up_bias, gated=True)
        else:
            activated = self.kernels.swiglu(_project(layer.gate_up, normed, layer.gate_up_bias))
        return _project(layer.down, activated, layer.down_bias, x)


def _project(matrix: Matrix, x: Tensor, bias: Tensor | None, add: Tensor | None = None) -> Tensor:
    if isinstance(matrix, ExactMatrix):
        return matrix(x, add, bias)
    return matrix(x, add) if bias is None else matrix(x, add).add_(bias)
