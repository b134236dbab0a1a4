"""The CPU's fast path for the one pass of a drafter with a `PathCell`.

It calls the same kernels as `DFlash.roots`, with NumPy between them. For one request, PyTorch's
small operations take longer than the products do.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftloop.drafters.base import Verified
from draftloop.drafters.parts.corrections import EPS
from draftloop.drafters.parts.tree_policy import State
from draftloop.kernels.rows import Rows, slot


class PathBlock:
    def __init__(self, drafter: Any) -> None:
        """The drafter is packed, has a compiled search, and `suits` this."""
        from draftloop.kernels.cpu.pointwise import rms_norm

        self._norm, self._ones = rms_norm, np.ones(drafter.shape.hidden, np.float32)
        self._embedding = drafter.embed.table().detach().view(torch.uint16).numpy()
        self._scale, self._eps = drafter.fuse.tap_scale.numpy(), drafter.shape.norm_eps
        self._fuse, self._gain = drafter.fuse.project, drafter.hidden_norm.weight.numpy()
        self._root, self._slot = drafter.path.root, drafter.path.slot
        self._cache, self._config = drafter.backbone.kv_cache, drafter.config
        self._layers = [
            (layer.self_attn.qkv, layer.self_attn.k_norm.weight.numpy(), layer.stack)
            for layer in drafter.backbone.layers
        ]

    @staticmethod
    def suits(drafter: Any) -> bool:
        fused = all(layer.stack and not layer.window for layer in drafter.backbone.layers)
        return fused and drafter.shape.head_norms and drafter.config.passes == 1

    def __call__(self, states: Sequence[State], verified: Sequence[Verified]) -> list[Tensor]:
        """Each request's slots, with their drives."""
        cache, config, size = self._cache, self._config, self._config.block_size
        texts, blocks, tokens = [], [], []
        for state, news in zip(states, verified, strict=True):
            anchor = len(news.text) - 1
            texts.append(range(anchor - news.taps.shape[0], anchor))
            blocks.append(cache.text(state, range(anchor, anchor + size)).text)
            tokens += [news.text[-1]] + [config.mask_token] * (size - 1)
        taps = _widened(torch.cat([x.taps for x in verified]).bfloat16().view(torch.uint16).numpy())
        fused = _through(self._fuse, taps.reshape(len(taps), -1) * self._scale)
        features, stored = self._norm(fused, self._gain, self._eps), _rows(states, texts, True)

        x, shape = torch.from_numpy(_widened(self._embedding[tokens])), cache.shape
        keys = slice(shape.heads * shape.head_dim, (shape.heads + shape.kv_heads) * shape.head_dim)
        for at, (project, gain, stack) in enumerate(self._layers):
            qkv = _through(project, features)  # the text's queries are not used
            heads = np.ascontiguousarray(qkv[:, keys]).reshape(-1, len(gain))
            qkv[:, keys] = self._norm(heads, gain, self._eps).reshape(len(qkv), -1)
            cache.attend(torch.from_numpy(qkv), at, stored, window=1)
            rows = _rows(states, blocks, at in config.causal_layers)
            x = stack(x, cache.rotations, cache.tensor[at : at + 1], rows)[0]

        newest = features[np.cumsum([len(text) for text in texts]) - 1]
        return [torch.from_numpy(own) for own in self._with_drives(x.numpy(), newest)]

    def _with_drives(self, x: np.ndarray, features: np.ndarray) -> np.ndarray:
        count, hidden = features.shape
        blocks, units = (y.reshape(count, -1, hidden) for y in (x, self._norm(x, self._ones, EPS)))
        shared = _through(self._root, np.concatenate([features, units[:, 0]], 1))
        own = _through(self._slot, units[:, 1:].reshape(-1, hidden))
        blocks[:, 1] += blocks[:, 0]
        drives = own.reshape(count, -1, own.shape[1]) + shared[:, None]
        return np.concatenate([blocks[:, 1:], drives], 2)


def _widened(bfloats: np.ndarray) -> np.ndarray:
    return (bfloats.astype(np.uint32) << 16).view(np.float32)


def _through(projection: Any, x: np.ndarray) -> np.ndarray:
    return projection(torch.from_numpy(x)).numpy()


def _rows(states: Sequence[State], spans: Sequence[range], causal: bool) -> Rows:
    """Rows for a span of each text. Unless it is `causal`, a row sees its whole span."""
    table = [
        (at, slot(state.pages, at), at + 1 if causal else span.stop, -1, owner, at - span.start)
        for owner, (state, span) in enumerate(zip(states, spans, strict=True))
        for at in span
    ]
    positions, slots, prefix, branch, owners, ranks = np.array(table, np.int64).T.copy()
    longest = max(len(state.pages) for state in states)
    pages = np.array([x.pages + [-1] * (longest - len(x.pages)) for x in states], np.int64)
    arrays = positions, slots, prefix, branch[:, None], owners, ranks, pages
    return Rows(*map(torch.from_numpy, arrays))
