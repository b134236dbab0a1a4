"""Whole decoder layers in one call.

A pass streams far more weights than the caches hold, so any Python between two products would run
from cold memory, while the other threads slept.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numba
import numpy as np
import torch
from torch import Tensor

from draftloop.kernels.cpu import attention, experts, simd, team
from draftloop.kernels.cpu.compiling import compiled, inner
from draftloop.kernels.cpu.linear import PackedMatrix, multiply, new_matrix, new_tiles, put
from draftloop.kernels.cpu.pointwise import geglu_row, norm_scale, scale_row, swiglu_row
from draftloop.kernels.reference import LayerWeights
from draftloop.kernels.rows import RowArrays, Rows

_PHASES = 8 + experts.PHASES  # of a layer, at most
_PIECE = 512  # columns that are worked on at a time, so that even one row is shared out
_LAYER = np.dtype([(x, "f8" if x == "branch_scale" else "i8") for x in LayerWeights._fields])


class Buffers(NamedTuple):
    """What the threads hand to each other. A product's inputs are in tiles."""

    qkv: np.ndarray  # [rows, (heads + 2 kv_heads) dim]
    queries: np.ndarray  # [rows, heads, dim]
    attended: np.ndarray
    middle: np.ndarray  # [rows, hidden]: the residual stream between the two halves
    normed: np.ndarray
    gate_up: np.ndarray  # [rows, 2 intermediate]
    activated: np.ndarray


@inner()
def _norm(
    member: team.Member, x: np.ndarray, hidden: int, gain: int, eps: float, out: np.ndarray
) -> None:
    gains, piece = simd.floats_at(gain, x.shape[1]), simd.local_floats(_PIECE)
    for row in team.tasks(member, len(x)):
        for start in range(0, x.shape[1], hidden):
            scale = norm_scale(x[row, start : start + hidden], eps)
            for first in range(start, start + hidden, _PIECE):
                result = piece[: start + hidden - first]
                scale_row(x[row, first:], scale, gains[first:], result)
                put(out, row, first, result)


