"""Gumiho (Li et al., 2025): a transformer drafts the first tokens, and light heads all the rest.

The first drafts matter most, so they come one at a time, as in EAGLE. Each path of those then gets
its remaining drafts from one pass of parallel heads. Ours has EAGLE-3's inputs and the head that
`CopyHead` describes. Its parallel heads share their first MLP, and see only the last serial output.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from draftloop.drafters.device.texts import Level, Texts
from draftloop.drafters.parts.backbone import Backbone
from draftloop.drafters.parts.batch import Batch, Layout
from draftloop.drafters.parts.head_layers import Residual, TokenMlp
from draftloop.drafters.parts.heads import CopyOptions, FrozenHead, frozen_head
from draftloop.drafters.parts.inputs import HiddenStateInput, TokenInput, checked_taps
from draftloop.drafters.parts.tree_policy import Search
from draftloop.drafters.settings import limited
from draftloop.drafters.trained.autoregressive import AutoregressiveDrafter
from draftloop.drafters.trained.base import TrainedDrafter
from draftloop.drafters.trained.eagle3 import FirstLayer
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.layers.norm import RMSNorm
from draftloop.models.layers.shape import Shape
from draftloop.models.target import Target


class OwnOutputNorm(RMSNorm):
    """Norms a node's own output. Those that it carries for its descendants come after that."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x[..., : len(self.weight)].contiguous())


class Gumiho(AutoregressiveDrafter):
    class Config(CopyOptions, TrainedDrafter.Config):
        taps: tuple[int, ...] | None = None  # None: chosen from the target's depth
        serial: int = limited(default=2, gt=0)  # drafts from the transformer
        parallel: int = limited(default=3, gt=0)  # drafts after those
        layers: int = limited(default=1, gt=0)
        mlp_ratio: int = limited(default=1, gt=0)  # each MLP's width, in hidden sizes

    kind = "gumiho"
    on_device = True
    head: FrozenHead

    def __init__(self, target: Target, config: Config | None = None) -> None:
        config, hidden = config or self.Config(), target.shape.hidden
        shape = target.shape.plain(config.layers, config.mlp_ratio * hidden)
        super().__init__(target, config, shape, config.serial + config.parallel)
        self.head = frozen_head(target, config, shape)
        self.head.norm = OwnOutputNorm(shape)
        self.embed, self.fuse = TokenInput(target), HiddenStateInput(len(self.taps) * hidden, shape)
        upper = [DecoderLayer(shape) for _ in range(1, config.layers)]
        self.backbone = Backbone(shape, [FirstLayer(shape, False), *upper], target.shape.context)
        self.shared = TokenMlp(shape, config.serial)
        self.parallel_heads = nn.ModuleList(Residual(hidden) for _ in range(config.parallel))

    @classmethod
    def taps_for(cls, shape: Shape, config: Config) -> tuple[int, ...]:
        return checked_taps(shape, config.taps)

    @classmethod
    def settled(cls, target: Target, config: Config) -> Config:
        return replace(config, taps=cls.taps_for(target.shape, config))

    def _rows(self, tokens: Sequence[int] | Tensor, features: Tensor) -> Tensor:
        return torch.cat([self.embed(tokens), features], 1)

    def _fed_back(self, outputs: Tensor) -> Tensor:
        return outputs

    def _parallel(self, parents: Tensor, paths: Sequence[int] | Tensor) -> list[Tensor]:
        """Each parallel head's outputs, given the last serial outputs and the serial drafts."""
        x = self.shared(parents, self.embed(paths))
        return [head(x) for head in self.parallel_heads]

    def _later(self, parents: Tensor, paths: Sequence[int] | Tensor, depth: int) -> Tensor:
        """Outputs beyond the serial ones. A node carries those of all depths below it too."""
        if depth == self.config.serial:
            return torch.cat(self._parallel(parents, paths), 1)
        return parents[:, self.shape.hidden :]

    def advance(self, searches: Sequence[Search]) -> Tensor:
        paths = [path for search in searches for path in search.paths()]
        [depth] = {len(path) for path in paths}  # a tree grows by one level in each round
        if depth < self.config.serial:
            return super().advance(searches)
        parents = [s.outputs[s.growth.tree.parents[n]] for s in searches for n in s.growth.frontier]
        return self._later(torch.stack(parents), [x for path in paths for x in path], depth)

    def device_advance(self, texts: Texts, level: Level) -> Tensor:
        if (depth := level.tokens.shape[2]) < self.config.serial:
            return super().device_advance(texts, level)
        return self._later(level.parents, level.tokens.flatten(), depth)

    @property
    def layout(self) -> Layout:
        return Layout(self.config.serial + self.config.parallel, layers=self.config.layers)

    def outputs(self, batch: Batch) -> list[Tensor]:
        serial = self.config.serial
        outputs = self.backbone.unroll(
            batch._replace(paths=batch.paths[:serial]),
            self._rows(batch.tokens, self.fuse(batch.taps)),
            lambda depth, outputs: self._rows(batch.paths[depth], outputs),
        )
        return outputs + self._parallel(outputs[-1], batch.paths[1 : serial + 1].T.flatten())
