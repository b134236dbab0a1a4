"""A mixture of experts in plain PyTorch, which defines what is correct."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from draftloop.kernels.quantized import Weight

if TYPE_CHECKING:
    from draftloop.kernels.reference import Kernels


class ExpertWeights(NamedTuple):
    """Gated MLPs, and the router that gives each row to those with the highest softmax shares."""

    router: Weight  # [experts, hidden]
    gate_up: Sequence[Weight]  # each [2 intermediate, hidden]
    down: Sequence[Weight]  # each [hidden, intermediate]
    chosen: int  # how many experts a row goes to
    renormalise: bool  # whether the chosen experts' shares are scaled to add up to 1


class Experts(Protocol):
    """A mixture made ready for inference. Calling it gives each row's weighted sum of experts."""

    def __call__(self, x: Tensor) -> Tensor: ...


class LoopedExperts:
    """Groups the rows by expert, and runs each expert that has any once, with `kernels`."""

    exact = graphable = False  # as in `Kernels`

    def __init__(self, kernels: "Kernels", weights: ExpertWeights) -> None:
        self._swiglu, self._router = kernels.swiglu, kernels.pack_any(weights.router)
        self._gate_up = [kernels.pack_any(weight) for weight in weights.gate_up]
        self._down = [kernels.pack_any(weight) for weight in weights.down]
        self._chosen, self._renormalise = weights.chosen, weights.renormalise

    def __call__(self, x: Tensor) -> Tensor:
        shares, experts = self._router(x).float().softmax(1).topk(self._chosen)  # [rows, chosen]
        if self._renormalise:
            shares = shares / shares.sum(1, keepdim=True)
        counts = torch.bincount(experts.flatten(), minlength=len(self._down)).tolist()
        groups = experts.flatten().argsort(stable=True).split(counts)
        outputs = x.new_empty(experts.numel(), x.shape[1])
        for picks, gate_up, down in zip(groups, self._gate_up, self._down, strict=True):
            if len(picks):
                outputs[picks] = down(self._swiglu(gate_up(x[picks // self._chosen])))
        return (outputs.unflatten(0, shares.shape) * shares[..., None]).sum(1).to(x.dtype)
