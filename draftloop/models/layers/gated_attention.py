"""Qwen3.5's attention layer: a sigmoid gates each head's output, and only a part of a head rotates.

A rotary table turns each dimension of a head's first half with its partner in the second. So the
dimensions of queries and keys are put in that order, which changes none of their products.
"""

import torch
from torch import Tensor, nn

from draftloop.kernels.rows import Rows
from draftloop.models.layers.attention import Attention
from draftloop.models.layers.block import Projection
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.layers.feed_forward import FeedForward
from draftloop.models.layers.mixture import MixtureOfExperts
from draftloop.models.layers.shape import Shape


class GatedAttention(Attention):
    """`q_proj` gives each head's query, and then its gate. The shape must have `head_norms`."""

    def __init__(self, shape: Shape, inputs: int) -> None:
        super().__init__(shape, inputs)
        self.q_proj = nn.Linear(inputs, 2 * shape.heads * shape.head_dim, shape.qkv_bias)
        self.qkv = Projection(self.q_proj, self.k_proj, self.v_proj)

    def project(self, x: Tensor) -> Tensor:
        return self.project_with_gates(x)[0]

    def project_with_gates(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """[rows, queries then keys then values], and [rows, heads head_dim]."""
        dim = self.shape.head_dim
        gated, k, v = self.qkv(x).split([part.out_features for part in self.qkv.parts], 1)
        q, gates = gated.unflatten(1, (-1, 2, dim)).unbind(2)
        q = self._paired(self.q_norm(q.reshape(-1, dim))).view(len(x), -1)
        k = self._paired(self.k_norm(k.reshape(-1, dim))).view(len(x), -1)
        return torch.cat([q, k, v], 1), gates.flatten(1)

    def _paired(self, heads: Tensor) -> Tensor:
        half = self.shape.head_dim // 2
        pairs = len(self.shape.rope_frequencies) or half
        low, high, first, second = heads.split([pairs, pairs, half - pairs, half - pairs], 1)
        return torch.cat([low, first, high, second], 1)


class GatedLayer(DecoderLayer):
    """As many pairs of dimensions rotate as the shape has `rope_frequencies`."""

    fusable = False
    self_attn: GatedAttention

    def __init__(self, shape: Shape, mlp: FeedForward | MixtureOfExperts | None = None) -> None:
        super().__init__(shape, mlp=mlp)
        self.self_attn = GatedAttention(shape, shape.hidden)

    def finish(self, attended: Tensor, x: Tensor, gates: Tensor | None = None) -> Tensor:
        if gates is None:
            _, gates = self.self_attn.project_with_gates(self.input_layernorm(x))
        return super().finish(self.kernels.gate(attended, gates), x)

    def forward(self, x: Tensor, rotations: Tensor, cache: Tensor, rows: Rows) -> Tensor:
        qkv, gates = self.self_attn.project_with_gates(self.input_layernorm(x))
        return self.finish(self.attend(qkv, rotations, cache, rows), x, gates)
