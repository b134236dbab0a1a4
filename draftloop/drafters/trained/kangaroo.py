"""Kangaroo (Liu et al., 2024): the target's first layers draft, through a small adapter.

Drafting stops early where confidence is low, as it does for every kind. Ours has the head that
`CopyHead` describes, and a narrow MLP in the adapter. The target runs its first layers again when
it verifies: their rows cost it little, and the engine needs no special pass.
"""

from collections.abc import Sequence

from torch import Tensor

from draftloop.drafters.base import Verified
from draftloop.drafters.parts.backbone import Backbone
from draftloop.drafters.parts.batch import Batch, Layout
from draftloop.drafters.parts.heads import CopyOptions, frozen_head
from draftloop.drafters.parts.inputs import HiddenStateInput, TokenInput
from draftloop.drafters.parts.tree_policy import Search, State
from draftloop.drafters.settings import limited
from draftloop.drafters.trained.base import TrainedDrafter
from draftloop.errors import UserError
from draftloop.kernels.rows import Segment
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.layers.shape import Shape
from draftloop.models.target import Target


class Kangaroo(TrainedDrafter):
    class Config(CopyOptions, TrainedDrafter.Config):
        exit_layer: int = limited(default=2, gt=0)  # how many of the target's layers it runs
        mlp_ratio: int = limited(default=1, gt=0)  # the MLP's width, in hidden sizes

    kind = "kangaroo"

    def __init__(self, target: Target, config: Config | None = None) -> None:
        config, hidden = config or self.Config(), target.shape.hidden
        super().__init__(target, config, shape := target.shape.plain(1, config.mlp_ratio * hidden))
        self.head = frozen_head(target, config, shape)
        self.embed, self.fuse = TokenInput(target), HiddenStateInput(hidden, shape)
        self.backbone = Backbone(
            shape, [DecoderLayer(shape)], target.shape.context, config.exit_layer
        )

    def stored_prefixes(self) -> dict[str, str]:
        return super().stored_prefixes() | {"backbone.layers.0.": "adapter."}

    @classmethod
    def taps_for(cls, shape: Shape, config: Config) -> tuple[int, ...]:
        if config.exit_layer > shape.layers:
            raise UserError(f"exit_layer: the target has only {shape.layers} layers.")
        return (config.exit_layer,)

    @classmethod
    def settled(cls, target: Target, config: Config) -> Config:
        target.source.need_native("kangaroo runs the target's first layers")
        return super().settled(target, config)

    def roots(self, states: Sequence[State], verified: Sequence[Verified]) -> Tensor:
        cache, tokens, segments = self.backbone.kv_cache, [], []
        for state, news in zip(states, verified, strict=True):
            tokens += news.text[len(state.text) :]
            segments.append(cache.text(state, range(len(state.text), len(news.text))))
        return self.backbone.prefill(self._shallow(tokens, segments), segments)[:, None]

    def advance(self, searches: Sequence[Search]) -> Tensor:
        segments = [self.backbone.kv_cache.frontier(s, len(s.state.text)) for s in searches]
        features = self._shallow([path[-1] for s in searches for path in s.paths()], segments)
        return self.backbone(features, segments)

    def _shallow(self, tokens: list[int], segments: list[Segment]) -> Tensor:
        layers = list(self.target.decoder.layers)[: self.config.exit_layer]
        return self.fuse(self.backbone.kv_cache.run(layers, self.embed(tokens), segments))

    @property
    def layout(self) -> Layout:
        return Layout(depths=1, lag=0, layers=1)

    def outputs(self, batch: Batch) -> list[Tensor]:
        """The taps are what the first layers give, so training does not run them."""
        return self.backbone.unroll(batch, self.fuse(batch.taps))
