"""Trained kinds that begin by fusing the target's taps into one *feature* per position."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from draftloop.drafters.base import Sample
from draftloop.drafters.parts.copying import Copying
from draftloop.errors import UserError
from draftloop.kernels.reference import Kernels
from draftloop.models.blocks import Projection, Shape
from draftloop.models.target import Target


def checked_taps(shape: Shape, taps: Sequence[int] | None) -> tuple[int, ...]:
    """None stands for EAGLE-3's choice: an early, a middle and a late boundary."""
    last = shape.layers
    taps = taps or sorted({min(2, last), last // 2, max(0, last - 3)})
    if list(taps) != sorted(set(taps)) or taps[0] < 0 or taps[-1] > last:
        raise UserError(f"taps: give ascending layer boundaries from 0 to {last}, not {taps}.")
    return tuple(taps)


class Fusing(Copying):
    tap_scale: Tensor
    own_embedding: Tensor | None

    def __init__(self, target: Target, config: Any, shape: Shape, embeds: bool = False) -> None:
        """With `embeds` it has a frozen embedding of its own, and not the target's."""
        super().__init__(target, config, shape)
        self.fc = nn.Linear(len(self.taps) * target.shape.hidden, shape.hidden, bias=False)
        self.fuse = Projection(self.fc)
        self.register_buffer("tap_scale", torch.ones(self.fc.in_features))
        table = torch.zeros(target.shape.vocab, shape.hidden) if embeds else None
        self.register_buffer("own_embedding", table)

    @property
    def embedding(self) -> Tensor:
        return super().embedding if self.own_embedding is None else self.own_embedding

    def start(self, samples: Iterable[Sample]) -> None:
        super().start(samples)
        # Tap channels differ in size by orders of magnitude, which no learning rate suits.
        taps = [sample.taps[sample.prompt_length - 1 :] for sample in islice(samples, 32)]
        size = torch.cat(taps).flatten(1).float().square().mean(0).sqrt().clamp(min=1e-6)
        self.tap_scale.copy_(torch.exp2(-size.log2().round()))

    def tensors(self) -> dict[str, Tensor]:
        # Other engines apply `fc` to raw taps. The scales are powers of two, so folding is exact.
        return self.state_dict() | {"fc.weight": self.fc.weight.detach() * self.tap_scale}

    def load_tensors(self, tensors: dict[str, Tensor]) -> None:
        super().load_tensors(tensors | {"fc.weight": tensors["fc.weight"] / tensors["tap_scale"]})

    def pack(self, kernels: Kernels) -> None:
        super().pack(kernels)
        self.tap_scale = self.tap_scale.to(kernels.device, kernels.dtype)
        if self.own_embedding is not None:
            self.own_embedding = self.own_embedding.to(kernels.device, kernels.dtype)

    def features(self, taps: Tensor) -> Tensor:
        # Samples hold bfloat16. Rounding here too gives serving the very inputs of training.
        return self.fuse(self.levelled(taps.flatten(1).bfloat16().to(self.tap_scale)))

    def levelled(self, taps: Tensor) -> Tensor:
        return taps * self.tap_scale