@inner()
def _attend(
    member: team.Member,
    layer: np.ndarray,
    eps: float,
    rotations: np.ndarray,
    kv: np.ndarray,
    rows: RowArrays,
    buffers: Buffers,
    scratch: attention.Scratch,
) -> None:
    (count, heads, dim), kv_heads = buffers.queries.shape, kv.shape[1]
    by_head = buffers.qkv.reshape(count, -1, dim)
    for row in team.tasks(member, count):
        own, rotation = by_head[row], rotations[rows.positions[row]]
        for head in range(heads + kv_heads if layer["q_norm"] else 0):
            gain = layer["q_norm"] if head < heads else layer["k_norm"]
            scale_row(own[head], norm_scale(own[head], eps), simd.floats_at(gain, dim), own[head])
        attention.place(own, rotation, rows.slots[row], buffers.queries[row], kv)
    for task in team.tasks(member, kv_heads * len(scratch.tiles)):
        first, end, column = attention.attend_task(
            task, buffers.queries, kv, rows, layer["window"], layer["sinks"], scratch
        )
        for at in range(end - first):
            mixed = attention.mixed_of(scratch, at, heads // kv_heads)
            put(buffers.attended, scratch.order[first + at], column, mixed)


@inner()
def _activate(member: team.Member, gate_up: np.ndarray, gelu: int, out: np.ndarray) -> None:
    count, size, piece = len(gate_up), gate_up.shape[1] // 2, simd.local_floats(_PIECE)
    for task in team.tasks(member, count * -(-size // _PIECE)):
        row, first = task % count, task // count * _PIECE
        result = piece[: size - first]
        if gelu:
            geglu_row(gate_up[row, first:], gate_up[row, size + first :], result)
        else:
            swiglu_row(gate_up[row, first:], gate_up[row, size + first :], result)
        put(out, row, first, result)


@inner()
def _norm_and_add(member: team.Member, x: np.ndarray, gain: int, eps: float, add: int) -> None:
    """x = norm(x) + add. `gain` and `add` are addresses."""
    hidden = x.shape[1]
    for row in team.tasks(member, len(x)):
        own, added = x[row], simd.floats_at(add + 4 * row * hidden, hidden)
        scale_row(own, norm_scale(own, eps), simd.floats_at(gain, hidden), own)
        for i in range(hidden):
            own[i] += added[i]


@inner(allocates=True)
def _share(
    member: team.Member,
    layers: np.ndarray,
    eps: float,
    x: np.ndarray,
    residual: np.ndarray,
    wide: np.ndarray,
    rotations: np.ndarray,
    cache: np.ndarray,
    rows: RowArrays,
    height: int,
    buffers: Buffers,
    work: experts.Work,
    out: np.ndarray,
) -> None:
    qkv, queries, attended, middle, normed, gate_up, activated = buffers
    hidden, nothing, one = middle.shape[1], np.int64(0), np.float32(1)
    group = queries.shape[1] // cache.shape[2]
    scratch = attention.new_scratch(rows, group, queries.shape[2], height)
    for at in range(len(layers)):
        layer, before, between = layers[at], simd.address(residual), simd.address(middle)
        inputs, scale = normed if at else wide, np.float32(layer["branch_scale"])
        _norm(member, x, hidden, layer["input_norm"], eps, inputs)
        multiply(member, inputs, layer["qkv"], layer["qkv_bias"], one, nothing, qkv)
        _attend(member, layer, eps, rotations, cache[at], rows, buffers, scratch)
        add = nothing if layer["out_norm"] else before
        multiply(member, attended, layer["out"], layer["out_bias"], scale, add, middle)
        if layer["out_norm"]:
            _norm_and_add(member, middle, layer["out_norm"], eps, before)
        add = nothing if layer["down_norm"] else between
        _norm(member, middle, hidden, layer["middle_norm"], eps, normed)
        if layer["experts"]:
            experts.mix(member, normed, layer["experts"], scale, add, work, out[at])
        else:
            multiply(member, normed, layer["gate_up"], layer["gate_up_bias"], one, nothing, gate_up)
            _activate(member, gate_up, layer["gelu"], activated)
            multiply(member, activated, layer["down"], layer["down_bias"], scale, add, out[at])
        if layer["down_norm"]:
            _norm_and_add(member, out[at], layer["down_norm"], eps, between)
        x = residual = out[at]


@compiled(parallel=True)
def _run(
    layers: np.ndarray,
    eps: float,
    heads: int,
    intermediate: int,
    threads: int,
    height: int,
    x: np.ndarray,
    residual: np.ndarray,
    rotations: np.ndarray,
    cache: np.ndarray,
    out: np.ndarray,
    rows: RowArrays,
) -> None:
    (count, hidden), kv_heads, dim = residual.shape, cache.shape[2], cache.shape[4]
    board = team.new_board(_PHASES * len(layers), threads)
    qkv, middle = new_matrix(count, (heads + 2 * kv_heads) * dim), new_matrix(count, hidden)
    queries = new_matrix(count, heads * dim).reshape(count, heads, dim)
    gate_up, activated = new_matrix(count, 2 * intermediate), new_tiles(count, intermediate)
    wide, normed = new_tiles(count, x.shape[1]), new_tiles(count, hidden)
    attended = new_tiles(count, heads * dim)
    room = experts.new_room(layers[0]["experts"], count, hidden)
    for thread in numba.prange(threads):
        buffers = Buffers(qkv, queries, attended, middle, normed, gate_up, activated)
        work = experts.Work(*room)
        own = max(wide.size, attended.size, activated.size, experts.largest_tiles(work))
        member = team.join(board, thread, own)
        _share(
            member,
            layers,
            eps,
            x,
            residual,
            wide,
            rotations,
            cache,
            rows,
            height,
            buffers,
            work,
            out,
        )


def _entry(part: object) -> float:
    if isinstance(part, Tensor):
        if part.dtype != torch.float32 or not part.is_contiguous():
            raise ValueError("gains and biases must be contiguous float32")
        return part.data_ptr()
    packed = PackedMatrix, experts.PackedExperts
    return part.address if isinstance(part, packed) else cast(float, part or 0)


class FusedStack:
    """Layers whose MLPs, or mixtures of experts, all have the same sizes."""

    def __init__(self, layers: Sequence[LayerWeights], eps: float, threads: int) -> None:
        self._layers = layers  # they own the memory that the table points to
        self._table = np.array([tuple(map(_entry, layer)) for layer in layers], _LAYER)
        first: Any = layers[0]  # its matrices are `PackedMatrix`es
        self._qkv, self._out = first.qkv, first.out
        self._intermediate = first.down.inputs if first.down else 0
        self._eps, self._threads = eps, threads

    def __call__(self, x: Tensor, rotations: Tensor, cache: Tensor, rows: Rows) -> Sequence[Tensor]:
        inputs, kv = np.ascontiguousarray(x.numpy(), np.float32), cache.numpy()
        hidden, expected = self._out.outputs, (len(rows.arrays.slots), self._qkv.inputs)
        if inputs.shape != expected or len(kv) != len(self._table):
            raise ValueError(f"rows of {inputs.shape} and a cache of {kv.shape} do not fit")
        out = torch.empty(len(kv), len(inputs), hidden, dtype=torch.float32)
        heads = self._out.inputs // kv.shape[-1]
        height = attention.tile_rows(len(inputs), heads, kv.shape[2], self._threads)
        sizes = heads, self._intermediate, self._threads, height
        residual = np.ascontiguousarray(inputs[:, -hidden:])
        arrays = inputs, residual, rotations.numpy(), kv, out.numpy(), rows.arrays
        _run(self._table, self._eps, *sizes, *arrays)
        return cast(Sequence[Tensor], out)
