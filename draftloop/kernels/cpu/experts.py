"""A mixture of experts in one kernel. Rows are grouped by expert, so its weights are read once.

A *pick* is one row's use of one expert. Each is computed as if alone, and a row adds up its picks
in the router's order, so no bit depends on the batch.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from draftloop.kernels.cpu import simd, team
from draftloop.kernels.cpu.compiling import compiled, inner
from draftloop.kernels.cpu.linear import (
    PackedMatrix,
    multiply,
    multiply_panel,
    new_matrix,
    new_tiles,
    prepare,
    put,
    tiles_of,
)
from draftloop.kernels.cpu.panels import PANEL
from draftloop.kernels.cpu.pointwise import clamped_row, swiglu_row
from draftloop.kernels.cpu.tile import HEIGHT, RUN
from draftloop.kernels.experts import ExpertWeights

PHASES = 8  # of `mix`
# A kernel is given a mixture as the address of these integers.
_ROUTER, _GATE_UP, _DOWN, _EXPERTS, _INTERMEDIATE, _CHOSEN, _RENORMALISE = range(7)
_BIAS, _CLAMPED = 7, 10  # addresses of floats, or 0: the three matrices' biases, and a `Clamped`


class Work(NamedTuple):
    """What the threads hand to each other. Each expert's picks begin a new tile."""

    scores: np.ndarray  # [rows, experts]
    shares: np.ndarray  # [rows, chosen]
    picks: np.ndarray  # [rows chosen, 3]: its expert, its place in expert order, its tiles' row
    groups: np.ndarray  # [experts, 4], for those with picks: expert, first place, picks, first tile
    inputs: np.ndarray  # in tiles
    gate_up: np.ndarray  # [rows chosen, 2 intermediate], by place
    activated: np.ndarray  # in tiles
    outputs: np.ndarray  # [rows chosen, hidden], by place


@inner(allocates=True)
def new_room(mixture: int, rows: int, hidden: int) -> tuple[np.ndarray, ...]:
    """The fields of `Work`, empty if `mixture` is 0. A parallel loop cannot take a named tuple."""
    experts = chosen = intermediate = 0
    if mixture:
        experts, chosen = simd.integer_at(mixture, _EXPERTS), simd.integer_at(mixture, _CHOSEN)
        intermediate = simd.integer_at(mixture, _INTERMEDIATE)
    picks, height = rows * chosen, min(rows, HEIGHT)
    tiles = picks // height + min(experts, picks)
    return (
        new_matrix(rows, experts),
        new_matrix(rows, chosen),
        np.empty((picks, 3), np.int64),
        np.empty((experts, 4), np.int64),
        tiles_of(tiles, height, hidden),
        new_matrix(picks, 2 * intermediate),
        tiles_of(tiles, height, intermediate),
        new_matrix(picks, hidden),
    )


@inner()
def largest_tiles(work: Work) -> int:
    """The floats of room that a member needs for `mix`, unless its `x` is larger."""
    return max(work.inputs.size, work.activated.size)


@inner()
def _route(scores: np.ndarray, renormalise: int, shares: np.ndarray, picks: np.ndarray) -> None:
    """Choose one row's experts, best first. This overwrites its `scores`."""
    top, total = scores[0], np.float32(0)
    for score in scores:
        top = max(top, score)
    for score in scores:
        total += simd.exp(score - top)
    chosen = np.float32(0)
    for rank in range(len(shares)):
        best = 0
        for expert in range(len(scores)):
            if not np.isnan(scores[expert]) and not scores[best] >= scores[expert]:
                best = expert
        picks[rank, 0], shares[rank] = best, simd.exp(scores[best] - top)
        chosen += shares[rank]
        scores[best] = np.nan  # which marks it as taken
    for rank in range(len(shares)):
        shares[rank] /= chosen if renormalise else total


