"""PyTorch stand-ins for the compiled CPU kernels, which the official vLLM wheel lacks."""

from itertools import pairwise

import torch
import torch.nn.functional as F
import vllm.model_executor.layers.utils as layer_utils
from vllm import _cpu_ops, _custom_ops
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.utils import cpu_resource_utils
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend


def store(key, value, keys, values, slots, *_, **__):
    slots = slots[: len(key)]
    real, size = slots >= 0, keys.shape[2]
    block, at = slots[real] // size, slots[real] % size
    keys[block, :, at], values[block, :, at] = key[: len(slots)][real], value[: len(slots)][real]


def attend(
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    causal,
    block_table,
    dynamic_causal=None,
    sliding_window=-1,
    **_,
):
    spans = zip(pairwise(query_start_loc.tolist()), seq_lens.tolist(), strict=False)
    for at, ((first, end), length) in enumerate(spans):
        if first == end or not length:
            continue
        blocks = block_table[at, : -(-length // key_cache.shape[2])].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
            for cache in (key_cache, value_cache)
        )
        masked = causal if dynamic_causal is None else bool(dynamic_causal[at])
        back = torch.arange(length - (end - first), length)[:, None] - torch.arange(length)
        mask = ((back >= 0) | (not masked)) & ((back.abs() < sliding_window) | (sliding_window < 0))
        mixed = F.scaled_dot_product_attention(
            query[first:end].transpose(0, 1)[None], keys, values, mask, scale=scale, enable_gqa=True
        )
        output[first:end] = mixed[0].transpose(0, 1)


def rms_norm(out, x, gain, eps):
    normed = F.rms_norm(x.float(), x.shape[-1:], eps=eps)
    if gain is not None:
        normed = normed * (
            gain.view(len(gain), *[1] * (x.dim() - 2), -1) if gain.dim() == 2 else gain
        )
    out.copy_(normed)


def rotate(positions, query, key, size, cache, neox):
    new_query, new_key = RotaryEmbedding.forward_static(
        positions, query, key, size, cache.shape[-1], cache, neox
    )
    query.copy_(new_query)
    if key is not None:
        key.copy_(new_key)


def to_fp8(out, x, scale, group_shape=None):
    limit = torch.finfo(out.dtype).max
    out[: len(x)] = (x.float() / scale).clamp(-limit, limit).to(out.dtype)


def unpinned(make):
    return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)


_cpu_ops.cpu_attn_reshape_and_cache, _cpu_ops.cpu_attention_with_kv_cache = store, attend
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: torch.empty(0)
_custom_ops.rms_norm, _custom_ops.rotary_embedding = rms_norm, rotate
cpu_resource_utils.get_visible_memory_node = lambda *_: [0]  # parallel workers share one
torch.ops._C.static_scaled_fp8_quant = to_fp8
torch.ops._C.init_cpu_memory_env = lambda nodes: None
layer_utils.check_cpu_sgl_kernel = lambda *_: False
torch.empty_like, torch.empty = unpinned(torch.empty_like), unpinned(torch.empty)
CPUAttentionBackend.get_supported_head_sizes = classmethod(lambda _: [])  # any
