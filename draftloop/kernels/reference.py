"""The decoder's operations in plain PyTorch. They run anywhere, and define what is correct."""

import math
import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from draftloop.kernels import sampling
from draftloop.kernels.experts import Experts, ExpertWeights, LoopedExperts
from draftloop.kernels.quantized import Quantized, Weight, WideningMatrix
from draftloop.kernels.recurrence import LoopedRecurrence, Recurrence, RecurrenceWeights
from draftloop.kernels.rows import Rows
from draftloop.kernels.sampling import Drawn, SampledRows, Samplers, Scores


class Sizes(NamedTuple):
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int


class Matrix(Protocol):
    """A weight made ready for inference. Calling it gives `add + x @ weight.T`."""

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor: ...


class PlainMatrix:
    """A matrix that keeps its weight as [outputs, inputs], so another can be copied over it."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        return F.linear(x, self.weight) if add is None else torch.addmm(add, x, self.weight.T)


class LayerWeights(NamedTuple):
    """A packed decoder layer, for a fused stack. The first layer's rows may hold several hidden
    sizes side by side, as EAGLE's do. Each is normed on its own, and the last is the residual."""

    input_norm: Tensor
    qkv: Matrix
    out: Matrix
    middle_norm: Tensor
    gate_up: Matrix | None = None  # this and `down`, or else `experts`
    down: Matrix | None = None
    qkv_bias: Tensor | None = None
    out_bias: Tensor | None = None
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    window: int = 0
    experts: Experts | None = None
    branch_scale: float = 1.0  # on what attention and the MLP add to the residual stream
    out_norm: Tensor | None = None  # with `down_norm`: gains of norms on what those two add
    down_norm: Tensor | None = None
    sinks: Tensor | None = None  # as in `attend_with_sinks`
    gelu: bool = False  # whether the MLP has `geglu` in place of `swiglu`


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
    inexact_because: str | None = None  # if exactness was wanted, and a check lost it
    graphable = False  # no operation reads the device from the host
    # Fuses whole layers, given their norms' epsilon. It is optional: `DecoderLayer` is the model.
    stack: Callable[[Sequence[LayerWeights], float], Stack] | None = None
    fallback: Exception | None = None  # why a fast path is not in use, if one was wanted

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of activations and KV
        self.checked_layers: set[object] = set()  # the kinds of layer that `stack` agreed with

    @staticmethod
    def supports(sizes: Sizes) -> bool:
        return True

    @property
    def cheap_rows(self) -> int:
        """Roughly how many rows a forward pass takes for little more than the cost of one."""
        return 4 if self.device.type == "cpu" else 128

    def claim_threads(self) -> None:
        """Size the calling thread's own thread pool, before it runs a forward pass."""

    def claim_one_thread(self) -> None:
        """Likewise for a thread that works beside the engine's, and must leave it its cores."""

    def wait(self) -> None:
        """Block until the device has done all that it was given."""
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

    def for_drafter(self) -> "Kernels":
        """Kernels that may round a drafter's weights further, which cannot change the output."""
        return self

    def pack(self, weight: Tensor) -> Matrix:
        return PlainMatrix(weight.to(self.device, self.dtype))

    def pack_quantized(self, weight: Quantized) -> Matrix:
        return WideningMatrix(weight, self.device)

    def pack_any(self, weight: Weight) -> Matrix:
        return self.pack_quantized(weight) if isinstance(weight, Quantized) else self.pack(weight)

    def pack_experts(self, weights: ExpertWeights) -> Experts:
        return LoopedExperts(self, weights)

    def pack_recurrence(self, weights: RecurrenceWeights) -> Recurrence:
        return LoopedRecurrence(weights, self.device)

    def fuses(self, layer: LayerWeights) -> bool:
        """Whether `stack` has this layer's arithmetic. Every stack has that of Llama and Qwen."""
        quantized = any(isinstance(part, WideningMatrix) for part in layer)
        unusual = layer.experts or layer.branch_scale != 1 or layer.gelu or quantized
        return not unusual and layer.out_norm is None and layer.sinks is None

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x.float(), gain.shape, eps=eps).to(x.dtype) * gain

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate) * up

    def geglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return F.gelu(gate, approximate="tanh") * up

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        """gates: [rows, columns or 1], before their sigmoid."""
        return x * gates.sigmoid()

    def attend(
        self, qkv: Tensor, rotations: Tensor, cache: Tensor, rows: Rows, window: int = 0
    ) -> Tensor:
        """Rotate, store each row's key and value, and attend, over `window` positions if not 0.

        qkv: [rows, (heads + 2 kv_heads) dim]; rotations: [positions, dim];
        cache: [2, kv_heads, slots, dim]. Returns [rows, heads dim].
        """
        return Kernels.attend_with_sinks(self, qkv, rotations, cache, rows, window, None)

    def attend_with_sinks(
        self,
        qkv: Tensor,
        rotations: Tensor,
        cache: Tensor,
        rows: Rows,
        window: int,
        sinks: Tensor | None,
    ) -> Tensor:
        """`attend`, where each head also has a score in `sinks`, [heads], for a value of zero."""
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
            mask = rows.visible(sequence, window).repeat(group, 1)
            if sinks is not None:
                keys, values = F.pad(keys, (0, 0, 0, 1)), F.pad(values, (0, 0, 0, 1))
                own = sinks.view(kv_heads, group, 1).repeat_interleave(end - first, 1)
                mask = torch.cat([mask.float().log().expand(kv_heads, -1, -1), own], 2).to(q.dtype)
            # Each group of query heads becomes more rows of its KV head, so KV is not repeated.
            folded = q[first:end].transpose(0, 1).reshape(kv_heads, -1, dim)
            mixed = F.scaled_dot_product_attention(folded, keys, values, mask)
            out[first:end] = mixed.reshape(heads, -1, dim).transpose(0, 1)
        return out.flatten(1)

    def move(self, cache: Tensor, sources: Tensor, destinations: Tensor) -> None:
        """Copy slots within `cache`, which is contiguous and [..., slots, width].

        Both lists are [requests, depth]. A request's moves may be made in order, and those whose
        source is their destination, as most are, may be skipped.
        """
        before, after = sources.cpu().numpy(), destinations.cpu().numpy()
        if (moved := before != after).any():
            cache[..., after[moved], :] = cache[..., before[moved], :]

    def sample(self, logits: Tensor, samplers: Samplers, rows: SampledRows) -> Drawn:
        """Each row's next token, and its logprobs if its request asks for them."""
        return sampling.sample(logits, samplers, rows)

    def score(self, logits: Tensor, tokens: Tensor) -> Scores:
        """The logprob of each row's given token, and the row's likeliest tokens."""
        return sampling.score(logits, tokens)