@inner()
def _group(work: Work) -> int:
    """Sort the picks by expert, by counting. Returns how many experts have any."""
    picks, groups, height = work.picks, work.groups, work.inputs.shape[2]
    for expert in range(len(groups)):
        groups[expert, 2] = 0
    for pick in range(len(picks)):
        picks[pick, 1] = groups[picks[pick, 0], 2]
        groups[picks[pick, 0], 2] += 1
    place = tile = woken = 0
    for expert in range(len(groups)):
        groups[expert, 0], groups[expert, 1], groups[expert, 3] = expert, place, tile
        place += groups[expert, 2]
        tile += -(-groups[expert, 2] // height)
    for pick in range(len(picks)):
        picks[pick, 2] = picks[pick, 1] + groups[picks[pick, 0], 3] * height
        picks[pick, 1] += groups[picks[pick, 0], 1]
    for expert in range(len(groups)):
        if groups[expert, 2]:
            for field in range(4):
                groups[woken, field] = groups[expert, field]
            woken += 1
    return woken


@inner()
def _multiply(
    member: team.Member,
    work: Work,
    woken: int,
    x: np.ndarray,
    mixture: int,
    field: int,
    out: np.ndarray,
) -> None:
    """One phase: every woken expert's picks, times its own weight in the matrix at `field`."""
    matrix, biases = simd.integer_at(mixture, field), simd.integer_at(mixture, _BIAS + field)
    panels, height, zero = -(-out.shape[1] // PANEL), x.shape[2], np.int64(0)
    ready, start = -1, 0
    for task in team.tasks(member, woken * panels):
        group = work.groups[task // panels]
        panel, place, picks = group[0] * panels + task % panels, group[1], group[2]
        tiles, own = -(-picks // height), out[place : place + picks]
        bias = biases + 4 * group[0] * out.shape[1] if biases else zero
        if group[0] != ready:
            ready, start = group[0], prepare(member, x[group[3] : group[3] + tiles], picks, matrix)
        multiply_panel(x, start, zero, tiles, matrix, panel, bias, np.float32(1), zero, own)


@inner()
def mix(
    member: team.Member,
    x: np.ndarray,
    mixture: int,
    scale: np.float32,
    add: int,
    work: Work,
    out: np.ndarray,
) -> None:
    """out = scale * mixture(x) + add, for `x` in tiles. `add` is an address, or 0."""
    (rows, hidden), chosen, picks, zero = out.shape, work.shares.shape[1], work.picks, np.int64(0)
    router, bias = simd.integer_at(mixture, _ROUTER), simd.integer_at(mixture, _BIAS + _ROUTER)
    multiply(member, x, router, bias, np.float32(1), zero, work.scores)
    renormalise = simd.integer_at(mixture, _RENORMALISE)
    for row in team.tasks(member, rows):
        _route(work.scores[row], renormalise, work.shares[row], picks[row * chosen :])
    woken = team.note(member)
    for _ in team.tasks(member, np.int64(1)):
        woken[0] = _group(work)
    for pick in team.tasks(member, len(picks)):
        row, to, height = pick // chosen, picks[pick, 2], work.inputs.shape[2]
        for run in range(-(-hidden // RUN)):
            values = simd.load(x[row // x.shape[2], run], row % x.shape[2] * RUN, RUN)
            simd.store(work.inputs[to // height, run], to % height * RUN, values)
    _multiply(member, work, woken[0], work.inputs, mixture, np.int64(_GATE_UP), work.gate_up)
    size, piece = work.gate_up.shape[1] // 2, simd.local_floats(PANEL)
    clamped = simd.integer_at(mixture, _CLAMPED)
    for pick in team.tasks(member, len(picks)):
        both = work.gate_up[picks[pick, 1]]
        for first in range(0, size, PANEL):
            result = piece[: size - first]
            if clamped:
                settings = simd.floats_at(clamped, 2)
                clamped_row(both[2 * first :], settings[0], settings[1], result)
            else:
                swiglu_row(both[first:], both[size + first :], result)
            put(work.activated, picks[pick, 2], first, result)
    _multiply(member, work, woken[0], work.activated, mixture, np.int64(_DOWN), work.outputs)
    for row in team.tasks(member, rows):
        total, added = out[row], simd.floats_at(add + 4 * row * hidden, hidden)
        for i in range(hidden):
            total[i] = 0
        for rank in range(chosen):
            share, own = work.shares[row, rank], work.outputs[picks[row * chosen + rank, 1]]
            for i in range(hidden):
                total[i] += share * own[i]
        for i in range(hidden):
            total[i] = scale * total[i] + added[i] if add else scale * total[i]


@inner()
def _share(
    member: team.Member, x: np.ndarray, tiles: np.ndarray, mixture: int, work: Work, out: np.ndarray
) -> None:
    for row in team.tasks(member, len(x)):
        put(tiles, row, np.int64(0), x[row])
    mix(member, tiles, mixture, np.float32(1), np.int64(0), work, out)


@compiled(parallel=True)
def _run(x: np.ndarray, mixture: int, out: np.ndarray, threads: int) -> None:
    board, tiles = team.new_board(1 + PHASES, threads), new_tiles(len(x), x.shape[1])
    room = new_room(mixture, len(x), x.shape[1])
    for thread in numba.prange(threads):
        work = Work(*room)
        member = team.join(board, thread, max(tiles.size, largest_tiles(work)))
        _share(member, x, tiles, mixture, work, out)


class PackedExperts:
    """A mixture whose experts lie one after another, in one packed matrix for each projection."""

    def __init__(self, weights: ExpertWeights, threads: int) -> None:
        groups = [weights.router], weights.gate_up, weights.down
        self._matrices = router, _, down = [PackedMatrix(*x, threads=threads) for x in groups]
        self._hidden, self._threads = router.inputs, threads
        sizes = router.outputs, down.inputs, weights.chosen, weights.renormalise
        biases: Any = [x.detach().float().numpy() for x in weights.biases or ()] or [None] * 3
        extras = [*biases, weights.clamped]
        self._floats = [None if x is None else np.array(x, np.float32, order="C") for x in extras]
        others = [0 if x is None else x.ctypes.data for x in self._floats]
        self._fields = np.array([*(x.address for x in self._matrices), *sizes, *others], np.int64)
        self.address = self._fields.ctypes.data

    def __call__(self, x: Tensor) -> Tensor:
        rows = np.ascontiguousarray(x.numpy(), np.float32)
        if rows.shape[1] != self._hidden:
            raise ValueError(f"expected {self._hidden} inputs, got {rows.shape[1]}")
        out = np.empty_like(rows)
        if len(rows):
            _run(rows, self.address, out, self._threads)
        return torch.from_numpy(out)
