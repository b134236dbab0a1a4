"""A mixture of experts, in the place of a layer's MLP. It is only run, and never trained."""

from typing import Any

import torch
from torch import Tensor, nn

from draftloop.kernels.experts import Experts, ExpertWeights
from draftloop.kernels.reference import Kernels
from draftloop.models.layers.block import Block, Projection

ROUTER = ".mlp.gate.weight"  # how its name ends


class MixtureOfExperts(Block):
    """Each row goes to `chosen` of `count` gated MLPs. Parameters are named as in transformers."""

    packed: Experts

    def __init__(
        self, hidden: int, intermediate: int, count: int, chosen: int, renormalise: bool = True
    ) -> None:
        super().__init__()
        if not 0 < chosen <= count:
            raise ValueError(f"its config sends each token to {chosen} of {count} experts")
        self.sizes, self._renormalise = (intermediate, count, chosen), renormalise
        self.idle_weights = (count - chosen) * 3 * hidden * intermediate  # for one row
        # A row's scores, and for each of its experts the input, gates, activation and two outputs.
        self.row_buffers = count + chosen * 3 * (hidden + intermediate)
        self.gate = nn.Linear(hidden, count, bias=False)
        gate_up, down = (count, 2 * intermediate, hidden), (count, hidden, intermediate)
        self.experts: Any = nn.Module()  # loading puts each expert's rows after the last one's
        self.experts.gate_up_proj = nn.Parameter(torch.empty(gate_up))
        self.experts.down_proj = nn.Parameter(torch.empty(down))

    def pack(self, kernels: Kernels) -> None:
        super().pack(kernels)
        self.packed = kernels.pack_experts(self.weights())
        del self.experts, self.gate

    def weights(self) -> ExpertWeights:
        _, count, chosen = self.sizes
        gate_up, down = self.experts.gate_up_proj.chunk(count), self.experts.down_proj.chunk(count)
        return ExpertWeights(self.gate.weight, gate_up, down, chosen, self._renormalise)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.packed(x) if residual is None else residual + self.packed(x)


class MixtureWithSharedExpert(MixtureOfExperts):
    """Every row also goes to `shared`, whose output a sigmoid weighs if it is `gated`."""

    def __init__(
        self, hidden: int, intermediate: int, count: int, chosen: int, shared: Block, gated: bool
    ) -> None:
        super().__init__(hidden, intermediate, count, chosen)
        self.shared_expert, self._shared_gate = shared, None
        if gated:
            self.shared_expert_gate = nn.Linear(hidden, 1, bias=False)
            self._shared_gate = Projection(self.shared_expert_gate)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        shared = self.shared_expert(x)
        if self._shared_gate:
            shared = self.kernels.gate(shared, self._shared_gate(x))
        return super().forward(x, residual) + shared
