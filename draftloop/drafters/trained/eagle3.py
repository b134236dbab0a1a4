"""EAGLE-3 (Li et al., 2025): a decoder layer that continues from the target's own states.

Row t pairs the target's taps at position t with the embedding of token t + 1, and predicts token
t + 2. Deeper in the tree, the layer's previous output stands in for the taps.

Ours differs in its head, which `Copying` describes. `feature_noise` and `feature_loss` follow FSPAD
(Gui et al., 2024), but the noise is plain, and not drawn along the token's embedding.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftloop.drafters.base import Sample, Verified
from draftloop.drafters.parts.fusing import Fusing, checked_taps
from draftloop.drafters.parts.kv_cache import Memory
from draftloop.drafters.parts.unrolled import unroll
from draftloop.drafters.settings import limited
from draftloop.drafters.trained.base import Search, State, newest_tokens
from draftloop.kernels.reference import Kernels, LayerWeights
from draftloop.kernels.rows import Rows, Segment
from draftloop.models.blocks import Attention, RMSNorm, Shape
from draftloop.models.llama import Layer
from draftloop.models.target import Target


class FirstLayer(Layer):
    """Its rows are an embedding and a feature, side by side."""

    def __init__(self, shape: Shape, norm_before_residual: bool) -> None:
        super().__init__(shape, shape.windows[0])
        self.self_attn = Attention(shape, 2 * shape.hidden)
        self.hidden_norm = RMSNorm(shape)
        self._normed = norm_before_residual

    def pack(self, kernels: Kernels) -> None:
        super().pack(kernels)
        if self._normed:  # a stack's residual is not normed
            self.stack = None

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


class Eagle3(Fusing):
    class Config(Fusing.Config):
        taps: tuple[int, ...] | None = None  # None: chosen from the target's depth
        layers: int = limited(default=1, gt=0)
        mlp_ratio: int = limited(default=1, gt=0)  # the MLP's width, in hidden sizes
        unroll: int = limited(default=3, gt=0)  # draft steps trained
        feature_noise: float = limited(default=0.0, ge=0)  # relative to a feature's size
        feature_loss: float = limited(default=0.0, ge=0)
        # These are for imported checkpoints.
        shape: Shape | None = None
        rope: dict[str, Any] | None = None  # its `rope_parameters`, if they scale, for an export
        own_embedding: bool = False
        rooted_window: bool = False  # a window ends at the root, as speculators trains it
        tap_norm: Literal["none", "joined", "each"] = "none"
        norm_before_residual: bool = False
        norm_output: bool = False

    kind = "eagle3"

    def __init__(self, target: Target, config: Config | None = None) -> None:
        config, hidden = config or self.Config(), target.shape.hidden
        shape = config.shape or target.shape.plain(config.layers, config.mlp_ratio * hidden)
        super().__init__(target, config, shape, config.own_embedding)
        self.midlayer = FirstLayer(shape, config.norm_before_residual)
        self.upper = nn.ModuleList(Layer(shape, window) for window in shape.windows[1:])
        norms = {"none": 0, "joined": 1, "each": len(self.taps)}[config.tap_norm]
        self.fc_norm = nn.ModuleList(
            RMSNorm(shape, self.fc.in_features // norms) for _ in range(norms)
        )
        if config.feature_loss:
            self.aligner = nn.Linear(hidden, hidden, bias=False)
        self.memory = Memory(shape, shape.layers, target.shape.context)

    @classmethod
    def taps_for(cls, shape: Shape, config: Config) -> tuple[int, ...]:
        return checked_taps(shape, config.taps)

    @classmethod
    def settled(cls, target: Target, config: Config) -> Config:
        return replace(config, taps=cls.taps_for(target.shape, config))

    @property
    def layers(self) -> list[nn.Module]:
        return [self.midlayer, *self.upper]

    def start(self, samples: Iterable[Sample]) -> None:
        super().start(samples)
        if self.fc_norm:  # a scale could not be folded across it
            self.tap_scale.fill_(1)

    def head_rows(self, tokens: Tensor) -> Tensor:
        if self.shape.hidden != self.target.shape.hidden:  # an import, which brings its own rows
            return torch.zeros(len(tokens), self.shape.hidden)
        return super().head_rows(tokens)

    def levelled(self, taps: Tensor) -> Tensor:
        if not self.fc_norm:
            return super().levelled(taps)
        parts = zip(self.fc_norm, super().levelled(taps).chunk(len(self.fc_norm), 1), strict=True)
        return torch.cat([norm(part) for norm, part in parts], 1)

    def _rows(self, tokens: Sequence[int], features: Tensor) -> Tensor:
        return torch.cat([self.embed(tokens), features], 1)

    def _fed_back(self, outputs: Tensor) -> Tensor:
        return self.norm(outputs) if self.config.norm_output else outputs

    # Drafting

    def release(self, state: State) -> None:
        self.memory.release(state)

    def observe(self, states: Sequence[State], verified: Sequence[Verified]) -> None:
        tokens, segments = [], []
        for state, news in zip(states, verified, strict=True):
            state.text, end = np.array(news.text), len(news.text) - 1
            tokens += news.text[-len(news.taps) :]
            segments.append(self.memory.text(state, range(end - len(news.taps), end)))
        rows = self._rows(tokens, self.features(torch.cat([news.taps for news in verified])))
        for state, output in zip(
            states, self.memory.read(self.layers, rows, segments), strict=True
        ):
            state.outputs = output[None]

    def advance(self, searches: Sequence[Search]) -> Tensor:
        tokens, parents = [], []
        for search in searches:
            tree, frontier = search.growth.tree, search.growth.frontier
            tokens += [tree.tokens[node] for node in frontier]
            parents += [search.outputs[tree.parents[node]] for node in frontier]
        segments = [self.memory.frontier(s, len(s.state.text) - 1) for s in searches]
        rows = self._rows(tokens, self._fed_back(torch.stack(parents)))
        if self.config.rooted_window and any(self.shape.windows):
            return self._run_rooted(rows, segments)
        return self.memory.run(self.layers, rows, segments)

    def _run_rooted(self, x: Tensor, segments: list[Segment]) -> Tensor:
        """Each node's window is longer by its depth, so that it starts where the root's does."""
        memory, rows = self.memory, Rows.of(segments, x.device)
        depths = [len(branch) for segment in segments for branch in segment.branches]
        for at, layer in enumerate(self.layers):
            assert isinstance(layer, Layer)
            windows = [layer.window and layer.window + depth for depth in depths]
            mixed = memory.attend_each(layer.project(x), at, rows, windows, memory.rotations)
            x = layer.finish(mixed, x)
        return x

    # Training

    def outputs(self, samples: Sequence[Sample]) -> list[Tensor]:
        def deeper(sample: Sample, depth: int, outputs: Tensor) -> Tensor:
            return self._rows(newest_tokens(sample, depth), self._fed_back(outputs))

        features = self.features(torch.cat([sample.taps[:-1] for sample in samples]))
        if self.config.feature_noise and torch.is_grad_enabled():
            size = features.detach().square().mean(1, keepdim=True).sqrt()
            features = features + self.config.feature_noise * size * torch.randn_like(features)
        rows = self._rows([token for sample in samples for token in sample.text[1:-1]], features)
        inputs = rows.split([len(sample.text) - 2 for sample in samples])
        attention = self.shape, self.memory.rotations
        depths, rooted = self.config.unroll, self.config.rooted_window
        return unroll(self.layers, attention, samples, inputs, depths, deeper, rooted)

    def side_loss(self, outputs: Tensor, hidden: Tensor, right: Tensor) -> Tensor | float:
        """Through a map of its own, so that imitating the feature does not bind the logits."""
        if not self.config.feature_loss:
            return 0.0
        wanted = F.rms_norm(hidden, hidden.shape[1:])
        errors = F.smooth_l1_loss(self.aligner(outputs), wanted, reduction="none")
        return self.config.feature_loss * errors.mean(1)
