"""Hydra (Ankner et al., 2024), and Clover's idea: heads that see the tokens drafted before theirs.

Head d takes the target's last hidden state and the embeddings of the newest d + 1 tokens. Ours has
the head that `CopyHead` describes, and no attention layer before the heads.

With `short_range`, the heads share Chimera's encoder of the newest few tokens (Zeng et al., 2024),
and take its output in place of the embeddings. Ours lacks that paper's full-context encoder: the
hidden state stands for the older text.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from draftloop.drafters.base import Verified
from draftloop.drafters.device.texts import LEAST_WINDOW, Level, Texts
from draftloop.drafters.parts.batch import Batch, Layout
from draftloop.drafters.parts.head_layers import ShortRangeEncoder, TokenMlp
from draftloop.drafters.parts.heads import CopyOptions, frozen_head
from draftloop.drafters.parts.inputs import HiddenStateInput, TokenInput
from draftloop.drafters.parts.tree_policy import Search, State
from draftloop.drafters.settings import limited
from draftloop.drafters.trained.base import TrainedDrafter
from draftloop.models.layers.shape import Shape
from draftloop.models.target import Target


class Hydra(TrainedDrafter):
    class Config(CopyOptions, TrainedDrafter.Config):
        heads: int = limited(default=4, gt=0)
        mlp_ratio: int = limited(default=1, gt=0)  # the MLP's width, in hidden sizes
        short_range: int = limited(default=0, ge=0, le=LEAST_WINDOW)  # tokens encoded; 0: none

    kind = "hydra"
    on_device = True

    def __init__(self, target: Target, config: Config | None = None) -> None:
        config, hidden = config or self.Config(), target.shape.hidden
        shape = target.shape.plain(0, config.mlp_ratio * hidden)
        super().__init__(target, config, shape, config.heads)
        self.head = frozen_head(target, config, shape)
        self.embed, self.fuse = TokenInput(target), HiddenStateInput(hidden, shape)
        inputs = [1 if config.short_range else 1 + depth for depth in range(config.heads)]
        self.backbone = nn.ModuleList(TokenMlp(shape, count) for count in inputs)
        if config.short_range:
            self.encoder = ShortRangeEncoder(shape, config.short_range)

    def stored_prefixes(self) -> dict[str, str]:
        return super().stored_prefixes() | {"backbone.": "blocks."}

    @classmethod
    def taps_for(cls, shape: Shape, config: Config) -> tuple[int, ...]:
        return (shape.layers,)

    def _reach(self, depth: int) -> int:
        """How many of the newest tokens the head of that depth sees."""
        return self.config.short_range or 1 + depth

    def _newest(self, text: Sequence[int] | np.ndarray, path: Sequence[int] = ()) -> list[int]:
        """Those tokens. No batch holds a text's first, so 0 stands for it and for any before it."""
        reach = self._reach(len(path))
        return [*[0] * reach, *text[max(1, len(text) - reach) :], *path][-reach:]

    def _output(self, depth: int, features: Tensor, tokens: Sequence[int] | Tensor) -> Tensor:
        x = self.embed(tokens)
        return self.backbone[depth](features, self.encoder(x) if self.config.short_range else x)

    def roots(self, states: Sequence[State], verified: Sequence[Verified]) -> Tensor:
        """A state's outputs are the root's, and then its feature."""
        taps = torch.stack([news.taps[-1] for news in verified])
        return self._roots(taps, [token for news in verified for token in self._newest(news.text)])

    def _roots(self, taps: Tensor, tokens: Sequence[int] | Tensor) -> Tensor:
        features = self.fuse(taps)
        return torch.stack([self._output(0, features, tokens), features], 1)

    def advance(self, searches: Sequence[Search]) -> Tensor:
        nodes = [(search.state, path) for search in searches for path in search.paths()]
        outputs = nodes[0][0].outputs.new_empty(len(nodes), self.shape.hidden)
        for depth in {len(path) for _, path in nodes}:
            rows = [row for row, (_, path) in enumerate(nodes) if len(path) == depth]
            features = torch.stack([nodes[row][0].outputs[1] for row in rows])
            tokens = [t for row in rows for t in self._newest(nodes[row][0].text, nodes[row][1])]
            outputs[rows] = self._output(depth, features, tokens)
        return outputs

    def device_roots(self, texts: Texts) -> Tensor:
        tokens = texts.tokens[:, -self._reach(0) :].clamp(min=0)
        return self._roots(texts.last(texts.newest.taps), tokens.flatten())

    def device_advance(self, texts: Texts, level: Level) -> Tensor:
        _, width, depth = level.tokens.shape
        features = level.known[:, 1:].repeat(1, width, 1).flatten(0, 1)
        ends = texts.tokens[:, None, -self._reach(0) :].clamp(min=0).expand(-1, width, -1)
        tokens = torch.cat([ends, level.tokens], 2)[:, :, -self._reach(depth) :]
        return self._output(depth, features, tokens.flatten())

    @property
    def layout(self) -> Layout:
        """The encoder reaches into the prompt, whose tokens only a layout with layers has."""
        return Layout(self.config.heads, layers=min(1, self.config.short_range))

    def outputs(self, batch: Batch) -> list[Tensor]:
        if self.config.short_range:
            features, encoded = self.fuse(batch.taps[batch.roots]), self._encoded(batch)
            return [head(features, encoded.roll(-d, 0)) for d, head in enumerate(self.backbone)]
        features, embeddings = self.fuse(batch.taps), self.embed(batch.paths.T)
        return [
            head(features, embeddings[:, : depth + 1].flatten(0, 1))
            for depth, head in enumerate(self.backbone)
        ]

    def _encoded(self, batch: Batch) -> Tensor:
        """The encoder's output at each row. Later rows have those of its drafts."""
        roots = batch.roots[:, None]
        back = torch.arange(self.config.short_range - 1, -1, -1, device=roots.device)
        tokens = batch.tokens[(roots - back).clamp(min=0)] * (back <= batch.positions[roots])
        return self.encoder(self.embed(tokens.flatten()))
