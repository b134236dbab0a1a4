"""What a trained drafter takes in: tokens, and the target's hidden states."""

from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftloop.drafters.base import Sample
from draftloop.errors import UserError
from draftloop.kernels.reference import Kernels
from draftloop.models.layers.block import Block, Projection
from draftloop.models.layers.norm import RMSNorm
from draftloop.models.layers.shape import Shape
from draftloop.models.target import Target


class TokenInput(Block):
    """Embeds tokens with the target's table, or with a frozen one of its own."""

    own_embedding: Tensor | None
    like: Tensor  # has the drafter's device and dtype

    def __init__(self, target: Target, own: Tensor | None = None) -> None:
        super().__init__()
        self.target = target
        self.register_buffer("own_embedding", own)
        self.register_buffer("like", torch.zeros(1), persistent=False)

    def table(self) -> Tensor:
        """The embedding table: [vocab, hidden]."""
        return self.target.embedding if self.own_embedding is None else self.own_embedding

    def pack(self, kernels: Kernels) -> None:
        self.like = self.like.to(kernels.device, kernels.dtype)
        if (own := self.own_embedding) is not None:
            narrowest = min(own.dtype, kernels.dtype, key=lambda dtype: dtype.itemsize)
            self.own_embedding = own.to(kernels.device, narrowest)

    def forward(self, tokens: Sequence[int] | Tensor) -> Tensor:
        table = self.table()
        if not isinstance(tokens, Tensor):
            tokens = torch.from_numpy(np.array(tokens, np.int64)).to(table.device)
        return F.embedding(tokens, table).to(self.like)


class HiddenStateInput(Block):
    """Fuses a position's hidden states into one *feature*, after `norms` equal RMS norms."""

    tap_scale: Tensor

    def __init__(self, inputs: int, shape: Shape, norms: int = 0) -> None:
        super().__init__()
        self.fc = nn.Linear(inputs, shape.hidden, bias=False)
        self.project = Projection(self.fc)
        self.fc_norm = nn.ModuleList(RMSNorm(shape, inputs // norms) for _ in range(norms))
        self.register_buffer("tap_scale", torch.ones(inputs))

    def start(self, samples: Iterable[Sample]) -> None:
        """Level the channels, whose sizes differ too much for any one learning rate."""
        if self.fc_norm:  # a scale could not be folded across it
            return
        taps = [sample.taps[sample.prompt_length - 1 :] for sample in islice(samples, 32)]
        size = torch.cat(taps).flatten(1).float().square().mean(0).sqrt().clamp(min=1e-6)
        self.tap_scale.copy_(torch.exp2(-size.log2().round()))

    def pack(self, kernels: Kernels) -> None:
        super().pack(kernels)
        self.tap_scale = self.tap_scale.to(kernels.device, kernels.dtype)

    def forward(self, taps: Tensor) -> Tensor:
        # Samples hold bfloat16. Rounding here too gives serving the very inputs of training.
        x = taps.flatten(1).bfloat16().to(self.tap_scale) * self.tap_scale
        if self.fc_norm:
            parts = zip(self.fc_norm, x.chunk(len(self.fc_norm), 1), strict=True)
            x = torch.cat([norm(part) for norm, part in parts], 1)
        return self.project(x)


def checked_taps(shape: Shape, taps: Sequence[int] | None) -> tuple[int, ...]:
    """The given layer boundaries, or else EAGLE-3's choice: an early, a middle and a late one."""
    last = shape.layers
    taps = taps or sorted({min(2, last), last // 2, max(0, last - 3)})
    if list(taps) != sorted(set(taps)) or taps[0] < 0 or taps[-1] > last:
        raise UserError(f"taps: give ascending layer boundaries from 0 to {last}, not {taps}.")
    return tuple(taps)
