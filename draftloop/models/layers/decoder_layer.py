"""The decoder layer's arithmetic, for the target, the drafters and training."""

import logging
from typing import Any, cast

import torch
from torch import Tensor

from draftloop.kernels.choose import probe_rows, relative_error, rounding
from draftloop.kernels.reference import Kernels, LayerWeights, Matrix, Stack
from draftloop.kernels.rows import PAGE_SIZE, Rows
from draftloop.models.layers.attention import Attention
from draftloop.models.layers.block import Block
from draftloop.models.layers.feed_forward import FeedForward
from draftloop.models.layers.mixture import MixtureOfExperts
from draftloop.models.layers.norm import RMSNorm
from draftloop.models.layers.shape import Rotary, Shape

log = logging.getLogger(__name__)


class DecoderLayer(Block):
    """`project`, attention, then `finish`. Training puts its own attention between the two."""

    fusable = True  # False in a layer whose arithmetic `weights` cannot describe
    stack: Stack | None = None  # the fused fast path, if the kernels have one and it agrees

    def __init__(
        self,
        shape: Shape,
        window: int = 0,
        rotary: Rotary | None = None,
        mlp: FeedForward | MixtureOfExperts | None = None,
        branch_scale: float = 1.0,  # on what attention and the MLP add to the residual stream
    ) -> None:
        super().__init__()
        self.window, self.rotary, self.branch_scale = window, rotary or shape.rotary, branch_scale
        self.input_layernorm = RMSNorm(shape)
        self.self_attn = Attention(shape, shape.hidden)
        self.post_attention_layernorm = RMSNorm(shape)
        self.mlp: Any = mlp or FeedForward(shape.hidden, shape.intermediate, shape.mlp_bias)

    def project(self, x: Tensor) -> Tensor:
        return self.self_attn.project(self.input_layernorm(x))

    def finish(self, attended: Tensor, x: Tensor) -> Tensor:
        if self.branch_scale != 1:
            x = x + self.branch_scale * self.self_attn.out(attended)
            return x + self.branch_scale * self.mlp(self.post_attention_layernorm(x))
        x = self.self_attn.out(attended, x)
        return self.mlp(self.post_attention_layernorm(x), x)

    def forward(self, x: Tensor, rotations: Tensor, cache: Tensor, rows: Rows) -> Tensor:
        """`rotations` and `cache` are this layer's own, as `Kernels.attend` describes them."""
        if self.stack is not None:
            return self.stack(x, rotations, cache[None], rows)[0]
        return self.finish(self.attend(self.project(x), rotations, cache, rows), x)

    def attend(self, qkv: Tensor, rotations: Tensor, cache: Tensor, rows: Rows) -> Tensor:
        return self.kernels.attend(qkv, rotations, cache, rows, self.window)

    def pack(self, kernels: Kernels) -> None:
        super().pack(kernels)
        if not (kernels.stack and self.fusable and kernels.fuses(self.weights())):
            return
        kind = (
            type(self),
            repr(self.self_attn.shape),
            self.window,
            self.mlp.sizes,
            self.branch_scale,
        )
        try:
            stack = kernels.stack([self.weights()], self.input_layernorm.eps)
            if kind not in kernels.checked_layers:
                self._compare(stack)
                kernels.checked_layers.add(kind)
            self.stack = stack
        except Exception as error:  # a failed compilation, a wrong result
            kernels.stack, kernels.fallback = None, error.with_traceback(None)
            log.warning("Fused layers are off: %s", error)

    def _compare(self, stack: Stack) -> None:
        """Raise unless `stack` gives what `forward` gives. This also compiles it."""
        rows, shape = probe_rows(self.kernels.device), self.self_attn.shape
        size = len(rows.slots), self.self_attn.q_proj.in_features
        x = torch.randn(size, generator=torch.Generator().manual_seed(0))
        x = x.to(self.kernels.device, self.kernels.dtype)
        rotations = self.rotary.table(len(x)).to(x.device)
        cache = self.kernels.zeros(2, 2, shape.kv_heads, 4 * PAGE_SIZE, shape.head_dim)
        expected, [found] = self(x, rotations, cache[0], rows), stack(x, rotations, cache[1:], rows)
        error = relative_error(found, expected)
        # A drafter with broken weights says nothing about the kernels.
        if expected.norm().isfinite() and not error <= rounding(x.dtype):
            raise ValueError(f"they differ from {type(self).__name__} by {error:.2%}")

    def weights(self) -> LayerWeights:
        """The packed weights, for the fused fast path."""
        attention, norms = self.self_attn, self.self_attn.shape.head_norms
        qkv, out = cast(Matrix, attention.qkv.packed), cast(Matrix, attention.out.packed)
        before, middle = self.input_layernorm.weight, self.post_attention_layernorm.weight
        weights = LayerWeights(before, qkv, out, middle)._replace(
            qkv_bias=attention.qkv.bias,
            out_bias=attention.out.bias,
            q_norm=attention.q_norm.weight if norms else None,
            k_norm=attention.k_norm.weight if norms else None,
            window=self.window,
            branch_scale=self.branch_scale,
        )
        if isinstance(self.mlp, MixtureOfExperts):
            return weights._replace(experts=self.mlp.packed)
        gate_up, down = self.mlp.gate_up, self.mlp.down
        return weights._replace(
            gate_up=gate_up.packed,
            down=down.packed,
            gate_up_bias=gate_up.bias,
            down_bias=down.bias,
            gelu=self.mlp.gelu,
        )
