"""EAGLE-3 (Li et al., 2025): a decoder layer that continues from the target's hidden states.

Ours differs in its head, which `CopyHead` describes. It trains with and without copying at once, so
an export drafts well too, and some of its heads start as induction heads. `feature_noise` and
`feature_loss` follow FSPAD (Gui et al., 2024), but the noise is plain, and not drawn along the
token's embedding. The `window` keeps the draft KV constant, as in LongSpec (Yang et al., 2025), but
older text is reached by copying, and not by attention to the target's KV.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftloop.drafters.base import Export, Sample
from draftloop.drafters.parts.backbone import Backbone
from draftloop.drafters.parts.batch import Batch, Layout
from draftloop.drafters.parts.branches import branch_rows
from draftloop.drafters.parts.heads import CopyOptions, FrozenHead, frozen_head
from draftloop.drafters.parts.induction import start_induction
from draftloop.drafters.parts.inputs import HiddenStateInput, TokenInput, checked_taps
from draftloop.drafters.parts.warm_start import start_from_target
from draftloop.drafters.settings import limited
from draftloop.drafters.trained.autoregressive import AutoregressiveDrafter
from draftloop.drafters.trained.base import TrainedDrafter
from draftloop.errors import UserError
from draftloop.kernels.reference import LayerWeights
from draftloop.kernels.rows import Rows, Segment
from draftloop.models.layers.attention import Attention
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.layers.norm import RMSNorm
from draftloop.models.layers.shape import Shape
from draftloop.models.target import Target

_WINDOW = 256
_FEATURE_LOSS = 12.0


class FirstLayer(DecoderLayer):
    """A decoder layer whose input is a token's embedding and a feature, side by side."""

    def __init__(self, shape: Shape, norm_before_residual: bool) -> None:
        super().__init__(shape, shape.windows[0])
        self.self_attn = Attention(shape, 2 * shape.hidden)
        self.hidden_norm = RMSNorm(shape)
        self._normed = norm_before_residual
        self.fusable = not norm_before_residual  # a fused layer's residual is not normed

    def weights(self) -> LayerWeights:
        gains = torch.cat([self.input_layernorm.weight, self.hidden_norm.weight])
        return super().weights()._replace(input_norm=gains)

    def project(self, x: Tensor) -> Tensor:
        embedding, feature = x.chunk(2, 1)
        joined = torch.cat([self.input_layernorm(embedding), self.hidden_norm(feature)], 1)
        return self.self_attn.project(joined)

    def finish(self, attended: Tensor, x: Tensor) -> Tensor:
        feature = x.chunk(2, 1)[1].contiguous()
        return super().finish(attended, self.hidden_norm(feature) if self._normed else feature)


