"""Hydra (Ankner et al., 2024), and Clover's idea: heads that see the tokens drafted before theirs.

Head d takes the target's last hidden state and the embeddings of the newest d + 1 tokens. Ours has
the head that `CopyHead` describes, and no attention layer before the heads.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from draftloop.drafters.base import Verified
from draftloop.drafters.device.texts import Level, Texts
from draftloop.drafters.parts.batch import Batch, Layout
from draftloop.drafters.parts.heads import CopyOptions, frozen_head
from draftloop.drafters.parts.inputs import HiddenStateInput, TokenInput
from draftloop.drafters.parts.tree_policy import Search, State
from draftloop.drafters.settings import limited
from draftloop.drafters.trained.base import TrainedDrafter
from draftloop.models.layers.block import Block, Projection
from draftloop.models.layers.feed_forward import FeedForward
from draftloop.models.layers.norm import RMSNorm
from draftloop.models.layers.shape import Shape
from draftloop.models.target import Target


class Head(Block):
    def __init__(self, shape: Shape, tokens: int) -> None:
        super().__init__()
        self.token_norm = RMSNorm(shape)
        self.join_proj = nn.Linear((1 + tokens) * shape.hidden, shape.hidden, bias=False)
        self.join = Projection(self.join_proj)
        self.mlp_norm = RMSNorm(shape)
        self.mlp = FeedForward(shape.hidden, shape.intermediate)

    def forward(self, features: Tensor, embeddings: Tensor) -> Tensor:
        """features: [rows, hidden]; embeddings: [rows * tokens, hidden]."""
        width = self.join_proj.in_features - features.shape[1]
        x = self.join(torch.cat([features, self.token_norm(embeddings).view(-1, width)], 1))
        return self.mlp(self.mlp_norm(x), x)


class Hydra(TrainedDrafter):
    class Config(CopyOptions, TrainedDrafter.Config):
        heads: int = limited(default=4, gt=0)
        mlp_ratio: int = limited(default=1, gt=0)  # the MLP's width, in hidden sizes

    kind = "hydra"
    on_device = True

    def __init__(self, target: Target, config: Config | None = None) -> None:
        config, hidden = config or self.Config(), target.shape.hidden
        shape = target.shape.plain(0, config.mlp_ratio * hidden)
        super().__init__(target, config, shape, config.heads)
        self.head = frozen_head(target, config, shape)
        self.embed, self.fuse = TokenInput(target), HiddenStateInput(hidden, shape)
        self.backbone = nn.ModuleList(Head(shape, 1 + depth) for depth in range(config.heads))

    def stored_prefixes(self) -> dict[str, str]:
        return super().stored_prefixes() | {"backbone.": "blocks."}

    @classmethod
    def taps_for(cls, shape: Shape, config: Config) -> tuple[int, ...]:
        return (shape.layers,)

    def roots(self, states: Sequence[State], verified: Sequence[Verified]) -> Tensor:
        """A state's outputs are the root's, and then its feature."""
        taps = torch.stack([news.taps[-1] for news in verified])
        return self._roots(taps, [news.text[-1] for news in verified])

    def _roots(self, taps: Tensor, tokens: Sequence[int] | Tensor) -> Tensor:
        features = self.fuse(taps)
        return torch.stack([self.backbone[0](features, self.embed(tokens)), features], 1)

    def advance(self, searches: Sequence[Search]) -> Tensor:
        nodes = [(search.state, path) for search in searches for path in search.paths()]
        outputs = nodes[0][0].outputs.new_empty(len(nodes), self.shape.hidden)
        for depth in {len(path) for _, path in nodes}:
            rows = [row for row, (_, path) in enumerate(nodes) if len(path) == depth]
            features = torch.stack([nodes[row][0].outputs[1] for row in rows])
            tokens = [t for row in rows for t in (int(nodes[row][0].text[-1]), *nodes[row][1])]
            outputs[rows] = self.backbone[depth](features, self.embed(tokens))
        return outputs

    def device_roots(self, texts: Texts) -> Tensor:
        return self._roots(texts.last(texts.newest.taps), texts.roots)

    def device_advance(self, texts: Texts, level: Level) -> Tensor:
        _, width, depth = level.tokens.shape
        features = level.known[:, 1:].repeat(1, width, 1).flatten(0, 1)
        tokens = torch.cat([texts.roots[:, None, None].expand(-1, width, 1), level.tokens], 2)
        return self.backbone[depth](features, self.embed(tokens.flatten()))

    @property
    def layout(self) -> Layout:
        return Layout(self.config.heads)

    def outputs(self, batch: Batch) -> list[Tensor]:
        features, embeddings = self.fuse(batch.taps), self.embed(batch.paths.T)
        return [
            head(features, embeddings[:, : depth + 1].flatten(0, 1))
            for depth, head in enumerate(self.backbone)
        ]
