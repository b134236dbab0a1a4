"""A decoder's sizes and rotary embedding. Drafters' checkpoints store a `Shape` by field name."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftloop.kernels.reference import Sizes


class Rotary(NamedTuple):
    """What determines a rotary table. Layers with equal settings share one table."""

    head_dim: int
    theta: float
    frequencies: tuple[float, ...] = ()  # in place of theta's, if they are scaled, or are too few
    gain: float = 1.0

    def table(self, positions: int) -> Tensor:
        """[positions, head_dim]: each position's cosines, then its sines.

        Pairs of dimensions that have no frequency stay as they are.
        """
        steps = torch.arange(0, self.head_dim, 2, dtype=torch.float32) / self.head_dim
        scaled = self.frequencies
        frequencies = torch.tensor(scaled) if scaled else 1.0 / self.theta**steps
        angles = torch.outer(torch.arange(positions).float(), frequencies)
        rest = 0, self.head_dim // 2 - len(frequencies)
        cosines = F.pad(angles.cos() * self.gain, rest, value=1)
        return torch.cat([cosines, F.pad(angles.sin() * self.gain, rest)], -1)

    def with_attention_scale(self, scale: float) -> "Rotary":
        """Attention divides by the root of `head_dim`. A gain on queries and keys changes that."""
        return self._replace(gain=self.gain * (scale * self.head_dim**0.5) ** 0.5)


@dataclass(frozen=True)
class Shape:
    vocab: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    windows: tuple[int, ...]  # per layer: how many positions a row sees, or 0 for all
    norm_eps: float = 1e-5
    rope_theta: float = 1e4
    rope_frequencies: tuple[float, ...] = ()  # if they are scaled
    rope_gain: float = 1.0
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # on each query and key, before it is rotated

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.hidden, self.intermediate, self.heads, self.kv_heads, self.head_dim)

    @property
    def layer_weights(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return self.hidden * (attention + 3 * self.intermediate)

    def plain(self, layers: int, intermediate: int) -> "Shape":
        """This shape with a drafter's layers, which have no biases, head norms or windows."""
        bare = replace(self, qkv_bias=False, out_bias=False, mlp_bias=False, head_norms=False)
        return replace(bare, layers=layers, intermediate=intermediate, windows=(0,) * layers)

    @property
    def rotary(self) -> Rotary:
        return Rotary(self.head_dim, self.rope_theta, tuple(self.rope_frequencies), self.rope_gain)
