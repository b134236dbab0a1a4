"""Float32 rows times 16-bit or 8-bit weights, at the speed of memory for a few rows."""

import numba
import numpy as np
import torch
from torch import Tensor

from draftloop.kernels.cpu import integer_tile, panels, simd, team, winograd_tile
from draftloop.kernels.cpu.compiling import compiled, inner
from draftloop.kernels.cpu.panels import PANEL
from draftloop.kernels.cpu.tile import FAR, GRAIN, HEIGHT, RUN, tile_routine
from draftloop.kernels.quantized import Weight

_SUMS = HEIGHT * PANEL
_BAND = 6  # tiles that go through a panel together: more would not stay in the second cache
# A kernel is given a matrix as the address of these integers.
_PANELS, _PANEL_BYTES, _INPUTS, _GROUP, _ROUTINE, _PREPARE = range(6)


@inner(inline="always")
def _parts(whole: int, most: int) -> int:
    return (whole + most - 1) // most


@inner(allocates=True)
def floats(count: int) -> np.ndarray:
    """Scratch memory that starts on a cache line."""
    spare = np.empty(count + RUN, np.float32)
    return spare[-simd.address(spare) // 4 % RUN :][:count]


@inner(allocates=True)
def new_matrix(rows: int, columns: int) -> np.ndarray:
    return floats(rows * columns).reshape(rows, columns)


@inner(allocates=True)
def tiles_of(count: int, height: int, inputs: int) -> np.ndarray:
    """Each has one spare run, so that it is as large as what `prepare` makes of it."""
    runs = _parts(inputs, RUN) + 1
    return floats(count * runs * height * RUN).reshape(count, runs, height, RUN)


@inner(allocates=True)
def new_tiles(rows: int, inputs: int) -> np.ndarray:
    """Room for the rows of a product, in tiles of about equal height."""
    count = _parts(rows, HEIGHT)
    return tiles_of(count, _parts(rows, count), inputs)


@inner()
def put(tiles: np.ndarray, row: int, first: int, values: np.ndarray) -> None:
    """Store some of a row's inputs, from number `first` on."""
    height = tiles.shape[2]
    own, start = tiles[row // height], row % height * RUN
    whole = 0 if first % RUN else len(values) // RUN * RUN
    for i in range(0, whole, RUN):
        simd.store(own, start + (first + i) * height, simd.load(values, i, RUN))
    for i in range(whole, len(values), GRAIN):
        k = first + i
        simd.store(own, start + k // RUN * height * RUN + k % RUN, simd.load(values, i, GRAIN))


@inner()
def prepare(member: team.Member, x: np.ndarray, rows: int, matrix: int) -> int:
    """The address of the tiles `x`, which hold `rows` rows, in the form that `matrix` takes.

    Each thread makes any such copy in its own room. That is quicker than sharing one.
    """
    routine, height = simd.integer_at(matrix, _PREPARE), x.shape[2]
    if not routine:
        return simd.address(x)
    inputs, group = simd.integer_at(matrix, _INPUTS), simd.integer_at(matrix, _GROUP)
    room = simd.address(member.room)
    for tile in range(len(x)):
        count, to = min(height, rows - tile * height), room + tile * x.strides[0]
        simd.call(routine, (count, simd.address(x[tile]), height, inputs, group, to))
    return room


@inner()
def multiply(
    member: team.Member,
    x: np.ndarray,
    matrix: int,
    bias: int,
    scale: np.float32,
    add: int,
    out: np.ndarray,
) -> None:
    """One phase: out = scale (x @ weight.T + bias) + add, for `x` in tiles.

    `out` is [rows, outputs]. `bias` and `add` are addresses, or 0. The member needs `x.size`
    floats of room.
    """
    count, bands = _parts(out.shape[1], PANEL), _parts(len(x), _BAND)
    ready, start = -1, 0
    for task in team.tasks(member, bands * count):
        band, panel = task // count, task % count
        first, end = band * len(x) // bands, (band + 1) * len(x) // bands
        if band != ready:
            ready, start = (
                band,
                prepare(member, x[first:end], len(out) - first * x.shape[2], matrix),
            )
        multiply_panel(x, start, first, end, matrix, panel, bias, scale, add, out)


@inner()
def multiply_panel(
    x: np.ndarray,
    start: int,
    first: int,
    end: int,
    matrix: int,
    index: int,
    bias: int,
    scale: np.float32,
    add: int,
    out: np.ndarray,
) -> None:
    """Tiles `first` to `end` times the panel with this `index`, counting through all weights.

    `start` is what `prepare` gave for them.
    """
    (rows, outputs), height, sums = out.shape, x.shape[2], simd.local_floats(_SUMS)
    size, inputs = simd.integer_at(matrix, _PANEL_BYTES), simd.integer_at(matrix, _INPUTS)
    panel = simd.integer_at(matrix, _PANELS) + index * size
    column, group = index % _parts(outputs, PANEL) * PANEL, simd.integer_at(matrix, _GROUP)
    # Each tile fetches its share of the next panel, so memory never waits for arithmetic.
    ahead = panel + (size if end - first > 1 else FAR)
    pace = _parts(size // inputs, end - first)
    for tile in range(first, end):
        top, bottom = tile * height, min(rows, (tile + 1) * height)
        for row in range(top, bottom):
            simd.prefetch(out, row * outputs + column, PANEL)
        tiled, into = start + (tile - first) * x.strides[0], simd.address(sums)
        arguments = bottom - top, tiled, height, panel, inputs, group, ahead, pace, into
        simd.call(simd.integer_at(matrix, _ROUTINE), arguments)
        ahead += size // (end - first)
        for row in range(top, bottom):
            _finish(sums[(row - top) * PANEL :], bias, scale, add, out, row, column)


@inner(forceinline=True)
def _finish(
    sums: np.ndarray, bias: int, scale: np.float32, add: int, out: np.ndarray, row: int, column: int
) -> None:
    at, width = row * out.shape[1] + column, out.shape[1] - column
    biases, added = simd.floats_at(bias + 4 * column, PANEL), simd.floats_at(add + 4 * at, PANEL)
    if width >= PANEL:
        total = simd.load(sums, 0, PANEL)
        total = simd.add(total, simd.load(biases, 0, PANEL)) if bias else total
        total = simd.multiply(total, simd.splat(scale, PANEL))
        simd.store(out, at, simd.add(total, simd.load(added, 0, PANEL)) if add else total)
    else:
        for i in range(width):
            value = scale * (sums[i] + biases[i] if bias else sums[i])
            out[row, column + i] = value + added[i] if add else value


@inner()
def _share(
    member: team.Member, x: np.ndarray, tiles: np.ndarray, matrix: int, add: int, out: np.ndarray
) -> None:
    for row in team.tasks(member, len(x)):
        put(tiles, row, np.int64(0), x[row])
    multiply(member, tiles, matrix, np.int64(0), np.float32(1), add, out)


@compiled(parallel=True)
def _product(x: np.ndarray, matrix: int, add: int, out: np.ndarray, threads: int) -> None:
    board, tiles = team.new_board(2, threads), new_tiles(len(x), x.shape[1])
    for thread in numba.prange(threads):
        _share(team.join(board, thread, tiles.size), x, tiles, matrix, add, out)


def _routines(dtype: torch.dtype) -> tuple[int, int]:
    """The addresses of the routines that multiply a tile and that prepare one, or 0 for that."""
    if panels.in_pairs(dtype):
        return integer_tile.tile_routine().address, integer_tile.preparing_routine().address
    if panels.levelled(dtype):
        return winograd_tile.tile_routine().address, winograd_tile.preparing_routine().address
    return tile_routine(dtype).address, 0


class PackedMatrix:
    """An [out, in] weight in panels.

    The weights of `more` experts, of the same size, may follow it. A call uses only the first.
    """

    def __init__(self, weight: Weight, *more: Weight, threads: int) -> None:
        self.threads = threads
        self.outputs, self.inputs = weight.shape
        if self.inputs % GRAIN:
            raise ValueError(f"the number of inputs must be a multiple of {GRAIN}")
        if (group := panels.group_of(weight)) % RUN and group < self.inputs:
            raise ValueError(f"a scale must cover a multiple of {RUN} inputs")
        self._panels = packed = panels.pack([weight, *more])
        routines = _routines(dtype := panels.stored_type(weight))
        if panels.levelled(dtype):
            winograd_tile.level(packed.flatten(0, 1).numpy().view(np.uint32))
        fields = packed.data_ptr(), packed.shape[2], self.inputs, group, *routines
        self._fields = np.array(fields, np.int64)
        self.address = self._fields.ctypes.data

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
