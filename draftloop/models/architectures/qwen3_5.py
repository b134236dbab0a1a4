"""Qwen3.5's language model, dense or with experts: gated delta layers, and some of attention.

It is read alone, or from a checkpoint whose vision tower then goes unused. For text, the three
axes of its rotary embedding all have the same positions, so that is an ordinary one.
"""

from dataclasses import replace
from typing import Any

import torch

from draftloop.kernels.recurrence import RecurrentSizes
from draftloop.models.architectures.base import FULL, Hybrid, common_shape, with_rotary
from draftloop.models.decoder import Layer
from draftloop.models.layers.feed_forward import FeedForward
from draftloop.models.layers.gated_attention import GatedLayer
from draftloop.models.layers.mixture import MixtureOfExperts, MixtureWithSharedExpert
from draftloop.models.layers.recurrent import GatedDelta, RecurrentLayer
from draftloop.models.layers.shape import Shape


class Qwen35(Hybrid):
    gain_offset = 1.0

    def __init__(self, config: Any) -> None:
        super().__init__(config.get_text_config())

    def is_native(self) -> bool:
        rope = self.config.rope_parameters["rope_type"]
        return super().is_native() and rope in ("default", "linear", "yarn")

    def shape(self) -> Shape:
        config, biased = self.config, self.config.attention_bias
        shape = replace(common_shape(config), norm_eps=float(config.rms_norm_eps), head_norms=True)
        shape = with_rotary(replace(shape, qkv_bias=biased, out_bias=biased), config)
        if shape.rope_frequencies:
            return shape
        rotated = int(shape.head_dim * config.rope_parameters.get("partial_rotary_factor", 1))
        steps = torch.arange(0, rotated, 2, dtype=torch.float32, device="cpu") / rotated
        return replace(shape, rope_frequencies=tuple((1.0 / shape.rope_theta**steps).tolist()))

    def layers(self, shape: Shape) -> list[Layer]:
        return [
            self.attention_layer(shape) if kind == FULL else self._delta_layer(shape)
            for kind in self.config.layer_types
        ]

    def attention_layer(self, shape: Shape) -> GatedLayer:
        """One of its layers of full attention. Its MTP head has one too."""
        return GatedLayer(shape, self._mlp(shape))

    def _delta_layer(self, shape: Shape) -> RecurrentLayer:
        config = self.config
        sizes = RecurrentSizes(
            heads=config.linear_num_value_heads,
            groups=config.linear_num_key_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            kernel=config.linear_conv_kernel_dim,
        )
        return RecurrentLayer(shape, GatedDelta(shape, sizes), self._mlp(shape))

    def _mlp(self, shape: Shape) -> FeedForward | MixtureOfExperts:
        return FeedForward(shape.hidden, shape.intermediate)


class Qwen35Moe(Qwen35):
    def is_native(self) -> bool:
        # `Sizes` lacks the experts' widths, so the CPU kernels cannot decline an odd one.
        widths = self.config.moe_intermediate_size, self.config.shared_expert_intermediate_size
        return super().is_native() and not any(width % 4 for width in widths)

    def _mlp(self, shape: Shape) -> MixtureOfExperts:
        config = self.config
        shared = FeedForward(shape.hidden, config.shared_expert_intermediate_size)
        sizes = config.moe_intermediate_size, config.num_experts, config.num_experts_per_tok
        return MixtureWithSharedExpert(shape.hidden, *sizes, shared, gated=True)
