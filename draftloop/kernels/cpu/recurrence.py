"""The recurrence of gated delta layers and Mamba-2, in one kernel.

A state is cut into *cells* of 16 channels or values, which do not depend on each other. A task
takes one cell through its sequence's steps, so the cell stays in the first cache, and a row gets
the same bits as text, as a tree's node, and in any batch.
"""

from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from draftloop.kernels.cpu import simd, team
from draftloop.kernels.cpu.compiling import compiled, inner
from draftloop.kernels.cpu.linear import floats
from draftloop.kernels.recurrence import (
    FRESH,
    LEVEL,
    NORM_EPS,
    ROW,
    SNAPSHOT,
    STATE,
    RecurrenceWeights,
    RecurrentSizes,
    Scan,
)

_CELL = 16
_CHAINS = 4  # sums over a key that run side by side, since each addition waits for the last


class Layer(NamedTuple):
    """`RecurrenceWeights`, as a kernel takes them."""

    convolution: np.ndarray  # [kernel, channels]
    bias: np.ndarray
    rates: np.ndarray
    step_bias: np.ndarray
    skip: np.ndarray
    least_step: float
    most_step: float
    delta: bool
    groups: int
    key_dim: int
    value_dim: int
    queries: int  # the first channel of each of these three
    keys: int
    values: int


@inner()
def _convolve(
    layer: Layer, first: int, x: np.ndarray, before: np.ndarray, after: np.ndarray, out: np.ndarray
) -> None:
    """A cell of one row's channels. `before` holds its last inputs, and may be `after`."""
    total, last = simd.load(layer.bias, first, _CELL), len(layer.convolution) - 1
    for i in range(last + 1):
        value = simd.load(before, i * _CELL, _CELL) if i < last else simd.load(x, first, _CELL)
        total = simd.multiply_add(simd.load(layer.convolution[i], first, _CELL), value, total)
        if i:
            simd.store(after, (i - 1) * _CELL, value)
    simd.store(out, first, total)


@inner()
def _prepare(layer: Layer, x: np.ndarray, mixed: np.ndarray, gates: np.ndarray) -> None:
    """Activate one row's channels, and give each head its decay and the strength of its write."""
    channels, heads, dim = len(mixed), len(gates), layer.key_dim
    for i in range(channels):
        mixed[i] = mixed[i] / (np.float32(1) + simd.exp(-mixed[i]))
    for group in range(2 * layer.groups if layer.delta else 0):  # the queries, and then the keys
        own, squares = mixed[group * dim : (group + 1) * dim], simd.splat(0.0, _CELL)
        for i in range(0, dim, _CELL):
            part = simd.load(own, i, _CELL)
            squares = simd.multiply_add(part, part, squares)
        length = np.sqrt((simd.total(squares) + NORM_EPS) * (dim if group < layer.groups else 1))
        scale = np.float32(1 / length)
        for i in range(dim):
            own[i] *= scale
    for head in range(heads):
        raw = np.float64(x[channels + head] + layer.step_bias[head])
        step = max(raw, 0.0) + np.log1p(np.exp(-abs(raw)))
        step = min(max(step, layer.least_step), layer.most_step)
        gates[head, 0] = simd.exp(np.float32(-layer.rates[head] * step))
        gates[head, 1] = 1 / (1 + simd.exp(-x[channels + heads + head])) if layer.delta else step


@inner()
def _read(vector: np.ndarray, matrix: np.ndarray) -> object:
    """vector @ matrix, for a [key, cell] matrix."""
    a = b = c = d = simd.splat(0.0, _CELL)
    for i in range(0, len(vector), _CHAINS):
        rows = matrix[i * _CELL :]
        a = simd.multiply_add(simd.splat(vector[i], _CELL), simd.load(rows, 0, _CELL), a)
        b = simd.multiply_add(simd.splat(vector[i + 1], _CELL), simd.load(rows, 16, _CELL), b)
        c = simd.multiply_add(simd.splat(vector[i + 2], _CELL), simd.load(rows, 32, _CELL), c)
        d = simd.multiply_add(simd.splat(vector[i + 3], _CELL), simd.load(rows, 48, _CELL), d)
    return simd.add(simd.add(a, b), simd.add(c, d))


@inner()
def _update(
    layer: Layer,
    first: int,
    mixed: np.ndarray,
    gates: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
    out: np.ndarray,
) -> None:
    """A cell of one row's values. `before` holds its columns of the matrix, and may be `after`."""
    head, dim = first // layer.value_dim, layer.key_dim
    shared = head * layer.groups // len(gates) * dim
    query, key = mixed[layer.queries + shared :][:dim], mixed[layer.keys + shared :][:dim]
    written = value = simd.load(mixed, layer.values + first, _CELL)
    if layer.delta:
        written = simd.multiply_add(simd.splat(-gates[head, 0], _CELL), _read(key, before), value)
    decay = simd.splat(gates[head, 0], _CELL)
    written = simd.multiply(written, simd.splat(gates[head, 1], _CELL))
    for i in range(dim):
        added = simd.multiply(simd.splat(key[i], _CELL), written)
        kept = simd.load(before, i * _CELL, _CELL)
        simd.store(after, i * _CELL, simd.multiply_add(decay, kept, added))
    skip = simd.splat(layer.skip[head], _CELL)
    simd.store(out, first, simd.multiply_add(skip, value, _read(query, after)))


