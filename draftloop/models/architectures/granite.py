"""Granite 3, dense or with experts: a Llama with four constant multipliers."""

from dataclasses import replace

from draftloop.models.architectures.base import Architecture
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.layers.mixture import MixtureOfExperts
from draftloop.models.layers.scaling import Scaling
from draftloop.models.layers.shape import Shape


class Granite(Architecture):
    standard = False

    def shape(self) -> Shape:
        attention, mlp = self.config.attention_bias, getattr(self.config, "mlp_bias", False)
        return replace(super().shape(), qkv_bias=attention, out_bias=attention, mlp_bias=mlp)

    def scaling(self) -> Scaling:
        return Scaling(self.config.embedding_multiplier, 1 / self.config.logits_scaling)

    def layers(self, shape: Shape) -> list[DecoderLayer]:
        rotary = shape.rotary.with_attention_scale(self.config.attention_multiplier)
        scale = self.config.residual_multiplier
        return [DecoderLayer(shape, x, rotary, self._mixture(shape), scale) for x in shape.windows]

    def _mixture(self, shape: Shape) -> MixtureOfExperts | None:
        return None


class GraniteMoe(Granite):
    def _mixture(self, shape: Shape) -> MixtureOfExperts:
        experts = self.config.num_local_experts, self.config.num_experts_per_tok
        return MixtureOfExperts(shape.hidden, shape.intermediate, *experts)
