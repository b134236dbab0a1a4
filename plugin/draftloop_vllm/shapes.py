"""The tensors that a running draft model would read from a checkpoint, worked out from its layers.

The files that it started from may have changed or gone, so they cannot be asked.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn
from vllm.model_executor.layers.linear import (
    LinearBase,
    MergedColumnParallelLinear,
    QKVParallelLinear,
)
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

_RENAMED = {"draft_id_to_target_id": "d2t"}
_NOT_IN_CHECKPOINTS = ("mask_embedding",)


def checkpoint_shapes(model: nn.Module) -> dict[str, list[int]]:
    """Whole shapes by checkpoint name, with fused projections split and shards joined."""
    shapes = {}
    for path, module in model.named_modules():
        for own, parameter in module.named_parameters(recurse=False):
            for layer, shape in _unfused(path, module, list(parameter.shape)):
                name = f"{layer}.{own}".removeprefix(".").removeprefix("model.")
                if name not in _NOT_IN_CHECKPOINTS:
                    shapes[_RENAMED.get(name, name)] = shape[:1] if own == "bias" else shape
    return shapes


def _unfused(path: str, module: Any, local: list[int]) -> Iterator[tuple[str, list[int]]]:
    parent = path.rpartition(".")[0]
    if isinstance(module, QKVParallelLinear):
        kv_heads = module.total_num_kv_heads
        for name, heads in (("q", module.total_num_heads), ("k", kv_heads), ("v", kv_heads)):
            yield f"{parent}.{name}_proj", [heads * module.head_size, module.input_size]
    elif isinstance(module, MergedColumnParallelLinear):
        for name, rows in zip(("gate", "up"), module.output_sizes, strict=True):
            yield f"{parent}.{name}_proj", [rows, module.input_size]
    elif isinstance(module, LinearBase):
        yield path, [module.output_size, module.input_size]
    elif isinstance(module, VocabParallelEmbedding):
        yield path, [module.org_vocab_size, module.embedding_dim]
    else:
        yield path, local