@inner(allocates=True)
def _share(
    member: team.Member,
    layer: Layer,
    inputs: np.ndarray,
    states: np.ndarray,
    starts: np.ndarray,
    steps: np.ndarray,
    mixed: np.ndarray,
    gates: np.ndarray,
    out: np.ndarray,
) -> None:
    remembered, deepest = len(layer.convolution) - 1, 0
    for at in range(len(steps)):
        deepest = max(deepest, steps[at, LEVEL])
    path = floats(deepest * max(remembered, layer.key_dim) * _CELL)
    for phase in range(2):  # the convolution, and then the matrices
        cells = (out.shape[1] if phase else mixed.shape[1]) // _CELL
        size = (layer.key_dim if phase else remembered) * _CELL
        for task in team.tasks(member, (len(starts) - 1) * cells):
            own, cell = steps[starts[task // cells] : starts[task // cells + 1]], task % cells
            offset = phase * remembered * mixed.shape[1] + cell * size
            _walk(layer, phase, cell, own, states, offset, size, path, inputs, mixed, gates, out)
        for row in team.tasks(member, 0 if phase else len(inputs)):
            _prepare(layer, inputs[row], mixed[row], gates[row])


@inner()
def _walk(
    layer: Layer,
    phase: int,
    cell: int,
    steps: np.ndarray,
    states: np.ndarray,
    offset: int,
    size: int,
    path: np.ndarray,
    inputs: np.ndarray,
    mixed: np.ndarray,
    gates: np.ndarray,
    out: np.ndarray,
) -> None:
    """Take a cell, the `size` floats of a state from `offset`, through one sequence's steps."""
    state = states[steps[0, STATE]][offset:]
    for at in range(len(steps)):
        row, level = steps[at, ROW], steps[at, LEVEL]
        for i in range(size if steps[at, FRESH] else 0):
            state[i] = 0
        before = path[(level - 2) * size :] if level > 1 else state
        after = path[(level - 1) * size :] if level else state
        if phase:
            _update(layer, cell * _CELL, mixed[row], gates[row], before, after, out[row])
        else:
            _convolve(layer, cell * _CELL, inputs[row], before, after, mixed[row])
        if not level and steps[at, SNAPSHOT] >= 0:
            snapshot = states[steps[at, SNAPSHOT]][offset:]
            for i in range(size):
                snapshot[i] = state[i]


@compiled(parallel=True)
def _scan(
    layer: Layer,
    inputs: np.ndarray,
    states: np.ndarray,
    starts: np.ndarray,
    steps: np.ndarray,
    out: np.ndarray,
    threads: int,
) -> None:
    mixed = np.empty((len(inputs), len(layer.bias)), np.float32)
    gates = np.empty((len(inputs), len(layer.rates), 2), np.float32)
    board = team.new_board(4, threads)
    for thread in numba.prange(threads):
        _share(team.join(board, thread), layer, inputs, states, starts, steps, mixed, gates, out)


def supports(sizes: RecurrentSizes) -> bool:
    return not (sizes.key_dim % _CELL or sizes.value_dim % _CELL)


class PackedRecurrence:
    def __init__(self, weights: RecurrenceWeights, threads: int) -> None:
        self._sizes, self._threads = weights.sizes, threads
        self._inputs = weights.sizes.channels + (1 + weights.delta) * weights.sizes.heads
        tensors = weights.convolution.T, *weights[3:7]
        arrays = (np.array(x.float().numpy(), order="C") for x in tensors)
        limits = map(float, weights.step_limits)
        fields = *arrays, *limits, weights.delta, *weights.sizes[1:4], *weights.starts
        self._layer = Layer._make(fields)

    def __call__(self, inputs: Tensor, states: Tensor, scan: Scan) -> Tensor:
        rows = np.ascontiguousarray(inputs.numpy(), np.float32)
        fits = (len(scan.steps), self._inputs), self._sizes.state_size
        if (rows.shape, states.shape[1]) != fits or scan.steps[:, STATE].max() >= len(states):
            raise ValueError(f"rows of {rows.shape} and states of {tuple(states.shape)} do not fit")
        out = torch.empty(len(rows), self._sizes.values, dtype=torch.float32)
        _scan(self._layer, rows, states.numpy(), *scan, out.numpy(), self._threads)
        return out
