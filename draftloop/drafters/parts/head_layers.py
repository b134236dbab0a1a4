"""The layers of draft heads. They attend to no text, so they need no draft KV cache."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftloop.models.layers.block import Block, Projection
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.layers.feed_forward import FeedForward
from draftloop.models.layers.norm import RMSNorm
from draftloop.models.layers.shape import Shape


class Residual(Block):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.linear = nn.Linear(hidden, hidden)
        self.product = Projection(self.linear)

    def forward(self, x: Tensor) -> Tensor:
        return x + F.silu(self.product(x))


class TokenMlp(Block):
    """An MLP over a feature and the embeddings of a fixed number of tokens."""

    def __init__(self, shape: Shape, tokens: int) -> None:
        super().__init__()
        self.token_norm = RMSNorm(shape)
        self.join_proj = nn.Linear((1 + tokens) * shape.hidden, shape.hidden, bias=False)
        self.join = Projection(self.join_proj)
        self.mlp_norm = RMSNorm(shape)
        self.mlp = FeedForward(shape.hidden, shape.intermediate)

    def forward(self, features: Tensor, embeddings: Tensor) -> Tensor:
        """features: [rows, hidden]; embeddings: [rows * tokens, hidden]."""
        width = self.join_proj.in_features - features.shape[1]
        x = self.join(torch.cat([features, self.token_norm(embeddings).view(-1, width)], 1))
        return self.mlp(self.mlp_norm(x), x)


class ShortRangeEncoder(Block):
    """An MLP over the embeddings of a few consecutive tokens."""

    def __init__(self, shape: Shape, tokens: int) -> None:
        super().__init__()
        self.token_norm = RMSNorm(shape)
        self.join_proj = nn.Linear(tokens * shape.hidden, shape.hidden, bias=False)
        self.join = Projection(self.join_proj)
        self.mlp = FeedForward(shape.hidden, shape.intermediate)

    def forward(self, embeddings: Tensor) -> Tensor:
        """[rows * tokens, hidden] to [rows, hidden]."""
        x = self.join(self.token_norm(embeddings).view(-1, self.join_proj.in_features))
        return self.mlp(x, x)


class AttentionAmongHeads(DecoderLayer):
    """A transformer layer in which each draft head of a row attends to all of that row's heads."""

    fusable = False

    def mix(self, x: Tensor) -> Tensor:
        """x: [rows, draft heads, hidden]."""
        shape, flat = self.self_attn.shape, x.flatten(0, 1)
        qkv = self.project(flat).view(*x.shape[:2], -1, shape.head_dim).transpose(1, 2)
        queries, keys, values = qkv.split([shape.heads, shape.kv_heads, shape.kv_heads], 1)
        # Each group of query heads becomes more queries of its KV head, so KV is not repeated.
        folded = queries.reshape(len(x), shape.kv_heads, -1, shape.head_dim)
        scores = (folded * shape.head_dim**-0.5) @ keys.mT
        mixed = (scores.softmax(3) @ values).view(queries.shape).transpose(1, 2)
        return self.finish(mixed.reshape(len(flat), -1), flat).view(x.shape)
