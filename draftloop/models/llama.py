"""The decoder of Llama, Mistral and Qwen, over flat batches and paged KV."""

from typing import cast

import torch
from torch import Tensor, nn

from draftloop.kernels.reference import Kernels, LayerWeights, Matrix, Stack
from draftloop.kernels.rows import Rows
from draftloop.models.blocks import Attention, Block, FeedForward, RMSNorm, Shape

EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


class Layer(Block):
    stack: Stack | None = None  # once it is packed

    def __init__(self, shape: Shape, window: int = 0) -> None:
        super().__init__()
        self.window = window
        self.input_layernorm = RMSNorm(shape)
        self.self_attn = Attention(shape, shape.hidden)
        self.post_attention_layernorm = RMSNorm(shape)
        self.mlp = FeedForward(shape.hidden, shape.intermediate, shape.mlp_bias)

    def project(self, x: Tensor) -> Tensor:
        return self.self_attn.project(self.input_layernorm(x))

    def finish(self, attended: Tensor, x: Tensor) -> Tensor:
        x = self.self_attn.out(attended, x)
        return self.mlp(self.post_attention_layernorm(x), x)

    def pack(self, kernels: Kernels) -> None:
        super().pack(kernels)
        self.stack = kernels.stack([self.weights()], self.input_layernorm.eps)

    def weights(self) -> LayerWeights:
        attention, norms = self.self_attn, self.self_attn.shape.head_norms
        projections = attention.qkv, attention.out, self.mlp.gate_up, self.mlp.down
        qkv, out, gate_up, down = (cast(Matrix, projection.packed) for projection in projections)
        before, middle = self.input_layernorm.weight, self.post_attention_layernorm.weight
        return LayerWeights(before, qkv, out, middle, gate_up, down)._replace(
            qkv_bias=attention.qkv.bias,
            out_bias=attention.out.bias,
            gate_up_bias=self.mlp.gate_up.bias,
            down_bias=self.mlp.down.bias,
            q_norm=attention.q_norm.weight if norms else None,
            k_norm=attention.k_norm.weight if norms else None,
            window=self.window,
        )

    def forward(self, x: Tensor, rotations: Tensor, cache: Tensor, rows: Rows) -> Tensor:
        if self.stack is not None:
            return self.stack(x, rotations, cache[None], rows)[0]
        attended = self.kernels.attend(self.project(x), rotations, cache, rows, self.window)
        return self.finish(attended, x)


class Llama(Block):
    """The layers between the embedding and the head."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.layers = nn.ModuleList(Layer(shape, window) for window in shape.windows)
        self.norm = RMSNorm(shape)

    def pack(self, kernels: Kernels) -> None:
        super().pack(kernels)
        self.rotations = self.shape.rotations().to(kernels.device)
        weights = [cast(Layer, layer).weights() for layer in self.layers]
        self._stack = kernels.stack(weights, self.shape.norm_eps)

    def forward(self, x: Tensor, cache: Tensor, rows: Rows) -> list[Tensor]:
        """Every boundary, each [rows, hidden]. Boundary b is the residual stream after b layers."""
        return [x, *self._stack(x, self.rotations, cache, rows)]


def tensor_sizes(shape: Shape) -> dict[str, tuple[int, ...]]:
    """What a checkpoint of this shape holds."""
    with torch.device("meta"):
        layers = Llama(shape).state_dict(prefix="model.")
    table = (shape.vocab, shape.hidden)
    return {name: tuple(x.shape) for name, x in layers.items()} | {EMBEDDING: table, HEAD: table}
