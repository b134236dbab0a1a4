"""Llama 2 and 3, and models of their type, such as SmolLM2."""

from dataclasses import replace

from draftloop.models.architectures.base import Architecture
from draftloop.models.layers.shape import Shape


class Llama(Architecture):
    def shape(self) -> Shape:
        attention, mlp = self.config.attention_bias, self.config.mlp_bias
        return replace(super().shape(), qkv_bias=attention, out_bias=attention, mlp_bias=mlp)
