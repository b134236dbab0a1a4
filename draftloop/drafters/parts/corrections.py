"""Corrections, which tell a block's slots what was drafted before them.

One pass gives every slot without knowing the path to it. A correction runs once for each expanded
node, and gives it a narrow *code*. That stands after the slot in the node's output, and the head's
final norm turns it into a change of the logits.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftloop.kernels.reference import Kernels
from draftloop.models.layers.block import Block, Projection
from draftloop.models.layers.feed_forward import FeedForward
from draftloop.models.layers.norm import RMSNorm
from draftloop.models.layers.shape import Shape

EPS = 1e-6  # of the norms that have no gain


def unit(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=EPS)


class CorrectedNorm(Block):
    """A final norm, to whose result a code adds. With `gated`, the code also scales that result."""

    def __init__(self, shape: Shape, width: int, gated: bool) -> None:
        super().__init__()
        self.slot = RMSNorm(shape)
        self.code_proj = nn.Linear(width, shape.hidden, bias=False)
        self.gate_proj = nn.Linear(width, 1, bias=False) if gated else None
        self.added, self._hidden = Projection(self.code_proj), shape.hidden

    @property
    def weight(self) -> Tensor:
        return self.slot.weight

    def start(self) -> None:
        """A code starts as strong as its slot, so that what makes it learns from the first step."""
        gains = self.weight[:, None] / self.code_proj.in_features**0.5
        self.code_proj.weight.normal_().mul_(gains)
        if self.gate_proj:
            self.gate_proj.weight.zero_()

    def pack(self, kernels: Kernels) -> None:
        super().pack(kernels)
        if self.gate_proj:
            self.gate_proj.to(kernels.device, kernels.dtype)

    def forward(self, outputs: Tensor) -> Tensor:
        """A slot that has no code is only normed."""
        slots, codes = (x.contiguous() for x in outputs.tensor_split([self._hidden], -1))
        normed = self.slot(slots)
        if not codes.shape[-1]:
            return normed
        if self.gate_proj:
            normed = normed * (1 + self.gate_proj(codes))
        return self.added(codes, normed)


class PassingNorm(Block):
    """A final norm that passes the code on, to an LM head that has columns for it."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.slot, self._hidden = RMSNorm(shape), shape.hidden

    @property
    def weight(self) -> Tensor:
        return self.slot.weight

    def forward(self, outputs: Tensor) -> Tensor:
        slots, codes = outputs.tensor_split([self._hidden], -1)
        return torch.cat([self.slot(slots.contiguous()), codes], -1)


class PathCell(Block):
    """A recurrent correction, in the spirit of DSpark's `rnn` head: one narrow MLP for all depths.

    A node's code comes from its token, its parent's code, and its slot's *drive*. The drive also
    holds the newest feature and the anchor's own slot, which no mask has direct access to.
    """

    def __init__(self, shape: Shape, width: int) -> None:
        super().__init__()
        self.slot_proj = nn.Linear(shape.hidden, width, bias=False)
        self.root_proj = nn.Linear(2 * shape.hidden, width, bias=False)
        self.token_proj = nn.Linear(shape.hidden, width, bias=False)
        self.parent_proj = nn.Linear(width, width, bias=False)
        self.slot, self.root = Projection(self.slot_proj), Projection(self.root_proj)
        self.token, self.parent = Projection(self.token_proj), Projection(self.parent_proj)
        self.mlp_norm, self.code_norm = RMSNorm(shape, width), RMSNorm(shape, width)
        self.mlp = FeedForward(width, 2 * width)

    def drives(self, features: Tensor, block: Tensor) -> Tensor:
        """[rows, masks, width], from the newest features and the block: [rows, slots, hidden]."""
        block = unit(block)
        shared = self.root(torch.cat([features.to(block), block[:, 0]], 1))
        own = self.slot(block[:, 1:].flatten(0, 1))
        return own.unflatten(0, (len(block), -1)) + shared[:, None]

    def forward(self, drives: Tensor, embeddings: Tensor, parents: Tensor | None) -> Tensor:
        """The codes of some nodes. A root has no `parents`."""
        x = self.token(unit(embeddings), drives.contiguous())
        if parents is not None:
            x = self.parent(parents.contiguous(), x)
        return self.code_norm(self.mlp(self.mlp_norm(x), x))
