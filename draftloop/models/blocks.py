"""Llama's building blocks, shared by the target and the drafters.

A block starts as ordinary PyTorch, and can train. `pack` hands its weights to the kernels, after
which it only infers. Parameter names are those of Hugging Face checkpoints.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from draftloop.kernels.reference import Kernels, Matrix


@dataclass(frozen=True)
class Shape:
    vocab: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    norm_eps: float
    rope_theta: float

    def rotations(self) -> Tensor:
        """[context, head_dim]: each position's cosines, then its sines."""
        steps = torch.arange(0, self.head_dim, 2, dtype=torch.float32) / self.head_dim
        angles = torch.outer(torch.arange(self.context).float(), 1.0 / self.rope_theta**steps)
        return torch.cat([angles.cos(), angles.sin()], -1)


class Projection:
    """Linear maps that read the same input, run as one matrix."""

    def __init__(self, *parts: nn.Linear) -> None:
        self.parts = parts
        self.packed: Matrix | None = None

    def pack(self, kernels: Kernels) -> None:
        self.packed = kernels.pack(torch.cat([part.weight.data for part in self.parts]))
        for part in self.parts:
            part.to("meta")

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        if self.packed is not None:
            return self.packed(x, add)
        y = torch.cat([part(x) for part in self.parts], -1)
        return y if add is None else add + y


class Block(nn.Module):
    # The reference operations follow their inputs' device, so one instance serves all training.
    kernels = Kernels(torch.device("cpu"), torch.float32)

    def pack(self, kernels: Kernels) -> None:
        self.requires_grad_(False)
        self.kernels = kernels
        for member in [*vars(self).values(), *self.children()]:
            for part in member if isinstance(member, nn.ModuleList) else [member]:
                if isinstance(part, Block | Projection):
                    part.pack(kernels)


class RMSNorm(Block):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.eps = shape.norm_eps
        self.weight = nn.Parameter(torch.ones(shape.hidden))

    def pack(self, kernels: Kernels) -> None:
        super().pack(kernels)
        self.to(kernels.device, kernels.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.weight, self.eps)


class Attention(Block):
    """The projections on either side of attention. The caller decides what a row may see."""

    def __init__(self, shape: Shape, inputs: int) -> None:
        super().__init__()
        self.q_proj = nn.Linear(inputs, shape.heads * shape.head_dim, bias=False)
        self.k_proj = nn.Linear(inputs, shape.kv_heads * shape.head_dim, bias=False)
        self.v_proj = nn.Linear(inputs, shape.kv_heads * shape.head_dim, bias=False)
        self.o_proj = nn.Linear(shape.heads * shape.head_dim, shape.hidden, bias=False)
        self.qkv = Projection(self.q_proj, self.k_proj, self.v_proj)
        self.out = Projection(self.o_proj)


class FeedForward(Block):
    def __init__(self, hidden: int, intermediate: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden, intermediate, bias=False)
        self.up_proj = nn.Linear(hidden, intermediate, bias=False)
        self.down_proj = nn.Linear(intermediate, hidden, bias=False)
        self.gate_up = Projection(self.gate_proj, self.up_proj)
        self.down = Projection(self.down_proj)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.down(self.kernels.swiglu(self.gate_up(x)), residual)
