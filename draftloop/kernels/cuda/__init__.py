"""The CUDA path: Triton kernels in the checkpoint's own type, exact unless cuBLAS is asked for."""

import logging
from enum import StrEnum
from functools import partial
from typing import Self

import torch
from torch import Tensor

from draftloop.kernels.cuda import attention, move, pointwise, sampler, scores
from draftloop.kernels.cuda.plan import Plan
from draftloop.kernels.cuda.product import ExactMatrix
from draftloop.kernels.cuda.stack import FusedStack
from draftloop.kernels.reference import Kernels, Matrix
from draftloop.kernels.rows import Rows
from draftloop.kernels.sampling import Drawn, SampledRows, Samplers, Scores

log = logging.getLogger(__name__)


class Part(StrEnum):
    """The kernels that can be switched off one by one."""

    NORM = "norm"
    ACTIVATION = "activation"
    PRODUCT = "matrix product"
    ATTENTION = "attention"
    STACK = "fused layer"
    MOVE = "KV move"
    SAMPLE = "sampling"
    SCORE = "logprobs"


# What the reference operations lack, when they stand in for these.
_EXACTNESS = {Part.NORM, Part.PRODUCT, Part.ATTENTION, Part.SAMPLE, Part.SCORE}
_GRAPHS = {Part.ATTENTION, Part.MOVE, Part.SAMPLE, Part.SCORE}
FUSED = {Part.NORM, Part.ACTIVATION, Part.ATTENTION, Part.STACK}  # a stack needs all of these


class CudaKernels(Kernels):
    """Every launch depends on shapes alone, and none reads back, so a step can be a CUDA graph.

    A new instance is neither tuned nor checked: `startup.prepare` does both.
    """

    name = "cuda"
    graphable = True

    def __init__(self, device: torch.device, dtype: torch.dtype, exact: bool = True) -> None:
        super().__init__(device, dtype)
        self.exact, self.plan = exact, Plan()
        self.parts = set(Part) if exact else set(Part) - {Part.PRODUCT}  # those that are in use
        self.stack = partial(FusedStack, self)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Copies of a model share its kernels."""
        return self

    def switch_off(self, part: Part, error: str) -> None:
        """Use the reference in place of one kernel. Matrices already packed keep theirs."""
        reason = f"the CUDA {part} kernel is off: {error}"
        self.parts.discard(part)
        self.fallback = self.fallback or RuntimeError(reason)
        losses = ""
        if part in FUSED:
            self.stack = None
        if part in _EXACTNESS and self.exact:
            self.exact, self.inexact_because = False, reason
            losses += " Output may now change with the batch and with speculation."
        if part in _GRAPHS and self.graphable:
            self.graphable = False
            losses += " CUDA graphs are off too."
        log.warning("The CUDA %s kernel is off: %s.%s", part, error, losses)

    def pack(self, weight: Tensor) -> Matrix:
        if Part.PRODUCT not in self.parts:
            return super().pack(weight)
        return ExactMatrix(weight.to(self.device, self.dtype).contiguous(), self.plan)

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        if Part.NORM not in self.parts:
            return super().rms_norm(x, gain, eps)
        return pointwise.rms_norm(x, gain, eps, self.plan.early)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        if Part.ACTIVATION not in self.parts:
            return super().swiglu(gate_up)
        return pointwise.swiglu(gate_up, self.plan.early)

    def attend(
        self, qkv: Tensor, rotations: Tensor, cache: Tensor, rows: Rows, window: int = 0
    ) -> Tensor:
        if Part.ATTENTION not in self.parts:
            return super().attend(qkv, rotations, cache, rows, window)
        return attention.attend(qkv, rotations, cache, rows, window, self.plan)

    def move(self, cache: Tensor, sources: Tensor, destinations: Tensor) -> None:
        (move.move if Part.MOVE in self.parts else super().move)(cache, sources, destinations)

    def sample(self, logits: Tensor, samplers: Samplers, rows: SampledRows) -> Drawn:
        if Part.SAMPLE not in self.parts:
            return super().sample(logits, samplers, rows)
        return sampler.sample(logits, samplers, rows)

    def score(self, logits: Tensor, tokens: Tensor) -> Scores:
        if Part.SCORE not in self.parts:
            return super().score(logits, tokens)
        return scores.score(logits, tokens)
