"""A mixture of experts in plain PyTorch, which defines what is correct."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from draftloop.kernels.quantized import Weight

if TYPE_CHECKING:
    from draftloop.kernels.reference import Kernels


class Clamped(NamedTuple):
    """gpt-oss's activation, whose gates and other inputs alternate."""

    limit: float
    slope: float

    def __call__(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up[:, ::2].clamp(max=self.limit), gate_up[:, 1::2]
        return gate * (self.slope * gate).sigmoid() * (up.clamp(-self.limit, self.limit) + 1)


class ExpertWeights(NamedTuple):
    """Gated MLPs, and the router that gives each row to those with the highest softmax shares."""

    router: Weight  # [experts, hidden]
    gate_up: Sequence[Weight]  # each [2 intermediate, hidden]
    down: Sequence[Weight]  # each [hidden, intermediate]
    chosen: int  # how many experts a row goes to
    renormalise: bool  # whether the chosen experts' shares are scaled to add up to 1
    biases: tuple[Tensor, Tensor, Tensor] | None = None  # of those three, each expert's in a row
    clamped: Clamped | None = None  # in place of `swiglu`


class Experts(Protocol):
    """A mixture made ready for inference. Calling it gives each row's weighted sum of experts."""

    def __call__(self, x: Tensor) -> Tensor: ...


class LoopedExperts:
    """Groups the rows by expert, and runs each expert that has any once, with `kernels`."""

    exact = graphable = False  # as in `Kernels`

    def __init__(self, kernels: "Kernels", weights: ExpertWeights) -> None:
        self._activate = weights.clamped or kernels.swiglu
        self._router = kernels.pack_any(weights.router)
        self._gate_up = [kernels.pack_any(weight) for weight in weights.gate_up]
        self._down = [kernels.pack_any(weight) for weight in weights.down]
        self._biases = [x.to(kernels.device, kernels.dtype) for x in weights.biases or ()]
        self._chosen, self._renormalise = weights.chosen, weights.renormalise

    def __call__(self, x: Tensor) -> Tensor:
        scores = self._router(x) + self._biases[0] if self._biases else self._router(x)
        shares, experts = scores.float().softmax(1).topk(self._chosen)  # [rows, chosen]
        if self._renormalise:
            shares = shares / shares.sum(1, keepdim=True)
        counts = torch.bincount(experts.flatten(), minlength=len(self._down)).tolist()
        outputs = x.new_empty(experts.numel(), x.shape[1])
        for expert, picks in enumerate(experts.flatten().argsort(stable=True).split(counts)):
            if len(picks):
                outputs[picks] = self._run(expert, x[picks // self._chosen])
        return (outputs.unflatten(0, shares.shape) * shares[..., None]).sum(1).to(x.dtype)

    def _run(self, expert: int, x: Tensor) -> Tensor:
        gate_up, down = self._gate_up[expert], self._down[expert]
        if not self._biases:
            return down(self._activate(gate_up(x)))
        return down(self._activate(gate_up(x) + self._biases[1][expert])) + self._biases[2][expert]
