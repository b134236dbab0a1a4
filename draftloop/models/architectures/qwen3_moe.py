"""Qwen3 with mixtures of experts, in all of its layers or in some."""

from draftloop.models.architectures.qwen3 import Qwen3
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.layers.mixture import MixtureOfExperts
from draftloop.models.layers.shape import Shape


class Qwen3Moe(Qwen3):
    standard = False

    def is_native(self) -> bool:
        # `Sizes` lacks the experts' width, so the CPU kernels cannot decline an odd one.
        return super().is_native() and self.config.moe_intermediate_size % 4 == 0

    def layers(self, shape: Shape) -> list[DecoderLayer]:
        return [
            DecoderLayer(shape, window, mlp=self._mixture(at))
            for at, window in enumerate(shape.windows)
        ]

    def _mixture(self, layer: int) -> MixtureOfExperts | None:
        config = self.config
        dense = layer in config.mlp_only_layers or (layer + 1) % config.decoder_sparse_step
        if dense or not config.num_experts:
            return None
        sizes = config.hidden_size, config.moe_intermediate_size, config.num_experts
        return MixtureOfExperts(*sizes, config.num_experts_per_tok, config.norm_topk_prob)
