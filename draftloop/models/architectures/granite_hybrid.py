"""Granite 4: layers of Mamba-2 and of attention, each with a shared MLP and perhaps experts."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from draftloop.kernels.recurrence import RecurrentSizes
from draftloop.models.architectures.base import FULL, Hybrid, common_shape, with_rotary
from draftloop.models.decoder import Layer
from draftloop.models.layers.block import Block, Projection
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.layers.mixture import MixtureWithSharedExpert
from draftloop.models.layers.recurrent import Mamba2Mixer, RecurrentLayer
from draftloop.models.layers.scaling import Scaling
from draftloop.models.layers.shape import Shape


class SharedMlp(Block):
    """A gated MLP whose first two matrices are stored as one."""

    def __init__(self, hidden: int, intermediate: int) -> None:
        super().__init__()
        self.gate_up_proj = nn.Linear(hidden, 2 * intermediate, bias=False)
        self.down_proj = nn.Linear(intermediate, hidden, bias=False)
        self.gate_up, self.down = Projection(self.gate_up_proj), Projection(self.down_proj)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.down(self.kernels.swiglu(self.gate_up(x)), residual)


class WithoutExperts(Block):
    """Holds the shared MLP under the name that it has beside experts."""

    def __init__(self, shared: SharedMlp) -> None:
        super().__init__()
        self.shared_expert = shared

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.shared_expert(x, residual)


class GraniteAttentionLayer(DecoderLayer):
    fusable = False


class GraniteHybrid(Hybrid):
    def is_native(self) -> bool:
        # `Sizes` lacks this width, so the CPU kernels cannot decline an odd one.
        return super().is_native() and self.config.shared_intermediate_size % 4 == 0

    def shape(self) -> Shape:
        config, biased = self.config, self.config.attention_bias
        shape = replace(common_shape(config), norm_eps=float(config.rms_norm_eps))
        shape = replace(shape, qkv_bias=biased, out_bias=biased)
        if config.position_embedding_type == "rope":
            return with_rotary(shape, config)
        return replace(shape, rope_frequencies=(0.0,) * (shape.head_dim // 2))

    def scaling(self) -> Scaling:
        return Scaling(self.config.embedding_multiplier, 1 / self.config.logits_scaling)

    def layers(self, shape: Shape) -> list[Layer]:
        rotary = shape.rotary.with_attention_scale(self.config.attention_multiplier)
        scale = self.config.residual_multiplier
        return [
            GraniteAttentionLayer(shape, 0, rotary, self._mlp(shape), scale)
            if kind == FULL
            else RecurrentLayer(shape, self._mixer(shape), self._mlp(shape), scale)
            for kind in self.config.layer_types
        ]

    def _mixer(self, shape: Shape) -> Mamba2Mixer:
        config = self.config
        sizes = RecurrentSizes(
            heads=config.mamba_n_heads,
            groups=config.mamba_n_groups,
            key_dim=config.mamba_d_state,
            value_dim=config.mamba_d_head,
            kernel=config.mamba_d_conv,
        )
        limits = config.time_step_limit or (0.0, float("inf"))
        return Mamba2Mixer(shape, sizes, config.mamba_conv_bias, config.mamba_proj_bias, limits)

    def _mlp(self, shape: Shape) -> Any:
        config = self.config
        shared = SharedMlp(shape.hidden, config.shared_intermediate_size)
        if not config.num_local_experts:
            return WithoutExperts(shared)
        sizes = shape.intermediate, config.num_local_experts, config.num_experts_per_tok
        return MixtureWithSharedExpert(shape.hidden, *sizes, shared, gated=False)
