"""Attention in training: one call for the rows of all of a batch's samples.

A row has a *root* in its sample's text. It sees the text up to that root, and then keys of its own,
which belong to the tokens drafted from there. Rows are grouped in *tiles*, each within one sample,
and the tiles are the call's batch. So time and memory grow with the rows times the longest text,
and not with the square of the batch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from draftloop.drafters.parts.cpu_bfloat16 import rounded_up
from draftloop.kernels.reference import rotate
from draftloop.models.layers.shape import Shape

# A tile copies its text's keys, and each of its rows is scored against the others' own keys. Small
# tiles pay for the first, and large ones for the second.
_KEYS_PER_QUERY = 6
_FEWEST_ROWS = 8
_MOST_SCORES = 1 << 24  # that a call may keep for the backward pass


class Tiles(NamedTuple):
    """Rows grouped for attention. A tile that is not full repeats its last entry."""

    rows: Tensor  # [tiles, size]
    roots: Tensor  # [tiles, size]: the position of each row's root
    text: Tensor  # [tiles, longest text]: for each position, the text row of the tile's sample
    places: Tensor  # [rows]: where each row is in `rows`, flattened


class Heads(NamedTuple):
    """Queries, keys and values, each [..., heads, dim]."""

    queries: Tensor
    keys: Tensor
    values: Tensor


def tiled(lengths: Sequence[int], counts: Sequence[int], slots: int = 1, grain: int = 1) -> Tiles:
    """The tiles for texts of these `lengths`, whose last `counts` positions are roots.

    Each row will have `slots` queries. The tiles' rows and text are multiples of `grain`.
    """
    length, count = np.array(lengths), np.array(counts)
    wanted, most = max(_FEWEST_ROWS, length.max() // (_KEYS_PER_QUERY * slots)), max(1, *counts)
    size = -(-most // -(-most // wanted))  # divides the most rows evenly
    size = max(grain, size - size % grain)
    owners = np.repeat(np.arange(len(count)), -(-count // size))[:, None]
    ranks = np.arange(len(owners))[:, None] - owners[:, 0].searchsorted(owners)
    offsets = ranks * size + np.arange(size)
    held = np.minimum(offsets, count[owners] - 1)
    positions = np.minimum(np.arange(rounded_up(length.max(), grain)), length[owners] - 1)
    arrays = (
        (count.cumsum() - count)[owners] + held,
        (length - count)[owners] + held,
        (length.cumsum() - length)[owners] + positions,
        np.flatnonzero(offsets == held),
    )
    return Tiles(*map(torch.from_numpy, arrays))


def rotated(qkv: Tensor, shape: Shape, rotation: Tensor) -> Heads:
    """Split a layer's projection into heads, and apply each row's rotary embedding."""
    heads = [shape.heads, shape.kv_heads, shape.kv_heads]
    q, k, v = qkv.unflatten(1, (sum(heads), shape.head_dim)).split(heads, 1)
    return Heads(rotate(q, rotation), rotate(k, rotation), v)


def attend(
    queries: Tensor,
    text: Heads,
    own: Sequence[Heads],
    tiles: Tiles,
    window: int = 0,
    rooted: bool = False,
    causal: bool = True,
) -> Tensor:
    """Attend from `queries`, [rows, slots, heads, dim]. Returns [rows * slots, heads * dim].

    `own` has every row's keys and values at each position after its root. A row's queries stand at
    the last of those positions, or at the root if there are none. A `window` ends at the query, or
    with `rooted` at the root. Unless it is `causal`, a query also sees its row's later positions.
    """
    (count, size), (rows, slots, heads, dim) = tiles.rows.shape, queries.shape
    kv_heads = text.keys.shape[1]
    steps = torch.arange(len(own), device=queries.device)
    drafted = len(text.keys) + tiles.rows[:, :, None] + rows * steps
    wanted = torch.cat([tiles.text, drafted.flatten(1)], 1)
    keys = _gather(torch.cat([x.keys for x in (text, *own)]), wanted).transpose(1, 2)
    values = _gather(torch.cat([x.values for x in (text, *own)]), wanted).transpose(1, 2)

    # Each group of query heads becomes more queries of its KV head, so KV is not repeated.
    group = heads // kv_heads
    folded = _gather(queries, tiles.rows).view(count, size * slots, kv_heads, group, dim)
    visible = _visible(tiles, slots, len(own), window, rooted, causal)
    mixed = _mixed(
        folded.transpose(1, 2).flatten(2, 3),
        keys,
        values,
        visible[:, None, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3),
    )
    mixed = mixed.unflatten(2, (size * slots, group)).transpose(1, 2)
    mixed = mixed.reshape(count * size, slots * heads * dim).index_select(0, tiles.places)
    return mixed.view(rows * slots, heads * dim)


def _mixed(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    """Attention. In bfloat16 on a CPU, plain products take a third of the fused kernel's time."""
    scores = queries.shape[:-1].numel() * keys.shape[2]
    if not (queries.is_cpu and queries.dtype == torch.bfloat16) or scores > _MOST_SCORES:
        return F.scaled_dot_product_attention(queries, keys, values, visible)
    barrier = torch.where(visible, 0.0, -torch.inf).to(queries.dtype)
    logits = (queries * queries.shape[-1] ** -0.5) @ keys.contiguous().mT
    return (logits + barrier).softmax(-1) @ values


def _gather(x: Tensor, rows: Tensor) -> Tensor:
    """`x[rows]`, with a cheaper backward pass."""
    return x.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _visible(tiles: Tiles, slots: int, own: int, window: int, rooted: bool, causal: bool) -> Tensor:
    """[tiles, size * slots, keys]: whether a query sees each key of the text, then of its tile."""
    (count, size), device = tiles.rows.shape, tiles.rows.device
    ahead = torch.arange(own - slots + 1, own + 1, device=device)[:, None]  # queries, of the root
    after = torch.arange(1, own + 1, device=device)  # own keys, of the root
    positions, roots = (
        torch.arange(tiles.text.shape[1], device=device),
        tiles.roots[..., None, None],
    )
    far, near = positions <= roots, (after <= ahead) | (not causal)
    if window:
        reach = window if rooted else window - ahead  # back from the root
        far, near = far & (positions > roots - reach), near & (-after < reach)
    same_row = torch.eye(size, dtype=torch.bool, device=device)[:, None, :, None]
    near = (same_row & near[:, None]).flatten(2).expand(count, -1, -1, -1)
    return torch.cat([far.expand(-1, -1, slots, -1), near], 3).flatten(1, 2)
