"""Attention for training a drafter several steps deep, from every position at once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from draftloop.drafters.base import Sample
from draftloop.drafters.trained.base import rows_at
from draftloop.kernels.reference import rotate
from draftloop.models.blocks import Shape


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
        """`qkv` holds positions from `start` on, and the last `size` of them ask."""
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


def unroll(
    layers: Sequence[Any],
    attention: tuple[Shape, Tensor],
    samples: Sequence[Sample],
    inputs: Sequence[Tensor],
    depths: int = 1,
    deeper: Callable[[Sample, int, Tensor], Tensor] | None = None,
    rooted: bool = False,
) -> list[Tensor]:
    """The outputs that `Learned.outputs` asks for.

    `inputs` has each sample's rows of text, up to the one that predicts its last token. `deeper`
    gives a sample's inputs at a depth, from its outputs at the one before. `rooted` is as in
    `UnrolledAttention`.
    """
    contexts = [
        [UnrolledAttention(*attention, layer.window, rooted) for _ in samples] for layer in layers
    ]
    firsts = [len(x) - size for x, size in zip(inputs, rows_at(samples, 0), strict=True)]
    outputs = []
    for depth in range(depths):
        sizes = rows_at(samples, depth)
        if depth and deeper:
            shorter = (x[:size] for x, size in zip(inputs, sizes, strict=True))
            inputs = [deeper(sample, depth, x) for sample, x in zip(samples, shorter, strict=True)]
        starts = [first + depth if depth else 0 for first in firsts]
        for layer, own in zip(layers, contexts, strict=True):
            lengths = [len(x) for x in inputs]
            asking = sizes if layer is layers[-1] else lengths
            qkv = layer.project(torch.cat(list(inputs))).split(lengths)
            attended = list(map(UnrolledAttention.step, own, qkv, starts, asking))
            residuals = [x[len(x) - size :] for x, size in zip(inputs, asking, strict=True)]
            joined = layer.finish(torch.cat(attended), torch.cat(residuals))
            inputs = joined.split(asking)
        outputs.append(joined)
    return outputs
