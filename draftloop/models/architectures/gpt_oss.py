"""gpt-oss: attention with sinks, and experts with biases and a clamped activation."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from draftloop.kernels.experts import Clamped, ExpertWeights
from draftloop.kernels.reference import Kernels, LayerWeights
from draftloop.kernels.rows import Rows
from draftloop.models.architectures.base import Architecture
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.layers.mixture import MixtureOfExperts
from draftloop.models.layers.shape import Shape


class GptOssMixture(MixtureOfExperts):
    def __init__(self, config: Any) -> None:
        hidden, size, count = config.hidden_size, config.intermediate_size, config.num_local_experts
        super().__init__(hidden, size, count, config.num_experts_per_tok)
        settings = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}  # which older configs lack
        self._clamped = Clamped(*(getattr(config, key, x) for key, x in settings.items()))
        self.gate = nn.Linear(hidden, count)
        for name, sizes in ("gate_up_proj", (hidden, 2 * size)), ("down_proj", (size, hidden)):
            setattr(self.experts, name, nn.Parameter(torch.empty(count, *sizes)))
            setattr(self.experts, f"{name}_bias", nn.Parameter(torch.empty(count, sizes[1])))

    def weights(self) -> ExpertWeights:
        biases = self.gate.bias, self.experts.gate_up_proj_bias, self.experts.down_proj_bias
        return super().weights()._replace(biases=biases, clamped=self._clamped)


class GptOssLayer(DecoderLayer):
    _sinks: Tensor  # packed

    def __init__(self, shape: Shape, window: int, config: Any) -> None:
        super().__init__(shape, window, mlp=GptOssMixture(config))
        self.self_attn.register_parameter("sinks", nn.Parameter(torch.empty(shape.heads)))

    def pack(self, kernels: Kernels) -> None:
        stored = self.self_attn.get_parameter("sinks")
        self._sinks = stored.data.to(kernels.device, torch.float32, copy=True)
        del self.self_attn.sinks
        super().pack(kernels)

    def attend(self, qkv: Tensor, rotations: Tensor, cache: Tensor, rows: Rows) -> Tensor:
        return self.kernels.attend_with_sinks(qkv, rotations, cache, rows, self.window, self._sinks)

    def weights(self) -> LayerWeights:
        return super().weights()._replace(sinks=self._sinks)


class GptOss(Architecture):
    quantizations = ("mxfp4",)
    standard = False
    transposed_experts = True

    def shape(self) -> Shape:
        biased = self.config.attention_bias
        return replace(super().shape(), qkv_bias=biased, out_bias=biased)

    def layers(self, shape: Shape) -> list[DecoderLayer]:
        return [GptOssLayer(shape, window, self.config) for window in shape.windows]
