"""The Llama decoder, over flat batches and paged KV."""

from collections.abc import Collection

from torch import Tensor, nn

from draftloop.kernels.reference import Kernels
from draftloop.kernels.rows import Rows
from draftloop.models.blocks import Attention, Block, FeedForward, RMSNorm, Shape


class Layer(Block):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape)
        self.self_attn = Attention(shape, shape.hidden)
        self.post_attention_layernorm = RMSNorm(shape)
        self.mlp = FeedForward(shape.hidden, shape.intermediate)

    def forward(self, x: Tensor, rotations: Tensor, cache: Tensor, rows: Rows) -> Tensor:
        attention = self.self_attn
        qkv = attention.qkv(self.input_layernorm(x))
        x = attention.out(self.kernels.attend(qkv, rotations, cache, rows), x)
        return self.mlp(self.post_attention_layernorm(x), x)


class Llama(Block):
    """The layers between the embedding and the head."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = RMSNorm(shape)

    def pack(self, kernels: Kernels) -> None:
        super().pack(kernels)
        self.rotations = self.shape.rotations().to(kernels.device)

    def forward(
        self, x: Tensor, cache: Tensor, rows: Rows, taps: Collection[int] = ()
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Returns the last layer's output, before `norm`, and the tapped boundaries.

        Boundary b is the residual stream after b layers. All are [rows, hidden].
        """
        tapped = {0: x} if 0 in taps else {}
        for boundary, (layer, kv) in enumerate(zip(self.layers, cache, strict=True), 1):
            x = layer(x, self.rotations, kv, rows)
            if boundary in taps:
                tapped[boundary] = x
        return x, tapped
