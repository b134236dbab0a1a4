"""A backbone of decoder layers, run over a draft KV cache or unrolled for training."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from draftloop.drafters.base import Sample
from draftloop.drafters.parts.kv_cache import DraftKVCache
from draftloop.drafters.parts.unrolled import UnrolledAttention, rows_at
from draftloop.kernels.rows import Rows, Segment
from draftloop.models.layers.block import Block
from draftloop.models.layers.shape import Shape

_LONG = 16  # new rows per request


class Backbone(Block):
    def __init__(self, shape: Shape, layers: Iterable[Any], positions: int, first: int = 0) -> None:
        """The cache has room for `first` more layers below these, which the caller runs."""
        super().__init__()
        self.shape, self.first = shape, first
        self.layers: Any = nn.ModuleList(layers)
        self.kv_cache = DraftKVCache(shape, first + len(self.layers), positions)

    def forward(self, x: Tensor, segments: list[Segment]) -> Tensor:
        return self.kv_cache.run(self.layers, x, segments, self.first)

    def prefill(self, x: Tensor, segments: list[Segment]) -> Tensor:
        """A forward pass over text, which gives only each segment's last output."""
        cache, last = self.kv_cache, [end - 1 for end in accumulate(s.size for s in segments)]
        if len(x) <= self.kernels.cheap_rows:
            return self(x, segments)[last]
        *lower, top = self.layers
        x, at = cache.run(lower, x, segments, self.first), self.first + len(lower)
        qkv, rows = top.project(x), Rows.of(segments, x.device)
        if len(x) <= _LONG * len(segments):
            return top.finish(cache.attend(qkv, at, rows, top.window)[last], x[last])
        cache.attend(qkv, at, rows, window=1)  # the other rows just have to store their KV
        rows = Rows.of([Segment(s.pages, s.text[-1:]) for s in segments], x.device)
        return top.finish(cache.attend(qkv[last], at, rows, top.window), x[last])

    def unroll(
        self,
        samples: Sequence[Sample],
        inputs: Sequence[Tensor],
        depths: int = 1,
        deeper: Callable[[Sample, int, Tensor], Tensor] | None = None,
        rooted: bool = False,
    ) -> list[Tensor]:
        """The outputs that `TrainedDrafter.outputs` asks for.

        `inputs` has each sample's rows of text, up to the one that predicts its last token.
        `deeper` gives a sample's inputs at a depth, from its outputs at the one before. `rooted`
        is as in `UnrolledAttention`.
        """
        layers, rotations = self.layers, self.kv_cache.rotations
        contexts = [
            [UnrolledAttention(self.shape, rotations, layer.window, rooted) for _ in samples]
            for layer in layers
        ]
        firsts = [len(x) - size for x, size in zip(inputs, rows_at(samples, 0), strict=True)]
        outputs = []
        for depth in range(depths):
            sizes = rows_at(samples, depth)
            if depth and deeper:
                shorter = (x[:size] for x, size in zip(inputs, sizes, strict=True))
                inputs = [
                    deeper(sample, depth, x) for sample, x in zip(samples, shorter, strict=True)
                ]
            starts = [first + depth if depth else 0 for first in firsts]
            for layer, own in zip(layers, contexts, strict=True):
                lengths = [len(x) for x in inputs]
                asking = sizes if layer is layers[-1] else lengths
                qkv = layer.project(torch.cat(list(inputs))).split(lengths)
                attended = list(map(UnrolledAttention.step, own, qkv, starts, asking))
                residuals = [x[len(x) - size :] for x, size in zip(inputs, asking, strict=True)]
                joined = layer.finish(torch.cat(attended), torch.cat(residuals))
                inputs = joined.split(asking)
            outputs.append(joined)
        return outputs
