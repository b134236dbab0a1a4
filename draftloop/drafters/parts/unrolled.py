"""Attention for training a drafter several steps deep, from every position at once."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from draftloop.drafters.base import Sample
from draftloop.kernels.reference import rotate
from draftloop.models.layers.shape import Shape


class UnrolledAttention:
    """One sample's attention in training: a row sees the text up to its root, then its own path.

    A `window` ends at the row, or with `rooted` at its root, in which case it sees its whole path.
    """

    def __init__(
        self, shape: Shape, rotations: Tensor, window: int = 0, rooted: bool = False
    ) -> None:
        self._shape, self._rotations = shape, rotations
        self._window, self._rooted = window, rooted
        self._steps: list[Tensor] = []  # each [2, kv_heads, rows, dim]

    def step(self, qkv: Tensor, start: int, size: int) -> Tensor:
        """Attend from the last `size` rows of `qkv`, which holds positions from `start` on."""
        shape, device = self._shape, qkv.device
        heads = [shape.heads, shape.kv_heads, shape.kv_heads]
        q, k, v = qkv.unflatten(1, (sum(heads), shape.head_dim)).split(heads, 1)
        rotation = self._rotations[start : start + len(qkv)]
        q = rotate(q[len(q) - size :], rotation[len(q) - size :])
        self._steps.append(torch.stack([rotate(k, rotation), v]).transpose(1, 2))

        text, *paths = self._steps
        roots = start + len(qkv) - size - len(paths) + torch.arange(size, device=device)
        ages = roots[:, None] - torch.arange(text.shape[2], device=device)  # of keys, at each root
        visible = [ages >= 0] + [torch.eye(size, dtype=torch.bool, device=device)] * len(paths)
        if self._window:
            reach = self._window - (0 if self._rooted else len(paths))  # back from the root
            visible[0] &= ages < reach
            visible[1:] = [seen & (-depth < reach) for depth, seen in enumerate(visible[1:], 1)]
        keys, values = torch.cat([text, *(path[:, :, :size] for path in paths)], 2)[:, None]
        mixed = F.scaled_dot_product_attention(
            q.transpose(0, 1)[None], keys, values, torch.cat(visible, 1), enable_gqa=True
        )
        return mixed[0].transpose(0, 1).flatten(1)


def rows_at(samples: Sequence[Sample], depth: int) -> list[int]:
    """How many of each answer's tokens can be drafted from, that deep."""
    return [max(0, len(sample.hidden) - 1 - depth) for sample in samples]


def newest_tokens(sample: Sample, depth: int) -> list[int]:
    """For each row at that depth, the last token on its path."""
    return sample.text[sample.prompt_length + depth : -1]
