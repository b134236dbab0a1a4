"""Qwen2 and Qwen2.5, whose queries, keys and values have biases."""

from dataclasses import replace

from draftloop.models.architectures.base import Architecture
from draftloop.models.layers.shape import Shape


class Qwen2(Architecture):
    def shape(self) -> Shape:
        return replace(super().shape(), qkv_bias=True)
