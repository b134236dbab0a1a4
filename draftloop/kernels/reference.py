"""The decoder's operations in plain PyTorch. They run anywhere, and define what is correct."""

import math
import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from draftloop.kernels.rows import Rows


class Sizes(NamedTuple):
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int


class Matrix(Protocol):
    """A weight made ready for inference. Calling it gives `add + x @ weight.T`."""

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor: ...


class LayerWeights(NamedTuple):
    """A packed decoder layer."""

    input_norm: Tensor
    qkv: Matrix
    out: Matrix
    middle_norm: Tensor
    gate_up: Matrix
    down: Matrix
    qkv_bias: Tensor | None = None
    out_bias: Tensor | None = None
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    window: int = 0


# From rows, rotations, the layers' cache and the rows' places, to the stream after each layer.
Stack = Callable[[Tensor, Tensor, Tensor, Rows], Sequence[Tensor]]


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Half-split rotary embedding. x: [rows, heads, dim]; rotation: [rows, cos then sin]."""
    cos, sin = rotation[:, None].to(x.dtype).chunk(2, -1)
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


class Kernels:
    """The reference operations. A fast path subclasses this and overrides them."""

    name = "reference"
    exact = False  # a row's result is the same, bit for bit, whatever else is in the batch
    graphable = False
    fuses = False  # it has a `stack` of its own
    fallback: Exception | None = None  # why a fast path is not in use, if one was wanted

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of activations and KV

    @staticmethod
    def supports(sizes: Sizes) -> bool:
        return True

    @property
    def cheap_rows(self) -> int:
        """A first guess at how many rows a pass takes for little more than the cost of one."""
        return 4 if self.device.type == "cpu" else 64

    def claim_threads(self) -> None:
        """Called by the thread that is about to run a pass: thread pools are sized per caller."""

    def wait(self) -> None:
        """Until the device has done all that it was given."""
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    def zeros(self, *shape: int) -> Tensor:
        if self.device.type != "cpu":
            return torch.zeros(shape, dtype=self.dtype, device=self.device)
        # The system hands over zeroed memory on first use, so an idle KV pool costs none.
        memory = mmap.mmap(-1, math.prod(shape) * self.dtype.itemsize, flags=mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # or one token would take 2 MB in every head
            memory.madvise(mmap.MADV_NOHUGEPAGE)
        return torch.frombuffer(memory, dtype=self.dtype).view(shape)

    def pack(self, weight: Tensor) -> Matrix:
        weight = weight.to(self.device, self.dtype)

        def multiply(x: Tensor, add: Tensor | None = None) -> Tensor:
            return F.linear(x, weight) if add is None else torch.addmm(add, x, weight.T)

        return multiply

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x.float(), gain.shape, eps=eps).to(x.dtype) * gain

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate) * up

    def attend(
        self, qkv: Tensor, rotations: Tensor, cache: Tensor, rows: Rows, window: int = 0
    ) -> Tensor:
        """Rotate, store each row's key and value, and attend, over `window` positions if not 0.

        qkv: [rows, (heads + 2 kv_heads) dim]; rotations: [positions, dim];
        cache: [2, kv_heads, slots, dim]. Returns [rows, heads dim].
        """
        _, kv_heads, _, dim = cache.shape
        heads = qkv.shape[1] // dim - 2 * kv_heads
        q, k, v = qkv.unflatten(1, (-1, dim)).split([heads, kv_heads, kv_heads], 1)
        rotation = rotations[rows.positions]
        q = rotate(q, rotation)
        cache[:, :, rows.slots] = torch.stack([rotate(k, rotation), v]).transpose(1, 2)

        out = torch.empty_like(q)
        group = heads // kv_heads
        for sequence, (first, end, _) in enumerate(rows.spans):
            keys, values = cache[:, :, rows.slots_of(sequence)]
            visible = rows.visible(sequence, window)
            # Each group of query heads becomes more rows of its KV head, so KV is not repeated.
            folded = q[first:end].transpose(0, 1).reshape(kv_heads, -1, dim)
            mixed = F.scaled_dot_product_attention(folded, keys, values, visible.repeat(group, 1))
            out[first:end] = mixed.reshape(heads, -1, dim).transpose(0, 1)
        return out.flatten(1)

    def stack(self, layers: Sequence[LayerWeights], eps: float) -> Stack:
        """The first layer's rows may hold several hidden sizes, side by side, as EAGLE's do. Each
        is normed on its own, and the last is the residual stream."""

        def run(x: Tensor, rotations: Tensor, cache: Tensor, rows: Rows) -> list[Tensor]:
            streams = [x]
            for layer, kv in zip(layers, cache, strict=True):
                streams.append(self._layer(layer, eps, streams[-1], rotations, kv, rows))
            return streams[1:]

        return run

    def _layer(
        self, layer: LayerWeights, eps: float, x: Tensor, rotations: Tensor, kv: Tensor, rows: Rows
    ) -> Tensor:
        hidden, (_, kv_heads, _, dim) = len(layer.middle_norm), kv.shape
        parts = [part.contiguous() for part in x.split(hidden, 1)]
        gains = layer.input_norm.split(hidden)
        normed = [self.rms_norm(*pair, eps) for pair in zip(parts, gains, strict=True)]
        qkv = _biased(
            layer.qkv(torch.cat(normed, 1) if len(parts) > 1 else normed[0]), layer.qkv_bias
        )
        if layer.q_norm is not None and layer.k_norm is not None:
            q, k, v = qkv.tensor_split([-2 * kv_heads * dim, -kv_heads * dim], 1)
            q = self.rms_norm(q.reshape(-1, dim), layer.q_norm, eps).view(q.shape)
            k = self.rms_norm(k.reshape(-1, dim), layer.k_norm, eps).view(k.shape)
            qkv = torch.cat([q, k, v], 1)
        attended = self.attend(qkv, rotations, kv, rows, layer.window)
        x = _biased(layer.out(attended, parts[-1]), layer.out_bias)
        gate_up = _biased(
            layer.gate_up(self.rms_norm(x, layer.middle_norm, eps)), layer.gate_up_bias
        )
        return _biased(layer.down(self.swiglu(gate_up), x), layer.down_bias)


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x.add_(bias)
