"""Attention for training a drafter several steps deep, from every position at once."""

import torch
import torch.nn.functional as F
from torch import Tensor

from draftloop.kernels.reference import rotate
from draftloop.models.blocks import Shape


class UnrolledAttention:
    """One lesson's attention in training: a row sees the text up to its root, then its own path."""

    def __init__(self, shape: Shape, rotations: Tensor) -> None:
        self._shape, self._rotations = shape, rotations
        self._steps: list[Tensor] = []  # each [2, kv_heads, rows, dim]

    def step(self, qkv: Tensor, start: int, size: int) -> Tensor:
        """`qkv` holds positions from `start` on, and the last `size` of them ask."""
        shape, device = self._shape, qkv.device
        heads = [shape.heads, shape.kv_heads, shape.kv_heads]
        q, k, v = qkv.unflatten(1, (sum(heads), shape.head_dim)).split(heads, 1)
        rotation = self._rotations[start : start + len(qkv)]
        q = rotate(q[len(q) - size :], rotation[len(q) - size :])
        self._steps.append(torch.stack([rotate(k, rotation), v]).transpose(1, 2))

        text, *paths = self._steps
        roots = start + len(qkv) - size - len(paths) + torch.arange(size, device=device)
        visible = [torch.arange(text.shape[2], device=device) <= roots[:, None]]
        visible += [torch.eye(size, dtype=torch.bool, device=device)] * len(paths)
        keys, values = torch.cat([text, *(path[:, :, :size] for path in paths)], 2)[:, None]
        mixed = F.scaled_dot_product_attention(
            q.transpose(0, 1)[None], keys, values, torch.cat(visible, 1), enable_gqa=True
        )
        return mixed[0].transpose(0, 1).flatten(1)
