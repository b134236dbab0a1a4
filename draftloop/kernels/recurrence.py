"""The recurrence of gated delta layers and Mamba-2 in plain PyTorch, which defines what is correct.

Both run a short causal convolution, and then update each head's state, a [key, value] matrix:
it decays, the key writes a value into it, and the query reads it. A draft tree is verified in the
same pass, as in STree (Wu et al., 2025). That sums over a node's ancestors in closed form. We walk
the tree depth first instead, so that a node's arithmetic is that of the same token in plain text.
"""

from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

ROW, LEVEL, STATE, FRESH, SNAPSHOT = range(5)  # the columns of `Scan.steps`
NORM_EPS = 1e-6  # of the delta rule's queries and keys


class RecurrentSizes(NamedTuple):
    heads: int
    groups: int  # of heads that share a query and a key
    key_dim: int
    value_dim: int
    kernel: int  # the convolution's width

    @property
    def channels(self) -> int:
        return 2 * self.groups * self.key_dim + self.values

    @property
    def values(self) -> int:
        return self.heads * self.value_dim

    @property
    def state_size(self) -> int:
        """How many floats a sequence keeps: the convolution's last inputs, and the matrices."""
        return (self.kernel - 1) * self.channels + self.values * self.key_dim


class RecurrenceWeights(NamedTuple):
    """A row's inputs are its channels, each head's time step and, with `delta`, its strength."""

    sizes: RecurrentSizes
    delta: bool  # a write replaces what the key held, queries and keys have unit length
    convolution: Tensor  # [channels, kernel]
    bias: Tensor  # [channels]
    rates: Tensor  # [heads] of decay, per unit of time
    step_bias: Tensor  # [heads]
    skip: Tensor  # [heads] how much of a row's own value is added to its output
    step_limits: tuple[float, float] = (0.0, float("inf"))

    @property
    def starts(self) -> tuple[int, int, int]:
        """The first channel of the queries, the keys and the values."""
        keys, values = self.sizes.groups * self.sizes.key_dim, self.sizes.values
        return (0, keys, 2 * keys) if self.delta else (values + keys, values, 0)


class Scan(NamedTuple):
    """The order of a pass's rows: each sequence's text, and then its tree, depth first.

    A step names its row, its level, and the state of its sequence. Text has level 0, and updates
    that state, from zero if it is fresh. It then copies the state to the snapshot, unless that is
    -1. A node continues the last step of the level above, and leaves the state alone.
    """

    starts: np.ndarray  # [sequences + 1] each one's first step
    steps: np.ndarray  # [rows, 5]

    @classmethod
    def of(cls, steps: np.ndarray) -> "Scan":
        firsts = np.flatnonzero(np.diff(steps[:, STATE], prepend=-1))
        return cls(np.append(firsts, len(steps)), np.ascontiguousarray(steps))


class Recurrence(Protocol):
    """One layer's, ready for inference. Only it knows the order of the floats in its `states`."""

    def __call__(self, inputs: Tensor, states: Tensor, scan: Scan) -> Tensor:
        """[rows, heads value_dim]. states: [states, state_size], in float32."""


class LoopedRecurrence:
    """Takes one row at a time."""

    exact = graphable = False  # as in `Kernels`

    def __init__(self, weights: RecurrenceWeights, device: torch.device) -> None:
        fields = (x.to(device, torch.float32) if isinstance(x, Tensor) else x for x in weights)
        self._weights = RecurrenceWeights._make(fields)

    def __call__(self, inputs: Tensor, states: Tensor, scan: Scan) -> Tensor:
        sizes = self._weights.sizes
        out, path = inputs.new_empty(len(inputs), sizes.values), list[Tensor]()
        for row, level, own, fresh, snapshot in scan.steps.tolist():
            if fresh:
                states[own] = 0
            before = path[level - 2] if level > 1 else states[own]
            out[row], after = self._step(inputs[row].float(), before)
            if level:
                path[level - 1 :] = [after]
                continue
            states[own] = after
            if snapshot >= 0:
                states[snapshot] = after
        return out

    def _step(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One row's output, and the state after it."""
        weights, (heads, groups, key_dim, value_dim, kernel) = self._weights, self._weights.sizes
        channels, remembered = weights.sizes.channels, (kernel - 1) * weights.sizes.channels
        recent = torch.cat([state[:remembered], inputs[:channels]]).view(kernel, channels)
        mixed = F.silu((recent * weights.convolution.T).sum(0) + weights.bias)
        query, key = (
            mixed[at : at + groups * key_dim].view(groups, -1).repeat_interleave(heads // groups, 0)
            for at in weights.starts[:2]
        )
        value = mixed[weights.starts[2] :][: heads * value_dim].view(heads, value_dim)
        step = F.softplus(inputs[channels : channels + heads] + weights.step_bias)
        step = step.clamp(*weights.step_limits)
        matrix = state[remembered:].view(heads, key_dim, value_dim)
        matrix = matrix * (-weights.rates * step).exp()[:, None, None]
        written = step[:, None] * value
        if weights.delta:
            query, key = (x * (x.square().sum(1, True) + NORM_EPS).rsqrt() for x in (query, key))
            query, strength = query / key_dim**0.5, inputs[channels + heads :, None].sigmoid()
            written = strength * (value - (key[..., None] * matrix).sum(1))
        matrix = matrix + key[..., None] * written[:, None]
        out = (query[..., None] * matrix).sum(1) + weights.skip[:, None] * value
        return out.flatten(), torch.cat([recent[1:].flatten(), matrix.flatten()])
