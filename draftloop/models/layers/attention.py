"""The projections on either side of attention. The caller decides what a row may attend to."""

import torch
from torch import Tensor, nn

from draftloop.models.layers.block import Block, Projection
from draftloop.models.layers.norm import RMSNorm
from draftloop.models.layers.shape import Shape


class Attention(Block):
    def __init__(self, shape: Shape, inputs: int) -> None:
        super().__init__()
        self.shape = shape
        self.q_proj = nn.Linear(inputs, shape.heads * shape.head_dim, shape.qkv_bias)
        self.k_proj = nn.Linear(inputs, shape.kv_heads * shape.head_dim, shape.qkv_bias)
        self.v_proj = nn.Linear(inputs, shape.kv_heads * shape.head_dim, shape.qkv_bias)
        self.o_proj = nn.Linear(shape.heads * shape.head_dim, shape.hidden, shape.out_bias)
        if shape.head_norms:
            self.q_norm = RMSNorm(shape, shape.head_dim)
            self.k_norm = RMSNorm(shape, shape.head_dim)
        self.qkv = Projection(self.q_proj, self.k_proj, self.v_proj)
        self.out = Projection(self.o_proj)

    def project(self, x: Tensor) -> Tensor:
        """[rows, queries then keys then values]."""
        qkv, dim = self.qkv(x), self.shape.head_dim
        if not self.shape.head_norms:
            return qkv
        q, k, v = qkv.split([part.out_features for part in self.qkv.parts], 1)
        q = self.q_norm(q.reshape(-1, dim)).view(q.shape)
        k = self.k_norm(k.reshape(-1, dim)).view(k.shape)
        return torch.cat([q, k, v], 1)
