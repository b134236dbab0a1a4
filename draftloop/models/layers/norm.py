"""Root-mean-square normalisation."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftloop.kernels.reference import Kernels
from draftloop.models.layers.block import Block
from draftloop.models.layers.shape import Shape


class RMSNorm(Block):
    def __init__(self, shape: Shape, size: int | None = None) -> None:
        super().__init__()
        self.eps = shape.norm_eps
        self.weight = nn.Parameter(torch.ones(size or shape.hidden))

    def pack(self, kernels: Kernels) -> None:
        super().pack(kernels)
        self.to(kernels.device, kernels.dtype)

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.requires_grad and x.dtype == self.weight.dtype:  # one kernel on a GPU
            return F.rms_norm(x, self.weight.shape, self.weight, self.eps)
        return self.kernels.rms_norm(x, self.weight, self.eps)
