"""The native decoder: a model's layers between its embedding and its head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from draftloop.kernels.reference import Kernels, Stack
from draftloop.kernels.rows import Rows
from draftloop.models.layers.block import Block
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.layers.norm import RMSNorm
from draftloop.models.layers.shape import Shape

EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


class Decoder(Block):
    stack: Stack | None = None  # every layer in one call, if all are fused and share a rotary table

    def __init__(self, shape: Shape, layers: Sequence[DecoderLayer]) -> None:
        super().__init__()
        self.shape, self._layers = shape, layers
        self.layers = nn.ModuleList(layers)
        self.norm = RMSNorm(shape)

    def pack(self, kernels: Kernels) -> None:
        super().pack(kernels)
        rotaries = [layer.rotary for layer in self._layers]
        tables = {x: x.table(self.shape.context).to(kernels.device) for x in set(rotaries)}
        self.rotations = [tables[rotary] for rotary in rotaries]
        # A stack also has one epsilon and one set of sizes.
        kinds = {(x.rotary, x.self_attn.shape, x.mlp.down_proj.in_features) for x in self._layers}
        if kernels.stack and len(kinds) == 1 and all(layer.stack for layer in self._layers):
            weights = [layer.weights() for layer in self._layers]
            self.stack = kernels.stack(weights, self._layers[0].input_layernorm.eps)

    def forward(self, x: Tensor, cache: Tensor, rows: Rows) -> list[Tensor]:
        """The hidden states at every boundary, each [rows, hidden]. Boundary b follows b layers."""
        if self.stack is not None:
            return [x, *self.stack(x, self.rotations[0], cache, rows)]
        boundaries = [x]
        for layer, rotations, kv in zip(self._layers, self.rotations, cache, strict=True):
            boundaries.append(layer(boundaries[-1], rotations, kv, rows))
        return boundaries


def tensor_sizes(shape: Shape, layers: Sequence[DecoderLayer] = ()) -> dict[str, tuple[int, ...]]:
    """The size of each tensor in a checkpoint. Without `layers`, it has standard ones."""
    with torch.device("meta"):
        layers = layers or [DecoderLayer(shape) for _ in range(shape.layers)]
        named = Decoder(shape, layers).state_dict(prefix="model.")
    table = (shape.vocab, shape.hidden)
    return {name: tuple(x.shape) for name, x in named.items()} | {EMBEDDING: table, HEAD: table}
