"""One-sided Shampoo (Gupta et al., 2018), for weight matrices.

A model's hidden states are strongly correlated, so AdamW learns their weak directions slowly.
Whitening each gradient along the layer's inputs fixes that, as Muon does. PyTorch's Muon
orthogonalises in bfloat16 at every step, which costs a CPU as much as the step itself. Here the
whitening matrix is kept, and refreshed now and then.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from draftloop.drafters.parts.cpu_bfloat16 import cpu_bfloat16
from draftloop.train.precision import mixed_precision

_MOMENTUM, _DECAY = 0.9, 0.9
_DAMPING = 0.1  # of the mean eigenvalue
_SAMPLE_STEPS, _REFRESH_STEPS = 4, 64  # between updates of the covariance, and of its root
_EARLY_REFRESHES = 0, 1, 2, 6, 16, 32  # gradients change fastest at the start
_LARGEST_BLOCK = 1024
_UPDATE_RMS = 0.2  # about AdamW's, so that learning rates carry over
_ROOT_ERROR = 1e-4


class Shampoo(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], lr: float, hidden: int) -> None:
        super().__init__(matrices, {"lr": lr})
        self._hidden = hidden

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                update = self._direction(self._blocks(weight.grad), self.state[weight])
                size = (update.norm() / update.numel() ** 0.5).clamp(min=1e-12)
                self._blocks(weight).addcdiv_(update, size, value=-group["lr"] * _UPDATE_RMS)

    def _blocks(self, matrix: Tensor) -> Tensor:
        """[out, in] as a view [blocks, block, out]. Joined inputs get a block each."""
        block = math.gcd(matrix.shape[1], self._hidden)
        while block > _LARGEST_BLOCK and block % 2 == 0:
            block //= 2
        return matrix.unflatten(1, (-1, block)).permute(1, 2, 0)

    def _direction(self, gradient: Tensor, state: dict[str, Tensor]) -> Tensor:
        if not state:
            blocks, size, _ = gradient.shape
            state["step"] = torch.zeros(())
            state["momentum"] = torch.zeros_like(gradient)
            state["covariance"] = gradient.new_zeros(blocks, size, size)
        state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
        step = int(state["step"])
        if step < _REFRESH_STEPS // 4 or step % _SAMPLE_STEPS == 0:
            # `root_by_products` could not bear the negative eigenvalues that rounding may leave.
            rounded = cpu_bfloat16(gradient.device, self._hidden)
            sampled = gradient.mT.to(torch.bfloat16 if rounded else gradient.dtype).contiguous()
            state["covariance"].mul_(_DECAY).add_(sampled.mT @ sampled)
        if step in _EARLY_REFRESHES or step % _REFRESH_STEPS == 0:
            root = root_by_eigenvectors if gradient.is_cpu else root_by_products
            state["whitening"] = root(state["covariance"])
        state["step"] += 1
        ahead = state["momentum"].lerp(gradient, 1 - _MOMENTUM)
        with mixed_precision(gradient.device, self._hidden):
            # Transposed, so that its rows lie as the weight's do.
            return (ahead.mT @ state["whitening"]).mT.float()


def root_by_eigenvectors(covariance: Tensor) -> Tensor:
    """The inverse square root of each damped block."""
    # The trainer learns of a divergence one step late, and `eigh` must not fail before it does.
    values, vectors = torch.linalg.eigh(covariance.nan_to_num(0, 0, 0))
    values = values.clamp(min=0)
    values += _DAMPING * values.mean(-1, keepdim=True) + 1e-30
    return (vectors * values.rsqrt()[:, None]) @ vectors.mT


def root_by_products(covariance: Tensor) -> Tensor:
    """The same root for a GPU, where `eigh` is slow and makes the host wait.

    This is the coupled Newton-Schulz iteration, scaled as in Chen and Chow (2014). The damping
    bounds the eigenvalues from below, so the number of iterations is known in advance.
    """
    size = covariance.shape[1]
    identity = torch.eye(size, device=covariance.device).expand_as(covariance)
    trace = covariance.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-30
    root = (covariance / trace + _DAMPING / size * identity) / (1 + _DAMPING)
    inverse, least = identity, math.sqrt(_DAMPING / size / (1 + _DAMPING))
    while least < 1 - _ROOT_ERROR:  # `least` bounds the roots of the product's eigenvalues
        gain = math.sqrt(3 / (1 + least + least**2))
        factor = torch.baddbmm(identity, inverse, root, beta=1.5 * gain, alpha=-0.5 * gain**3)
        root, inverse = root @ factor, factor @ inverse
        least = 1.5 * gain * least - 0.5 * (gain * least) ** 3
    return inverse * (trace * (1 + _DAMPING)).rsqrt()
