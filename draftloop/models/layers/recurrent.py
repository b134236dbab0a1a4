"""Layers that keep a state of fixed size in place of KV. They are only run, and never trained."""

from typing import Any

import torch
from torch import Tensor, nn

from draftloop.kernels.recurrence import Recurrence, RecurrenceWeights, RecurrentSizes
from draftloop.kernels.reference import Kernels
from draftloop.models.cache.states import StatePass
from draftloop.models.layers.block import Block, Projection
from draftloop.models.layers.norm import RMSNorm
from draftloop.models.layers.shape import Shape

CONVOLUTION = ".conv1d.weight"  # how its name ends


class Mixer(Block):
    """What stands in attention's place: a recurrence between two projections."""

    packed: Recurrence

    def __init__(
        self, shape: Shape, sizes: RecurrentSizes, conv_bias: bool, out_bias: bool
    ) -> None:
        super().__init__()
        if sizes.heads % sizes.groups:
            raise ValueError(f"its config puts {sizes.heads} heads in {sizes.groups} groups")
        self.sizes, channels = sizes, sizes.channels
        self.conv1d = nn.Conv1d(channels, channels, sizes.kernel, groups=channels, bias=conv_bias)
        self.A_log = nn.Parameter(torch.empty(sizes.heads))
        self.dt_bias = nn.Parameter(torch.empty(sizes.heads))
        self.out_proj = nn.Linear(sizes.values, shape.hidden, out_bias)
        self.out = Projection(self.out_proj)

    def pack(self, kernels: Kernels) -> None:
        super().pack(kernels)
        self.packed = kernels.pack_recurrence(self.weights())

    def weights(self) -> RecurrenceWeights:
        sizes, bias = self.sizes, self.conv1d.bias
        return RecurrenceWeights(
            sizes,
            delta=False,
            convolution=self.conv1d.weight.view(sizes.channels, sizes.kernel),
            bias=torch.zeros(sizes.channels, device="cpu") if bias is None else bias,
            rates=self.A_log.float().exp(),
            step_bias=self.dt_bias,
            skip=torch.zeros(sizes.heads, device="cpu"),
        )


class GatedDelta(Mixer):
    """Gated DeltaNet (Yang et al., 2025), as Qwen3.5 has it."""

    def __init__(self, shape: Shape, sizes: RecurrentSizes) -> None:
        super().__init__(shape, sizes, conv_bias=False, out_bias=False)
        self.in_proj_z = nn.Linear(shape.hidden, sizes.values, bias=False)
        self.in_proj_qkv = nn.Linear(shape.hidden, sizes.channels, bias=False)
        self.in_proj_a = nn.Linear(shape.hidden, sizes.heads, bias=False)
        self.in_proj_b = nn.Linear(shape.hidden, sizes.heads, bias=False)
        self.norm = RMSNorm(shape, sizes.value_dim)
        # Two matrices, since a quantized checkpoint leaves the narrow one in floats.
        self.wide = Projection(self.in_proj_z, self.in_proj_qkv)
        self.narrow = Projection(self.in_proj_a, self.in_proj_b)

    def weights(self) -> RecurrenceWeights:
        return super().weights()._replace(delta=True)

    def forward(self, x: Tensor, states: StatePass) -> Tensor:
        gates, channels = self.wide(x).split([self.sizes.values, self.sizes.channels], 1)
        read = states.run(self.packed, torch.cat([channels, self.narrow(x)], 1))
        normed = self.norm(read.view(-1, self.sizes.value_dim)).view(read.shape)
        return self.out(self.kernels.swiglu(torch.cat([gates, normed], 1)))


class Mamba2Mixer(Mixer):
    """Mamba-2 (Dao and Gu, 2024). Its C, B and x are the queries, keys and values."""

    _ones: Tensor  # packed

    def __init__(
        self,
        shape: Shape,
        sizes: RecurrentSizes,
        conv_bias: bool,
        bias: bool,
        step_limits: tuple[float, float],
    ) -> None:
        super().__init__(shape, sizes, conv_bias, bias)
        self._step_limits = step_limits
        self.in_proj = nn.Linear(shape.hidden, sizes.values + sizes.channels + sizes.heads, bias)
        self.D = nn.Parameter(torch.empty(sizes.heads))
        self.norm = RMSNorm(shape, sizes.values)  # which norms each group on its own
        self.wide = Projection(self.in_proj)

    def pack(self, kernels: Kernels) -> None:
        super().pack(kernels)
        self._ones = self.norm.weight.new_ones(self.sizes.values // self.sizes.groups)

    def weights(self) -> RecurrenceWeights:
        return super().weights()._replace(skip=self.D, step_limits=self._step_limits)

    def forward(self, x: Tensor, states: StatePass) -> Tensor:
        gates, inputs = self.wide(x).tensor_split([self.sizes.values], 1)
        read = self.kernels.swiglu(torch.cat([gates, states.run(self.packed, inputs)], 1))
        normed = self.kernels.rms_norm(read.view(-1, len(self._ones)), self._ones, self.norm.eps)
        return self.out(normed.view(read.shape) * self.norm.weight)


class RecurrentLayer(Block):
    """A mixer and, if it is given one, an MLP. Each adds to the residual stream."""

    def __init__(
        self, shape: Shape, mixer: Mixer, mlp: Block | None = None, branch_scale: float = 1.0
    ) -> None:
        super().__init__()
        self.branch_scale = branch_scale
        self.input_layernorm, self.mixer = RMSNorm(shape), mixer
        self.post_attention_layernorm: Any = mlp and RMSNorm(shape)
        self.mlp: Any = mlp

    def forward(self, x: Tensor, states: StatePass) -> Tensor:
        x = x + self._scaled(self.mixer(self.input_layernorm(x), states))
        return x + self._scaled(self.mlp(self.post_attention_layernorm(x))) if self.mlp else x

    def _scaled(self, branch: Tensor) -> Tensor:
        return branch if self.branch_scale == 1 else self.branch_scale * branch
