"""Gemma 3's language model, alone or behind a vision tower.

Its layers also norm what they add to the residual stream, and those with a window have a rotary
table of their own.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from draftloop.kernels.reference import LayerWeights
from draftloop.models.architectures.base import Architecture, unrotated_shape, with_rotary
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.layers.feed_forward import FeedForward
from draftloop.models.layers.norm import RMSNorm
from draftloop.models.layers.scaling import Scaling
from draftloop.models.layers.shape import Rotary, Shape


class Gemma3Layer(DecoderLayer):
    def __init__(self, shape: Shape, window: int, rotary: Rotary) -> None:
        mlp = FeedForward(shape.hidden, shape.intermediate, gelu=True)
        super().__init__(shape, window, rotary, mlp)
        self.pre_feedforward_layernorm = RMSNorm(shape)
        self.post_feedforward_layernorm = RMSNorm(shape)

    def finish(self, attended: Tensor, x: Tensor) -> Tensor:
        x = x + self.post_attention_layernorm(self.self_attn.out(attended))
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))

    def weights(self) -> LayerWeights:
        weights = super().weights()
        return weights._replace(
            out_norm=self.post_attention_layernorm.weight,
            middle_norm=self.pre_feedforward_layernorm.weight,
            down_norm=self.post_feedforward_layernorm.weight,
        )


class Gemma3(Architecture):
    gain_offset = 1.0
    standard = False

    def __init__(self, config: Any) -> None:
        super().__init__(config.get_text_config())
        self._alone = self.config is config

    def is_native(self) -> bool:
        config = self.config
        ropes = [config.rope_parameters.get(kind) or {} for kind in config.layer_types]
        return (
            not getattr(config, "is_heterogeneous", False)
            and config.model_type == "gemma3_text"
            and config.hidden_activation == "gelu_pytorch_tanh"
            and not (config.attn_logit_softcapping or config.use_bidirectional_attention)
            and all(rope.get("rope_type") in ("default", "linear") for rope in ropes)
            and all(rope.get("partial_rotary_factor", 1) == 1 for rope in ropes)
        )

    def shape(self) -> Shape:
        """Its context is the one that it states, which has any scaling in it."""
        biased = self.config.attention_bias
        shape = unrotated_shape(self.config)
        return replace(shape, qkv_bias=biased, out_bias=biased, head_norms=True)

    def scaling(self) -> Scaling:
        # Beside a vision tower, transformers applies no cap.
        cap = self._alone and self.config.final_logit_softcapping
        return Scaling(embedding=self.config.hidden_size**0.5, soft_cap=cap or 0.0)

    def layers(self, shape: Shape) -> list[DecoderLayer]:
        scale, kinds = self.config.query_pre_attn_scalar**-0.5, self.config.layer_types
        with torch.device("cpu"):  # layers are built on the meta device, which has no numbers
            rotaries = {kind: with_rotary(shape, self.config, kind).rotary for kind in set(kinds)}
        return [
            Gemma3Layer(shape, window, rotaries[kind].with_attention_scale(scale))
            for window, kind in zip(shape.windows, kinds, strict=True)
        ]
