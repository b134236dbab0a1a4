"""Mamba-2, in which every layer is recurrent, and none has an MLP."""

from draftloop.kernels.recurrence import RecurrentSizes
from draftloop.models.architectures.base import Hybrid
from draftloop.models.decoder import Layer
from draftloop.models.layers.recurrent import Mamba2Mixer, RecurrentLayer
from draftloop.models.layers.shape import Shape

_CONTEXT = 32768  # It has no limit of its own, and the engine's tables need one.
_HEAD_DIM = 64


class Mamba2(Hybrid):
    def shape(self) -> Shape:
        """It has no attention, so the heads and the MLP's width are only those of its drafters."""
        config = self.config
        heads = max(1, config.hidden_size // _HEAD_DIM)
        return Shape(
            vocab=config.vocab_size,
            hidden=config.hidden_size,
            intermediate=4 * config.hidden_size,
            layers=config.num_hidden_layers,
            heads=heads,
            kv_heads=heads,
            head_dim=_HEAD_DIM,
            context=_CONTEXT,
            windows=(0,) * config.num_hidden_layers,
            norm_eps=float(config.layer_norm_epsilon),
        )

    def drafters_shape(self) -> Shape:
        return self.shape()

    def layers(self, shape: Shape) -> list[Layer]:
        config = self.config
        sizes = RecurrentSizes(
            heads=config.num_heads,
            groups=config.n_groups,
            key_dim=config.state_size,
            value_dim=config.head_dim,
            kernel=config.conv_kernel,
        )
        settings = config.use_conv_bias, config.use_bias, tuple(config.time_step_limit)
        return [RecurrentLayer(shape, Mamba2Mixer(shape, sizes, *settings)) for _ in shape.windows]
