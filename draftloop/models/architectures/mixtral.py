"""Mixtral: a Mistral whose MLPs are mixtures of experts."""

from draftloop.models.architectures.base import Architecture
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.layers.mixture import MixtureOfExperts
from draftloop.models.layers.shape import Shape


class Mixtral(Architecture):
    standard = False

    def layers(self, shape: Shape) -> list[DecoderLayer]:
        experts = self.config.num_local_experts, self.config.num_experts_per_tok
        return [
            DecoderLayer(shape, x, mlp=MixtureOfExperts(shape.hidden, shape.intermediate, *experts))
            for x in shape.windows
        ]