class Eagle3(AutoregressiveDrafter):
    class Config(CopyOptions, TrainedDrafter.Config):
        taps: tuple[int, ...] | None = None  # None: chosen from the target's depth
        layers: int = limited(default=1, gt=0)
        mlp_ratio: int = limited(default=1, gt=0)  # the MLP's width, in hidden sizes
        unroll: int = limited(default=3, gt=0)  # draft steps trained
        window: int | None = limited(default=None, ge=0)  # 0: none. None: `_WINDOW`, if it is new
        feature_noise: float = limited(default=0.0, ge=0)  # relative to a feature's size
        feature_loss: float | None = limited(default=None, ge=0)  # None: `_FEATURE_LOSS`, if new
        branch_weight: float = limited(default=1.0, ge=0)  # of a rejected node, in the loss
        warm_start: bool = False  # from the target's last layer
        # These are for imported checkpoints.
        shape: Shape | None = None
        rope: dict[str, Any] | None = None  # its `rope_parameters`, if they scale, for an export
        own_embedding: bool = False
        rooted_window: bool = False  # a window ends at the root, as speculators trains it
        tap_norm: Literal["none", "joined", "each"] = "none"
        norm_before_residual: bool = False
        norm_output: bool = False

    kind = "eagle3"
    export = Export(
        "draftloop.registry.portable.eagle3", ("vllm", "vllm-plugin", "sglang", "speculators")
    )
    plain_weight = 0.5
    head: FrozenHead
    fuse: HiddenStateInput

    def __init__(self, target: Target, config: Config | None = None) -> None:
        config, hidden = config or self.Config(), target.shape.hidden
        shape = config.shape or target.shape.plain(config.layers, config.mlp_ratio * hidden)
        if config.window is not None:
            shape = replace(shape, windows=(config.window,) * shape.layers)
        super().__init__(target, config, shape)
        self.head = frozen_head(target, config, shape)
        table = torch.zeros(target.shape.vocab, shape.hidden) if config.own_embedding else None
        self.embed = TokenInput(target, table)
        norms = {"none": 0, "joined": 1, "each": len(self.taps)}[config.tap_norm]
        self.fuse = HiddenStateInput(len(self.taps) * hidden, shape, norms)
        first = FirstLayer(shape, config.norm_before_residual)
        upper = [DecoderLayer(shape, window) for window in shape.windows[1:]]
        self.backbone = Backbone(shape, [first, *upper], target.shape.context)
        self.on_device = not (config.rooted_window and any(shape.windows))
        if config.feature_loss:
            self.aligner = nn.Linear(shape.hidden, hidden, bias=False)

    @classmethod
    def taps_for(cls, shape: Shape, config: Config) -> tuple[int, ...]:
        return checked_taps(shape, config.taps)

    @classmethod
    def settled(cls, target: Target, config: Config) -> Config:
        if config.warm_start:
            target.source.need_native("warm_start copies the target's last layer")
            if (
                config.tap_norm != "none"
                or (config.shape or target.shape).hidden != target.shape.hidden
            ):
                raise UserError("warm_start: it needs the target's width, and no tap_norm.")
        own = target.shape.plain(config.layers, config.mlp_ratio * target.shape.hidden)
        if config.window is None and not config.shape:
            config = replace(config, window=_WINDOW)
        if config.feature_loss is None:
            config = replace(config, feature_loss=_FEATURE_LOSS)
        if own.hidden % own.heads and not config.shape:  # no export's Llama config could state it
            fewer = (n for n in range(own.heads, 0, -own.kv_heads) if own.hidden % n == 0)
            config = replace(config, shape=replace(own, heads=next(fewer, own.heads)))
        return replace(config, taps=cls.taps_for(target.shape, config))

    @classmethod
    def _over(
        cls, target: Target, config: Config, tokens: Tensor, samples: Iterable[Sample]
    ) -> Self:
        drafter = super()._over(target, config, tokens, first := list(islice(samples, 32)))
        # A server's own drafter may impose norms or a width that the construction does not allow.
        if first and drafter.shape.hidden == target.shape.hidden and config.tap_norm == "none":
            attention, head = drafter.backbone.layers[0].self_attn, drafter.head
            with torch.no_grad():
                if config.warm_start:
                    start_from_target(
                        drafter.backbone.layers[-1], drafter.fuse, target.source, first
                    )
                rows = head.lm_head.weight * head.norm.weight
                start_induction(attention, drafter.fuse, target.embedding, tokens, rows, first)
        return drafter

    def continued(self, config: Config, samples: Iterable[Sample]) -> Self:
        copy = super().continued(config, samples)
        copy.config = replace(copy.config, branch_weight=config.branch_weight)
        return copy

    def stored_prefixes(self) -> dict[str, str]:
        upper = {f"backbone.layers.{n}.": f"upper.{n - 1}." for n in range(1, self.shape.layers)}
        return super().stored_prefixes() | {"backbone.layers.0.": "midlayer."} | upper

    def _rows(self, tokens: Sequence[int] | Tensor, features: Tensor) -> Tensor:
        return torch.cat([self.embed(tokens), features], 1)

    def _fed_back(self, outputs: Tensor) -> Tensor:
        return self.head.norm(outputs) if self.config.norm_output else outputs

    def _run_nodes(self, x: Tensor, segments: list[Segment]) -> Tensor:
        """With `rooted_window`, each node's window starts where the root's does."""
        if not (self.config.rooted_window and any(self.shape.windows)):
            return self.backbone(x, segments)
        cache, rows = self.backbone.kv_cache, Rows.of(segments, x.device)
        depths = [len(branch) for segment in segments for branch in segment.branches]
        for at, layer in enumerate(self.backbone.layers):
            windows = [layer.window and layer.window + depth for depth in depths]
            mixed = cache.attend_each(layer.project(x), at, rows, windows, cache.rotations)
            x = layer.finish(mixed, x)
        return x

    # Training

    @property
    def layout(self) -> Layout:
        return Layout(self.config.unroll, layers=len(self.backbone.layers))

    def prepare(self, samples: Sequence[Sample]) -> Batch:
        batch, head = super().prepare(samples), self.head
        if not self.config.branch_weight:
            return batch
        rows = branch_rows(batch, samples, head.vocabulary, head.longest_match, self.target.device)
        return batch._replace(branches=rows)

    def outputs(self, batch: Batch) -> list[Tensor]:
        def branched(tokens: Tensor, outputs: Tensor) -> Tensor:
            return self._rows(tokens, self._fed_back(outputs))

        def deeper(depth: int, outputs: Tensor) -> Tensor:
            return branched(batch.paths[depth], outputs)

        features = self.fuse(batch.taps)
        if self.config.feature_noise and torch.is_grad_enabled():
            size = features.detach().square().mean(1, keepdim=True).sqrt()
            features = features + self.config.feature_noise * size * torch.randn_like(features)
        rows = self._rows(batch.tokens, features)
        return self.backbone.unroll(batch, rows, deeper, self.config.rooted_window, branched)

    def side_loss(self, outputs: Tensor, hidden: Tensor, right: Tensor) -> Tensor | float:
        """The feature loss. It has a linear map of its own, so it does not bind the logits."""
        if not self.config.feature_loss:
            return 0.0
        wanted = F.rms_norm(hidden.float(), hidden.shape[1:]).expand(len(outputs), -1, -1)
        errors = F.smooth_l1_loss(self.aligner(outputs), wanted, reduction="none")
        return self.config.feature_loss * errors.mean(2)
