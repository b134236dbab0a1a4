"""Float32 rows times bfloat16 weights, at the speed of memory for a few rows."""

import mmap
from contextlib import suppress

import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from draftloop.kernels.cpu import simd, team
from draftloop.kernels.cpu.compiling import compiled, inner
from draftloop.kernels.cpu.simd import LANES
from draftloop.kernels.cpu.tile import FAR, HEIGHT, PANEL, PANEL_ROW_BYTES, RUN, multiply_tile

GRAIN = 4  # every size but a product's outputs must be a multiple of this
_HUGE_PAGE = 2 << 20
_SUMS = HEIGHT * PANEL
_BAND = 6  # tiles that go through a panel together: more would not stay in the second cache


def _pack(weight: Tensor) -> np.ndarray:
    padded = F.pad(weight.to(torch.bfloat16), (0, 0, 0, -len(weight) % PANEL))
    halves = padded.view(torch.int16).view(-1, 2, LANES, weight.shape[1]).permute(0, 3, 2, 1)
    size = halves.nbytes + -halves.nbytes % _HUGE_PAGE
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # not every system has huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    panels = np.frombuffer(memory, np.int16, halves.numel()).reshape(halves.shape)
    torch.from_numpy(panels).copy_(halves)
    return panels


@inner(inline="always")
def _parts(whole: int, most: int) -> int:
    return (whole + most - 1) // most


@inner(allocates=True)
def floats(count: int) -> np.ndarray:
    """Scratch memory that starts on a cache line."""
    spare = np.empty(count + RUN, np.float32)
    return spare[-simd.address(spare) // 4 % RUN :][:count]


@inner(allocates=True)
def new_tiles(rows: int, inputs: int) -> np.ndarray:
    """Room for the rows of a product, in tiles of about equal height."""
    tiles, runs = _parts(rows, HEIGHT), _parts(inputs, RUN)
    height = _parts(rows, tiles)
    return floats(tiles * runs * height * RUN).reshape(tiles, runs, height, RUN)


@inner()
def put(tiles: np.ndarray, row: int, first: int, values: np.ndarray) -> None:
    """Store some of a row's inputs, from number `first` on."""
    height = tiles.shape[2]
    own, start = tiles[row // height], row % height * RUN
    for i in range(0, len(values), GRAIN):
        k = first + i
        simd.store(own, start + k // RUN * height * RUN + k % RUN, simd.load(values, i, GRAIN))


@inner()
def multiply(
    member: team.Member,
    x: np.ndarray,
    inputs: int,
    panels: int,
    bias: int,
    add: int,
    out: np.ndarray,
) -> None:
    """One phase: out = x @ weight.T + bias + add. `x` is in tiles, and `out` is [rows, outputs].

    `panels`, `bias` and `add` are addresses, of which the last two may be 0.
    """
    (rows, outputs), height, size = out.shape, x.shape[2], inputs * PANEL_ROW_BYTES
    count, bands = _parts(outputs, PANEL), _parts(len(x), _BAND)
    sums = simd.local_floats(_SUMS)
    for task in team.tasks(member, bands * count):
        band, column = task // count, task % count * PANEL
        panel = panels + task % count * size
        first, end = band * len(x) // bands, (band + 1) * len(x) // bands
        # Each tile fetches its share of the next panel, so memory never waits for arithmetic.
        ahead = panel + (size if end - first > 1 else FAR)
        pace = _parts(PANEL_ROW_BYTES, end - first)
        for tile in range(first, end):
            top, bottom = tile * height, min(rows, (tile + 1) * height)
            for row in range(top, bottom):
                simd.prefetch(out, row * outputs + column, PANEL)
            tiled, into = simd.address(x[tile]), simd.address(sums)
            multiply_tile(bottom - top, tiled, height, panel, inputs, ahead, pace, into)
            ahead += size // (end - first)
            for row in range(top, bottom):
                _finish(sums[(row - top) * PANEL :], bias, add, out, row, column)


@inner(forceinline=True)
def _finish(sums: np.ndarray, bias: int, add: int, out: np.ndarray, row: int, column: int) -> None:
    at, width = row * out.shape[1] + column, out.shape[1] - column
    biases, added = simd.floats_at(bias + 4 * column, PANEL), simd.floats_at(add + 4 * at, PANEL)
    if width >= PANEL:
        total = simd.load(sums, 0, PANEL)
        total = simd.add(total, simd.load(biases, 0, PANEL)) if bias else total
        simd.store(out, at, simd.add(total, simd.load(added, 0, PANEL)) if add else total)
    else:
        for i in range(width):
            value = sums[i] + biases[i] if bias else sums[i]
            out[row, column + i] = value + added[i] if add else value


@inner()
def _share(
    member: team.Member, x: np.ndarray, tiles: np.ndarray, panels: int, add: int, out: np.ndarray
) -> None:
    for row in team.tasks(member, len(x)):
        put(tiles, row, np.int64(0), x[row])
    multiply(member, tiles, x.shape[1], panels, np.int64(0), add, out)


@compiled(parallel=True)
def _product(x: np.ndarray, panels: int, add: int, out: np.ndarray, threads: int) -> None:
    board, tiles = team.new_board(2, threads), new_tiles(len(x), x.shape[1])
    for thread in numba.prange(threads):
        _share(team.join(board, thread), x, tiles, panels, add, out)


class PackedMatrix:
    """An [out, in] weight in panels, the last one padded with zeros."""

    def __init__(self, weight: Tensor, threads: int) -> None:
        self.threads = threads
        self.outputs, self.inputs = weight.shape
        if self.inputs % GRAIN:
            raise ValueError(f"the number of inputs must be a multiple of {GRAIN}")
        self._panels = _pack(weight)
        self.address = self._panels.ctypes.data

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        rows = np.ascontiguousarray(x.numpy(), np.float32)
        if rows.shape[1] != self.inputs:
            raise ValueError(f"expected {self.inputs} inputs, got {rows.shape[1]}")
        out = torch.empty(len(rows), self.outputs, dtype=torch.float32)
        if add is not None:
            add = add.float().expand_as(out).contiguous()
        if len(rows):
            _product(
                rows, self.address, 0 if add is None else add.data_ptr(), out.numpy(), self.threads
            )
        return out
