"""Qwen3, which normalises each head's query and key."""

from dataclasses import replace

from draftloop.models.architectures.base import Architecture
from draftloop.models.layers.shape import Shape


class Qwen3(Architecture):
    def shape(self) -> Shape:
        biased = self.config.attention_bias
        return replace(super().shape(), qkv_bias=biased, out_bias=biased, head_norms=True)
