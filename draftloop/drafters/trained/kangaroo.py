"""Kangaroo (Liu et al., 2024): the target's first layers draft, through a small adapter.

Drafting stops early where confidence is low, as it does for every kind. Ours has the head that
`Copying` describes, and a narrow MLP in the adapter. The target runs its first layers again when it
verifies: their rows cost it little, and the engine needs no special pass.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from draftloop.drafters.base import Sample, Verified
from draftloop.drafters.parts.fusing import Fusing
from draftloop.drafters.parts.kv_cache import Memory
from draftloop.drafters.parts.unrolled import unroll
from draftloop.drafters.settings import limited
from draftloop.drafters.trained.base import Search, State
from draftloop.errors import UserError
from draftloop.kernels.rows import Segment
from draftloop.models.blocks import Shape
from draftloop.models.llama import Layer
from draftloop.models.target import Target


class Kangaroo(Fusing):
    class Config(Fusing.Config):
        exit_layer: int = limited(default=2, gt=0)  # how many of the target's layers it runs
        mlp_ratio: int = limited(default=1, gt=0)  # the MLP's width, in hidden sizes

    kind = "kangaroo"

    def __init__(self, target: Target, config: Config | None = None) -> None:
        config = config or self.Config()
        super().__init__(
            target, config, target.shape.plain(1, config.mlp_ratio * target.shape.hidden)
        )
        self.adapter = Layer(self.shape)
        self.memory = Memory(self.shape, config.exit_layer + 1, target.shape.context)

    @classmethod
    def taps_for(cls, shape: Shape, config: Config) -> tuple[int, ...]:
        if config.exit_layer > shape.layers:
            raise UserError(f"exit_layer: the target has only {shape.layers} layers.")
        return (config.exit_layer,)

    @classmethod
    def settled(cls, target: Target, config: Config) -> Config:
        target.source.need_native("kangaroo runs the target's first layers")
        return super().settled(target, config)

    def step_cost(self) -> float:
        shape = self.target.shape
        borrowed = self.config.exit_layer * shape.layer_weights
        return super().step_cost() + self.passes * borrowed / shape.weights_read

    def release(self, state: State) -> None:
        self.memory.release(state)

    def observe(self, states: Sequence[State], verified: Sequence[Verified]) -> None:
        tokens, segments = [], []
        for state, news in zip(states, verified, strict=True):
            tokens += news.text[len(state.text) :]
            segments.append(self.memory.text(state, range(len(state.text), len(news.text))))
            state.text = np.array(news.text)
        features = self._shallow(tokens, segments)
        outputs = self.memory.read([self.adapter], features, segments, self.config.exit_layer)
        for state, output in zip(states, outputs, strict=True):
            state.outputs = output[None]

    def advance(self, searches: Sequence[Search]) -> Tensor:
        segments = [self.memory.frontier(search, len(search.state.text)) for search in searches]
        features = self._shallow([path[-1] for s in searches for path in s.paths()], segments)
        return self.memory.run([self.adapter], features, segments, self.config.exit_layer)

    def _shallow(self, tokens: list[int], segments: list[Segment]) -> Tensor:
        layers = list(self.target.decoder.layers)[: self.config.exit_layer]
        return self.features(self.memory.run(layers, self.embed(tokens), segments))

    def outputs(self, samples: Sequence[Sample]) -> list[Tensor]:
        """The taps are what the first layers give, so training does not run them."""
        features = self.features(torch.cat([sample.taps for sample in samples]))
        inputs = features.split([len(sample.taps) for sample in samples])
        return unroll([self.adapter], (self.shape, self.memory.rotations), samples, inputs)
