"""The target's own multi-token prediction head (DeepSeek-V3, 2024), as Qwen3.5 ships it.

A feature is the target's last hidden state, after its final norm. One decoder layer serves every
depth. Training starts from the shipped weights, and unrolls as FastMTP does (Cai et al., 2025).
Ours may also have the head that `CopyHead` describes, and leaves a mixture of experts as it is.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftloop.drafters.base import Export, Sample
from draftloop.drafters.parts.backbone import Backbone
from draftloop.drafters.parts.batch import Batch, Layout
from draftloop.drafters.parts.frozen_mixture import FrozenMixture
from draftloop.drafters.parts.heads import CopyHead, CopyOptions, FrozenHead, frozen_head
from draftloop.drafters.parts.inputs import TokenInput
from draftloop.drafters.parts.vocabulary import FixedVocabulary, answer_counts, frequent_tokens
from draftloop.drafters.settings import limited
from draftloop.drafters.trained.autoregressive import AutoregressiveDrafter
from draftloop.drafters.trained.base import TrainedDrafter
from draftloop.kernels.reference import Kernels
from draftloop.models.layers.block import Block, Projection
from draftloop.models.layers.mixture import MixtureOfExperts
from draftloop.models.layers.norm import RMSNorm
from draftloop.models.layers.shape import Shape
from draftloop.models.mtp import MtpHead
from draftloop.models.target import Target


class FinalNorm(Block):
    """The target's final norm, which turns the last boundary into a feature."""

    gain: Tensor

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.eps = target.source.own_shape.norm_eps
        self.register_buffer("gain", target.final_gain.float(), persistent=False)

    def pack(self, kernels: Kernels) -> None:
        super().pack(kernels)
        self.gain = self.gain.to(kernels.dtype)

    def forward(self, taps: Tensor) -> Tensor:
        x = taps[:, 0].bfloat16().to(self.gain)  # as samples hold it
        return F.rms_norm(x, self.gain.shape, self.gain, self.eps)


class Mtp(AutoregressiveDrafter):
    class Config(CopyOptions, TrainedDrafter.Config):
        unroll: int = limited(default=3, gt=0)  # draft steps trained
        pace: float = limited(default=0.03, gt=0)  # of the learning rate: it has much to lose

    kind = "mtp"
    export = Export("draftloop.registry.portable.mtp", ("vllm",))
    head: FrozenHead

    def __init__(self, target: Target, config: Config | None = None) -> None:
        config, self.shipped_head = config or self.Config(), MtpHead(target.source)
        shape = replace(target.source.own_shape, layers=1, windows=(0,))
        super().__init__(target, config, shape)
        self.head = frozen_head(target, config, shape)
        self.embed, self.fuse = TokenInput(target), FinalNorm(target)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = RMSNorm(shape), RMSNorm(shape)
        self.fc = nn.Linear(2 * shape.hidden, shape.hidden, bias=False)
        self.project = Projection(self.fc)
        layer = self.shipped_head.layer()
        self.has_experts = isinstance(layer.mlp, MixtureOfExperts)
        if self.has_experts:
            layer.mlp = FrozenMixture(target)
        self.backbone = Backbone(shape, [layer.to_empty(device="cpu")], target.shape.context)

    @classmethod
    def taps_for(cls, shape: Shape, config: Config) -> tuple[int, ...]:
        return (shape.layers,)

    @classmethod
    def settled(cls, target: Target, config: Config) -> Config:
        hidden = target.shape.hidden
        MtpHead(target.source).tensor("fc.weight", (hidden, 2 * hidden))
        return config

    @classmethod
    def shipped(cls, target: Target) -> Self:
        return cls._over(target, cls.Config(copy=False), torch.arange(target.shape.vocab), [])

    def as_published(self) -> Self:
        return self.shipped(self.target)

    @classmethod
    def untrained(cls, target: Target, config: Config, samples: Iterable[Sample]) -> Self:
        """It knows tokens that no sample has, so low ids fill half of `vocab_size` if need be.

        The other half is for the tokens that retrains add.
        """
        counts = answer_counts(samples, target.shape.vocab)
        needed = len(frequent_tokens(counts, config.vocab_coverage, config.vocab_size))
        size = max(needed, config.vocab_size // 2)
        tokens = FixedVocabulary(size).choose(counts, np.empty(0, np.int64))
        return cls._over(target, config, tokens, [])

    def start(self, samples: Iterable[Sample]) -> None:
        super().start(samples)
        if isinstance(self.head, CopyHead):
            self.head.copy_head.bias.zero_()  # so that it first drafts as it was shipped
        own = self.head_tensors().items()
        self.load_head({name: self.shipped_head.tensor(name, tuple(x.shape)) for name, x in own})

    def head_tensors(self) -> dict[str, Tensor]:
        """The weights that the target ships, under its names and with its offset on the gains."""
        ours = "lm_head.", "copy_head.", "d2t", "t2d"
        named = ((name, x) for name, x in self.state_dict().items() if not name.startswith(ours))
        return {name: x - self.shipped_head.offset(name) for name, x in named}

    def load_head(self, tensors: dict[str, Tensor]) -> None:
        """The inverse of `head_tensors`."""
        whole = {name: x.float() + self.shipped_head.offset(name) for name, x in tensors.items()}
        self.load_state_dict(self.state_dict() | whole)

    def tensors(self) -> dict[str, Tensor]:
        # The LM head is a slice of the target's, and would be most of the file.
        tensors = self.state_dict() | self.head_tensors()
        return {name: x for name, x in tensors.items() if name != "lm_head.weight"}

    def load_tensors(self, tensors: dict[str, Tensor]) -> None:
        super().load_tensors(tensors | {"lm_head.weight": self.head.table()[tensors["t2d"]]})
        self.load_head({name: tensors[name] for name in self.head_tensors()})

    def _rows(self, tokens: Sequence[int] | Tensor, features: Tensor) -> Tensor:
        embedded = self.pre_fc_norm_embedding(self.embed(tokens))
        rows = self.project(torch.cat([embedded, self.pre_fc_norm_hidden(features)], 1))
        return rows.to(embedded.dtype)

    def _fed_back(self, outputs: Tensor) -> Tensor:
        return self.head.norm(outputs)

    @property
    def layout(self) -> Layout:
        return Layout(self.config.unroll, layers=1)

    def outputs(self, batch: Batch) -> list[Tensor]:
        def deeper(depth: int, outputs: Tensor) -> Tensor:
            return self._rows(batch.paths[depth], self._fed_back(outputs))

        return self.backbone.unroll(batch, self._rows(batch.tokens, self.fuse(batch.taps)), deeper)
